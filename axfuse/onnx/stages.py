"""Cutting a graph into the nodes that the host steps through, and the parts between them that are compiled."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from axfuse.onnx.host_sequences import SEQUENCE_OPS
from axfuse.onnx.interface import ValueInfo
from axfuse.onnx.model import MEASURING_OPS, Graph, Node

_CONTROL = {"Loop", "If"}
_DRAWING = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(eq=False)
class Part:
    """Its graph's inputs and outputs declare only names. `path` tells it from the model's other parts."""

    graph: Graph
    path: str
    is_constant: bool = False


class _Sources(NamedTuple):
    settled: list[Node]
    weights: list[str]
    others: list[str]


class _Settled:
    """Nodes that read only weights and shapes. Each part that needs one has it too, and so still sees constants and
    formulas. Other nodes run once.
    """

    def __init__(self, graph: Graph, given: Collection[str]) -> None:
        """`given` has the names of the values that the graph starts with."""
        self.weights = {name: weight for name, weight in graph.weights.items() if name not in given}
        self._makers: dict[str, Node] = {}
        for node in graph.nodes:
            if _may_settle(node) and (node.op in MEASURING_OPS or all(map(self.has, node.reads))):
                self._makers |= dict.fromkeys(node.outputs, node)

    def has(self, name: str) -> bool:
        return bool(name) and (name in self._makers or name in self.weights)

    def behind(self, names: Iterable[str]) -> _Sources:
        seen, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                pending += self._makers[name].reads if name in self._makers else ()
        ordered = sorted(seen)
        nodes = dict.fromkeys(self._makers[name] for name in ordered if name in self._makers)
        return _Sources([*nodes], [x for x in ordered if x in self.weights], [x for x in ordered if not self.has(x)])


def is_steppable(graph: Graph, given: Collection[str], node: Node) -> bool:
    """The host can run a loop or a branch itself. Any other node can start a part, unless it does so already."""
    return node.full_op in _CONTROL or not set(_Settled(graph, given).behind(node.reads).others) <= set(given)


class Stages:
    def __init__(self, graph: Graph, given: Collection[str], stepped: Node | None, path: str) -> None:
        self.graph, self.path, self._settled = graph, path, _Settled(graph, given)
        self.steps: list[Part | Node] = []
        self._schedule(set(given), stepped)

    def body_of(self, body: Graph) -> tuple[Graph, Mapping[str, str]]:
        """With the settled nodes that it reads from here. And for each other value from here, its name in there."""
        nodes, weights, needed = self._settled.behind(body.captures)
        own = {info.name for info in body.inputs}.union(body.weights, *(node.outputs for node in body.nodes)) - {""}

        def inner(name: str) -> str:
            return inner(f"outer {name}") if name in own else name

        moved = [replace(x, inputs=[*map(inner, x.inputs)], outputs=[*map(inner, x.outputs)]) for x in nodes]
        every_weight = {inner(name): self._settled.weights[name] for name in weights} | body.weights
        return Graph(body.inputs, body.outputs, moved + body.nodes, every_weight), {x: inner(x) for x in needed}

    def _schedule(self, known: set[str], stepped: Node | None) -> None:
        """The host's nodes go first where they can, which leaves the fewest parts."""
        results = [info.name for info in self.graph.outputs]
        final = self._settled.behind(results).others
        needs, wanted, on_host, held_back = {}, set(final), set(), set()
        for node in reversed(self.graph.nodes):
            if wanted.intersection(node.outputs):
                sources = self._settled.behind(node.reads)
                needs[node] = set(sources.others)
                wanted |= needs[node]
                if _has_sequences(node) or (node is stepped and node.full_op in _CONTROL):
                    on_host.add(node)
                elif node is stepped or stepped in sources.settled:
                    held_back.add(node)
        waiting = list(reversed(needs))
        while waiting:
            for node in list(waiting):
                if needs[node] <= known and (node in on_host or node.full_op == "Identity"):
                    self._add_part([], filter(self._settled.has, node.inputs))
                    self.steps.append(node)
                    known.update(node.outputs)
                    waiting.remove(node)
            if stepped and set(self._settled.behind(stepped.reads).others) <= known:
                held_back.clear()
            ready: dict[Node, None] = {}
            for node in waiting:
                if needs[node] <= known and node not in on_host and node not in held_back:
                    ready[node] = None
                    known.update(node.outputs)
            waiting = [node for node in waiting if node not in ready]
            later = set(final).union(*(needs[node] for node in waiting))
            self._add_part(list(ready), (name for node in ready for name in node.outputs if name in later))
        self._add_part([], filter(self._settled.has, results))

    def _add_part(self, nodes: list[Node], results: Iterable[str]) -> None:
        if outputs := list(dict.fromkeys(results)):
            settled, weights, needed = self._settled.behind(set(outputs).union(*(node.reads for node in nodes)))
            inputs, chosen = set(needed).difference(*(node.outputs for node in nodes)), {*nodes, *settled}
            ends = ([ValueInfo(name, [], "") for name in names] for names in (sorted(inputs), outputs))
            own = [node for node in self.graph.nodes if node in chosen]
            graph = Graph(next(ends), next(ends), own, {name: self._settled.weights[name] for name in weights})
            self.steps.append(Part(graph, f"{self.path}/{len(self.steps)}", is_constant=not nodes and not inputs))


def _may_settle(node: Node) -> bool:
    """Not if it may draw random numbers, as a function of the model's own may."""
    is_plain = node.domain in ("", "com.microsoft") and not node.subgraphs
    return is_plain and node.op not in SEQUENCE_OPS and not node.op.startswith(_DRAWING)


def _has_sequences(node: Node) -> bool:
    """A program would have to be compiled for each number of items."""
    if node.full_op in _CONTROL:
        return any(_has_sequences(inner) for graph in node.subgraphs for inner in graph.nodes)
    return node.full_op in SEQUENCE_OPS
