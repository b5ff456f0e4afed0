"""A call's arguments, which may be given by position or by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from axfuse.graph.axes import suggestion
from axfuse.graph.errors import Error


def arranged(
    names: Sequence[str | None], labels: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any]
) -> Sequence[Any]:
    """The arguments in the order of the inputs, which have these names, and these labels in messages."""
    if not named and len(positional) == len(names):
        return positional
    if len(positional) > len(names):
        raise Error(f"expected {len(names)} arrays ({', '.join(labels)}), but got {len(positional)}.")
    given = dict(enumerate(positional))
    for name, value in named.items():
        if names.count(name) != 1:
            hint = suggestion([name], [each for each in names if each]) if name not in names else ""
            raise Error(f'{names.count(name) or "no"} inputs are named "{name}".{hint}')
        if names.index(name) in given:
            raise Error(f'input "{name}" was given twice.')
        given[names.index(name)] = value
    if missing := [label for number, label in enumerate(labels) if number not in given]:
        raise Error(f"the call lacks {', '.join(missing)}.")
    return [given[number] for number in range(len(names))]
