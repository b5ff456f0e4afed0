"""Layers that differ only in numbers, such as a quantiser's scales, get those as arguments, and so share a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from axfuse.graph.dtypes import FLOAT32, INT32
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.packed import PackedProduct
from axfuse.passes.lowered.values import Apply, Literal, Passed, Value, transform, walk
from axfuse.passes.lowered.winograd import Winograd
from axfuse.passes.pipeline import operations
from axfuse.passes.target import Target

_MOST_NUMBERS = 16
_TYPES = {FLOAT32, INT32, np.dtype("int8"), np.dtype("uint8")}
# A compiler makes no better code for these if it knows an operand, unless that is zero.
_INDIFFERENT = {scalar.ADD, scalar.SUBTRACT, scalar.MULTIPLY, scalar.CAST, scalar.DIVIDE_BY_INVERSE}


def pass_numbers(groups: Iterable[Group], target: Target) -> None:
    alike: dict[Hashable, list[Group]] = defaultdict(list)
    for group in groups:
        if _has_a_launch_of_its_own(group, target):
            alike[tuple([node.op.label for node in operations(group.nodes)]), group.outer, group.inner].append(group)
    for layers in (each for each in alike.values() if len(each) > 1):
        by_types: dict[Hashable, dict[Group, list[Literal]]] = defaultdict(dict)
        for group in layers:
            literals = _literals(group)
            by_types[tuple([(x.dtype, x.number == 0) for x in literals])][group] = literals
        for equal in by_types.values():
            _pass_differences(equal)


def _has_a_launch_of_its_own(group: Group, target: Target) -> bool:
    """A shared one has no arguments to spare. Attention's templates work with the values of their numbers."""
    if group.anchor is None:
        return group.stencil or not target.has.costly_launches
    return isinstance(group.anchor.op, Contract | PackedProduct | Winograd)


def _literals(group: Group) -> list[Literal]:
    operands = (x for value in walk(group.values) if _takes_any(value) for x in value.operands)
    return list(dict.fromkeys(x for x in operands if isinstance(x, Literal) and x.dtype in _TYPES))


def _takes_any(value: Value) -> bool:
    return isinstance(value, Apply) and value.op in _INDIFFERENT


def _pass_differences(layers: Mapping[Group, Sequence[Literal]]) -> None:
    """Literals that agree with each other in every layer become one argument."""
    columns = [tuple(map(_bits, column)) for column in zip(*layers.values())]
    differing = list(dict.fromkeys(column for column in columns if len(set(column)) > 1))
    if not 0 < len(differing) <= _MOST_NUMBERS:
        return
    for turn, (group, literals) in enumerate(layers.items()):
        places = {x: differing.index(column) for x, column in zip(literals, columns) if column in differing}
        _replace(group, {x: Passed(x.dtype, (), place) for x, place in places.items()})
        group.numbers = tuple(column[turn] for column in differing)


def _bits(literal: Literal) -> int:
    return int(np.float32(literal.number).view(np.int32) if literal.dtype == FLOAT32 else literal.number)


def _replace(group: Group, passed: Mapping[Value, Passed]) -> None:
    def changed(value: Value) -> Value:
        return replace(value, operands=tuple(passed.get(x, x) for x in value.operands)) if _takes_any(value) else value

    values, count = transform(group.values, changed), len(group.operands)
    group.operands = tuple(values[:count])
    group.stores = [replace(store, value=value) for store, value in zip(group.stores, values[count:])]
