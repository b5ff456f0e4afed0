"""Values that decide shapes, axes and trip counts, worked out while importing."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np

from axfuse._assumptions import NeedsShapes, assuming, fixed, greater, is_at_least, is_equal, smaller
from axfuse._positional import leaf
from axfuse.graph.dtypes import FLOAT64, is_float
from axfuse.graph.errors import Error
from axfuse.graph.index import assign, counters
from axfuse.graph.lengths import Length, Size
from axfuse.graph.measured import Measured, with_measures
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.indexing import Gather
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import Fill, Iota, Placeholder, State
from axfuse.graph.primitives.loops import InLoop, Result, scopes
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View, view
from axfuse.graph.tensor import Tensor, fixed_shape, is_open, sizes, typical_count
from axfuse.onnx.model import Node
from axfuse.runtime.reference import RULES, accumulated

Probe: TypeAlias = Callable[[Tensor], np.ndarray]

_MOST_ON_HOST = 2**20  # elements
_LONGEST_SHAPE = 64
_FEW_PROGRAMS = 2


class Stepped(Exception):
    """Ends an import at its argument, a node of the main graph at which the host has to take over: see stepping.py."""


class Folder:
    """Evaluates shape arithmetic on the host.

    What the data decides is measured while the program runs, if it is a length. For all else it asks `probe`.
    """

    def __init__(
        self,
        probe: Probe,
        measures: bool = True,
        can_step: Callable[[Node], bool] | None = None,
        is_part: bool = False,
        keeps_gradients: bool = False,
    ) -> None:
        """The inputs of a part of a model count as computed."""
        self._can_step, self._is_part, self._programs = can_step, is_part, 0
        self.keeps_gradients = keeps_gradients  # whether the graph goes to a user, who may ask for them
        self.outermost: Node | None = None  # the main graph's node that is being imported
        self._probe, self._measures, self._in_body = probe, measures, False
        self._values: dict[Tensor, np.ndarray] = {}
        self._on_device: dict[Tensor, bool] = {}
        self._twins: dict[Tensor, Tensor] = {}
        self._by_recipe: dict[Hashable, Tensor] = {}
        self._measured: dict[Hashable, Size] = {}

    @contextmanager
    def in_body(self) -> Iterator[None]:
        """A loop's body is compiled once, so no shape in it may depend on the data."""
        before = self._probe, self._measures, self._in_body
        self._probe, self._measures, self._in_body = _refuse, False, True
        try:
            yield
        finally:
            self._probe, self._measures, self._in_body = before

    def step_if_possible(self) -> None:
        if self._measures and self.outermost and self._can_step and self._can_step(self.outermost):
            raise Stepped(self.outermost)

    def is_computed(self, x: Tensor) -> bool:
        """Whether only the device can tell its values."""
        return self._needs_device(x)

    def is_fed(self, x: Tensor) -> bool:
        """Whether it is one of the model's inputs, whose values seldom change if they decide shapes."""
        return isinstance(x.op, Placeholder) and not self._is_part

    def value(self, x: Tensor, pins: bool = True) -> np.ndarray:
        """The values of `x`. Floats are float64, and an array that holds open lengths has the type object.

        With `pins`, lengths that cannot stay formulas are fixed at those of the call at hand.
        """
        for node in _unseen(x, self._values, self._on_host):
            if self._on_host(node):
                with np.errstate(all="ignore"):
                    found = _evaluate(node, [self._values[source] for source in node.inputs], pins)
            elif math.prod(map(fixed, sizes(node))) > _MOST_ON_HOST:
                raise Error(f"a tensor of shape {node.shape} is too large to decide a shape.")
            elif (twin := self._first_twin(node)) in self._values:
                found = self._values[twin]
            else:
                found = self._values[twin] = _widened(self._probed(node), node)
            self._values[node] = _widened(found, node)
        return self._values[x]

    def _probed(self, x: Tensor) -> np.ndarray:
        """A program for it would run all that leads to it once more in each call."""
        if not isinstance(x.op, Placeholder):
            if self._programs >= _FEW_PROGRAMS or any(isinstance(node.op, Contract) for node in with_measures([x])):
                self.step_if_possible()
            self._programs += not self._in_body
        return self._probe(x)

    def lengths(self, x: Tensor) -> list[Size]:
        """The values of `x`, flat, as lengths. An input is not measured, since it may say -1 as well."""
        if not self._measures or not _is_shape_like(x):
            return list(map(_as_length, self.value(x).flat))
        found = []
        for source, at in (_entry(x, at) for at in np.ndindex(fixed_shape(x))):
            found.append(int(self.value(source)[at]) if self.is_fed(source) else self._length(source, at))
        return found

    def length(self, x: Tensor) -> Size:
        """The value of an integer without axes, which is not negative."""
        return self._length(x, ()) if self._measures else _as_length(self.value(x).item())

    def _length(self, x: Tensor, at: tuple[int, ...]) -> Size:
        if (found := self.formulas(x)) is not None:
            return _as_length(found[at])
        if (key := (self._first_twin(x), at)) not in self._measured:
            self._measured[key] = Measured(view(x, (), at))
        return self._measured[key]

    def formulas(self, x: Tensor) -> np.ndarray | None:
        """The values of `x` if they follow from the shapes alone, and lengths stay open in them."""
        if not self._needs_device(x):
            with suppress(NeedsShapes):
                return self.value(x, pins=False)
        return None

    def literal(self, x: Tensor) -> np.ndarray | None:
        """The values of `x` if they are the same at every call."""
        with assuming(None):
            found = self.formulas(x)
        return None if found is None or found.dtype == object else found

    def simplify(self, x: Tensor) -> Tensor:
        """A single number that is the same at every call, such as attention's scale, as a literal for the kernels."""
        if isinstance(x.op, Fill) or any(length != 1 for length in x.shape) or (found := self.literal(x)) is None:
            return x
        return leaf(found.astype(x.dtype), x.axes.names)

    def _on_host(self, x: Tensor) -> bool:
        """Shape arithmetic stays on the host even above a probe, so that one probe serves all that follows from it.
        A reduction does not: a count takes far fewer values than the mask that it counts.
        """
        if not self._needs_device(x):
            return True
        return bool(x.inputs) and not isinstance(x.op, Reduce | InLoop) and all(map(_is_shape_like, (x, *x.inputs)))

    def _first_twin(self, x: Tensor) -> Tensor:
        """The first node that is computed as `x` is. Exporters repeat themselves, and each probe is a program."""
        for node in _unseen(x, self._twins, lambda node: True):
            recipe = (node.op, node.axes.extents, node.dtype, *(id(self._twins[source]) for source in node.inputs))
            self._twins[node] = self._by_recipe.setdefault(recipe, node)
        return self._twins[x]

    def _needs_device(self, x: Tensor) -> bool:
        for node in _unseen(x, self._on_device, _may_fold):
            self._on_device[node] = not _may_fold(node) or any(self._on_device[source] for source in node.inputs)
        return self._on_device[x]


