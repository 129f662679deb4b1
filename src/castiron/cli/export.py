"""`castiron export`"""

from typing import Any

import click
from click import argument, option

from castiron.cli.options import only_given, refuse_rest
from castiron.errors import user_path
from castiron.machine import format_bytes

_FOR_BOTH = ("weights", "adapter", "overwrite")


@click.command()
@argument("source", metavar="MODEL")
@option("--format", "kind", type=click.Choice(["gguf", "c"]), required=True)
@option("--out", required=True, metavar="PATH", help="A file for gguf, and a folder for c.")
@option("--weights", help="f32, bf16, f16, q8_0 or q4_0. Default: as stored, and f16 where gguf merges an adapter.")
@option("--adapter", help="A PEFT LoRA adapter's folder or id.")
@option("--overwrite", is_flag=True, help="Replace files that exist.")
@option("--isa", help="c: the instruction set, such as avx2. Default: this CPU's best.")
@option("--prefix", help="c: starts every name, so that several exports can link together. Default: castiron.")
@option("--context", type=int, help="c: the most tokens in a text or a sample.")
@option("--chunk-tokens", type=int, help="c: the most tokens in one step of generation. Default: 512.")
@option("--random-weights", is_flag=True, help="c: needs only a config.")
@option("--train", is_flag=True, help="c: add training by SGD, which the options below are for.")
@option("--precision", help="bf16 (the default), which keeps f32 master weights, or f32.")
@option("--clip", type=float, help="The limit on the gradient's norm. Default: 1; 0 is off.")
@option("--momentum", type=float, help="Default: 0.")
@option("--weight-decay", type=float, help="Default: 0.")
@option("--dropout", type=float, help="Sets every rate. Default: the config's.")
@option("--seed", type=int, help="Of dropout. Default: 0.")
@option(
    "--memory", metavar="SIZE", help="The budget for training, such as 6G. Default: three quarters of this machine's."
)
@option("--recompute/--no-recompute", help="Default: only if the budget needs it.")
@only_given
def export(source: str, kind: str, out: str, **given: Any) -> None:
    """Write MODEL as a GGUF file for llama.cpp, or as a library for C programs."""
    from rich.console import Console
    from rich.progress import Progress

    from castiron.export import export_c, export_gguf

    console, path = Console(stderr=True), user_path(out)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Writing", total=None)
        if kind == "c":
            given.update({"clip": None} if given.get("clip") == 0 else {})
            context = export_c(source, out, **given)
        else:
            refuse_rest({name: None for name in given if name not in _FOR_BOTH}, "is for --format c")
            context = export_gguf(
                source, out, **given, on_progress=lambda done, total: bar.update(task, completed=done, total=total)
            )
    size = format_bytes((path / "weights.bin" if kind == "c" else path).stat().st_size)
    click.echo(f"Wrote {out}: {size}, with a context of {context:,} tokens.", err=True)
