"""Groups nodes into kernels, from their patterns alone.

1. Products of one input share a kernel (QKV; gate and up).
2. An element-wise node or a scatter joins the kernel that makes its latest input, as an epilogue. It
   brings along any adapter's shallow product that it reads.
3. Row work whose only use is as the input of one kernel's products becomes its prologue.

A node that needs nothing from its segment, such as a dropout mask, runs just before its first reader's kernel, and
so never stands in the way of these rules.
"""

from dataclasses import dataclass, field
from itertools import groupby

from castiron.ir.graph import Graph, Node, Pattern, Readers
from castiron.ir.schedule import Kernel, Schedule

_ROW_WORK = (Pattern.ROW, Pattern.ELEMENTWISE)
_HOSTS = (Pattern.PRODUCT, Pattern.HEADWISE, *_ROW_WORK)
_GUESTS = (Pattern.ELEMENTWISE, Pattern.HEADWISE, Pattern.SCATTER)


@dataclass(eq=False)
class _Group:
    order: int
    cores: list[Node] = field(default_factory=list)
    epilogue: list[Node] = field(default_factory=list)
    prologue: list[Node] = field(default_factory=list)


def fuse(graph: Graph) -> Schedule:
    readers, kernels = graph.readers(), list[Kernel]()
    for _, members in groupby(graph.nodes, lambda node: node.segment):
        nodes = list(members)
        floating = _floating(graph, nodes)
        grouping = _Grouping(graph, readers)
        for node in (each for each in nodes if each.outputs[0] not in floating):
            grouping.add(node)
        for group in grouping.groups:
            kernel = Kernel.of(graph, readers, [*group.prologue, *group.cores, *group.epilogue])
            if host := _host_for_prologue(graph, readers, kernel, grouping.home):
                host.prologue = list(kernel.nodes)
            else:
                needed = [floating.pop(name) for name in kernel.reads if name in floating]
                kernels += [*(Kernel.of(graph, readers, [node]) for node in needed), kernel]
        kernels += [Kernel.of(graph, readers, [node]) for node in floating.values()]
    return Schedule(graph, kernels)


def _floating(graph: Graph, nodes: list[Node]) -> dict[str, Node]:
    changed = {graph.owner(name) for node in nodes for name in node.outputs}
    return {
        node.outputs[0]: node
        for node in nodes
        if node.op.pattern is Pattern.OPAQUE
        and len(node.outputs) == 1
        and changed.isdisjoint(map(graph.owner, node.inputs))
    }


class _Grouping:
    """Applies the first two rules to nodes in order."""

    def __init__(self, graph: Graph, readers: Readers) -> None:
        self._graph, self._readers = graph, readers
        self.groups: list[_Group] = []
        self.home: dict[str, _Group] = {}  # The group that writes each buffer.
        self._last_read: dict[str, int] = {}
        self._products: dict[object, _Group] = {}
        self._riders: dict[str, Node] = {}  # They wait to see where their reader goes.

    def add(self, node: Node) -> None:
        if node.op.rides_along(*self._graph.specs(node.inputs)) and len(self._readers[node.outputs[0]]) == 1:
            self._riders[node.outputs[0]] = node
            return
        host = self._host(node)
        for rider in [self._riders.pop(name) for name in node.inputs if name in self._riders]:
            if host and host.cores[0].op.pattern is Pattern.PRODUCT and self._earliest(rider) < host.order:
                self._join(host, host.cores, rider)
            else:
                self._place(rider)
        self._place(node)

    def _earliest(self, node: Node) -> int:
        """The last group that `node` must not precede."""
        after = [self.home[name].order for name in node.inputs if name in self.home]
        return max([-1, *after, *(self._last_read.get(node.inputs[index], -1) for index in node.op.updates)])

    def _host(self, node: Node) -> _Group | None:
        earliest = self._earliest(node)
        return (
            self.groups[earliest]
            if earliest >= 0 and _follows(self._graph, node, self.groups[earliest], self.home)
            else None
        )

    def _place(self, node: Node) -> None:
        # One kernel's products read their input in one packed form, which the op and the weights' type decide.
        is_product = node.op.pattern is Pattern.PRODUCT
        kin = (node.op, node.inputs[0], self._graph.buffers[node.inputs[1]].dtype) if is_product else None
        if (group := self._products.get(kin)) and group.order > self._earliest(node):
            self._join(group, group.cores, node)
        elif group := self._host(node):
            self._join(group, group.epilogue, node)
        else:
            self.groups.append(group := _Group(len(self.groups)))
            self._join(group, group.cores, node)
            if kin:
                self._products[kin] = group

    def _join(self, group: _Group, part: list[Node], node: Node) -> None:
        part.append(node)
        self.home.update(dict.fromkeys(node.outputs, group))
        self._last_read.update({name: max(group.order, self._last_read.get(name, -1)) for name in node.inputs})


def _follows(graph: Graph, node: Node, group: _Group, home: dict[str, _Group]) -> bool:
    """Whether `node` can run on each piece of the group's output as soon as that piece exists."""
    shapes = {graph.buffers[name].shape for name in node.inputs if home.get(name) is group}
    walked = node.inputs[0] if node.op.pattern is Pattern.SCATTER else node.outputs[0]
    host = group.cores[0]
    # Backward work that moved into the forward pass would hold its result all the while.
    fits = node.op.pattern in _GUESTS and host.op.pattern in _HOSTS and node.backward == host.backward
    return fits and shapes == {graph.buffers[walked].shape}


def _host_for_prologue(graph: Graph, readers: Readers, kernel: Kernel, home: dict[str, _Group]) -> _Group | None:
    row_work = all(node.op.pattern in _ROW_WORK and not node.op.updates for node in kernel.nodes)
    if not row_work or len(kernel.writes) != 1 or not graph.buffers[kernel.name].role.transient:
        return None
    users = readers[kernel.name]
    hosts = {home.get(user.outputs[0]) for user in users}
    welcome = all(user.op.takes_prologue and kernel.name not in user.inputs[1:] for user in users)
    host = hosts.pop() if welcome and len(hosts) == 1 else None
    return host if host and host.cores[0].inputs[0] == kernel.name else None
