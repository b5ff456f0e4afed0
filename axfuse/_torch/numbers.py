"""PyTorch's symbolic numbers as operands. One follows from the lengths, or is computed in the graph, or is fed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

import axfuse as af
from axfuse._torch.registry import as_tensor
from axfuse._torch.symbols import SYMBOLIC, Lengths, evaluate, expression
from axfuse._torch.tensors import Unsupported
from axfuse.graph.dtypes import BOOL, INT64, DType
from axfuse.graph.tensor import Tensor

_TYPES: dict[type, tuple[type, DType]] = {torch.SymInt: (int, INT64), torch.SymBool: (bool, BOOL)}


class Numbers:
    def __init__(self, lengths: Lengths) -> None:
        self._lengths = lengths
        self.fed: dict[tuple[sympy.Expr, DType], Tensor] = {}  # placeholders, which each call fills
        self._computed: dict[sympy.Expr, Tensor] = {}

    def operand(self, number: Any, float_type: DType) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        expr, (python_type, dtype) = expression(number), _TYPES.get(type(number), (float, float_type))
        if not expr.free_symbols:
            return python_type(expr)
        if python_type is int and expr.free_symbols <= self._lengths.unknowns.keys():
            return as_tensor(self._lengths.of(number), dtype)
        if python_type is bool or self.is_computed(number):
            known = {each: as_tensor(length, INT64) for each, length in self._lengths.unknowns.items()} | self._computed
            # PyTorch's formula is Python, which works on tensors as far as their operators go.
            with suppress(af.Error, TypeError, NameError):
                return as_tensor(evaluate(expr, {str(symbol): x for symbol, x in known.items()}), dtype)
        return self.fed.setdefault((expr, dtype), af.placeholder({}, dtype, str(expr)))

    def is_computed(self, number: Any) -> bool:
        return not expression(number).free_symbols.isdisjoint(self._computed)

    def bound(self, x: Any, like: Any) -> Any:
        """`x`, which is the value of `like` from here on if that is a symbol for a number that the data decides."""
        for symbol in free_unbacked_symbols(like) if isinstance(x, Tensor) and isinstance(like, SYMBOLIC) else ():
            if expression(like) in (symbol, sympy.Eq(symbol, 1)):
                self._computed[symbol] = x if isinstance(like, torch.SymFloat) else x.astype(INT64)
        return x

    @contextmanager
    def in_control_flow(self, results: Iterable[sympy.Symbol]) -> Iterator[None]:
        """No call could bring a number that only the device knows, so nothing in here may ask for one."""
        before = dict(self._lengths.unknowns), dict(self.fed), dict(self._computed)
        try:
            yield
            asked = {*self._lengths.unknowns, *(expr for expr, _ in self.fed)} - {*before[0]}
            if any(expr.free_symbols & {*self._computed, *results} for expr in asked):
                raise Unsupported("its data decides a shape")
        except af.Error:
            self._lengths.unknowns, self.fed, self._computed = before
            raise
