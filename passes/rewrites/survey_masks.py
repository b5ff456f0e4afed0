"""Find the cells of an attention's scores that its mask hides, or leaves as they are, so that a kernel can save work.

The survey is a reduction of the mask itself, so it serves any mask: one made of positions is surveyed once, and one
that depends on an input at each call. A hidden score still multiplies its value by zero, and an added -inf does not
hide a NaN. So the operands are surveyed too, and a cell is skipped only where that cannot change the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import reduce

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32, INT32, is_float
from axfuse.graph.index import Guard, Index, Var, assign, counter, counters, flatten, unflatten
from axfuse.graph.lengths import ceil_div, product, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map, ScalarOp
from axfuse.graph.tensor import Tensor, sizes
from axfuse.graph.walk import rewrite
from axfuse.passes.analysis.access import Access, access
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.analysis.masking import ZERO, Masking, Steps
from axfuse.passes.context import Context
from axfuse.passes.lowered.attention import Attention, AttentionLoopNest, Step, expected
from axfuse.passes.lowered.attention_gradient import AttentionGradient, GradientLoopNest

CELL = 64  # rows, and keys
# Below these sizes, the survey's launch and its reading of the values cost more than they save.
_SHORTEST = 1024  # of the rows and of the keys
_FEWEST_SCORES = 2**24
_FEWEST_ALIKE_ROWS = 2048  # for a mask that is the same in every row: it costs less to apply, and often hides little
_TAME = 2.0**32  # products of queries and keys below this are far from overflowing


class Cell(IntEnum):
    HIDDEN = 0
    MIXED = 1
    PLAIN = 2


# The last step of a surveyed score, slope or weight. It is its last operand. Before that come whether the cell's
# rows, keys and values are tame enough to be skipped, the `Cell`, and the same quantity without the mask.
_SURVEYS = 4
SURVEYED = ScalarOp("surveyed", "{5}", lambda *operands: operands[-1], exact=True)


def survey_masks(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        op = node.op
        if not isinstance(op, (Attention, AttentionGradient)):
            return None
        *outer, _ = sizes(node.inputs[0])
        lengths = [*map(typical, outer[: op.batch]), *map(expected, (*outer[op.batch :], sizes(node.inputs[1])[-2]))]
        shortest = min(math.prod(lengths[op.batch : -1]), lengths[-1])
        if math.prod(lengths) < _FEWEST_SCORES:
            return None
        if isinstance(op, Attention):
            return _surveyed(node, op) if shortest >= _SHORTEST else None
        return _surveyed_gradient(node, op) if 2 * shortest >= _SHORTEST else None  # each score costs it far more

    return rewrite(roots, rule) if context.target.has.work_groups else (roots, 0)


class _Cells:
    """Surveys of an op's scores, each as one more input of it."""

    def __init__(self, nest: AttentionLoopNest | GradientLoopNest) -> None:
        self.batch, self.rows, self.key = variables(nest.batch), variables(nest.rows), variables([nest.key])
        self.by_row, self.by_key = (*nest.batch, *nest.rows), (*nest.batch, nest.key)
        self.in_scores = (*self.by_row, nest.key)

    def states(self, masking: Masking) -> Tensor | None:
        """Each `Cell`, if that is worth knowing."""
        used = access(masking.mask, self.in_scores).variables
        alike = used.isdisjoint(self.rows) and typical(extent(self.rows)) < _FEWEST_ALIKE_ROWS
        if used.isdisjoint(self.key) or alike:
            return None
        marks = cast(~masking.hides, INT32) + cast(masking.leaves, INT32)
        marked, terms = _by_cells(Access(marks, self.in_scores), used, self.batch, [self.rows, self.key], scalar.ADD)
        total = marked.base
        return replace(marked, base=cast(total > 0, INT32) + cast(total == 2 * terms, INT32)).as_node(self.in_scores)

    def tame(self, magnitudes: Tensor, of_rows: bool, limit: float) -> Tensor:
        """Whether all in a cell's rows, or else in its keys, is below `limit`."""
        outer, along = (self.by_row, self.rows) if of_rows else (self.by_key, self.key)
        at = (*outer, *counters(sizes(magnitudes)[len(outer) :], "within"))
        largest, _ = _by_cells(Access(magnitudes, at), frozenset(variables(at)), self.batch, [along], scalar.MAXIMUM)
        return replace(largest, base=largest.base < limit).as_node(self.in_scores)


def _magnitudes(x: Tensor) -> Tensor:
    return abs(cast(x, FLOAT32))


def _surveyed(node: Tensor, op: Attention) -> Tensor | None:
    steps, cells = Steps(1, node.inputs[3:], op.steps), _Cells(AttentionLoopNest(node))
    score = max(steps.steps)
    if (masking := steps.masking(score)) is None or (states := cells.states(masking)) is None:
        return None
    q, k, v = map(_magnitudes, node.inputs[:3])
    queries = keys = values = cells.tame(v, False, math.inf)
    if steps.steps[masking.slot].scalar is scalar.ADD:
        queries, keys = cells.tame(q, True, _TAME), cells.tame(k, False, _TAME)
    op = replace(op, steps=_ending_in_surveys(steps, masking, [score]))
    return Tensor(op, [*node.inputs, queries, keys, values, states], node.axes, node.dtype, node.origin)


