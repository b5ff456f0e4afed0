"""A contraction's loops, classed by the tensors that use them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from axfuse.graph.dtypes import DType
from axfuse.graph.index import Index, counters
from axfuse.graph.lengths import Size, product, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.tensor import Tensor, sizes
from axfuse.passes.analysis.access import Access, Forms, access

Extents = tuple[int, int, int, int]  # batch, M, N, K
Loops = tuple[int, ...]
_Classed = tuple[tuple[Size, ...], Forms, tuple[int, ...], Loops, Loops, Loops, Loops]


class LoopNest:
    """`batch` loops are in both operands and the result, `rows` in the left alone, `columns` in the right alone."""

    def __init__(self, node: Tensor) -> None:
        assert isinstance(node.op, Contract)
        self.node, self.op = node, node.op
        self.rank = len(node.axes) - (self.op.parts > 1)
        classed = _classed(self.op.left, self.op.right, sizes(node.inputs[0]) + sizes(node.inputs[1]), self.rank)
        self.lengths, self.loops, self._typical, self.batch, self.rows, self.columns, self.summed = classed
        self._operands: dict[int, Access] = {}

    def size(self, loops: Iterable[int]) -> int:
        """Their typical steps together."""
        return math.prod(map(self._typical.__getitem__, loops))

    def extent(self, loops: Iterable[int]) -> Size:
        return product(self.lengths[loop] for loop in loops)

    @property
    def work(self) -> int:
        """The typical number of multiply-adds."""
        return math.prod(self._typical)

    def at(self, loops: Iterable[int]) -> tuple[Index, ...]:
        return tuple(map(self.loops.__getitem__, loops))

    def operand(self, position: int) -> Access:
        """An operand's access, as forms over `loops`."""
        if position not in self._operands:
            loops = self.at((self.op.left, self.op.right)[position])
            self._operands[position] = access(self.node.inputs[position], loops)
        return self._operands[position]

    def with_bias(self, product: Tensor) -> Tensor:
        """What stands for this node, given what stands for its product."""
        if not self.op.biased:
            return product
        bias = cast(self.node.inputs[2], self.node.dtype)
        return Tensor(Map(scalar.ADD), [product, bias], self.node.axes, self.node.dtype)

    @property
    def extents(self) -> Extents:
        return self.size(self.batch), self.size(self.rows), self.size(self.columns), self.size(self.summed)

    @property
    def signature(self) -> str:
        """Equal for contractions that run equally fast."""
        operands = [(read.base.dtype, sizes(read.base), read.index) for read in map(self.operand, (0, 1))]
        return _signature(self.lengths, self.rank, *operands)


@lru_cache(maxsize=4096)
def _classed(left: Loops, right: Loops, extents: tuple[Size, ...], rank: int) -> _Classed:
    length = dict(zip(left + right, extents))
    lengths, kept = tuple(length[loop] for loop in range(len(length))), range(rank)
    batch = tuple(loop for loop in kept if loop in left and loop in right)
    rows, columns = (tuple(loop for loop in kept if loop not in other) for other in (right, left))
    summed = tuple(range(rank, len(lengths)))
    return lengths, counters(lengths), tuple(map(typical, lengths)), batch, rows, columns, summed


@lru_cache(maxsize=4096)
def _signature(lengths: tuple[Size, ...], rank: int, *operands: tuple[DType, tuple[Size, ...], Forms]) -> str:
    described = [f"{dtype}{list(shape)}{list(index)}" for dtype, shape, index in operands]
    return f"{list(lengths)} {rank} " + " ".join(described)


def share_of_terms(nest: LoopNest, data: Access) -> float:
    """About how much of a convolution a CPU has to compute. It skips taps in the padding, where those are many."""
    share = 1.0
    for form, length in () if nest.op.filter_gradient else data.guards:
        taps = form.variables.intersection(nest.at(nest.summed))
        if len(taps) == 1 and len(form.variables) == 2 and (tap := next(iter(taps))).typical <= 16:
            reads = [form.substitute({tap: step}).typical_range for step in range(tap.typical)]
            inside = sum(max(min(stop, typical(length)) - max(start, 0), 0) for start, stop in reads)
            share *= inside / max(sum(stop - start for start, stop in reads), 1)
    return share if share < 0.75 else 1.0


def swap_operands(node: Tensor) -> Tensor:
    op = node.op
    assert isinstance(op, Contract) and not op.sums_right
    swapped = replace(op, left=op.right, right=op.left, weight=1 - op.weight)
    return Tensor(swapped, [node.inputs[1], node.inputs[0], *node.inputs[2:]], node.axes, node.dtype, node.origin)


def renumber(op: Contract, order: Sequence[int], **changes: Any) -> Contract:
    """`op` with the loop `order[i]` as loop `i`."""
    left, right, channels = (tuple(map(order.index, loops)) for loops in (op.left, op.right, op.channels))
    return replace(op, left=left, right=right, channels=channels, **changes)
