"""The table of converters, and what each is told about its node.

A converter takes a `Call`, the node's inputs by position (None where one is left out) and its attributes by name.
An attribute that is not among its parameters is refused. What was an attribute in old opsets and is an input in new
ones is a single parameter.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from axfuse._assumptions import fixed
from axfuse._positional import axis_at
from axfuse.graph.axes import Axis
from axfuse.graph.errors import Error
from axfuse.graph.lengths import Length, Size
from axfuse.graph.ops.randomness import RandomState
from axfuse.graph.tensor import Tensor
from axfuse.onnx.folding import Folder
from axfuse.onnx.model import Graph, Node
from axfuse.onnx.tiny import Tiny

NEWEST_OPSET = 29  # the converters know no later meaning of an op

Value: TypeAlias = "Tensor | Tiny | list[Tensor] | None"  # a tensor, a sequence, or an optional without a value
Numbers: TypeAlias = "Tensor | Sequence[float] | float"  # an input or an attribute
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Converter(NamedTuple):
    function: Callable[..., Any]  # gives a Value, or a tuple of them for several outputs
    attributes: frozenset[str]
    tiny: bool  # whether it takes values of the tiny types


CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str, also: Sequence[str] = (), tiny: bool = False) -> Callable[[_Function], _Function]:
    """Enter a converter in the table. An op outside the standard domain is written "domain.Op".

    `also` names the attributes that go to its `**` parameter. With `tiny`, any input may be a `Tiny`.
    """

    def register(function: _Function) -> _Function:
        attributes = frozenset([*inspect.signature(function).parameters, *also][1:])
        CONVERTERS.update(dict.fromkeys(ops, Converter(function, attributes, tiny)))
        return function

    return register


@dataclass(frozen=True)
class Call:
    node: Node
    graph: Graph  # that the node is in
    folder: Folder
    run: Callable[[Graph, Sequence[Value]], list[Value]]  # imports a subgraph
    reserve: Callable[[int], None]  # refuses at once if that many more nodes would be too many
    random: RandomState
    attempt: Callable[[Callable[[], Any]], Any]  # builds a loop or a branch, or gives None if that is not possible

    @property
    def opset(self) -> int:
        return self.node.opset or 0

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    def numbers(self, source: Numbers) -> list[Any]:
        """The values, flat, which the graph is specialised on. Open lengths are among them as formulas."""
        found: list[Any] = np.ravel(self.folder.value(source) if isinstance(source, Tensor) else source).tolist()
        return found

    def extents(self, source: Numbers) -> list[Size]:
        """The values as lengths. Those that the data decides are measured at each call."""
        return self.folder.lengths(source) if isinstance(source, Tensor) else self.numbers(source)

    def ints(self, source: Numbers) -> list[int]:
        return [fixed(each) if isinstance(each, Length) else int(each) for each in self.numbers(source)]

    def integer(self, source: Numbers) -> int:
        found = self.ints(source)
        if len(found) != 1:
            raise Error(f"expected one number, but got {len(found)}.")
        return found[0]

    def axes(self, x: Tensor, source: Numbers | None) -> list[Axis]:
        """The axes of `x` at these positions, or all of them."""
        return list(x.axes) if source is None else [axis_at(x, axis) for axis in self.ints(source)]


def choose(options: dict[str, Any], key: str, what: str) -> Any:
    """The entry for a string attribute."""
    if key not in options:
        raise Error(f'{what} "{key}" is not supported. These are: {", ".join(options)}.')
    return options[key]


def refuse(**features: object) -> None:
    """Raise if the node uses one of these inputs or attributes."""
    for name, value in features.items():
        if isinstance(value, Tensor) or value:
            raise Error(f"its {name} is not supported.")
