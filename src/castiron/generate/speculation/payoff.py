"""Which guesses are worth their rows."""

_LEAST_CHANCE = 0.15
_FIRST_WEIGHT, _MEMORY = 3, 32  # In guesses or steps.
_USUAL_BASE, _LEAST_BASE, _MOST_BASE = 8.0, 2.0, 24.0


class Average:
    """Of recent values, such as whether some kind of guess came true."""

    def __init__(self, prior: float) -> None:
        self.value, self._weight = prior, _FIRST_WEIGHT

    def note(self, value: float) -> None:
        self._weight = min(self._weight + 1, _MEMORY)
        self.value += (value - self.value) / self._weight


class StepCost:
    """Learns what a step costs beside its rows, which is mostly reading the weights, in units of one row.

    The machine's speed drifts, so each step is compared only with the one before it.
    """

    def __init__(self) -> None:
        self._share = Average(1 / _USUAL_BASE)  # A row's time over the base's.
        self._last = 0, 0, 0.0

    @property
    def base(self) -> float:
        return 1 / min(max(self._share.value, 1 / _MOST_BASE), 1 / _LEAST_BASE)

    def note(self, sequences: int, rows: int, seconds: float) -> None:
        (last_sequences, last_rows, last_seconds), self._last = self._last, (sequences, rows, seconds)
        if sequences == last_sequences and rows != last_rows:
            row = (seconds - last_seconds) / (rows - last_rows)
            base = max(seconds - row * rows, abs(row), 1e-9)  # So that one disturbed step counts for little.
            self._share.note(row / base)


class Payoff:
    """A step's expected tokens against its cost in rows. The fuller it is, the surer a further guess must be."""

    def __init__(self, rows: int, base: float) -> None:
        self.base, self._tokens, self._cost = base, float(rows), base + rows

    def takes(self, chance: float, cost: float = 1) -> bool:
        """Count a guess in, if it raises the tokens for each unit of cost."""
        if chance < _LEAST_CHANCE or chance * self._cost <= cost * self._tokens:
            return False
        self._tokens, self._cost = self._tokens + chance, self._cost + cost
        return True
