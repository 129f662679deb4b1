"""Groups nodes into kernels, from their patterns alone.

1. Products of one input share a kernel (QKV; gate and up).
2. An element-wise node or a scatter joins the kernel that makes its latest input, as an epilogue.
3. Row work whose only use is as the input of one kernel's products becomes its prologue.
"""

from dataclasses import dataclass

from castiron.ir.graph import Graph, Node, Pattern
from castiron.ir.schedule import Kernel, Schedule

_ROW_WORK = (Pattern.ROW, Pattern.ELEMENTWISE)


@dataclass(eq=False)
class _Group:
    order: int
    cores: list[Node]
    epilogue: list[Node]

    @property
    def pattern(self) -> Pattern:
        return self.cores[0].op.pattern


def fuse(graph: Graph) -> Schedule:
    readers = graph.readers()
    groups, home = _group(graph)
    prologues: dict[_Group, list[Node]] = {}
    kernels = []
    for group in groups:
        kernel = _kernel(graph, readers, [*prologues.get(group, ()), *group.cores, *group.epilogue])
        if group.pattern in _ROW_WORK and len(kernel.writes) == 1 and graph.buffers[kernel.name].role.transient:
            users = readers[kernel.name]
            products = all(user.op.pattern is Pattern.PRODUCT and user.inputs[1] != kernel.name for user in users)
            if products and len(homes := {home[user.outputs[0]] for user in users}) == 1:
                prologues[homes.pop()] = list(kernel.nodes)
                continue
        kernels.append(kernel)
    return Schedule(graph, kernels)


def _group(graph: Graph) -> tuple[list[_Group], dict[str, _Group]]:
    """Apply the first two rules. Also gives the group that writes each buffer."""
    groups: list[_Group] = []
    home: dict[str, _Group] = {}
    last_read: dict[str, int] = {}
    products: dict[object, _Group] = {}
    for node in graph.nodes:
        earliest = max((home[name].order for name in node.inputs if name in home), default=-1)
        if node.op.updates is not None:
            earliest = max(earliest, last_read.get(node.inputs[node.op.updates], -1))
        # One kernel's products read their input in one packed form, which the op and the weights' type decide.
        is_product = node.op.pattern is Pattern.PRODUCT
        kin = (node.op, node.inputs[0], graph.buffers[node.inputs[1]].dtype) if is_product else None
        if kin in products and products[kin].order > earliest:
            group = products[kin]
            group.cores.append(node)
        elif earliest >= 0 and _follows(graph, node, groups[earliest], home):
            group = groups[earliest]
            group.epilogue.append(node)
        else:
            group = _Group(len(groups), [node], [])
            groups.append(group)
            if kin:
                products[kin] = group
        home.update(dict.fromkeys(node.outputs, group))
        last_read.update({name: max(group.order, last_read.get(name, -1)) for name in node.inputs})
    return groups, home


def _follows(graph: Graph, node: Node, group: _Group, home: dict[str, _Group]) -> bool:
    """Whether `node` can run on each piece of the group's output as soon as that piece exists."""
    if node.op.pattern not in (Pattern.ELEMENTWISE, Pattern.SCATTER):
        return False
    from_group = [name for name in node.inputs if home.get(name) is group]
    in_step = all(graph.buffers[name].shape == graph.buffers[node.inputs[0]].shape for name in from_group)
    return bool(from_group) and in_step and group.pattern in (Pattern.PRODUCT, *_ROW_WORK)


def _kernel(graph: Graph, readers: dict[str, list[Node]], nodes: list[Node]) -> Kernel:
    made = dict.fromkeys(name for node in nodes for name in node.outputs)
    reads = dict.fromkeys(name for node in nodes for name in node.inputs if name not in made)
    writes = [
        name
        for name in made
        if not graph.buffers[name].role.transient or any(user.outputs[0] not in made for user in readers[name])
    ]
    return Kernel(tuple(nodes), tuple(reads), tuple(writes))
