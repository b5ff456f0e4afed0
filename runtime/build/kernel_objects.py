"""For each new kernel object, pyopencl writes a Python function that calls it, and keeps that in a database.

That takes longer than all else in making a launch ready, and launches do without it. So it waits until it is called.
"""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial
from typing import Any

import pyopencl as cl
from pyopencl import invoker

_is_ours = ContextVar("is_ours", default=False)  # the user's own kernels stay as they are
_generate: Any = getattr(invoker, "generate_enqueue_and_set_args", None)  # a version without it only starts later


def new_kernel(binary: cl.Program, name: str) -> cl.Kernel:
    before = _is_ours.set(True)
    try:
        return cl.Kernel(binary, name)
    finally:
        _is_ours.reset(before)


def _generate_late(*description: Any, **named: Any) -> Any:
    def call(which: int, *arguments: Any, **keywords: Any) -> Any:
        return _generate(*description, **named)[which](*arguments, **keywords)

    return (partial(call, 0), partial(call, 1)) if _is_ours.get() else _generate(*description, **named)


invoker.generate_enqueue_and_set_args = _generate_late
