"""`castiron check`"""

from typing import Any

import numpy as np
from click import command, option

from castiron.cli.options import model_options, take
from castiron.errors import CastironError
from castiron.generate.model import Model
from castiron.generate.prompts import Prompter
from castiron.runtime.blueprint import Blueprint, LoadOptions
from castiron.runtime.weights import weight_sources

_TOKENS = 75  # More than a page of the cache, and no multiple of a tile.
_TEXT = "The harbour wall was built twice. A gale broke the first in 1871, so the second turns the current out to sea. "


@command()
@model_options
@option("--prompt", help="The text to run, as it is. Default: 75 tokens of English.")
@option("--random-weights", is_flag=True, help="Needs only a config.")
def check(source: str, prompt: str | None = None, **given: Any) -> None:
    """Compare every buffer of a forward pass with the NumPy reference, and name the first that diverges."""
    from castiron.report.check import Check

    blueprint = Blueprint.read(source, LoadOptions(**take(LoadOptions, given))).fetched()
    prompter = Prompter(blueprint)
    usual = prompter.text.encode(_TEXT * 4) if prompter.tokenizer else np.arange(_TOKENS) * 37 % prompter.vocab
    ids = prompter.encode(usual[: min(_TOKENS, prompter.context)] if prompt is None else prompt)
    model = Model(blueprint, prompter)
    findings = []
    for finding in Check(model, weight_sources(model.program, model.config, blueprint.stored), ids).findings():
        if finding.diverges:
            raise CastironError(
                f"On {model.device}, the first buffer that diverges is {finding.buffer}, from {finding.operation}. "
                f"In row {finding.row} its relative error is {finding.error:.2g}, over {finding.tolerance:g}."
            )
        findings.append(finding)
    worst = max(findings, key=lambda each: each.error / each.tolerance)
    count = len({each.buffer for each in findings})
    print(
        f"On {model.device}, all {count:,} buffers agree with the reference over {len(ids):,} tokens. "
        f"Nearest to its limit is {worst.buffer}, with a relative error of {worst.error:.2g} of {worst.tolerance:g}."
    )
