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
from typing import NamedTuple

import numpy as np

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32, INT32
from axfuse.graph.index import Guard, Index, Var, assign, counter, flatten, unflatten
from axfuse.graph.lengths import ceil_div, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import Fill
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map, ScalarOp
from axfuse.graph.tensor import Tensor, sizes
from axfuse.graph.walk import rewrite
from axfuse.passes.analysis.access import Access, access
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.context import Context
from axfuse.passes.lowered.attention import Attention, AttentionLoopNest, Step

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


# The last step of a surveyed attention. It is its last operand, the score. Before that come whether the cell's
# queries, keys and values are tame enough to be skipped, the `Cell`, and the score without the mask.
SURVEYED = ScalarOp("surveyed", "{5}", lambda *operands: operands[-1], exact=True)


def survey_masks(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        op = node.op
        if not isinstance(op, Attention):
            return None
        if None in node.shape or None in node.inputs[1].shape:
            return None
        lengths = [typical(length) for length in (*sizes(node.inputs[0])[:-1], sizes(node.inputs[1])[-2])]
        long = min(math.prod(lengths[op.batch : -1]), lengths[-1]) >= _SHORTEST
        return _surveyed(node, op) if long and math.prod(lengths) >= _FEWEST_SCORES else None

    return rewrite(roots, rule) if context.target.has.work_groups else (roots, 0)


def fixed_number(node: Tensor) -> float | None:
    """The value of a node that is arithmetic on plain numbers."""
    read = access(node)
    if read.guards or not isinstance(read.base.op, Fill | Map):
        return None
    if isinstance(read.base.op, Fill):
        return float(read.base.op.value)
    operands = [fixed_number(x) for x in read.base.inputs]
    if None in operands or any(x.dtype != FLOAT32 for x in (read.base, *read.base.inputs)):
        return None
    with np.errstate(all="ignore"):
        return float(read.base.op.scalar.numpy(*map(np.float32, operands)))


class _Masking(NamedTuple):
    slot: int  # of the step that applies the mask
    unmasked: int
    mask: Tensor
    hides: Tensor
    leaves: Tensor  # where it changes nothing


class _Steps:
    """An attention's steps, by their slots."""

    def __init__(self, node: Tensor, op: Attention) -> None:
        self.extras = dict(enumerate(node.inputs[3:], 1))
        self.steps = dict(enumerate(op.steps, len(self.extras) + 1))

    def number(self, slot: int) -> float | None:
        return fixed_number(self.extras[slot]) if slot in self.extras else None

    def scaled(self, slot: int) -> int | None:
        """The slot of which this is a float32 copy or a modest positive multiple. That keeps -inf, and finiteness."""
        step = self.steps[slot]
        if step.scalar is scalar.CAST:
            return step.operands[0] if step.dtype == FLOAT32 else None
        orders = {scalar.MULTIPLY: [step.operands, step.operands[::-1]], scalar.DIVIDE: [step.operands]}
        for kept, factor in orders.get(step.scalar, []) if step.dtype == FLOAT32 else ():
            if 2**-10 <= (self.number(factor) or 0) <= 2**10:
                return kept
        return None

    def beneath_scalings(self, slot: int) -> int:
        for _ in range(3):  # more of them could overflow
            if slot in self.steps and (source := self.scaled(slot)) is not None:
                slot = source
        return slot

    def masking(self) -> _Masking | None:
        """The mask, if only scalings and roundings follow it."""
        slot = self.beneath_scalings(max(self.steps))
        while slot in self.steps and self.steps[slot].scalar is scalar.CAST:
            slot = self.steps[slot].operands[0]
        if (step := self.steps.get(slot)) is None:
            return None
        if step.scalar is scalar.WHERE and step.operands[0] in self.extras:
            mask, (_, then, otherwise) = self.extras[step.operands[0]], step.operands
            if self.number(otherwise) == -math.inf:
                return _Masking(slot, then, mask, ~mask, mask)
            if self.number(then) == -math.inf:
                return _Masking(slot, otherwise, mask, mask, ~mask)
        for kept, added in (step.operands, step.operands[::-1]) if step.scalar is scalar.ADD else ():
            if added in self.extras and self.beneath_scalings(kept) == 0:
                mask = self.extras[added]
                return _Masking(slot, kept, mask, mask == -math.inf, mask == 0)
        return None

    def ending_in_survey(self, masking: _Masking, surveys: int) -> tuple[Step, ...]:
        """The steps for an attention with so many more inputs. Those after the mask are repeated without it."""
        first, last = min(self.steps), max(self.steps)
        slots = [slot + surveys * (slot >= first) for slot in range(last + 1)]

        def moved(step: Step) -> Step:
            return step._replace(operands=tuple(slots[slot] for slot in step.operands))

        steps, score = [moved(step) for step in self.steps.values()], slots[last]
        slots[masking.slot] = slots[masking.unmasked]
        for later in range(masking.slot + 1, last + 1):
            steps.append(moved(self.steps[later]))
            slots[later] = first + surveys + len(steps) - 1
        return *steps, Step(SURVEYED, self.steps[last].dtype, (*range(first, first + surveys), slots[last], score))


def _surveyed(node: Tensor, op: Attention) -> Tensor | None:
    steps, nest = _Steps(node, op), AttentionLoopNest(node)
    if (masking := steps.masking()) is None:
        return None
    adds = steps.steps[masking.slot].scalar is scalar.ADD
    batch, rows, key = variables(nest.batch), variables(nest.rows), variables([nest.key])
    in_scores = (*nest.batch, *nest.rows, nest.key)
    used = access(masking.mask, in_scores).variables
    if used.isdisjoint(key) or (used.isdisjoint(rows) and typical(extent(rows)) < _FEWEST_ALIKE_ROWS):
        return None
    marks = cast(~masking.hides, INT32) + cast(masking.leaves, INT32)
    marked, terms = _by_cells(Access(marks, in_scores), used, batch, [rows, key], scalar.ADD)
    total = marked.base
    state = replace(marked, base=cast(total > 0, INT32) + cast(total == 2 * terms, INT32))

    def tame(operand: Tensor, own: Sequence[Index], along: Sequence[Var], limit: float) -> Access:
        at = (*nest.batch, *own)
        size = Access(abs(cast(operand, FLOAT32)), at)
        largest, _ = _by_cells(size, frozenset(variables(at)), batch, [along], scalar.MAXIMUM)
        return replace(largest, base=largest.base < limit)

    q, k, v = node.inputs[:3]
    values = tame(v, (nest.key, *nest.columns), key, math.inf)
    queries = tame(q, (*nest.rows, nest.feature), rows, _TAME) if adds else values
    keys = tame(k, (nest.key, nest.feature), key, _TAME) if adds else values
    surveys = [each.as_node(in_scores) for each in (queries, keys, values, state)]
    op = replace(op, steps=steps.ending_in_survey(masking, len(surveys)))
    return Tensor(op, [*node.inputs, *surveys], node.axes, node.dtype, node.origin)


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
        kept.append(counter(f"cell{number}", ceil_div(math.prod(lengths), CELL)))
        within.append(Var(f"in_cell{number}", CELL))
        flat = kept[-1] * CELL + within[-1]
        read = read.substitute(assign(loops, unflatten(flat, lengths)))
        read = replace(read, guards=(*read.guards, Guard(flat, math.prod(lengths))))
        index.append(flatten(loops, lengths) // CELL)
    within += sorted(rest, key=repr)
    terms = read.as_node([*kept, *within])
    over = tuple(range(len(kept), len(terms.axes)))
    total = Tensor(Reduce(combine, over), [terms], numbered(sizes(terms)[: len(kept)]), terms.dtype)
    return Access(total, tuple(index)), typical(extent(within))
