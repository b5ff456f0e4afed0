"""From groups to kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from axfuse.codegen.attention.cpu import CpuAttention
from axfuse.codegen.attention.gpu import GpuAttention
from axfuse.codegen.contraction.cpu import CpuContraction
from axfuse.codegen.contraction.gpu import GpuContraction
from axfuse.codegen.contraction.tensor import TensorContraction
from axfuse.codegen.emit.kernel import Kernel, Writer, render
from axfuse.codegen.library import Library, Storage
from axfuse.codegen.loop.loop_kernel import LoopKernel
from axfuse.codegen.loop.scatter import ScatterKernel
from axfuse.codegen.signature import signature
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.indexing import Scatter
from axfuse.graph.primitives.leaves import Leaf, Placeholder
from axfuse.graph.tensor import Tensor
from axfuse.passes.context import Target
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import Attention, CpuAttentionTile
from axfuse.passes.tiling.choice import CpuTile, GpuTile, TensorTile

_INT_REACH = 2**31 - 2**20  # loops and work-groups overshoot their ranges a little
_CONTRACTIONS = {CpuTile: CpuContraction, GpuTile: GpuContraction, TensorTile: TensorContraction}


class Skeleton(Protocol):
    work_items: int
    group_size: int

    def body(self) -> str: ...


class Bundle:
    """Independent groups in one launch, each on work-groups of its own."""

    def __init__(self, groups: Sequence[Group], writer: Writer) -> None:
        self.members: list[LoopKernel] = []
        self.work_items, self.group_size = 0, 1
        for group in groups:
            self.members.append(LoopKernel(group, writer, first_group=self.work_items // self.group_size))
            self.work_items += self.members[-1].work_items
            self.group_size = self.members[-1].group_size

    def body(self) -> str:
        return render("loop/bundle", members=self.members)


class Generator:
    """Writes the kernels of one plan."""

    def __init__(self, target: Target, roots: Iterable[Tensor], storage: Storage) -> None:
        self._target, self._roots = target, set(roots)
        self._library = Library(target, storage)

    def _has_offset(self, tensor: Tensor) -> bool:
        """Temporaries share buffers, and a CPU reads inputs where they lie. Needless offsets cost a GPU registers."""
        if isinstance(tensor.op, Leaf):
            return isinstance(tensor.op, Placeholder) and not self._target.gpu
        return tensor not in self._roots

    def kernels(self, groups: Sequence[Group]) -> list[Kernel]:
        key, tensors = signature(groups, self._has_offset)
        if kernel := self._library.find(key, tensors, groups):
            return [kernel]
        kernels = generate(groups, self._target, self._has_offset)
        if len(kernels) == 1:
            self._library.add(key, tensors, kernels[0])
        return kernels


def generate(groups: Sequence[Group], target: Target, has_offset: Callable[[Tensor], bool]) -> list[Kernel]:
    """One kernel for independent `groups`, or several if they need too much local memory together.

    Indices are 32 bits wide, unless writing the kernel shows that one of them may not fit.
    """
    for index_type in ("int", "long"):
        writer = Writer(target, index_type, has_offset)
        skeleton = _skeleton(groups[0], writer) if len(groups) == 1 else Bundle(groups, writer)
        if (
            isinstance(skeleton, Bundle)
            and sum(each.local_bytes for each in skeleton.members) > target.local_bytes // 2
        ):
            half = len(groups) // 2
            return generate(groups[:half], target, has_offset) + generate(groups[half:], target, has_offset)
        body = skeleton.body()
        if max(writer.largest_index, skeleton.work_items) < _INT_REACH:
            break
    return [writer.kernel(groups, body, skeleton.work_items, skeleton.group_size)]


def _skeleton(group: Group, writer: Writer) -> Skeleton:
    op = None if group.anchor is None else group.anchor.op
    if isinstance(op, Contract):
        skeleton: Skeleton = _CONTRACTIONS[type(op.tile)](group, writer, op.tile)
        return skeleton
    if isinstance(op, Attention):
        tile = op.tile
        return (
            CpuAttention(group, writer, tile)
            if isinstance(tile, CpuAttentionTile)
            else GpuAttention(group, writer, tile)
        )
    return ScatterKernel(group, writer, op) if isinstance(op, Scatter) else LoopKernel(group, writer)
