"""A model that no one program can hold: a loop's shapes change, say, or the data chooses between unlike branches.

The host steps through such loops and branches. What lies before, inside and after them is compiled in parts, with open
lengths.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from axfuse.graph.errors import DeviceError, Error
from axfuse.graph.size_classes import Given
from axfuse.onnx.element_types import NAMES, TINY_BITS, TINY_TENSORS
from axfuse.onnx.host_sequences import SEQUENCE_OPS, Held, joined
from axfuse.onnx.interface import Feed, ValueInfo, flatten
from axfuse.onnx.model import Graph, Node, default_attributes
from axfuse.onnx.ops.stacks import empty_stack
from axfuse.onnx.resident import Resident
from axfuse.onnx.route import Request, Route
from axfuse.onnx.stages import Part, Stages
from axfuse.runtime.device.devices import Device
from axfuse.runtime.device.memory import upload

Values: TypeAlias = dict[str, Any]  # each is a `Held`, a list of them, or None

_TRUE = Held(np.array(True))
_LARGE = 2**15  # elements
_DRAWS_APART = 2**64  # from one run of a part to the next, in the random stream


class FedPart(NamedTuple):
    """A part with the values of one run, which say which of its lengths are open."""

    part: Part
    given: Values

    @property
    def key(self) -> Hashable:
        return self.part.path, *[_kind(x) if isinstance(x, Held) else None for x in self.given.values()]

    @property
    def inputs(self) -> list[ValueInfo]:
        return [
            _declared(name, x) if isinstance(x, Held) else ValueInfo(name, [], "") for name, x in self.given.items()
        ]

    def graph(self) -> Graph:
        return replace(self.part.graph, inputs=self.inputs)


def _kind(x: Held) -> Hashable:
    return x.array.dtype, *sorted(x.open_axes)


def _declared(name: str, x: Held) -> ValueInfo:
    shape: Any = [None if axis in x.open_axes else length for axis, length in enumerate(x.array.shape)]
    return ValueInfo(name, shape, f"tensor({NAMES[x.array.dtype]})", ranked=True)


Answer: TypeAlias = Callable[[Sequence[str], Mapping[str, Feed], tuple[Any, ...], FedPart], tuple[Route, list[Any]]]


class Stepper:
    """For one call. `kept` lasts from call to call, and has the graphs' stages and the values of constant parts.

    Large values stay on `gpu` between parts. Small ones get through the host sooner.
    """

    def __init__(self, answer: Answer, request: Request, kept: dict[Hashable, Any], gpu: Device | None) -> None:
        self._answer, self._request, self._kept, self._gpu = answer, request, kept, gpu
        self._draws = itertools.count(request.number, _DRAWS_APART)

    def answer(
        self, graph: Graph, names: Sequence[str], feeds: Mapping[str, Feed], opened: Sequence[Given], stepped: int
    ) -> list[Any]:
        """The outputs of a model whose import has ended at its node number `stepped`."""
        numbers, types = itertools.count(), {info.name: info.type for info in graph.inputs}

        def held(name: str, array: Any) -> Held:
            number = next(numbers)
            open_axes = frozenset(length.axis for length in opened if length.input == number)
            return Held(array.view(TINY_TENSORS.get(types[name], array.dtype)), open_axes)

        def own(x: Held) -> Any:
            return x.array if self._request.resident and not isinstance(x.array, np.ndarray) else np.array(x.array)

        given = {name: _each(partial(held, name), feed) for name, feed in feeds.items()}
        if (path := repr([names, *feeds])) not in self._kept:
            self._kept[path] = Part(replace(graph, outputs=[ValueInfo(name, [], "") for name in names]), path)
        return [_each(own, x) for x in self._through(self._kept[path], given, stepped)]

    def _through(self, part: Part, given: Values, stepped: int) -> list[Any]:
        path = f"{part.path}@{stepped}"
        if path not in self._kept:
            self._kept[path] = Stages(part.graph, given, part.graph.nodes[stepped], path)
        return self._outputs(self._kept[path], given)

    def _outputs(self, stages: Stages, given: Values) -> list[Any]:
        values = dict(given)
        for turn, step in enumerate(stages.steps):
            if isinstance(step, Part):
                values.update(zip((info.name for info in step.graph.outputs), self._part(step, values)))
            else:
                with _blaming(step):
                    values.update(zip(step.outputs, self._node(step, stages, turn, values)))
        return [values[info.name] for info in stages.graph.outputs]

    def _part(self, part: Part, values: Values) -> Any:
        if part in self._kept:
            return self._kept[part]
        given = {info.name: values[info.name] for info in part.graph.inputs}
        resident = any(map(self._is_large, flatten(given.values())))
        feeds = {name: _each(partial(_fed, resident), x) for name, x in given.items()}
        arrays, request = flatten(feeds.values()), self._request
        call = arrays, tuple([x.shape for x in arrays]), request.draws, request.seed, next(self._draws), resident
        route, outputs = self._answer(tuple([x.name for x in part.graph.outputs]), feeds, call, FedPart(part, given))
        if route.last is None:
            assert route.stepped is not None
            return self._through(part, given, route.stepped)
        program = route.last.program
        shapes = (program.buffers[number].shape for number in program.outputs)
        opened = (frozenset([axis for axis, n in enumerate(shape) if isinstance(n, str)]) for shape in shapes)
        found = [_each(lambda array: Held(array, next(opened)), output) for output in outputs]
        if part.is_constant:
            self._kept[part] = found
        return found

    def _is_large(self, x: Held) -> bool:
        return self._gpu is not None and math.prod(x.array.shape) >= _LARGE

    def _placed(self, x: Held) -> Held:
        """What every trip reads goes to the device once."""
        if self._gpu is None or not isinstance(x.array, np.ndarray) or not self._is_large(x):
            return x
        return x._replace(array=Resident(self._gpu, upload(self._gpu, x.array), x.array.shape, x.array.dtype))

    def _node(self, node: Node, stages: Stages, turn: int, values: Values) -> Sequence[Any]:
        def runner(attribute: str, arguments: int) -> Callable[..., list[Any]]:
            body, path = node.attributes[attribute], f"{stages.path}/{turn}.{attribute}"
            names = [info.name for info in body.inputs[:arguments]]
            if path not in self._kept:
                graph, passed = stages.body_of(body)
                self._kept[path] = Stages(graph, [*names, *passed.values()], None, path), passed
            inner, passed = self._kept[path]
            outer = {there: _each(self._placed, values[here]) for here, there in passed.items()}
            return lambda *given: self._outputs(inner, outer | dict(zip(names, given, strict=True)))

        inputs: list[Any] = [values[name] if name else None for name in node.inputs]
        if node.op == "Identity":
            return inputs
        if node.op == "If":
            return runner("then_branch" if inputs[0].number() else "else_branch", 0)()
        if node.op == "Loop":
            return _loop(runner("body", max(len(inputs), 2)), node.attributes["body"].outputs, *inputs)
        return [SEQUENCE_OPS[node.op](*inputs, **default_attributes(node.op, "", node.opset) | node.attributes)]


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except DeviceError:
        raise
    except Error as error:
        raise type(error)(f"cannot run {node.label} ({node.op}): {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise Error(
            f"cannot run {node.label} ({node.op}): its inputs or attributes are not valid ({error})."
        ) from error


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """For a tensor, for each of a sequence's, or for none."""
    return list(map(function, value)) if isinstance(value, list) else None if value is None else function(value)


