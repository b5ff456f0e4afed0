"""What a kernel is made of, for the dump, the profiler and the debugger."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from axfuse.codegen.emit.kernel import GroupKernel
from axfuse.graph.lengths import Size, value_of
from axfuse.graph.primitives.indexing import Gather
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, count
from axfuse.graph.walk import post_order, readers
from axfuse.passes.fusion.groups import Boundary
from axfuse.passes.fusion.storage import ALWAYS_STORED
from axfuse.passes.lowered.work import flops
from axfuse.passes.pipeline import operations
from axfuse.passes.rewrites.sparse_updates import ScatterInPlace


class KernelSummary:
    """`nodes` lead from a kernel's `inputs` to its `outputs`, in order, and `operations` are those that compute.

    They also rest on the `unread`, of which the kernel needs no element, such as the other parts of a join.
    """

    def __init__(self, kernel: GroupKernel, lengths: Mapping[Any, int] | None = None) -> None:
        self._value = partial(value_of, values=lengths or {})
        arguments = set(kernel.arguments)  # a template may add some of its own, which are not in the graph
        self.outputs = [tensor for group in kernel.groups for tensor in group.outputs if tensor in arguments]
        own = {*kernel.outputs, *(node for group in kernel.groups for node in group.nodes)}

        def is_outside(x: Tensor) -> bool:
            return x not in own and isinstance(x.op, ALWAYS_STORED) and not x.op.transparent

        def sources(node: Tensor) -> list[Tensor]:
            return [x for x in node.inputs if not is_outside(x)]

        self.nodes = post_order(self.outputs, sources, known=arguments - kernel.outputs)
        read = {source for node in self.nodes for source in node.inputs} - set(self.nodes)
        self.inputs = [tensor for tensor in kernel.arguments if tensor in read]
        self.unread = read - arguments
        self.operations = operations(self.nodes)
        self._groups = kernel.groups

    @property
    def boundaries(self) -> list[Boundary]:
        """Why each input that another kernel makes is read from memory."""
        computed, read = set(self.nodes), set(self.inputs)
        found = (boundary for group in self._groups for boundary in group.boundaries)
        return [boundary for boundary in found if boundary.reader in computed and boundary.operand in read]

    @property
    def labels(self) -> list[str]:
        return [node.op.label for node in self.operations] or ["copy"]

    @property
    def lines(self) -> list[str]:
        """The lines of the user's program that the kernel stands for."""
        return list(dict.fromkeys(str(node.origin) for node in self.operations or self.outputs))

    @property
    def flops(self) -> int:
        return self._value(sum(map(flops, self.operations)))

    @property
    def bytes_moved(self) -> int:
        """The least traffic: each output once, and each input once, or the part that slices and lookups take."""
        read_by = readers(self.nodes)
        total = self._value(sum(_touched(x) * x.dtype.itemsize for x in self.outputs))
        for x in self.inputs:
            taken = sum(count(reader if isinstance(reader.op, View | Gather) else x) for reader in read_by[x])
            total += min(self._value(taken), self._value(count(x))) * x.dtype.itemsize
        return total


def _touched(output: Tensor) -> Size:
    return 2 * count(output.inputs[2]) if isinstance(output.op, ScatterInPlace) else count(output)
