"""The weight and the slope of one score, in few enough instructions to keep up with tensor cores.

What is the same along a row is worked out once, as a *term*. Roundings to a half type after the softmax's power are
left out, since the products round their operands anyway.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from axfuse.codegen.attention.survey import Survey
from axfuse.graph.dtypes import FLOAT32, HALVES, is_float
from axfuse.graph.index import Var
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.scalar import ScalarOp
from axfuse.passes.lowered.attention_gradient import UpstreamProduct
from axfuse.passes.lowered.values import Apply, Literal, Product, Value, is_conditional, reads, transform, walk

_MOST_TERMS = 4
_LOG2_E = math.log2(math.e)
_QUICK_EXP = ScalarOp("quick_exp", "QUICK_EXP({0})", np.exp)
_QUICK_EXP2 = ScalarOp("quick_exp2", "QUICK_EXP2({0})", np.exp2)
_LOG2 = ScalarOp("log2", "log2({0})", np.log2)


class Formula(NamedTuple):
    slope: Value
    weight: Value
    terms: Sequence[Value]

    @property
    def pairs(self) -> int:
        return (len(self.terms) + 1) // 2


class Factors:
    """`exact` holds anywhere. `quick`, if there is one, holds in a plain tile for rows whose first term is modest."""

    def __init__(self, slope: Value, weight: Value | None, key: Collection[Var]) -> None:
        self.survey, self._key = Survey(slope), key
        surveys = self.survey, Survey(weight or slope)
        self.exact = self._formula(_unrounded([each.score for each in surveys]))
        self.quick = self._folded(*_unrounded([each.plain_score for each in surveys]))

    def _along_keys(self, values: Iterable[Value]) -> set[Value]:
        found: set[Value] = set()
        for x in walk(values):
            own = isinstance(x, Product) or any(not form.variables.isdisjoint(self._key) for form in x.forms)
            if own or not found.isdisjoint(x.operands):
                found.add(x)
        return found

    def _formula(self, values: Sequence[Value], first: Sequence[Value] = ()) -> Formula:
        varying = self._along_keys(values)
        reached = walk(values, lambda x: x in varying and not is_conditional(x))
        terms = [*first, *(x for x in reached if x not in varying and is_float(x.dtype) and reads([x]))]
        terms = [x for x in dict.fromkeys(terms) if x.dtype.itemsize <= 4][:_MOST_TERMS]
        slope, weight = transform(
            values, lambda x: _apply(_QUICK_EXP, *x.operands) if x in varying and _is_power(x) else x
        )
        return Formula(slope, weight, terms)

    def _folded(self, slope: Value, weight: Value) -> Formula | None:
        """`exp(score - shift) * factor` as one power of two, and `(upstream - centre) * scale` as a multiply-add."""
        varying, (scale, factors, masks) = self._along_keys([slope, weight]), _factorised(slope)
        power = next((x for x in factors if _is_power(x) and x in varying), None)
        if power is None or not _is_centred(power.operands[0], varying):
            return None
        by_row = [x for x in factors if x not in varying]
        if weight is not slope:
            weight_scale, in_weight, weight_masks = _factorised(weight)
            by_row = [x for x in in_weight if x is not power]
            if weight_scale != 1 or weight_masks or power not in in_weight or not varying.isdisjoint(by_row):
                return None
        if any(x not in factors for x in by_row) or len(set(by_row)) < len(by_row):
            return None
        score, shift = power.operands[0].operands
        offset = _times(shift, _literal(-_LOG2_E))
        if by_row:
            offset = _apply(scalar.ADD, offset, _apply(_LOG2, reduce(_times, by_row)))
        unit, parts, hidden = _factorised(score)
        unit, core = (1, score) if hidden or not parts else (unit, reduce(_times, parts))
        quick_weight = _apply(_QUICK_EXP2, _apply(scalar.FMA, core, _literal(unit * _LOG2_E), offset))

        for used in (power, *by_row):
            factors.remove(used)
        if centred := next((x for x in factors if _is_centred(x, varying)), None):
            upstream, centre = centred.operands
            scaled = _apply(scalar.FMA, upstream, _literal(scale), _times(centre, _literal(-scale)))
            factors[factors.index(centred)] = scaled
        else:
            factors.append(_literal(scale))
        quick_slope = reduce(_times, factors, quick_weight)
        for mask in masks:
            quick_slope = _apply(scalar.KEEP, mask, quick_slope)
        return self._formula([quick_slope, quick_slope if weight is slope else quick_weight], [offset])


def fixed_number(value: Value) -> float | None:
    if isinstance(value, Literal):
        return float(value.number)
    operands = [fixed_number(operand) for operand in value.operands]
    if not isinstance(value, Apply) or value.dtype != FLOAT32 or None in operands:
        return None
    with np.errstate(all="ignore"):
        return float(value.op.numpy(*map(np.float32, operands)))


def _factorised(value: Value) -> tuple[float, list[Value], list[Value]]:
    """A number and the other factors of a product in float32, and the masks outside which it is zero."""
    if (number := fixed_number(value)) is not None and 2**-20 < abs(number) < 2**20:
        return number, [], []
    if isinstance(value, Apply) and value.dtype == FLOAT32:
        if value.op is scalar.CAST and value.operands[0].dtype == FLOAT32:
            return _factorised(value.operands[0])
        if value.op is scalar.KEEP or (value.op is scalar.WHERE and fixed_number(value.operands[2]) == 0):
            number, factors, masks = _factorised(value.operands[1])
            return number, factors, [*masks, value.operands[0]]
        if value.op in (scalar.MULTIPLY, scalar.DIVIDE):
            (first, factors, masks), (second, more, more_masks) = map(_factorised, value.operands)
            if value.op is scalar.MULTIPLY:
                return first * second, factors + more, masks + more_masks
            if not more and not more_masks:
                return first / second, factors, masks
    return 1, [value], []


def _unrounded(values: Sequence[Value]) -> list[Value]:
    """The scores keep their roundings, or they would not agree with the greatest one of the forward pass."""
    power = max(filter(_is_power, walk(values)), key=lambda x: x.depth, default=None)
    late: dict[Value, Value] = {}
    for x in walk(values):
        if x is power or isinstance(x, UpstreamProduct):
            late[x] = x
        elif any(operand in late for operand in x.operands):
            operands = tuple(late.get(operand, operand) for operand in x.operands)
            late[x] = replace(x, operands=operands, dtype=FLOAT32 if x.dtype in HALVES else x.dtype)
    return [late.get(x, x) for x in values]


def _is_power(value: Value) -> bool:
    """Whether it has the form of the softmax's, `exp(score - shift)`."""
    return _applies(value, scalar.EXP) and _applies(value.operands[0], scalar.SUBTRACT)


def _is_centred(value: Value, varying: Collection[Value]) -> bool:
    return _applies(value, scalar.SUBTRACT) and value.operands[1] not in varying


def _applies(value: Value, op: ScalarOp) -> bool:
    return isinstance(value, Apply) and value.op is op and value.dtype == FLOAT32


def _apply(op: ScalarOp, *operands: Value) -> Value:
    return Apply(FLOAT32, operands, op)


def _times(first: Value, second: Value) -> Value:
    return _apply(scalar.MULTIPLY, first, second)


def _literal(number: float) -> Value:
    return Literal(FLOAT32, (), float(np.float32(number)))
