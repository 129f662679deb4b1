"""Which layers see only a sliding window."""

from collections.abc import Iterable

from castiron.models.config import MAX_POSITIONS, Config
from castiron.models.options import Options

FULL, SLIDING = "full_attention", "sliding_attention"


def read_windows(options: Options, config: Config, usual: Iterable[int], enabled: bool = True) -> dict[int, int]:
    """`layer_types` overrules the family's `usual` layers."""
    if "layer_types" in options:
        kinds = options.listed("layer_types", config.layers, (FULL, SLIDING).__contains__, f"of {FULL} and {SLIDING}")
        usual = [layer for layer, kind in enumerate(kinds) if kind == SLIDING]
    if not enabled or "sliding_window" not in options:
        return {}
    return dict.fromkeys(usual, options.size("sliding_window", limit=MAX_POSITIONS))


def refuse_windows(options: Options, config: Config) -> Config:
    """For a family that has none."""
    if options.flag("use_sliding_window", True):
        options.forbid("sliding_window")
    options.forbid("layer_types", [FULL] * config.layers)
    return config
