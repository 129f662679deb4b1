"""Whether a plan fits its device."""

import gc

from castiron.errors import CastironError
from castiron.machine import format_bytes
from castiron.passes.plan import Plan
from castiron.runtime.compile import Compiled


def describe_regions(plan: Plan) -> str:
    large = {name: len(span) for name, span in plan.regions.items() if 50 * len(span) > plan.total_bytes}
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in large.items())


def check_fit(compiled: Compiled) -> None:
    capacity, plan = compiled.backend.capacity(), compiled.plan
    if (
        plan.total_bytes + capacity.reserve > capacity.available and gc.collect()
    ):  # A dropped model may still hold some.
        capacity = compiled.backend.capacity()
    if (needed := plan.total_bytes + capacity.reserve) > capacity.available:
        smaller = "a lower memory budget" if plan.regions["gradients"] else "q8_0 or q4_0 weights, a shorter context"
        raise CastironError(
            f"This needs {format_bytes(needed)} of {capacity.name} ({describe_regions(plan)}), and "
            f"{format_bytes(capacity.available)} is available. Try {smaller}, a smaller model or another device."
        )
