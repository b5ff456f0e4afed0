"""A product of bytes that no packed kernel takes, such as a grouped convolution, runs in the tiles for float32.

Those hold every integer up to 2 ** 24. So the sum is cut into parts that stay below that, and is still exact.
"""

from __future__ import annotations

from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32, INT32
from axfuse.graph.index import Guard, Index, Var, counter
from axfuse.graph.lengths import ceil_div
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract, contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.tensor import Tensor, with_op
from axfuse.graph.walk import rewrite
from axfuse.passes.analysis.access import Access
from axfuse.passes.analysis.affine import as_affine
from axfuse.passes.analysis.inverse import variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context

_WORTH_A_LAUNCH = 2**20  # multiply-adds
_GREATEST_SUM, _GREATEST_FACTOR = 2**24, 256  # a factor is exact in bfloat16 too, so `precision` changes nothing


def bytes_in_floats(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    def rule(node: Tensor, _: Tensor) -> Tensor | None:
        if node.dtype != INT32 or (nest := LoopNest(node)).work < _WORTH_A_LAUNCH or min(nest.extents[1:]) <= 1:
            return None
        left, right = (_greatest(nest.operand(position).base) for position in (0, 1))
        return _in_parts(nest, _GREATEST_SUM // (left * right)) if left and right else None

    return rewrite(roots, rule, only=Contract)


def _greatest(node: Tensor) -> int | None:
    """Of its magnitudes, if it is bytes less a zero point."""
    if not (found := as_affine(node)) or not found.ranges:
        return None
    codes, zero = found.ranges
    greatest = max(codes[1] - zero[0], zero[1] - codes[0])
    return greatest if greatest <= _GREATEST_FACTOR else None


def _in_parts(nest: LoopNest, most_terms: int) -> Tensor:
    parts: list[Var] = []
    terms: list[Var] = []
    at: dict[Index, Index] = {}
    data, summed = nest.operand(1 - nest.op.weight), variables(nest.at(nest.summed))
    for loop in sorted(summed, key=lambda loop: loop not in data.index):  # channels first
        fewest = ceil_div(loop.typical, most_terms)
        length = ceil_div(loop.typical, fewest)
        part, term = counter(f"{loop.name}_part", ceil_div(loop.size, length)), counter(f"{loop.name}_term", length)
        at[loop], most_terms = part * length + term, most_terms // length
        parts += variables([part])
        terms += variables([term])
    ends = [Guard(at[loop], loop.size) for loop in summed]

    def operand(position: int) -> tuple[Tensor, list[Var]]:
        read = nest.operand(position).substitute(at)
        own = variables(nest.at(loop for loop in (nest.op.left, nest.op.right)[position] if loop < nest.rank))
        loops = [*parts, *own, *terms]
        return replace(read, base=cast(read.base, FLOAT32), guards=(*read.guards, *ends)).as_node(loops), loops

    kept = [*parts, *variables(nest.loops[: nest.rank])]
    sums = contract(*operand(0), *operand(1), numbered(loop.size for loop in kept), kept)
    whole = cast(with_op(sums, weight=nest.op.weight, exact=True), INT32)
    added = Access(whole, tuple(kept)).as_node([*parts, *nest.loops[: nest.rank]])
    return nest.with_bias(Tensor(Reduce(scalar.ADD, tuple(range(len(parts)))), [added], nest.node.axes, INT32))
