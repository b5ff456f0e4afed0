"""Plain data of which a compile makes millions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def record(kind: type[T]) -> type[T]:
    """A dataclass that equals only itself. Only the type checker keeps it frozen: at run time that is slow."""
    return dataclass(eq=False, slots=True)(kind)
