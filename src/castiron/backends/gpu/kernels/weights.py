"""Element-wise work on many whole buffers of any sizes, in one launch that finds them in a table."""

from collections.abc import Iterator
from itertools import accumulate
from math import prod

from castiron.backends.gpu.frame import TABLE, Frame, Launch, Tasks, masked_load, number
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.maths import ELEMENTS, evaluate, narrow, widen
from castiron.backends.gpu.source import Value, Variable, argument, ceil_div, loop, power_of_two, tl, when
from castiron.ir.dims import Sizes, concrete
from castiron.ir.graph import Node
from castiron.primitives import SCALAR, AddSquares, Map

_BLOCK, _SQUARES_BLOCK = 2048, 16384


class WeightsKernel(Skeleton):
    """A row of the table holds a buffer's first task, its count of values, and its node's inputs and outputs."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self._squares = isinstance(self.node.op, AddSquares)
        self._block = _SQUARES_BLOCK if self._squares else _BLOCK
        kinds: dict[object, list[Node]] = {}
        for node in frame.kernel.nodes:
            forms = [frame.forms[name] for name in self._operands(node)]
            kinds.setdefault((node.op, *((form.dtype, form.shape == SCALAR) for form in forms)), []).append(node)
        self._launches = list(map(self._launch, kinds.values()))
        if self._squares:
            (partials,) = self._launches[0].tasks
            self._partials = frame.reserve("partials", (partials,))
            self._launches.append(Launch.of(self._total, tasks=1, numbers=(partials,), warps=8))

    def _operands(self, node: Node) -> tuple[str, ...]:
        return node.inputs[1:] if self._squares else node.inputs + node.outputs

    def _launch(self, nodes: list[Node]) -> Launch:
        counts = [prod(concrete(self.frame.forms[self._operands(node)[-1]].shape, {})) for node in nodes]
        *firsts, tasks = accumulate((ceil_div(count, self._block) for count in counts), initial=0)
        rows = tuple(
            (first, count, *self._operands(node)) for first, count, node in zip(firsts, counts, nodes, strict=True)
        )
        return Launch.of(self._apply, nodes[0], len(nodes), tasks=tasks, warps=8)._replace(table=rows)

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        return iter(self._launches)

    def _apply(self, tasks: Tasks, node: Node, buffers: int) -> None:
        table, names = argument(TABLE, "*i64"), self._operands(node)
        for task in tasks():
            rows = tl.arange(0, power_of_two(buffers))
            begun = tl.load(table + rows * (2 + len(names)), rows < buffers, other=2**40) <= task
            row = table + (tl.sum(begun.to(tl.int32), 0) - 1) * (2 + len(names))
            first = (task - tl.load(row)) * self._block
            count, offsets = tl.load(row + 1), first + tl.arange(0, self._block)
            starts = [
                tl.multiple_of(tl.load(row + index).to(tl.pointer_type(ELEMENTS[self.frame.forms[name].dtype])), 16)
                for index, name in enumerate(names, 2)
            ]
            with when(first + self._block <= count):  # Without a mask, accesses can be wide.
                self._block_of(node, task, starts, offsets, None)
            with when(first + self._block > count):
                self._block_of(node, task, starts, offsets, offsets < count)

    def _block_of(self, node: Node, task: Value, starts: list[Value], offsets: Value, inside: Value | None) -> None:
        frame, names = self.frame, self._operands(node)
        inputs = [
            tl.load(start)
            if form.shape == SCALAR and not self._squares
            else widen(frame.target, masked_load(start + offsets, inside), form.dtype)
            for start, form in zip(starts, map(frame.forms.__getitem__, names[: len(node.inputs)]), strict=False)
        ]
        if self._squares:
            tl.store(frame[self._partials] + task, tl.sum(inputs[0] * inputs[0], 0))
            return
        results = evaluate(node.op.formula, *inputs) if isinstance(node.op, Map) else inputs
        for start, name, result in zip(starts[len(inputs) :], node.outputs, results, strict=True):
            tl.store(start + offsets, narrow(frame.target, result, frame.forms[name].dtype), mask=inside)

    def _total(self, tasks: Tasks) -> None:
        frame, sums = self.frame, Variable(tl.zeros([_BLOCK], tl.float32))
        for first in loop(0, number(0), _BLOCK):
            offsets = first + tl.arange(0, _BLOCK)
            sums.value += masked_load(frame[self._partials] + offsets, offsets < number(0))
        total = frame[self.node.inputs[0]]
        tl.store(total, tl.load(total) + tl.sum(sums.value, 0))
