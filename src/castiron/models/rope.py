"""RoPE's frequencies, with the scalings that stretch them over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from castiron.ir.dtypes import Array
from castiron.models.options import Options


@dataclass(frozen=True, eq=False)
class Rotation:
    frequencies: Array  # [head_dim / 2], in radians per position
    gain: float = 1.0

    def table(self, positions: slice) -> Array:
        """[positions, head_dim]: cosines, then sines. The angles round in f32, as they did in training."""
        angles = np.arange(positions.start, positions.stop, dtype=np.float32)[:, None] * self.frequencies.astype(
            np.float32
        )
        turns: Array = np.concatenate([np.cos(angles), np.sin(angles)], 1) * np.float32(self.gain)
        return turns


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

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(scaling.positive("beta_fast", 32)), pair_that_turns(scaling.positive("beta_slow", 1))
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    usual = gain(1)
    if scaling.values.get("mscale") and scaling.values.get("mscale_all_dim"):
        usual = gain(scaling.positive("mscale")) / gain(scaling.positive("mscale_all_dim"))
    stretched = (np.arange(pairs) - first) / (last - first or 0.001)
    return Rotation(_blend(frequencies, factor, stretched), scaling.positive("attention_factor", usual))


_SCALINGS: dict[str, Callable[[Array, Options], Rotation]] = {
    "default": lambda frequencies, _: Rotation(frequencies),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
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
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    key = "type" if "type" in scaling and "rope_type" not in scaling else "rope_type"
    return scaling.choice(key, _SCALINGS, None if "factor" in scaling else "default")(frequencies, scaling)
