"""The kernels of each call, nested as their loops are."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from axfuse.codegen.emit.kernel import GroupKernel
from axfuse.graph.lengths import Trip
from axfuse.graph.primitives.loops import Repeat
from axfuse.passes.fusion.groups import Group


class Body(NamedTuple):
    loop: Group
    items: list[Item]


Item: TypeAlias = GroupKernel | Body
KernelsOf: TypeAlias = Callable[[list[Group]], Iterable[GroupKernel]]


def nested(groups: Sequence[Group], kernels_of: KernelsOf) -> list[Item]:
    """`groups` are in order, so a loop comes after all that is inside it. `kernels_of` gets each straight run."""
    turns = {trip: turn for turn, group in enumerate(groups) if (trip := _trip_of(group))}
    members: dict[Trip | None, list[Group]] = defaultdict(list)
    for group in groups:
        members[min(group.scope, key=turns.__getitem__, default=None)].append(group)
    return list(_items(None, members, kernels_of))


def _items(trip: Trip | None, members: Mapping[Trip | None, list[Group]], kernels_of: KernelsOf) -> Iterator[Item]:
    for inner, run in itertools.groupby(members[trip], _trip_of):
        own = list(run)
        yield from [Body(own[0], list(_items(inner, members, kernels_of)))] if inner else kernels_of(own)


def _trip_of(group: Group) -> Trip | None:
    return group.anchor.op.trip if group.anchor is not None and isinstance(group.anchor.op, Repeat) else None


def kernels_in(items: Iterable[Item]) -> list[GroupKernel]:
    return [kernel for item in items for kernel in (kernels_in(item.items) if isinstance(item, Body) else [item])]


def bodies_in(items: Iterable[Item]) -> list[Body]:
    """Inner ones first."""
    return [body for item in items if isinstance(item, Body) for body in (*bodies_in(item.items), item)]