def _surveyed_gradient(node: Tensor, op: AttentionGradient) -> Tensor | None:
    steps, cells = Steps(2, node.inputs[4:], op.steps), _Cells(GradientLoopNest(node))
    score = steps.softmax_score()
    if score is None or (masking := steps.masking(score)) is None or (states := cells.states(masking)) is None:
        return None
    reads = {slot: access(x, cells.in_scores) for slot, x in steps.extras.items() if is_float(x.dtype)}
    of_rows = {slot: x for slot, x in reads.items() if x.variables.isdisjoint(cells.key) and steps.number(slot) is None}
    wanted, bounds = [op.slopes, op.weights], dict.fromkeys(of_rows, _TAME)
    needs_products = not steps.vanish(wanted, masking, bounds)
    if needs_products and not steps.vanish(wanted, masking, bounds | dict.fromkeys((0, 1), 256 * _TAME**2)):
        return None

    def greatest(x: Tensor) -> Tensor:
        return Tensor(Reduce(scalar.MAXIMUM, (len(x.axes) - 1,)), [_magnitudes(x)], numbered(sizes(x)[:-1]), FLOAT32)

    q, k, v, u = node.inputs[:4]
    in_rows = [greatest(q), greatest(u), *(_magnitudes(x.as_node(cells.by_row)) for x in of_rows.values())]
    rows = cells.tame(reduce(lambda a, b: Tensor(Map(scalar.MAXIMUM), [a, b], a.axes, FLOAT32), in_rows), True, _TAME)
    keys = cells.tame(_magnitudes(k), False, _TAME)
    values = cells.tame(_magnitudes(v), False, _TAME) if needs_products else keys
    surveyed = _ending_in_surveys(steps, masking, wanted)
    last = len(node.inputs) - 2 + _SURVEYS + len(surveyed) - 1
    op = replace(op, steps=surveyed, slopes=last - 1, weights=last)
    return Tensor(op, [*node.inputs, rows, keys, values, states], node.axes, node.dtype, node.origin)


def _ending_in_surveys(steps: Steps, masking: Masking, wanted: Sequence[int]) -> tuple[Step, ...]:
    """The steps once the surveys are inputs too. Those after the mask are repeated without it."""
    first, last = min(steps.steps), max(steps.steps)
    slots = [slot + _SURVEYS * (slot >= first) for slot in range(last + 1)]
    found = [step._replace(operands=tuple(slots[n] for n in step.operands)) for step in steps.steps.values()]
    plain = list(slots)
    for slot, step in steps.steps.items():
        operands = tuple(plain[n] for n in step.operands)
        if (source := steps.chosen(slot, masking, hidden=False)) not in (None, ZERO):
            plain[slot] = plain[source]
        elif operands != found[slot - first].operands:
            found.append(step._replace(operands=operands))
            plain[slot] = first + _SURVEYS + len(found) - 1
    surveys = range(first, first + _SURVEYS)
    return *found, *(Step(SURVEYED, steps.steps[n].dtype, (*surveys, plain[n], slots[n])) for n in wanted)


def _by_cells(
    read: Access, used: frozenset[Var], batch: Sequence[Var], sides: Sequence[Sequence[Var]], combine: ScalarOp
) -> tuple[Access, int]:
    """`read` combined over each cell of the `sides` and over its other loops, and how many terms a cell has.

    It does not depend on loops that are not `used`. A cell at the end is filled up with zeros.
    """
    kept: list[Index] = [loop for loop in batch if loop in used]
    index, within = list(kept), []
    rest = used.difference(batch, *sides)
    read = read.substitute({loop: 0 for loop in batch if loop not in used})
    for number, loops in enumerate(sides):
        lengths = [loop.size for loop in loops]
        if used.isdisjoint(loops):
            read = read.substitute(dict.fromkeys(loops, 0))
            continue
        kept.append(counter(f"cell{number}", ceil_div(product(lengths), CELL)))
        within.append(Var(f"in_cell{number}", CELL))
        flat = kept[-1] * CELL + within[-1]
        read = read.substitute(assign(loops, unflatten(flat, lengths)))
        read = replace(read, guards=(*read.guards, Guard(flat, product(lengths))))
        index.append(flatten(loops, lengths) // CELL)
    within += sorted(rest, key=repr)
    terms = read.as_node([*kept, *within])
    over = tuple(range(len(kept), len(terms.axes)))
    total = Tensor(Reduce(combine, over), [terms], numbered(sizes(terms)[: len(kept)]), terms.dtype)
    return Access(total, tuple(index)), typical(extent(within))
