"""From groups to kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Protocol

from axfuse.codegen.attention.bulk import gpu_attention
from axfuse.codegen.attention.bulk_gradient import gpu_attention_gradient
from axfuse.codegen.attention.cpu import CpuAttention
from axfuse.codegen.attention.cpu_gradient import CpuAttentionGradient
from axfuse.codegen.attention.row import RowAttention
from axfuse.codegen.contraction.bulk import tensor_contraction
from axfuse.codegen.contraction.cpu import CpuContraction
from axfuse.codegen.contraction.matrix import gpu_contraction
from axfuse.codegen.contraction.packed_cpu import CpuPacked
from axfuse.codegen.contraction.packed_gpu import gpu_packed
from axfuse.codegen.contraction.winograd import WinogradKernel
from axfuse.codegen.emit.kernel import GroupKernel, Writer, Zeros, render
from axfuse.codegen.loop.loop_kernel import LoopKernel
from axfuse.codegen.loop.running import RunningKernel
from axfuse.codegen.loop.scatter import ScatterKernel
from axfuse.codegen.loop.sorted_scatter import SortedScatterKernel
from axfuse.codegen.program import INT_REACH
from axfuse.codegen.signature import signature
from axfuse.codegen.sorting.choosing import LowestKernel, SuppressionKernel
from axfuse.codegen.sorting.kernels import SortingKernel
from axfuse.graph.errors import Error
from axfuse.graph.lengths import Size, greatest, least, typical
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.indexing import Scatter, is_sorted_scatter
from axfuse.graph.primitives.leaves import Leaf, Placeholder
from axfuse.graph.primitives.sorting import Lowest, MergeRuns
from axfuse.graph.primitives.suppression import Suppress
from axfuse.graph.tensor import Tensor
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import Attention, CpuAttentionTile, RowTile
from axfuse.passes.lowered.attention_gradient import AttentionGradient, CpuGradientTile
from axfuse.passes.lowered.packed import PackedProduct
from axfuse.passes.lowered.winograd import Winograd
from axfuse.passes.target import Target
from axfuse.passes.tiling.choice import CpuTile, GpuTile, TensorTile

_CONTRACTIONS: dict[type, Callable[..., Skeleton]] = {
    CpuTile: CpuContraction,
    GpuTile: gpu_contraction,
    TensorTile: tensor_contraction,
}


class Skeleton(Protocol):
    work_items: Size
    group_size: int

    def body(self) -> str: ...


class Bundle:
    """Independent groups in one launch, each on work-groups of its own."""

    def __init__(self, groups: Sequence[Group], writer: Writer) -> None:
        self.members: list[LoopKernel | ScatterKernel] = []
        self.writer, self.group_size = writer, 1
        self.work_items: Size = 0
        for group in groups:
            op, first = None if group.anchor is None else group.anchor.op, self.work_items // self.group_size
            self.members.append(
                ScatterKernel(group, writer, op, first) if isinstance(op, Scatter) else LoopKernel(group, writer, first)
            )
            self.work_items += self.members[-1].work_items
            self.group_size = self.members[-1].group_size

    @property
    def local_bytes(self) -> int:
        return sum(each.share.local_bytes for each in self.members if isinstance(each, LoopKernel))

    def declarations(self) -> list[str]:
        """Scatters all use the same local memory."""
        return list(dict.fromkeys(each.declare_shared() for each in self.members))

    def body(self) -> str:
        return render("loop/bundle", kernel=self, members=self.members)


class Generator:
    """Writes the kernels of one program. Equal layers are written once."""

    def __init__(self, target: Target, roots: Iterable[Tensor], prepared: Collection[Tensor]) -> None:
        self._target, self._roots, self._prepared = target, set(roots), prepared
        self._written: dict[Hashable, tuple[list[GroupKernel], list[Tensor]]] = {}

    def _has_offset(self, tensor: Tensor) -> bool:
        """Temporaries share buffers, and a CPU reads inputs where they lie. Needless offsets cost a GPU registers."""
        if isinstance(tensor.op, (Leaf, Zeros)):
            return isinstance(tensor.op, Placeholder) and self._target.has.host_arrays
        return tensor not in self._roots

    def kernels(self, groups: Sequence[Group]) -> list[GroupKernel]:
        described, tensors = signature(groups)
        key = described, *[(self._has_offset(x), x in self._prepared) for x in tensors]
        if written := self._written.get(key):
            kernels, originals = written
            return [_on_other_tensors(kernel, dict(zip(originals, tensors)), groups) for kernel in kernels]
        kernels = self._generate(groups)
        if all(len(kernel.groups) == len(groups) for kernel in kernels):
            self._written[key] = kernels, tensors
        return kernels

    def _generate(self, groups: Sequence[Group]) -> list[GroupKernel]:
        """One kernel for independent `groups`, or several if they need too much local memory together.

        Indices are 32 bits wide, unless writing the kernel shows that one of them may not fit.
        """
        for index_type in ("int", "long"):
            writer = Writer(self._target, index_type, self._has_offset, self._prepared)
            skeleton = _skeleton(groups[0], writer) if len(groups) == 1 else Bundle(groups, writer)
            if isinstance(skeleton, Bundle) and skeleton.local_bytes > self._target.local_bytes // 2:
                half = len(groups) // 2
                return self._generate(groups[:half]) + self._generate(groups[half:])
            body, work_items = skeleton.body(), skeleton.work_items
            if writer.assumed:
                body, work_items = _with_cautious_body(groups[0], writer, body, work_items)
            writer.reaches(work_items)
            if typical(writer.reach) < (INT_REACH if index_type == "int" else 2**62):
                return [writer.kernel(groups, body, work_items, skeleton.group_size)]
        raise Error(f"an index of the op made at {groups[0].nodes[-1].origin} does not fit 64 bits.")


def _on_other_tensors(kernel: GroupKernel, others: Mapping[Tensor, Tensor], groups: Sequence[Group]) -> GroupKernel:
    def moved(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple([others.get(tensor, tensor) for tensor in tensors])

    arguments, placed, lookups = moved(kernel.arguments), moved(kernel.placed), moved(kernel.lookups)
    outputs = frozenset(moved(kernel.outputs))
    return replace(kernel, arguments=arguments, placed=placed, lookups=lookups, outputs=outputs, groups=tuple(groups))


def _with_cautious_body(group: Group, writer: Writer, body: str, work_items: Size) -> tuple[str, Size]:
    """For the calls in which what `body` assumes does not hold."""
    writer.may_assume = False
    cautious = _skeleton(group, writer)
    holds = greatest(least(reduce(least, writer.assumed) + 1, 1), 0)
    either = f"if ({writer.size(holds)}) {{\n{body}\n}} else {{\n{cautious.body()}\n}}"
    return either, holds * work_items + (1 - holds) * cautious.work_items


def _skeleton(group: Group, writer: Writer) -> Skeleton:
    op = None if group.anchor is None else group.anchor.op
    if isinstance(op, Contract):
        skeleton: Skeleton = _CONTRACTIONS[type(op.tile)](group, writer, op.tile)
        return skeleton
    if isinstance(op, Attention):
        tile = op.tile
        if isinstance(tile, RowTile):
            return RowAttention(group, writer, tile)
        return (
            CpuAttention(group, writer, tile)
            if isinstance(tile, CpuAttentionTile)
            else gpu_attention(group, writer, tile)
        )
    if isinstance(op, PackedProduct):
        return (gpu_packed if writer.target.has.work_groups else CpuPacked)(group, writer, op)
    if isinstance(op, Winograd):
        return WinogradKernel(group, writer, op)
    if isinstance(op, AttentionGradient):
        if isinstance(op.tile, CpuGradientTile):
            return CpuAttentionGradient(group, writer, op.tile)
        return gpu_attention_gradient(group, writer, op.tile)
    if isinstance(op, Accumulate):
        return RunningKernel(group, writer, op)
    if isinstance(op, MergeRuns):
        return SortingKernel(group, writer, op)
    if isinstance(op, Lowest | Suppress):
        return (LowestKernel if isinstance(op, Lowest) else SuppressionKernel)(group, writer)
    if isinstance(op, Scatter):
        return (SortedScatterKernel if is_sorted_scatter(group.anchor) else ScatterKernel)(group, writer, op)
    return LoopKernel(group, writer)
