"""Regroups kernels for a device that has far more arithmetic than bandwidth, and pays for every launch.

1. Work on whole weights (rounding, clearing, measuring and updating them) becomes one kernel of each kind.
2. A layer's weight gradients become one kernel, at the end of that layer's backward pass.
3. Row work joins the nearby kernel with which it shares the most buffers, and a product joins the one that it is
   added to. Sums down the columns count as row work.
"""

from collections.abc import Iterator
from itertools import groupby

from castiron.ir.buffers import Role
from castiron.ir.dims import Shape
from castiron.ir.dtypes import BF16
from castiron.ir.graph import Node, Pattern
from castiron.ir.schedule import Kernel, Schedule
from castiron.primitives import (
    ADD,
    AddRows,
    AddSquares,
    CrossEntropy,
    CrossEntropyGradient,
    Map,
    Matmul,
    Pack,
    Rope,
    SelfAttentionGradient,
)

_REACH = 24  # Kernels. Moving one further would hold its buffers for long.
_ROW_WORK = (Pattern.ELEMENTWISE, Pattern.HEADWISE, Pattern.ROW)


def regroup(schedule: Schedule) -> Schedule:
    groups, kernels = _Regrouping(schedule), list[Kernel]()
    for span in schedule.segments().values():
        batched = groups.batch_weights(schedule.kernels[span.start : span.stop])
        kernels += groups.join_neighbours(groups.postpone_gradients(batched))
    return Schedule(schedule.graph, kernels)


def _products(kernel: Kernel) -> list[Node]:
    return [node for node in kernel.nodes if isinstance(node.op, Matmul)]


def _can_share_tiles(nodes: tuple[Node, ...]) -> bool:
    """A product reads whole operands, and its tiles are not whole rows. A sum is whole only after the last tile."""
    if not all(node.op.pattern in _ROW_WORK or isinstance(node.op, AddRows | Pack | Matmul) for node in nodes):
        return False
    factors = {name for node in nodes if isinstance(node.op, Matmul) for name in node.inputs}
    totals = {node.outputs[0] for node in nodes if isinstance(node.op, AddRows)}
    inner = {name for node in nodes for name in node.inputs} & {name for node in nodes for name in node.outputs}
    normalizes = any(node.op.pattern is Pattern.ROW for node in nodes)
    return inner.isdisjoint(factors | totals) and not (factors and normalizes)