def _unseen(root: Tensor, seen: Container[Tensor], descend: Callable[[Tensor], bool]) -> Iterator[Tensor]:
    """The nodes under `root` that are not in `seen`, inputs first. The caller adds each one to `seen`."""
    stack = [root]
    while stack:
        node = stack[-1]
        if node in seen:
            stack.pop()
        elif descend(node) and (missing := [source for source in node.inputs if source not in seen]):
            stack += missing
        else:
            yield stack.pop()


def _refuse(x: Tensor) -> np.ndarray:
    raise Error("a shape inside a loop or a branch depends on the data.")


def _entry(x: Tensor, at: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
    """Where an element of `x` comes from, beneath views and concatenations."""
    while x.inputs and all(map(_is_shape_like, x.inputs)):
        op = x.op
        if isinstance(op, View) and not op.conditions(x.inputs[0].axes) and not is_open(x):
            place = assign(counters(sizes(x)), at)
            x, at = x.inputs[0], tuple(fixed(form.substitute(place).constant) for form in op.index)
        elif isinstance(op, Concat):
            parts, position = iter(x.inputs), at[op.axis]
            while position >= (length := fixed_shape(x := next(parts))[op.axis]):
                position -= length
            at = (*at[: op.axis], position, *at[op.axis + 1 :])
        else:
            break
    return x, at


def _as_length(number: Any) -> Size:
    return number if isinstance(number, Length) else int(number)


def _widened(values: np.ndarray, x: Tensor) -> np.ndarray:
    return values.astype(FLOAT64, copy=False) if is_float(x.dtype) and values.dtype != object else values


def _may_fold(x: Tensor) -> bool:
    return (
        not isinstance(x.op, Placeholder | State | InLoop | Result)
        and (not scopes([x])[x] or (isinstance(x.op, Iota) and not x.op.formula.terms))
        and None not in x.shape
        and typical_count(x) <= _MOST_ON_HOST
    )


def _is_shape_like(x: Tensor) -> bool:
    return not is_float(x.dtype) and None not in x.shape and typical_count(x) <= _LONGEST_SHAPE


def _evaluate(node: Tensor, inputs: list[np.ndarray], pins: bool) -> np.ndarray:
    op, shape = node.op, fixed_shape(node)
    if op.transparent:
        return inputs[0]
    if isinstance(op, Iota) and not op.formula.terms and is_open(node):
        return np.full(shape, op.formula.constant, object)
    if is_open(node) or any(array.dtype == object for array in inputs):
        try:
            found = np.broadcast_to(np.asarray(_with_open_lengths(node, inputs), object), shape)
        except NeedsShapes:
            if not pins:
                raise
            op, inputs = op.bind(fixed), [_pinned(array, source) for array, source in zip(inputs, node.inputs)]
        else:
            return found if any(isinstance(entry, Length) for entry in found.flat) else found.astype(node.dtype)
    return np.broadcast_to(np.asarray(RULES[type(op)](op, node, *inputs)).astype(node.dtype), shape)


def _pinned(array: np.ndarray, x: Tensor) -> np.ndarray:
    if array.dtype != object:
        return array
    numbers = [fixed(entry) if isinstance(entry, Length) else entry for entry in array.flat]
    return _widened(np.array(numbers, x.dtype).reshape(array.shape), x)


def _with_open_lengths(node: Tensor, inputs: list[np.ndarray]) -> Any:
    op = node.op
    if is_open(node):
        raise NeedsShapes
    if isinstance(op, View | Concat) or (isinstance(op, Gather) and inputs[1].dtype != object):
        return RULES[type(op)](op, node, *inputs)
    operands = [np.frompyfunc(_whole, 1, 1)(array.astype(object)) for array in inputs]
    holds_lengths = node.dtype.itemsize >= 4  # a narrower type would wrap or round them
    if isinstance(op, Map) and op.scalar in _ON_LENGTHS and (holds_lengths or op.scalar.compares):
        return np.frompyfunc(_ON_LENGTHS[op.scalar], len(operands), 1)(*operands)
    if isinstance(op, Reduce) and len(op.over) == 1 and holds_lengths:
        return np.frompyfunc(_ON_LENGTHS[op.combine], 2, 1).reduce(operands[0], op.over[0])
    if isinstance(op, Accumulate) and op.combine in _ON_LENGTHS and holds_lengths:
        return accumulated(op, np.frompyfunc(_ON_LENGTHS[op.combine], 2, 1), operands[0])
    raise NeedsShapes


def _whole(number: Any) -> Size:
    if isinstance(number, float) and not number.is_integer():
        raise NeedsShapes
    return _as_length(number)


def _quotient(a: Size, b: Size) -> Size:
    if not is_at_least(a, 0) or not is_at_least(b, 0):
        raise NeedsShapes
    return a // b


_ON_LENGTHS: dict[scalar.ScalarOp, Callable[..., Any]] = {
    scalar.ADD: operator.add,
    scalar.SUBTRACT: operator.sub,
    scalar.MULTIPLY: operator.mul,
    scalar.NEGATIVE: operator.neg,
    scalar.QUOTIENT: _quotient,
    scalar.MAXIMUM: greater,
    scalar.MINIMUM: smaller,
    scalar.ABSOLUTE: lambda a: a if is_at_least(a, 0) else -a,
    **dict.fromkeys((scalar.CAST, scalar.FLOOR, scalar.CEIL), lambda a: a),
    scalar.WHERE: lambda condition, a, b: a if condition else b,
    scalar.LESS: lambda a, b: not is_at_least(a, b),
    scalar.LESS_EQUAL: lambda a, b: is_at_least(b, a),
    scalar.EQUAL: is_equal,
    scalar.NOT_EQUAL: lambda a, b: not is_equal(a, b),
}