def _fed(resident: bool, x: Held) -> Any:
    array = x.array if resident else np.asarray(x.array)
    return array.view(np.dtype("uint8")) if array.dtype in TINY_BITS else array


def _loop(
    body: Callable[..., list[Any]],
    ends: Sequence[ValueInfo],
    trips: Held | None,
    condition: Held | None = None,
    *carried: Any,
) -> list[Any]:
    going, rows = condition or _TRUE, []
    for trip in itertools.count() if trips is None else range(trips.number()):
        if condition and not going.number():
            break
        going, *results = body(Held(np.array(trip, np.int64)), going, *carried)
        carried = tuple(map(_as_changed, results, carried))
        rows.append(results[len(carried) :])
    stacks = [joined(list(column), axis=0, new_axis=True) for column in zip(*rows)]
    return [*carried, *(stacks if rows else map(_no_rows, ends[1 + len(carried) :]))]


def _as_changed(new: Any, old: Any) -> Any:
    """A length that differs from the last trip's is open from then on."""
    if not (isinstance(new, Held) and isinstance(old, Held) and new.array.ndim == old.array.ndim):
        return new
    changed = (axis for axis, pair in enumerate(zip(new.array.shape, old.array.shape)) if pair[0] != pair[1])
    return Held(new.array, new.open_axes.union(old.open_axes, changed))


def _no_rows(declared: ValueInfo) -> Held:
    return Held(np.empty(*empty_stack(declared, 0)), frozenset([0]))
