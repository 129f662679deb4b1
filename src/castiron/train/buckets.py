"""Sums the ranks' gradients where they lie in the arena, while backward goes on."""

from typing import NamedTuple

import numpy as np

from castiron.ir.buffers import Role
from castiron.ir.dims import Sizes
from castiron.ir.graph import STEP
from castiron.runtime.compile import Compiled
from castiron.runtime.program import Program
from castiron.train.ranks import Ranks

BUCKET_BYTES = 24 << 20


class Bucket(NamedTuple):
    span: range
    ready: int  # No kernel from this one on writes to it, or to an earlier bucket.


def buckets(compiled: Compiled) -> list[Bucket]:
    """From the region's end down, as backward fills it. Spans do not depend on a rank's micro-batches."""
    graph, plan, step = compiled.schedule.graph, compiled.plan, compiled.schedule.segments()[STEP]
    finished = {graph.owner(name): index + 1 for index in step for name in compiled.schedule.kernels[index].writes}
    starts = {each.offset or 0: graph.owner(each.name) for each in plan.buffers.values() if each.spec.role is Role.GRAD}
    found, region, ready = list[Bucket](), plan.regions["gradients"], step.start
    for start in sorted(starts, reverse=True):
        ready, end = max(ready, finished.get(starts[start], 0)), found[-1].span.start if found else region.stop
        if end - start >= BUCKET_BYTES or start == region.start:
            found.append(Bucket(range(start, end), ready))
    return found


class GradientSum:
    def __init__(self, program: Program, ranks: Ranks) -> None:
        self._program, self._ranks, self._buckets = program, ranks, buckets(program.compiled)
        self._step = program.compiled.schedule.segments()[STEP]

    def __call__(self, sizes: Sizes | None) -> None:
        """Run a step's last micro-batch, or none if this rank has no samples, and leave the sums."""
        done, waits = self._step.start, []
        for span, ready in self._buckets:
            if sizes is not None:
                self._program.run_kernels(sizes, range(done, done := ready))
            waits.append(self._ranks.start_sum(self._program.arena.read(span).view(np.float32)))
        if sizes is not None:
            self._program.run_kernels(sizes, range(done, self._step.stop))
        for wait in waits:
            wait()
