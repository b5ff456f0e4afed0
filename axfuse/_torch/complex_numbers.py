"""A complex tensor is two real ones in a graph. In memory, they take turns along one more dimension."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import axfuse as af
from axfuse._positional import named
from axfuse.graph.tensor import Tensor


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    def each(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def side_by_side(self) -> Tensor:
        names, part = self.real.axes.names, self.real.axes.fresh_name("part")
        return af.stack([self.real, named(self.imag, names)], part).order(*names, part)

    @staticmethod
    def of(side_by_side: Tensor) -> Complex:
        return Complex(*(side_by_side[{side_by_side.axes.names[-1]: part}] for part in range(2)))


def is_complex(example: Any) -> bool:
    return isinstance(example, complex) or (isinstance(example, torch.Tensor) and example.is_complex())


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_stored(value: Tensor | Complex) -> Tensor:
    return value.side_by_side() if isinstance(value, Complex) else value


def from_stored(x: Tensor, example: torch.Tensor) -> Tensor | Complex:
    return Complex.of(x) if example.is_complex() else x
