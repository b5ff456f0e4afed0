"""What an executor computes: outputs and updates as a function of placeholders, and its binding to lengths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from axfuse.graph.arguments import arranged
from axfuse.graph.binding import bind_graph, refuse_measures
from axfuse.graph.collector import collector_paused
from axfuse.graph.dtypes import is_float
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.lengths import Atom, Size, Unknown, bind
from axfuse.graph.limits import check_limits
from axfuse.graph.measured import with_measures
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import Placeholder, Variable
from axfuse.graph.primitives.views import align
from axfuse.graph.printing import Print, show
from axfuse.graph.size_classes import Given
from axfuse.graph.tensor import Op, Tensor, check_tensors
from axfuse.graph.trees import Tree, flatten_request

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Updating(Op):
    """Its first input. An executor that computes it also gives its second input, a variable, its third."""

    suits_loops: bool  # one update in a call will do, however many trips read it
    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor | None:
        return upstream if position == 0 else None


def updating(value: Tensor, variable: Variable, new: Tensor, suits_loops: bool = False) -> Tensor:
    """`value`, with the side effect that `variable` becomes `new`: for running statistics and random state."""
    return Tensor(Updating(suits_loops), [value, variable, _as_update(variable, new)], value.axes, value.dtype)


class Computation:
    """The checked arguments of `executor` or `reference`."""

    @collector_paused()
    def __init__(self, outputs: Tree, inputs: Sequence[Tensor], updates: Mapping[Variable, Tensor] | None) -> None:
        if outputs is None:  # as a tree it would be empty, but it is likelier a function's missing result
            check_tensors("compute", outputs)
        self.outputs, self.structure = flatten_request(outputs)
        self.inputs = list(inputs)
        check_tensors("compute", *self.outputs)
        self.request = self.structure.rebuild(self.outputs)
        if callable(updates) or isinstance(updates, Tensor):
            raise Error("updates maps variables to their next values, as optimizer.minimize(loss) does.")
        self.updates = {variable: _as_update(variable, new) for variable, new in dict(updates or {}).items()}
        nodes = with_measures(self.roots)
        implied = [node.inputs[1:] for node in nodes if isinstance(node.op, Updating)]
        explicit = set(self.updates)
        for variable, new in implied:  # of several, the last in the graph wins; an explicit update beats all
            if variable not in explicit:
                self.updates[variable] = new  # type: ignore[index]
        self._printed = [node for node in nodes if isinstance(node.op, Print)]
        self.outputs += [node.inputs[0] for node in self._printed]
        self._check_inputs(nodes)
        check_limits([*self.inputs, *nodes])
        self._names = [getattr(node.op, "name", None) for node in self.inputs]
        self.labels = [_label(node, number) for number, node in enumerate(self.inputs)]

    @property
    def roots(self) -> list[Tensor]:
        """The outputs, then the updated variables' new values."""
        return [*self.outputs, *self.updates.values()]

    def packed(self, results: Sequence[Any]) -> Tree:
        """A value for each output, in the structure that was asked for. Those of `debug_print` are shown here."""
        for number, node in enumerate(self._printed, len(self.outputs) - len(self._printed)):
            show(node, results[number])
        return results[0] if self.structure.kind is None else self.structure.rebuild(results)

    def unpacked(self, tree: Tree) -> list[Any]:
        """The converse. A plain list is taken too, and None stands for one output."""
        return [*self.structure.flat(tree, "out="), *[None] * len(self._printed)]

    def _check_inputs(self, nodes: Sequence[Tensor]) -> None:
        for number, node in enumerate(self.inputs):
            if not isinstance(node, Tensor) or not isinstance(node.op, Placeholder):
                hint = " Pass each placeholder as its own argument." if isinstance(node, Sequence) else ""
                raise Error(f"input {number} must be a placeholder, but is {node!r}.{hint}")
        given = set(self.inputs)
        if len(given) != len(self.inputs):
            raise Error("a placeholder is listed twice among the inputs.")
        for node in nodes:
            if isinstance(node.op, Placeholder) and node not in given:
                raise Error(f"the outputs need {node!r}, made at {node.origin}. List it among the inputs.")

    def arrange(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """A call's arguments in the order of the inputs."""
        return arranged(self._names, self.labels, positional, named)

    def bind(self, shapes: Sequence[Shape]) -> tuple[list[Tensor], list[Tensor]]:
        """The roots and the inputs for exactly these input shapes, with every length checked."""
        graph = bind_graph(self.roots, self.inputs, self.lengths(shapes))
        refuse_measures(graph)
        return list(graph.roots), list(graph.inputs)

    def lengths(self, shapes: Sequence[Shape]) -> dict[Unknown, Given]:
        """The inputs' open lengths in a call. Raises if a shape does not suit its input."""
        if len(shapes) != len(self.inputs):
            raise Error(f"expected {len(self.inputs)} shapes ({', '.join(self.labels)}), but got {len(shapes)}.")
        given: dict[Unknown, Given] = {}
        for number, (node, label, shape) in enumerate(zip(self.inputs, self.labels, shapes)):
            if len(shape) != len(node.axes):
                raise AxisError(f"{label} has the axes {node.axes}, but got an array of shape {tuple(shape)}.")
            for axis, (extent, length) in enumerate(zip(node.axes.extents, shape)):
                if isinstance(extent, Unknown):
                    given.setdefault(extent, Given(int(length), number, axis))
        values: dict[Atom, Size] = {unknown: each.value for unknown, each in given.items()}
        for node, label, shape in zip(self.inputs, self.labels, shapes):
            expected = [bind(extent, values) for extent in node.axes.extents]
            for own, wanted, length in zip(node.axes, expected, shape):
                if wanted != length:
                    transposed = sorted(map(str, expected)) == sorted(map(str, shape))
                    raise AxisError(
                        f'{label} {node.axes} needs length {wanted} on "{own.name}", but got an array of shape '
                        f"{tuple(shape)}.{' Are its axes in another order?' * transposed}"
                    )
        return given


def _label(node: Tensor, number: int) -> str:
    name = getattr(node.op, "name", None)
    return f'input "{name}"' if name else f"input {number}"


def _as_update(variable: Variable, new: Tensor) -> Tensor:
    if not isinstance(variable, Variable):
        raise Error(f"only a variable can be updated, but got {variable!r}.")
    check_tensors("update a variable with", new)
    if set(new.axes.names) != set(variable.axes.names):
        raise AxisError(f"cannot update {variable.op.label} {variable.axes} with a value that has the axes {new.axes}.")
    if is_float(new.dtype) and not is_float(variable.dtype):
        raise Error(f"cannot update {variable.op.label} of {variable.dtype} with {new.dtype}. Use .astype().")
    return align(cast(new, variable.dtype), variable.axes, "update")
