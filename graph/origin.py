"""The line of the user's program that a node comes from."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import NamedTuple


class _Line(NamedTuple):
    file: str
    line: int = 0


class Origin(_Line):
    """A file and a line, or any label with line 0. What else is known of a node does not count in comparisons."""

    layer: str = ""  # the path of the module that made the node, such as "layers.2"
    gradient_of: str = ""  # the label of the op whose gradient rule made it

    def noting(self, **notes: str) -> Origin:
        noted = Origin(*self)
        vars(noted).update(vars(self), **notes)
        return noted

    def describe(self, label: str) -> str:
        """Words for the op `label` that was made here."""
        gradient = f" in the gradient of {self.gradient_of}" if self.gradient_of else ""
        layer = f" in {self.layer}" if self.layer else ""
        return f"{label}{gradient}{layer} at {self}"

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.line else self.file


_inherited: ContextVar[Origin | None] = ContextVar("origin", default=None)
_layer: ContextVar[str | None] = ContextVar("layer", default=None)


def current_origin() -> Origin:
    origin = _inherited.get()
    if origin is None:
        frame, _ = _users_frame()
        origin = Origin(frame.f_code.co_filename, frame.f_lineno)
        if layer := _layer.get():
            origin.layer = layer
    return origin


@contextmanager
def inheriting(origin: Origin) -> Iterator[None]:
    """Nodes made inside stand for the line `origin`, as a gradient or a rewrite does for its source."""
    token = _inherited.set(origin)
    try:
        yield
    finally:
        _inherited.reset(token)


@contextmanager
def inheriting_each() -> Iterator[Callable[[Origin], object]]:
    """For a walk over many nodes: each call of the function that it gives does what entering `inheriting` does."""
    token = _inherited.set(_inherited.get())
    try:
        yield _inherited.set
    finally:
        _inherited.reset(token)


def current_layer() -> str | None:
    """The path of the module that is being called, or None outside any."""
    return _layer.get()


@contextmanager
def inside_layer(path: str) -> Iterator[None]:
    token = _layer.set(path)
    try:
        yield
    finally:
        _layer.reset(token)


def warn(message: str) -> None:
    """A warning that points at the user's line."""
    warnings.warn(message, stacklevel=_users_frame()[1])


def _users_frame() -> tuple[FrameType, int]:
    """The innermost frame outside the library, and its depth, at which the caller of this function is 1."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and _is_library(frame.f_globals.get("__name__", "")):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


@cache
def _is_library(module: str) -> bool:
    return module.startswith("axfuse.") and not module.startswith("axfuse.tools.")
