"""Which guesses are worth their rows."""

STEP_ROWS = 8  # Reading the weights takes about as long as the arithmetic for this many rows.
_LEAST_CHANCE = 0.25
_FIRST_WEIGHT, _MEMORY = 3, 32  # In guesses.


class Odds:
    """How often some kind of guess has come true of late."""

    def __init__(self, prior: float) -> None:
        self.chance, self._weight = prior, _FIRST_WEIGHT

    def note(self, outcome: float) -> None:
        self._weight = min(self._weight + 1, _MEMORY)
        self.chance += (outcome - self.chance) / self._weight


class Payoff:
    """A step's expected tokens against its cost in rows. The fuller it is, the surer a further guess must be."""

    def __init__(self, rows: int) -> None:
        self._tokens, self._cost = float(rows), float(STEP_ROWS + rows)

    def takes(self, chance: float, cost: float = 1) -> bool:
        """Count a guess in, if it raises the tokens for each unit of cost."""
        if chance < _LEAST_CHANCE or chance * self._cost <= cost * self._tokens:
            return False
        self._tokens, self._cost = self._tokens + chance, self._cost + cost
        return True
