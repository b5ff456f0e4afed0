"""On a GPU, a scatter with many picks sorts them by their rows first.

Otherwise each band of rows has to look through all the picks, and applies its own one after another.
"""

from __future__ import annotations

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import INT64
from axfuse.graph.index import assign, counter, unflatten
from axfuse.graph.lengths import ceil_div, least, product, typical
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.leaves import iota
from axfuse.graph.primitives.sorting import keys_of, sorted_keys
from axfuse.graph.tensor import Tensor, sizes, typical_count
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes.analysis.access import Access, access, own_loops
from axfuse.passes.context import Context
from axfuse.passes.rewrites.lengthen_runs import sorts_together
from axfuse.passes.target import Target

_MOST = 2**28  # rows or picks. A key has 32 bits for each

# Nanoseconds, as measured on an H100
_LOOKING_TOGETHER, _LOOKING_ALONE, _APPLYING = 9, 90, 230  # for one pick
_SORTING = 30_000
_SORTING_A_KEY, _SEARCHING = 10, 2  # on one compute unit


def sort_picks(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    if not sorts_together(context.target):
        return roots, 0
    nodes = in_order(roots)
    fixed = context.fixed(nodes) if any(isinstance(node.op, Scatter) for node in nodes) else set()

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        assert isinstance(node.op, Scatter)
        if not _pays(node, node.op, access(original.inputs[1]).base in fixed, context.target):
            return None
        return Tensor(node.op, [*node.inputs, _keys(node, node.op)], node.axes, node.dtype)

    return rewrite(roots, rule, only=Scatter)


def _pays(node: Tensor, op: Scatter, sorts_once: bool, target: Target) -> bool:
    base, indices, _ = node.inputs
    rows, picks = typical(sizes(base)[op.batch]), typical(product(sizes(indices)[op.batch :]))
    if not (0 < rows < _MOST and 1 < picks < _MOST and typical_count(node)):
        return False
    vectors = ceil_div(typical(product(sizes(base)[op.batch + 1 :])), 4)
    side_by_side = vectors * typical_count(indices) // picks
    bands = min(ceil_div(1024 * target.units, side_by_side), rows)
    waves = ceil_div(side_by_side, 2048 * target.units)
    in_bands = waves * picks * ((_LOOKING_TOGETHER if vectors >= 4 else _LOOKING_ALONE) + _APPLYING / bands)
    sorting = 0 if sorts_once else _SORTING + _SORTING_A_KEY * typical_count(access(indices).base) / target.units
    return sorting + _SEARCHING * rows * side_by_side / target.units < in_bands


def _keys(node: Tensor, op: Scatter) -> Tensor:
    """Each pick's row and its turn, in rising order. Batch axes along which the indices repeat are sorted once."""
    base, indices, _ = node.inputs
    read, loops, lengths = access(indices), own_loops(indices), sizes(indices)[op.batch :]
    turn = counter("turn", product(lengths))
    own = (*(loop for loop in loops[: op.batch] if loop in read.variables), turn)
    flat = read.substitute(assign(loops[op.batch :], unflatten(turn, lengths))).as_node(own)
    # Looking them up checks their range. One that is outside gets the row -1, and so goes to the end.
    from_one = iota(numbered([least(sizes(base)[op.batch], 2**32 - 1)]), "d0", INT64) + 1
    rows = Tensor(Gather(0, op.rows), [from_one, flat], flat.axes, INT64) - 1
    return Access(sorted_keys(keys_of(rows)), own).as_node([*loops[: op.batch], turn])
