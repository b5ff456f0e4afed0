"""A graph bound to a call. Each length becomes a number, or stays open under a name that the program knows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from axfuse.graph.axes import Axes, Axis, Requirement, require
from axfuse.graph.equalities import Equalities
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.index import Resolve
from axfuse.graph.lengths import Atom, Formula, Size, Trip, Unknown, bind, last_round, opened, unknowns_in, value_of
from axfuse.graph.limits import check_limits
from axfuse.graph.measured import TYPICAL_MEASURE, measured_by, with_measures
from axfuse.graph.primitives.loops import scopes
from axfuse.graph.primitives.views import IndexMap
from axfuse.graph.size_classes import Given
from axfuse.graph.tensor import Tensor, is_open, open_lengths


@dataclass(frozen=True)
class BoundGraph:
    """What the compiler takes."""

    roots: Sequence[Tensor]
    inputs: Sequence[Tensor]
    lengths: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # for each open one, an input and an axis
    assumptions: Sequence[Requirement] = ()  # where one fails, the call needs another graph
    checks: Sequence[Requirement] = ()  # where one fails, the call is wrong
    measures: Mapping[Unknown, Tensor] = field(default_factory=dict)  # the lengths that the data decides


def bind_graph(
    roots: Sequence[Tensor],
    inputs: Sequence[Tensor],
    given: Mapping[Unknown, Given],
    assumptions: Sequence[Requirement] = (),
    measure: Callable[[Tensor, Sequence[Tensor]], int] | None = None,
) -> BoundGraph:
    """Raises if this call's lengths do not suit the graph.

    `measure` gives the value of a bound node, from the bound inputs. Without it, measured lengths stay open.
    """
    nodes = with_measures([*inputs, *roots])
    if not any(map(is_open, nodes)):
        return BoundGraph(roots, inputs)
    _check_scopes(nodes, roots)
    binder = _Binder(given)
    if measure is None:
        binder.name_measures(nodes)
        binder.learn([*assumptions, *(x for node in nodes for x in _requirements(node))])
    bound: dict[Tensor, Tensor] = {}
    for node in nodes:
        for length in measured_by(node) if measure else ():
            if measure and length not in binder.names:
                binder.names[length] = measure(bound[length.source], [bound[x] for x in inputs])
        binder.name_trips(node)
        binder.check(node)
        bound[node] = _bound(node, [bound[source] for source in node.inputs], binder.resolve)
    check_limits(list(bound.values()))
    assumed = require(each.bind(binder.named) for each in assumptions)
    return BoundGraph(
        [bound[root] for root in roots],
        [bound[node] for node in inputs],
        binder.lengths,
        list(dict.fromkeys([*binder.assumptions, *assumed])),
        list(binder.checks.values()),
        {length: bound[source] for length, source in binder.sources.items()},
    )


def with_lengths(nodes: Sequence[Tensor], resolve: Resolve) -> dict[Tensor, Tensor]:
    """Each of `nodes`, given in order, with other lengths."""
    bound: dict[Tensor, Tensor] = {}
    for node in nodes:
        bound[node] = _bound(node, [bound[source] for source in node.inputs], resolve)
    return bound


def refuse_measures(graph: BoundGraph) -> None:
    if graph.measures:
        made = next(iter(graph.measures.values())).origin
        raise Error(f"this needs lengths that follow from the shapes, but the data decides the one made at {made}.")


class _Binder:
    def __init__(self, given: Mapping[Unknown, Given]) -> None:
        self.names: dict[Atom, Size] = {}
        self.lengths: dict[str, tuple[int, int]] = {}
        self.sources: dict[Unknown, Tensor] = {}
        self.assumptions: list[Requirement] = []
        self.checks: dict[tuple[Size, Size, bool], Requirement] = {}
        self._values: dict[str, int] = {}
        self._equalities = Equalities()
        self.named, self.resolve = cache(self._named), cache(self._resolve)
        for unknown, length in given.items():
            name = f"n{len(self.lengths)}"
            self.names[unknown] = length.value if length.typical is None else Unknown(name, length.typical)
            if length.typical is not None:
                self.lengths[name], self._values[name] = (length.input, length.axis), length.value

    def name_measures(self, nodes: Sequence[Tensor]) -> None:
        """A length is read back one round after the last of those that its source needs."""
        rounds: dict[Tensor, int] = {}
        for node in nodes:
            needed = measured_by(node)
            for length in (each for each in needed if each not in self.names):
                named = Unknown(f"m{len(self.sources)}", TYPICAL_MEASURE, rounds[length.source] + 1)
                self.names[length], self.sources[named] = named, length.source
            rounds[node] = max([0, *(rounds[x] for x in node.inputs), *(last_round(self.names[x]) for x in needed)])

    def name_trips(self, node: Tensor) -> None:
        for trip in (x for size in open_lengths(node) for x in size.unknowns if isinstance(x, Trip)):
            if trip not in self.names:
                self.names[trip] = Trip(trip.limit and self.resolve(trip.limit), trip.reverse, f"t{len(self.names)}")

    def learn(self, requirements: Iterable[Requirement]) -> None:
        """Lengths that have to be equal become one, so that passes see through the views between them."""
        for left, right in dict.fromkeys(each[:2] for each in requirements if not each.at_least):
            self._equalities.add(self.named(left), self.named(right))

    def check(self, node: Tensor) -> None:
        if not is_open(node):
            return
        requirements = list(_requirements(node))
        self._check_given(node)
        for axis in (axis for axis in node.axes if axis.length is None):
            message = f'"{axis.name}" would have the length {{left}}.'
            requirements.append(Requirement(opened(axis.extent), 0, message, at_least=True))
        named = [each.bind(self.named) for each in requirements]
        named = [each for each in named if (each.left, each.right, each.at_least) not in self.checks]
        for each in require(named, f" The op was made at {node.origin}.") if named else ():
            self.checks[each.left, each.right, each.at_least] = each
            if not last_round(each.left) and not last_round(each.right):
                require([each.bind(lambda size: value_of(size, self._values))])

    def _check_given(self, node: Tensor) -> None:
        for axis in node.axes:
            if not unknowns_in(axis.extent) <= self.names.keys():
                raise AxisError(
                    f'no input gives the length of "{axis.name}" in {node.axes}, made at {node.origin}. Each None is a '
                    f'new length. To use that of a tensor x, give its axis, as in [x.axes["{axis.name}"]], or all of '
                    "x.axes."
                )
        if not all(unknowns_in(size) <= self.names.keys() for size in open_lengths(node)):
            raise AxisError(f"no input gives the length that is counted at {node.origin}. List its placeholder too.")

    def _named(self, size: Size) -> Size:
        return bind(size, self.names, self._chosen)

    def _resolve(self, size: Size) -> Size:
        return self._equalities.apply(self.named(size))

    def _chosen(self, formula: Formula) -> Size:
        """Whether an axis is broadcast changes the kernels, so a program serves only one of the two cases."""
        if formula.operation != "differ" or not all(each.name in self._values for each in formula.unknowns):
            return formula
        value = value_of(formula, self._values)
        self.assumptions.append(Requirement(formula, value, ""))
        return value


def _check_scopes(nodes: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
    inside = scopes(nodes)
    for x in (*roots, *(length.source for node in nodes for length in measured_by(node))):
        if inside[x]:
            raise Error(
                f"{x!r}, made at {x.origin}, is inside a loop or a branch, so it cannot be an output, an update, a "
                "length or a debug_print. Give it back from the body."
            )


def _requirements(node: Tensor) -> Sequence[Requirement]:
    return node.op.requirements if isinstance(node.op, IndexMap) else ()


def _bound(node: Tensor, inputs: list[Tensor], resolve: Resolve) -> Tensor:
    touched = any(new is not old for new, old in zip(inputs, node.inputs))
    if not touched and not is_open(node):
        return node
    axes = Axes(Axis(axis.name, resolve(axis.extent)) for axis in node.axes)
    return Tensor(node.op.bind(resolve), inputs, axes, node.dtype, node.origin)
