"""`castiron export`"""

from pathlib import Path

import click
from click import argument, option

from castiron.machine import format_bytes


@click.command()
@argument("source", metavar="MODEL")
@option("--format", "_", type=click.Choice(["gguf"]), required=True, expose_value=False)
@option("--out", required=True, metavar="FILE")
@option("--weights", help="f32, bf16, f16, q8_0 or q4_0. Default: as stored, and f16 where an adapter is merged.")
@option("--adapter", help="A PEFT LoRA adapter's folder or id.")
@option("--overwrite", is_flag=True, help="Replace a file that exists.")
def export(source: str, out: str, weights: str | None, adapter: str | None, overwrite: bool) -> None:
    """Write MODEL, with any adapter merged, as a file that llama.cpp runs."""
    from rich.console import Console
    from rich.progress import Progress

    from castiron.export import export_gguf

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Writing", total=None)
        context = export_gguf(
            source, out, weights, adapter, overwrite, lambda done, total: bar.update(task, completed=done, total=total)
        )
    size = format_bytes(Path(out).expanduser().stat().st_size)
    click.echo(f"Wrote {out}: {size}, with a context of {context:,} tokens.", err=True)