class _Regrouping:
    def __init__(self, schedule: Schedule) -> None:
        self._graph, self._specs, self._readers = schedule.graph, schedule.graph.buffers, schedule.graph.readers()

    def _joined(self, *kernels: Kernel) -> Kernel:
        return self._kernel([node for kernel in kernels for node in kernel.nodes])

    def _kernel(self, nodes: list[Node]) -> Kernel:
        return Kernel.of(self._graph, self._readers, nodes)

    def batch_weights(self, kernels: list[Kernel]) -> list[Kernel]:
        def kind(kernel: Kernel) -> type | None:
            op, first = kernel.nodes[0].op, self._specs[kernel.nodes[0].inputs[0]]
            rounds = op == Pack(BF16, False) and first.dtype.item.itemsize > 2
            whole = rounds or isinstance(op, AddSquares) or (isinstance(op, Map) and op.in_place)
            lasting = isinstance(op, AddSquares) or not first.role.transient
            fixed = all(isinstance(extent, int) for extent in first.shape)
            return type(op) if len(kernel.nodes) == 1 and whole and lasting and fixed else None

        def hoisted(kernel: Kernel) -> bool:
            return kind(kernel) is Pack

        batched: list[Kernel] = []
        for key, run in groupby(sorted(kernels, key=lambda kernel: not hoisted(kernel)), kind):
            members = list(run)
            batched += [self._joined(*members)] if key else members
        return batched

    def postpone_gradients(self, kernels: list[Kernel]) -> list[Kernel]:
        def layer(kernel: Kernel) -> int | None:
            return self._specs[kernel.nodes[0].outputs[0]].layer if kernel.nodes[0].backward else None

        def is_leaf(kernel: Kernel) -> bool:
            read = (user.segment == kernel.nodes[0].segment for name in kernel.writes for user in self._readers[name])
            gradients = all(self._specs[name].role is Role.GRAD for name in kernel.writes)
            return bool(_products(kernel)) and layer(kernel) is not None and gradients and not any(read)

        lasts = {layer(kernel): index for index, kernel in enumerate(kernels)}
        waiting: dict[int | None, list[Kernel]] = {}
        result: list[Kernel] = []
        for index, kernel in enumerate(kernels):
            (waiting.setdefault(layer(kernel), []) if is_leaf(kernel) else result).append(kernel)
            if lasts[layer(kernel)] == index and layer(kernel) in waiting:
                result.append(self._joined(*waiting.pop(layer(kernel))))
        return result

    def join_neighbours(self, kernels: list[Kernel]) -> list[Kernel]:
        kernels, index = [part for kernel in kernels for part in self._peeled(kernel)], 0
        while index < len(kernels):
            offers = [
                (self._saving(kernels[index], kernels[other]), not _products(kernels[other]), other)
                for other in self._reach(kernels, index)
            ]
            shared, _, host = max(offers, default=(0, False, 0))  # An epilogue holds its product up, so it loses ties.
            if shared:
                kernels[host] = self._joined(kernels[min(host, index)], kernels[max(host, index)])
                del kernels[index]
            else:
                index += 1
        return kernels

    def _peeled(self, kernel: Kernel) -> Iterator[Kernel]:
        """A product's last step may be cheaper to do again where its input is read anyway, or is the narrower."""
        *rest, last = kernel.nodes
        for_norms = all(user.op.pattern is Pattern.ROW for user in self._readers[last.outputs[0]])
        inputs = self._graph.specs(last.inputs)
        stored = all(each.name in kernel.writes or each.dtype == BF16 or len(each.shape) == 1 for each in inputs)
        if _products(kernel) and last.backward and isinstance(last.op, Map) and for_norms and stored:
            yield from (self._kernel(rest), self._kernel([last]))
        else:
            yield kernel

    def _reach(self, kernels: list[Kernel], index: int) -> Iterator[int]:
        """The kernels that this one can move to without passing any that it must stay before or after."""
        reads, writes = (set(map(self._graph.owner, names)) for names in (kernels[index].reads, kernels[index].writes))
        for others in (range(index + 1, len(kernels)), range(index - 1, -1, -1)):
            for other in others[:_REACH]:
                yield other
                owners = [set(map(self._graph.owner, each)) for each in (kernels[other].reads, kernels[other].writes)]
                if writes & owners[0] or (reads | writes) & owners[1]:
                    break

    def _shapes(self, kernel: Kernel) -> set[Shape]:
        walked = (node.inputs[1:] if isinstance(node.op, AddRows) else node.outputs for node in kernel.nodes)
        return {max((self._specs[name].shape for name in names), key=len) for names in walked}

    def _saving(self, guest: Kernel, host: Kernel) -> int:
        """How many matrices the two would no longer both touch, if they can be one kernel."""
        first, core = guest.nodes[0], host.nodes[0]
        if isinstance(core.op, CrossEntropy):
            return isinstance(first.op, CrossEntropyGradient) and first.inputs[0] == core.inputs[0]
        if isinstance(core.op, SelfAttentionGradient):  # Its tiles are heads, so they must need no padding.
            fills = core.op.forward.head_dim >= 16 and core.op.forward.head_dim.bit_count() == 1
            alone = len(guest.nodes) == 1 and isinstance(first.op, Rope | AddRows) and len(first.inputs) == 2
            return fills and alone and not set(first.inputs).isdisjoint(host.writes)
        nodes, shapes = guest.nodes + host.nodes, self._shapes(guest) | self._shapes(host)
        if len(shapes) > 1 or first.backward != core.backward or not _can_share_tiles(nodes):
            return 0
        if _products(guest):
            users = [user for name in guest.writes for user in self._readers[name]]
            return bool(_products(host)) and len(users) == 1 and users[0] in host.nodes and users[0].op == ADD
        shared = set(guest.operands) & set(host.operands) - {name for node in _products(host) for name in node.inputs}
        return sum(spec.shape in shapes and len(spec.shape) == 2 for spec in self._graph.specs(shared))
