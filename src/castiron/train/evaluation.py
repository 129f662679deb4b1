"""The loss of a model as it would generate: frozen, and in the types that `load` would give it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from castiron.backends import Backend
from castiron.data import Dataset
from castiron.ir.buffers import Mode
from castiron.ir.graph import STEP
from castiron.models import blocks
from castiron.models.buffers import CONTEXT, TOKENS
from castiron.models.config import NO_DROPOUT
from castiron.runtime.blueprint import LoadOptions
from castiron.runtime.compile import compile
from castiron.runtime.files import ModelFiles
from castiron.runtime.program import Program
from castiron.runtime.weights import load_weights
from castiron.train.batches import Batches, Sample, loss_chunks, require_targets, total
from castiron.train.course import Progress


def evaluate(
    backend: Backend, files: ModelFiles, options: LoadOptions, dataset: Dataset, on_progress: Progress
) -> float:
    """The mean loss per predicted token."""

    def samples() -> Iterator[Sample]:
        for index in range(len(dataset)):
            on_progress(index, len(dataset))
            yield dataset[index]

    longest = int(dataset.lengths.max())
    files = files.fetched() if files.lacks_weights else files
    config, tokens = replace(files.config, dropout=NO_DROPOUT), max(longest, 2 * backend.traits.chunk_tokens)
    specs, stored = files.declare(config, Mode.TRAIN)
    specs, working = files.typed(specs, stored, options.weights)
    chunks = loss_chunks(tokens, config.vocab, backend.traits)
    graph = files.family.trace(config, specs, partial(blocks.loss, chunks=list(chunks)), working)
    program = Program(compile(graph, backend, {TOKENS: tokens, CONTEXT: longest, **chunks}, guard=options.guard))
    load_weights(program, config, stored)
    batches = Batches(program, config.vocab)
    loss, predicted = total(batches.losses(batches.check(samples()), STEP))
    return loss / require_targets(predicted)
