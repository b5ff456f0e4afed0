"""One import of a model for particular feeds, with the values in them that the graph turned out to depend on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from axfuse.graph.errors import Error
from axfuse.graph.ops.randomness import RandomState
from axfuse.graph.origin import Origin, inheriting
from axfuse.graph.primitives.leaves import Placeholder, Variable, placeholder
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order
from axfuse.onnx.feeds import Feed, input_axes
from axfuse.onnx.importer import import_graph
from axfuse.onnx.model import Model, ValueInfo
from axfuse.onnx.registry import Value
from axfuse.runtime.factory import executor

_MOST_COMPUTED_PROBES = 64  # each is a program that starts again from the inputs


class Program:
    """Computes some tensors from the fed arrays and the random state."""

    def __init__(
        self, outputs: Sequence[Tensor], placeholders: Sequence[Tensor], random: Variable, options: Mapping[str, Any]
    ) -> None:
        nodes = set(in_order(outputs))
        self._used = [number for number, node in enumerate(placeholders) if node in nodes]
        self._random = random if random in nodes else None
        self._function = executor(list(outputs), *(placeholders[number] for number in self._used), **options)
        plan = self._function.plan
        self.own_bytes = sum(int(x.size) for x in plan.program.buffers if x.role in ("prepared", "result"))

    def __call__(self, arrays: Sequence[np.ndarray], state: np.ndarray) -> list[np.ndarray]:
        if self._random is not None:
            self._random.assign(state)  # so that every program of one call sees the same draws
        results: list[np.ndarray] = self._function(*(arrays[number] for number in self._used))
        return results


class Reader(NamedTuple):
    """Stands for a `Program` that would only give back one of the fed arrays."""

    number: int
    own_bytes: int = 0

    def __call__(self, arrays: Sequence[np.ndarray], state: np.ndarray) -> list[np.ndarray]:
        return [arrays[self.number].copy()]


class Trace:
    """A probe is a value that decides a shape, a branch or a trip count, and that the inputs decide in turn. It is an
    input itself, or is computed on the device by a program of its own. Every import of one model asks for the same
    probes in the same order for as long as their values agree, so those in `probed` are not computed again.
    """

    def __init__(
        self,
        model: Model,
        feeds: Mapping[str, Feed],
        options: Mapping[str, Any],
        state: np.ndarray | None = None,
        probed: Sequence[np.ndarray] = (),
    ) -> None:
        self._options, self._random = options, RandomState(0)
        self._state = self._random.state.numpy() if state is None else state
        self.probed = list(probed)
        self.probes: list[Program | Reader | None] = []  # None for those that were given
        self._computed = 0
        declared = {info.name: info for info in model.graph.inputs}
        given = {name: _placeholders(declared[name], feed) for name, feed in feeds.items()}
        self.placeholders: list[Tensor] = flatten(given.values())
        self.arrays: list[np.ndarray] = flatten(feeds.values())
        self.values = import_graph(model, given, self._probe, self._random)

    def compile(self, outputs: Sequence[Tensor]) -> Program:
        return Program(outputs, self.placeholders, self._random.state, self._options)

    def _probe(self, x: Tensor) -> np.ndarray:
        self._computed += not isinstance(x.op, Placeholder)
        if self._computed > _MOST_COMPUTED_PROBES:
            raise Error(
                f"the model's shapes and branches depend on computed values over {_MOST_COMPUTED_PROBES} times."
            )
        if len(self.probes) < len(self.probed):
            self.probes.append(None)
        else:
            fed = [Reader(number) for number, node in enumerate(self.placeholders) if node is x]
            self.probes.append(probe := fed[0] if fed else self.compile([x]))
            self.probed += probe(self.arrays, self._state)
        return self.probed[len(self.probes) - 1]


def flatten(values: Iterable[Any]) -> list[Any]:
    """The tensors or arrays in some values, of which each may be a sequence or None."""
    return [item for value in values if value is not None for item in (value if isinstance(value, list) else [value])]


def _placeholders(info: ValueInfo, feed: Feed) -> Value:
    with inheriting(Origin(f'the model\'s input "{info.name}"')):
        made = [
            placeholder(input_axes(info, each.shape, each.dtype), each.dtype, info.name) for each in flatten([feed])
        ]
    return made if isinstance(feed, list) else next(iter(made), None)
