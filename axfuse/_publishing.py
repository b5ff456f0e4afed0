"""What a function gains by being public."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from axfuse.graph.errors import AxisError
from axfuse.graph.tensor import Tensor

_POSITIONAL_HABITS = frozenset(["axis", "dim", "keepdim", "keepdims"])


class _MissingAxes(AxisError, TypeError):
    """Python's own error for a missing argument is a TypeError."""


def publish(name: str, member: Any) -> Any:
    """`member` as `axfuse.name`. A pickle of a function then holds that name, wherever the function is defined."""
    if not inspect.isfunction(member):
        return member
    parameters = inspect.signature(member).parameters
    if "over" in parameters and parameters["over"].default is inspect.Parameter.empty:
        member = _asking_for_axes(name, member, list(parameters).index("over"))
    member.__module__, member.__qualname__ = "axfuse", name
    return member


def _asking_for_axes(name: str, function: Callable[..., Any], place: int) -> Callable[..., Any]:
    """`function`, whose argument number `place` is `over`, with an error that shows how to give it."""

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        lacks_axes = len(arguments) <= place and "over" not in keywords
        if (lacks_axes or _POSITIONAL_HABITS & keywords.keys()) and arguments and isinstance(arguments[0], Tensor):
            names = arguments[0].axes.names
            example = f'over="{names[-1]}"' if names else "over=()"
            raise _MissingAxes(
                f"af.{name} takes its axes by name in over=, as in {example}. This tensor's axes are {names}, "
                "which is x.axes.names."
            )
        return function(*arguments, **keywords)

    return checked
