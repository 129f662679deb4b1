"""RoPE's frequencies, with the scalings that stretch them over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from castiron.ir.dtypes import Array
from castiron.models.options import Options


@dataclass(frozen=True, eq=False)
class Rotation:
    frequencies: Array  # [head_dim / 2], in radians per position
    gain: float = 1.0
    long_frequencies: Array | None = None  # For a context beyond `trained`.
    trained: int = 0
    reach: int = 0  # The context that it was stretched to, which a config may leave unsaid.
    scaling: Options = field(default_factory=lambda: Options({}))  # What it was made from.

    def table(self, context: int, positions: slice) -> Array:
        """[positions, head_dim]: cosines, then sines. The angles round in f32, as they did in training."""
        chosen = self.frequencies if self.long_frequencies is None or context <= self.trained else self.long_frequencies
        angles = np.arange(positions.start, positions.stop, dtype=np.float32)[:, None] * chosen.astype(np.float32)
        turns: Array = np.concatenate([np.cos(angles), np.sin(angles)], 1) * np.float32(self.gain)
        return turns


def plain_frequencies(theta: float, head_dim: int) -> Array:
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies: Array = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    return frequencies


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _linear(frequencies: Array, scaling: Options) -> Rotation:
    return Rotation(frequencies / scaling.positive("factor"))


def _blend(frequencies: Array, factor: float, stretched: Array) -> Array:
    """Slow each frequency by `factor`, to the degree that `stretched` gives from 0 to 1."""
    share = np.clip(stretched, 0, 1).astype(np.float32)
    blended: Array = frequencies * (1 - share) + frequencies / factor * share
    return blended


def _llama3(frequencies: Array, scaling: Options) -> Rotation:
    low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
    turns = frequencies * (scaling.positive("original_max_position_embeddings") / (2 * math.pi))
    return Rotation(_blend(frequencies, scaling.positive("factor"), (high - turns) / max(high - low, 1e-9)))


def _yarn(frequencies: Array, scaling: Options) -> Rotation:
    pairs, trained = len(frequencies), scaling.positive("original_max_position_embeddings")
    factor = scaling.positive("factor", scaling.positive("max_position_embeddings") / trained)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * times)) / math.log(scaling.positive("rope_theta"))

    first, last = pair_that_turns(scaling.positive("beta_fast", 32)), pair_that_turns(scaling.positive("beta_slow", 1))
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    usual = yarn_gain(factor)
    if scaling.values.get("mscale") and scaling.values.get("mscale_all_dim"):
        usual = yarn_gain(factor, scaling.positive("mscale")) / yarn_gain(factor, scaling.positive("mscale_all_dim"))
    stretched = (np.arange(pairs) - first) / (last - first or 0.001)
    return Rotation(
        _blend(frequencies, factor, stretched),
        scaling.positive("attention_factor", usual),
        reach=int(min(factor * trained, 2**32)),
    )


def _longrope(frequencies: Array, scaling: Options) -> Rotation:
    def is_factor(value: object) -> bool:
        return isinstance(value, int | float) and 0 < value < math.inf

    factors = (
        scaling.listed(f"{kind}_factor", len(frequencies), is_factor, "numbers above 0") for kind in ("short", "long")
    )
    short, long = (frequencies / np.array(each, np.float32) for each in factors)
    trained = scaling.size("original_max_position_embeddings", limit=2**32)
    factor = scaling.positive("factor", scaling.positive("max_position_embeddings") / trained)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    return Rotation(short, scaling.positive("attention_factor", usual), long, trained)


_SCALINGS: dict[str, Callable[[Array, Options], Rotation]] = {
    "default": lambda frequencies, _: Rotation(frequencies),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def read_rotation(options: Options, head_dim: int, max_context: int) -> Rotation:
    """Reads both layouts: `rope_theta` beside `rope_scaling`, and everything under `rope_parameters`."""
    section = options.section("rope_scaling" if options.values.get("rope_scaling") else "rope_parameters")
    if any(isinstance(value, dict) for value in section.values.values()):
        options.refuse("rope_parameters", "Castiron does not support a RoPE for each kind of layer")
    inherited = {
        "rope_theta": options.positive("rope_theta", 10_000),
        "max_position_embeddings": max_context,
        "original_max_position_embeddings": max_context,
    }
    overriding = {key: options.values[key] for key in ["original_max_position_embeddings"] if key in options}
    scaling = Options(inherited | dict(section.values) | overriding, section.origin)
    for place in (options, scaling):
        place.forbid("partial_rotary_factor", 1)
    theta = scaling.positive("rope_theta")
    if theta <= 1:
        scaling.refuse("rope_theta", "it must be above 1")
    key = "type" if "type" in scaling and "rope_type" not in scaling else "rope_type"
    stretch = scaling.choice(key, _SCALINGS, None if "factor" in scaling else "default")
    named = Options({**scaling.values, "rope_type": scaling.values.get(key)}, scaling.origin)
    return replace(stretch(plain_frequencies(theta, head_dim), scaling), scaling=named)
