"""On a GPU a launch costs more than a small kernel does, so independent maps and reductions share one."""

from __future__ import annotations

from collections.abc import Sequence

from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.tensor import Tensor, typical_count
from axfuse.passes.fusion.groups import Group
from axfuse.passes.target import Target

_MOST_ARGUMENTS = 96
_SMALL = 2**22  # elements that may wait for a later launch


def bundle(groups: Sequence[Group], target: Target) -> list[list[Group]]:
    """The launches. Work on variables alone moves to the start, and small work that nothing reads to the end."""
    if not target.has.costly_launches:
        return [[group] for group in groups]
    inputs = {group: group.inputs for group in groups}
    read = {tensor for tensors in inputs.values() for tensor in tensors}

    def turn(group: Group) -> int:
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
        if launches and _is_light(group) and _is_light(launches[-1][-1]) and room and written.isdisjoint(inputs[group]):
            launches[-1].append(group)
        else:
            launches.append([group])
            touched, written = set(), set()
        touched |= arguments
        written.update(group.outputs)
    return launches


def _is_light(group: Group) -> bool:
    """Unrolled transforms and stencils need many registers, which the whole launch would be charged for."""
    return group.anchor is None and not group.unrolled and not group.stencil
