"""On a GPU a launch costs more than a small kernel does, so independent maps and reductions share one."""

from __future__ import annotations

from collections.abc import Sequence

from axfuse.graph.primitives.indexing import is_sorted_scatter
from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.tensor import Tensor, typical_count
from axfuse.passes.fusion.groups import Group
from axfuse.passes.rewrites.sparse_updates import ScatterInPlace
from axfuse.passes.target import Target

_MOST_ARGUMENTS = 96
_SMALL = 2**22  # elements that may wait for a later launch


def bundle(groups: Sequence[Group], target: Target) -> list[list[Group]]:
    """The launches. Work on variables alone moves to the start, and small work that nothing reads to the end.

    Scatters into variables come last anyway, so they do not count as readers. They share launches among themselves.
    """
    if not target.has.costly_launches:
        return [[group] for group in groups]
    inputs = {group: group.inputs for group in groups}
    read = {tensor for group in groups if not _scatters_in_place(group) for tensor in inputs[group]}

    def turn(group: Group) -> int:
        if _scatters_in_place(group):
            return 3
        if _is_light(group) and all(isinstance(x, Variable) for x in inputs[group]):
            return 0
        waits = _is_light(group) and read.isdisjoint(group.outputs) and sum(map(typical_count, inputs[group])) <= _SMALL
        return 2 if waits else 1

    launches: list[list[Group]] = []
    touched: set[Tensor] = set()
    written: set[Tensor] = set()
    for group in sorted(groups, key=turn):
        arguments = {*inputs[group], *group.outputs}
        room = len(touched | arguments) <= min(_MOST_ARGUMENTS, target.max_arguments // 2 - 1)
        if launches and _can_share(group, launches[-1][-1]) and room and written.isdisjoint(inputs[group]):
            launches[-1].append(group)
        else:
            launches.append([group])
            touched, written = set(), set()
        touched |= arguments
        written.update(group.outputs)
    return launches


def _can_share(a: Group, b: Group) -> bool:
    return any(test(a) and test(b) for test in (_is_light, _scatters_in_bands))


def _scatters_in_place(group: Group) -> bool:
    return group.anchor is not None and isinstance(group.anchor.op, ScatterInPlace)


def _scatters_in_bands(group: Group) -> bool:
    return _scatters_in_place(group) and not is_sorted_scatter(group.anchor)


def _is_light(group: Group) -> bool:
    """Unrolled transforms and stencils need many registers, which the whole launch would be charged for."""
    return group.anchor is None and not group.unrolled and not group.stencil
