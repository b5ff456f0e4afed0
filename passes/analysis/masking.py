"""Finding the mask among the steps that an attention applies to each score, and what it makes of the later ones."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.leaves import Fill
from axfuse.graph.primitives.scalar import Map, ScalarOp, applies
from axfuse.graph.tensor import Tensor
from axfuse.passes.analysis.access import Access, access
from axfuse.passes.lowered.attention import Step

ZERO = -1  # in place of a slot


def fixed_number(node: Tensor) -> float | None:
    """The value of a node that is arithmetic on plain numbers."""
    read = access(node)
    if read.guards or not isinstance(read.base.op, (Fill, Map)):
        return None
    if isinstance(read.base.op, Fill):
        return float(read.base.op.value)
    operands = [fixed_number(x) for x in read.base.inputs]
    if None in operands or any(x.dtype != FLOAT32 for x in (read.base, *read.base.inputs)):
        return None
    with np.errstate(all="ignore"):
        return float(read.base.op.scalar.numpy(*map(np.float32, operands)))


class Masking(NamedTuple):
    slot: int  # of the step that applies the mask
    unmasked: int
    mask: Tensor
    hides: Tensor
    leaves: Tensor  # where it changes nothing


class Steps:
    """The steps of an attention or of its gradient, by their slots."""

    def __init__(self, products: int, extras: Sequence[Tensor], steps: Sequence[Step]) -> None:
        self.extras = dict(enumerate(extras, products))
        self.steps = dict(enumerate(steps, products + len(extras)))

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

    def masking(self, score: int) -> Masking | None:
        """The mask, if only scalings and roundings lie between it and the slot `score`."""
        slot = self.beneath_scalings(score)
        while slot in self.steps and self.steps[slot].scalar is scalar.CAST:
            slot = self.steps[slot].operands[0]
        if (step := self.steps.get(slot)) is None:
            return None
        if step.scalar is scalar.WHERE and step.operands[0] in self.extras:
            mask, (_, then, otherwise) = self.extras[step.operands[0]], step.operands
            if self.number(otherwise) == -math.inf:
                return Masking(slot, then, mask, ~mask, mask)
            if self.number(then) == -math.inf:
                return Masking(slot, otherwise, mask, mask, ~mask)
        for kept, added in (step.operands, step.operands[::-1]) if step.scalar is scalar.ADD else ():
            if added in self.extras and self.beneath_scalings(kept) == 0:
                mask = self.extras[added]
                return Masking(slot, kept, mask, mask == -math.inf, mask == 0)
        return None

    def softmax_score(self) -> int | None:
        """In a gradient's steps, the `score` of the last `exp(score - shift)`."""
        exponents = [self.steps.get(step.operands[0]) for step in self.steps.values() if step.scalar is scalar.EXP]
        return next((x.operands[0] for x in reversed(exponents) if x and x.scalar is scalar.SUBTRACT), None)

    def chosen(self, slot: int, masking: Masking, hidden: bool) -> int | None:
        """The operand that a step passes on wherever the mask hides, or else leaves, the score. ZERO is a zero."""
        step = self.steps[slot]
        if slot == masking.slot and not hidden:
            return masking.unmasked
        if step.scalar not in (scalar.WHERE, scalar.KEEP) or step.operands[0] not in self.extras:
            return None
        (test, holds), (leaves, is_so) = _unnegated(self.extras[step.operands[0]]), _unnegated(masking.leaves)
        if test.base is not leaves.base or (test.index, test.guards) != (leaves.index, leaves.guards):
            return None
        return (*step.operands, ZERO)[1 if (holds == is_so) != hidden else 2]

    def vanish(self, slots: Collection[int], masking: Masking, bounds: Mapping[int, float]) -> bool:
        """Whether `slots` are zero where the mask hides, given `bounds` on the magnitudes of some others."""
        known = {ZERO: 0.0, **bounds}  # -inf stands for itself
        for slot in self.extras:
            if (number := self.number(slot)) is not None and not math.isnan(number):
                known[slot] = number if number == -math.inf else abs(number)
        for slot, step in self.steps.items():
            operands = [known.get(operand, math.inf) for operand in step.operands]
            if (source := self.chosen(slot, masking, hidden=True)) is not None:
                known[slot] = known.get(source, math.inf)
            elif slot == masking.slot:
                known[slot] = -math.inf if known.get(masking.unmasked, math.inf) < math.inf else math.inf
            elif (source := self.scaled(slot)) is not None and known.get(source) == -math.inf:
                known[slot] = -math.inf
            else:
                known[slot] = _bound(step.scalar, operands, self.number(step.operands[-1]))
        return all(known.get(slot) == 0 for slot in slots)


def _bound(op: ScalarOp, operands: Sequence[float], last: float | None) -> float:
    """Of a step's magnitude, from those of its operands. `last` is the last one's value, if that is fixed."""
    first = operands[0]
    if op is scalar.CAST:
        return first
    if first == -math.inf and op is scalar.EXP:
        return 0
    if first == -math.inf and op is scalar.SUBTRACT and math.isfinite(operands[1]):
        return first
    if op.name in ("tanh", "sigmoid_slope") and math.isfinite(first):  # of a cap on the scores
        return 1
    if not all(map(math.isfinite, operands)):
        return math.inf
    bounds = {
        scalar.ADD: sum(operands),
        scalar.SUBTRACT: sum(operands),
        scalar.MULTIPLY: math.prod(operands),
        scalar.DIVIDE: first / abs(last) if last else math.inf,
        scalar.NEGATIVE: first,
    }
    return bounds[op] if bounds.get(op, math.inf) < 2.0**127 else math.inf


def _unnegated(mask: Tensor) -> tuple[Access, bool]:
    """What `mask` equals, or with False, is the opposite of."""
    read, same = access(mask), True
    while applies(read.base, scalar.NOT) and not read.guards:
        read, same = access(read.base.inputs[0], read.index), not same
    return read, same
