"""A description of groups that is equal only when their kernels are, so that equal layers are written once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields
from functools import cache
from operator import attrgetter

from axfuse.graph.tensor import Tensor, sizes
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.values import Literal, Lookup, Read, Value, walk
from axfuse.passes.pipeline import operations

_NUMBERED = ("operands", "depth", "tensor", "node")  # fields that do not count as they are


def signature(groups: Sequence[Group]) -> tuple[Hashable, list[Tensor]]:
    """The description, and the tensors in the order in which it numbers them."""
    tensors: dict[Tensor, int] = {}
    values: dict[Value, int] = {}
    parts: list[Hashable] = []

    def number(tensor: Tensor) -> int:
        return tensors.setdefault(tensor, len(tensors))

    for group in groups:
        for value in walk(group.values):
            kind: type = type(value)
            values[value] = len(parts)
            parts.append((kind, _own_fields(kind)(value), *map(values.__getitem__, value.operands)))
            if isinstance(value, Read):
                parts.append(number(value.tensor))
            elif isinstance(value, Lookup):
                parts.append(number(value.node))
            elif isinstance(value, Literal):
                parts.append(repr(value.number))  # 0.0 equals -0.0
        stores = [(number(x.tensor), x.index, values[x.value], x.guards) for x in group.stores]
        further = [(x.op, number(x)) for x in (group.bias_gradient, *group.results) if x is not None]
        in_place = (*group.overwrites.items(), *group.reuses.items())
        shared = [(number(old), number(new), bool(old.inputs)) for old, new in in_place]
        labels = [node.op.label for node in operations(group.nodes)]
        parts += (tuple(stores), tuple(further), tuple(shared), tuple(labels), *map(values.__getitem__, group.operands))
        parts += (
            group.outer,
            group.inner,
            group.stencil,
            group.run,
            group.late,
            len(group.overwrites),
            group.overwrites_carry,
        )
        if (anchor := group.anchor) is not None:
            parts += (anchor.op, number(anchor), *[(sizes(x), x.dtype) for x in anchor.inputs])
    return (*parts, *[(sizes(x), x.dtype) for x in tensors]), list(tensors)


@cache
def _own_fields(kind: type) -> Callable[[Value], Hashable]:
    return attrgetter(*(each.name for each in fields(kind) if each.name not in _NUMBERED))
