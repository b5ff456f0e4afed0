"""Values that decide shapes, axes and trip counts, worked out while importing."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from axfuse._positional import NeedsShapes, leaf
from axfuse.graph.dtypes import FLOAT64, is_float
from axfuse.graph.errors import Error
from axfuse.graph.index import Index, Unknown, as_index, greatest, least, settle
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.indexing import Gather
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import Fill, Iota, Placeholder, State
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, sizes
from axfuse.runtime.reference import RULES

Probe: TypeAlias = Callable[[Tensor], np.ndarray]

_MOST_ON_HOST = 2**20  # elements
_LONGEST_SHAPE = 64


class Folder:
    """Evaluates shape arithmetic on the host. What it cannot, because that depends on the inputs, it asks `probe`."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._values: dict[Tensor, np.ndarray] = {}
        self._on_device: dict[Tensor, bool] = {}
        self._twins: dict[Tensor, Tensor] = {}
        self._by_recipe: dict[Hashable, Tensor] = {}

    def value(self, x: Tensor) -> np.ndarray:
        """The values of `x`. Floats are float64, and an array that holds open lengths has the type object."""
        for node in _unseen(x, self._values, self._on_host):
            if self._on_host(node):
                with np.errstate(all="ignore"):
                    found = _evaluate(node, [self._values[source] for source in node.inputs])
            elif None in node.shape:
                raise NeedsShapes
            elif math.prod(sizes(node)) > _MOST_ON_HOST:
                raise Error(f"a tensor of shape {node.shape} is too large to decide a shape.")
            elif (twin := self._first_twin(node)) in self._values:
                found = self._values[twin]
            else:
                found = self._values[twin] = _widened(self._probe(node), node)
            self._values[node] = _widened(found, node)
        return self._values[x]

    def literal(self, x: Tensor) -> np.ndarray | None:
        """The values of `x` if they are the same at every call."""
        if not self._needs_device(x):
            with suppress(NeedsShapes):
                if (found := self.value(x)).dtype != object:
                    return found
        return None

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
        return bool(x.inputs) and not isinstance(x.op, Reduce) and all(map(_is_shape_like, (x, *x.inputs)))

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


def _widened(values: np.ndarray, x: Tensor) -> np.ndarray:
    return values.astype(FLOAT64, copy=False) if is_float(x.dtype) else values


def _may_fold(x: Tensor) -> bool:
    return not isinstance(x.op, Placeholder | State) and None not in x.shape and math.prod(sizes(x)) <= _MOST_ON_HOST


def _is_shape_like(x: Tensor) -> bool:
    return not is_float(x.dtype) and None not in x.shape and math.prod(sizes(x)) <= _LONGEST_SHAPE


def _evaluate(node: Tensor, inputs: list[np.ndarray]) -> np.ndarray:
    op = node.op
    if op.transparent:
        return inputs[0]
    if isinstance(op, Iota) and any(isinstance(variable, Unknown) for variable in op.formula.variables):
        if is_float(node.dtype) or not all(isinstance(variable, Unknown) for variable in op.formula.variables):
            raise NeedsShapes
        return np.full(sizes(node), op.formula, object)
    if any(array.dtype == object for array in inputs):
        found = np.broadcast_to(np.asarray(_with_open_lengths(node, inputs), object), sizes(node))
        if any(isinstance(settle(entry), Index) for entry in found.flat):
            return found
        return np.array([settle(entry) for entry in found.flat], node.dtype).reshape(sizes(node))
    return np.broadcast_to(np.asarray(RULES[type(op)](op, node, *inputs)).astype(node.dtype), sizes(node))


def _with_open_lengths(node: Tensor, inputs: list[np.ndarray]) -> Any:
    op = node.op
    if isinstance(op, View | Concat) or (isinstance(op, Gather) and inputs[1].dtype != object):
        return RULES[type(op)](op, node, *inputs)
    operands = [array.astype(object) for array in inputs]
    if isinstance(op, Map) and op.scalar in _ON_LENGTHS and not is_float(node.dtype):
        return np.frompyfunc(_ON_LENGTHS[op.scalar], len(operands), 1)(*operands)
    if isinstance(op, Reduce) and len(op.over) == 1:
        return np.frompyfunc(_ON_LENGTHS[op.combine], 2, 1).reduce(operands[0], op.over[0])
    raise NeedsShapes


def _decided(holds: bool, fails: bool) -> bool:
    if not holds and not fails:
        raise NeedsShapes
    return holds


def _less(a: Any, b: Any) -> bool:
    difference = as_index(a) - b
    return _decided(difference.high < 0, difference.low >= 0)


def _equal(a: Any, b: Any) -> bool:
    difference = as_index(a) - b
    return _decided(difference == 0, difference.low > 0 or difference.high < 0)


def _quotient(a: Any, b: Any) -> Any:
    if _less(a, 0) or _less(b, 0):
        raise NeedsShapes
    return as_index(a) // b


_ON_LENGTHS: dict[scalar.ScalarOp, Callable[..., Any]] = {
    scalar.ADD: operator.add,
    scalar.SUBTRACT: operator.sub,
    scalar.MULTIPLY: operator.mul,
    scalar.NEGATIVE: operator.neg,
    scalar.QUOTIENT: _quotient,
    scalar.MAXIMUM: greatest,
    scalar.MINIMUM: least,
    scalar.ABSOLUTE: lambda a: -a if _less(a, 0) else a,
    scalar.CAST: lambda a: a,
    scalar.WHERE: lambda condition, a, b: a if condition else b,
    scalar.LESS: _less,
    scalar.LESS_EQUAL: lambda a, b: not _less(b, a),
    scalar.EQUAL: _equal,
    scalar.NOT_EQUAL: lambda a, b: not _equal(a, b),
}
