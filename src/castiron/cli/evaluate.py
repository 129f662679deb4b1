"""`castiron eval`"""

import math
import sys
from typing import Any

from click import argument, command

from castiron.cli.options import model_options, too_long_option
from castiron.cli.progress import progress_bar
from castiron.cli.train import note_dropped
from castiron.runtime.blueprint import LoadOptions
from castiron.runtime.devices import open_backend
from castiron.runtime.files import ModelFiles


@command("eval")
@model_options
@argument("data")
@too_long_option
def evaluate(source: str, data: str, too_long: str = "error", **given: Any) -> None:
    """Print the loss and perplexity on DATA, over the tokens that training would predict."""
    from castiron.train import course, evaluation  # Imported here, so that `run` starts sooner.

    options = LoadOptions(**given)
    backend, files = open_backend(options.device, options.threads), ModelFiles.open(source, options.adapter)
    with progress_bar("Reading the data") as progress:
        dataset = course.read_data(files, data, options.context, too_long, progress)
    note_dropped(dataset)
    with progress_bar("Evaluating") as progress:
        loss = evaluation.evaluate(backend, files, options, dataset, progress)
    print(f"[{backend.description}]", file=sys.stderr)
    print(f"loss {loss:.4f}\nperplexity {math.exp(min(loss, 700)):.4f}")
