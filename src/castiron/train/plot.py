"""The loss curve, as an SVG file."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from castiron.ir.dtypes import Array

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 420, 64, 24, 44, 52
_MOST_POINTS = 400
_CURVES = {"loss": ("training", "#1f6fb2"), "held_out_loss": ("held out", "#c8551b")}


def _ticks(low: float, high: float, smallest: float) -> list[float]:
    """A few round numbers that span the range."""
    rough = max((high - low) / 6, smallest)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _points(records: Sequence[Mapping[str, float]], key: str) -> Array:
    """[points, 2]: step and loss. In a long run, each is the mean of some neighbouring steps."""
    points = np.array([(record["step"], record[key]) for record in records if key in record])
    return np.array([group.mean(0) for group in np.array_split(points, min(len(points), _MOST_POINTS))])


def loss_plot(records: Sequence[Mapping[str, float]]) -> str:
    curves = {key: _points(records, key) for key in _CURVES if any(key in record for record in records)}
    losses = np.concatenate([points[:, 1] for points in curves.values()])
    steps, levels = _ticks(0, records[-1]["step"], 1), _ticks(losses.min(), losses.max(), 1e-6)

    def x(step: float) -> str:
        return f"{np.interp(step, (steps[0], steps[-1]), (_LEFT, _WIDTH - _RIGHT)):.1f}"

    def y(loss: float) -> str:
        return f"{np.interp(loss, (levels[0], levels[-1]), (_HEIGHT - _BOTTOM, _TOP)):.1f}"

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}"',
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="26" font-weight="bold">Loss per predicted token</text>',
        f'<text x="{x(steps[-1] / 2)}" y="{_HEIGHT - 10}" text-anchor="middle">step</text>',
        *(f'<text x="{x(step)}" y="{_HEIGHT - _BOTTOM + 20}" text-anchor="middle">{step:,}</text>' for step in steps),
        *(f'<text x="{_LEFT - 8}" y="{y(level)}" dy="4" text-anchor="end">{level:g}</text>' for level in levels),
        *(f'<path d="M{_LEFT} {y(level)}H{_WIDTH - _RIGHT}" stroke="#ddd"/>' for level in levels),
    ]
    for index, (key, points) in enumerate(curves.items()):
        (label, colour), path = _CURVES[key], " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>')
        parts.append(f'<circle cx="{x(points[-1, 0])}" cy="{y(points[-1, 1])}" r="3" fill="{colour}"/>')
        parts.append(
            f'<text x="{_WIDTH - _RIGHT - 80 * index}" y="26" text-anchor="end" fill="{colour}">{label}</text>'
        )
    return "\n".join([*parts, "</svg>\n"])
