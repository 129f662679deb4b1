"""The arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

Source = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face id or a model's folder.")]
Device = Annotated[str, Option(help="auto, cpu, or reference for the slow NumPy back end.")]
Weights = Annotated[str | None, Option(help="Convert the weights while loading: f32, bf16, f16 or q8_0.")]
Context = Annotated[int | None, Option(help="The most tokens in one sequence. Default: the model's, up to 8,192.")]
Threads = Annotated[int | None, Option(help="Default: one for each physical core that may be used.")]
