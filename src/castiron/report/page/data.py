"""What the page's scripts read: the plan's JSON, and what only the page shows."""

from collections.abc import Sequence
from typing import Any

from castiron.backends import Limits
from castiron.report.bench import Results, Timing
from castiron.report.page.growth import Curve
from castiron.report.plan import as_json
from castiron.runtime.compile import Compiled


def page_data(compiled: Compiled, growth: Sequence[Curve], profile: Results | None) -> dict[str, Any]:
    """Buffers refer to each other, and kernels to buffers, by their indices."""
    schedule, plan = compiled.schedule, as_json(compiled.plan)
    indices = {name: index for index, name in enumerate(compiled.plan.buffers)}
    for entry, placement in zip(plan["buffers"], compiled.plan.buffers.values(), strict=True):
        spec = placement.spec
        entry.update(
            layer=spec.layer, symbolic=list(map(str, spec.shape)), owner=indices[schedule.graph.owner(spec.name)]
        )
    kernels = [
        {
            "name": kernel.name,
            "operations": [node.op.name for node in kernel.nodes],
            "absorbed": [indices[name] for name in kernel.absorbed],
            "operands": [indices[name] for name in kernel.operands],
        }
        for kernel in schedule.kernels
    ]
    return plan | {
        "device": compiled.backend.description,
        "kernels": kernels,
        "segments": [{"name": name, "span": [each.start, each.stop]} for name, each in schedule.segments().items()],
        "growth": [curve._asdict() | {"points": [point._asdict() for point in curve.points]} for curve in growth],
        "profile": profile and _profile(profile),
    }


def _profile(results: Results) -> dict[str, Any]:
    trials = [
        {
            "name": each.whole.name,
            "tokens_a_second": each.tokens / each.whole.seconds,
            "kernels": _worst_first(each.kernels, results.limits),
            "kinds": _worst_first(each.kinds, results.limits),
        }
        for each in results.measurements
    ]
    return {"limits": results.limits and results.limits._asdict(), "trials": trials}


def _worst_first(timings: list[Timing], limits: Limits | None) -> list[dict[str, Any]]:
    def gap(timing: Timing) -> dict[str, Any]:
        computing, reading = timing.floors(limits) if limits else (0, 0)
        lost = max(timing.seconds - max(computing, reading), 0)
        return dict(name=timing.name, seconds=timing.seconds, computing=computing, reading=reading, lost=lost)

    return sorted(map(gap, timings), key=lambda each: -each["lost"])
