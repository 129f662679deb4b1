"""A memory plan as JSON and as tables."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from castiron.machine import format_bytes
from castiron.passes.plan import Placement, Plan


def as_json(plan: Plan) -> dict[str, Any]:
    buffers = [
        {
            "name": each.name,
            "scope": each.spec.scope,
            "role": each.spec.role,
            "dtype": each.spec.dtype.name,
            "shape": each.shape,
            "layout": each.spec.layout._asdict() if each.spec.layout else None,
            "offset": each.offset,
            "bytes": each.bytes,
            "alias_of": each.alias_of,
            "first_use": each.first_use,
            "last_use": each.last_use,
            "absorbed_by": each.absorbed_by,
        }
        for each in plan.buffers.values()
    ]
    return {
        "total_bytes": plan.total_bytes,
        "regions": {name: {"offset": span.start, "bytes": len(span)} for name, span in plan.regions.items()},
        "largest_live_set": plan.largest_live_set,
        "layers": [{"layer_start": layer.layer_start, "layer_end": layer.layer_end} for layer in plan.layers],
        "kernels": plan.kernels,
        "buffers": buffers,
    }


def table(title: str, *columns: str | Column) -> Table:
    return Table(*columns, title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)


def number_column(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def as_tables(plan: Plan) -> Iterator[Table]:
    """The global buffers, the first layer's, what fusion removed from it, and the arena's regions."""
    yield _buffers("Global buffers", [each for each in plan.buffers.values() if each.spec.layer is None])
    first = list(plan.layers[0].buffers.values())
    yield _buffers(f"Layer 0 of {len(plan.layers)}", first)

    absorbed: dict[str, list[str]] = {}
    for each in first:
        if each.absorbed_by and not each.alias_of:
            absorbed.setdefault(plan.buffers[each.absorbed_by].spec.short_name, []).append(each.spec.short_name)
    fused = table("Fused away in layer 0", "kernel", "buffers that take no bytes")
    for kernel, names in absorbed.items():
        fused.add_row(kernel, ", ".join(names))
    yield fused

    regions = table("Arena", "region", number_column("offset"), number_column("size"))
    for name, span in plan.regions.items():
        if span:
            regions.add_row(name, f"{span.start:,}", format_bytes(len(span)))
    regions.add_row("total", f"{plan.total_bytes:,}", format_bytes(plan.total_bytes), style="bold")
    yield regions


def _buffers(title: str, buffers: list[Placement]) -> Table:
    result = table(
        title, Column("name", no_wrap=True), "role", "type", *map(number_column, ("offset", "size", "kernels"))
    )
    for each in sorted((each for each in buffers if each.offset is not None), key=lambda each: each.offset or 0):
        if not each.alias_of or each.spec.role == "weight":
            result.add_row(
                each.spec.short_name,
                each.spec.role,
                f"{each.spec.dtype} {'x'.join(map(str, each.shape))}",
                f"{each.offset:,}",
                "shared" if each.alias_of else format_bytes(each.bytes),
                "" if each.first_use is None else f"{each.first_use}-{each.last_use}",
            )
    return result
