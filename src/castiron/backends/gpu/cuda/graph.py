"""A chain of launches that the GPU replays by itself."""

from functools import cached_property
from typing import Any

from castiron.backends.gpu.cuda.driver import Stream, check, cu

_add_edges = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)  # CUDA 13 dropped the suffix.


class Graph:
    """Built node by node. Capturing a stream would fail whenever another thread waited for the whole GPU."""

    def __init__(self, stream: Stream) -> None:
        stream.enter()
        self._stream, self._graph = stream, check(cu.cuGraphCreate(0))
        stream.release_with(self, cu.cuGraphDestroy, self._graph)
        self._last, self._after_kernel = None, False

    def add_kernel(self, settings: Any, overlapping: bool) -> None:
        self._append(check(cu.cuGraphAddKernelNode(self._graph, None, 0, settings)), overlapping and self._after_kernel)
        self._after_kernel = True

    def add_mark(self) -> Any:
        """An event that a replay records on its way."""
        event = check(cu.cuEventCreate(0))
        self._stream.release_with(self, cu.cuEventDestroy, event)
        self._append(check(cu.cuGraphAddEventRecordNode(self._graph, None, 0, event)), overlapping=False)
        self._after_kernel = False
        return event

    def _append(self, node: Any, overlapping: bool) -> None:
        edge = cu.CUgraphEdgeData()
        if overlapping:
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        if self._last is not None:
            check(_add_edges(self._graph, [self._last], [node], [edge], 1))
        self._last = node

    @cached_property
    def _instance(self) -> Any:
        instance = check(cu.cuGraphInstantiate(self._graph, 0))
        self._stream.release_with(self, cu.cuGraphExecDestroy, instance)
        return instance

    def replay(self) -> None:
        self._stream.enter()
        check(cu.cuGraphLaunch(self._instance, self._stream.handle))
