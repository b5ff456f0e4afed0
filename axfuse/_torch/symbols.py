"""PyTorch's symbolic numbers, as open lengths in a graph and as values at a call."""

from __future__ import annotations

import functools
import math
from types import CodeType
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from axfuse._torch.tensors import memory_order
from axfuse.graph.lengths import Size, Unknown, greatest, least, product

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Bindings = dict[str, Any]  # the value of each symbol, by its name

_EXTREMES = {sympy.Max: greatest, functions.Max: greatest, sympy.Min: least, functions.Min: least}


def expression(number: Any) -> sympy.Expr:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def evaluate(expr: sympy.Expr, bindings: Bindings) -> Any:
    return eval(_code(expr), {"math": math, "torch": torch}, bindings)


@functools.lru_cache(4096)
def _code(expr: sympy.Expr) -> CodeType:
    """The same Python that PyTorch writes for its guards."""
    return compile(PythonPrinter().doprint(expr), "<length>", "eval")


def places(example: Any) -> list[tuple[str, int]]:
    """The symbols that `example` shows plainly, each with its place in `numbers(example)`."""
    found = [(number.node.expr, place) for place, number in enumerate(numbers(example)) if isinstance(number, SYMBOLIC)]
    return [(expr.name, place) for expr, place in found if expr.is_Symbol]


def numbers(value: Any) -> list[Any]:
    """The numbers that describe a value, and so may be symbols in its example."""
    if isinstance(value, torch.Tensor):
        return [*value.shape, *value.stride(), value.storage_offset()] if value.layout == torch.strided else []
    if isinstance(value, list | tuple):
        return [number for item in value for number in numbers(item)]
    return [value]


def is_dense(example: torch.Tensor) -> bool:
    """Whether the elements are known to fill the start of their storage."""
    step = 1
    for dim in reversed(memory_order(example)):
        if expression(example.shape[dim]) != 1 and expression(example.stride(dim)) != expression(step):
            return False
        step = step * example.shape[dim]
    return bool(expression(example.storage_offset()) == 0)


class Lengths:
    """The open lengths of one graph. Each stands for an expression that is never negative."""

    def __init__(self) -> None:
        self.unknowns: dict[sympy.Expr, Unknown] = {}

    def of(self, number: int | torch.SymInt) -> Size:
        if isinstance(number, int):
            return number
        return self._convert(number.node.expr, number.node.shape_env)

    def _convert(self, expr: sympy.Expr, shape_env: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if (whole := self._from_parts(expr, shape_env)) is not None:
            return whole
        if shape_env.bound_sympy(expr).lower >= 0:
            return self._unknown(expr)
        return self._unknown(functions.Max(expr, 0)) - self._unknown(functions.Max(-expr, 0))

    def _from_parts(self, expr: sympy.Expr, shape_env: Any) -> Size | None:
        if not expr.args or not all(part.is_integer for part in expr.args):
            return None
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return product([self._convert(expr.base, shape_env)] * int(expr.exp))
        divides = isinstance(expr, functions.FloorDiv) and shape_env.bound_sympy(expr.args[1]).lower > 0
        if not (expr.is_Add or expr.is_Mul or divides or type(expr) in _EXTREMES):
            return None
        first, *others = (self._convert(part, shape_env) for part in expr.args)
        if divides:
            return first // others[0]
        if expr.is_Mul:
            return product([first, *others])
        for other in others:
            first = first + other if expr.is_Add else _EXTREMES[type(expr)](first, other)
        return first

    def _unknown(self, expr: sympy.Expr) -> Unknown:
        if expr not in self.unknowns:
            self.unknowns[expr] = Unknown()
        return self.unknowns[expr]
