"""Walks over a graph. None is recursive, so a graph may be as deep as memory allows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter, is_
from typing import TypeVar

from axfuse.graph.origin import inheriting_each
from axfuse.graph.tensor import Op, Tensor

Node = TypeVar("Node")
_latest_walk: ContextVar[list[list[Tensor]] | None] = ContextVar("latest_walk", default=None)  # roots and nodes


def post_order(
    roots: Iterable[Node], sources: Callable[[Node], Iterable[Node]], known: Iterable[Node] = ()
) -> list[Node]:
    """Everything under `roots`, once, after its sources. The walk stops short of what is `known`."""
    ordered: list[Node] = []
    seen = set(known)
    path: list[tuple[Node, Iterator[Node]]] = []  # each node on the way down, with the rest of its neighbours
    pending = iter(roots)
    while True:
        for node in pending:
            if node not in seen:
                seen.add(node)
                if below := sources(node):
                    path.append((node, pending))
                    pending = iter(below)
                    break
                ordered.append(node)
        else:
            if not path:
                return ordered
            node, pending = path.pop()
            ordered.append(node)


def in_order(roots: Iterable[Tensor], known: Iterable[Tensor] = ()) -> list[Tensor]:
    """Every node under `roots`, once, after its inputs. The walk stops short of the nodes in `known`."""
    if known or (latest := _latest_walk.get()) is None:
        return post_order(roots, attrgetter("inputs"), known)
    roots = list(roots)
    if len(roots) != len(latest[0]) or not all(map(is_, roots, latest[0])):
        latest[:] = roots, post_order(roots, attrgetter("inputs"))
    return list(latest[1])


@contextmanager
def walks_remembered() -> Iterator[None]:
    """Most passes leave a graph as it is, so the next one would walk it in the same way."""
    token = _latest_walk.set([[], []])
    try:
        yield
    finally:
        _latest_walk.reset(token)


def readers(nodes: Iterable[Tensor]) -> dict[Tensor, list[Tensor]]:
    """The distinct nodes that read each node."""
    found: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            if not (others := found[source]) or others[-1] is not node:
                others.append(node)
    return found


def rewrite(
    roots: Sequence[Tensor],
    rule: Callable[[Tensor, Tensor], Tensor | None],
    instead: Mapping[Tensor, Tensor] | None = None,
    only: type[Op] | tuple[type[Op], ...] = Op,
) -> tuple[list[Tensor], int]:
    """Rebuild a graph from the leaves up, and count the nodes that `rule` replaced.

    `rule(node, original)` sees each node with its inputs already rewritten, beside the node it came from. The keys of
    `instead` give way to its values first, so that `rule` sees the nodes of those. It sees `only` ops of these kinds.
    """
    rebuilt: dict[Tensor, Tensor] = {}  # only those that have changed
    untouched, latest, count = rebuilt.keys().isdisjoint, rebuilt.get, 0
    nodes = post_order(roots, lambda x: [instead[x]] if x in instead else x.inputs) if instead else in_order(roots)
    with inheriting_each() as inherit:
        for original in nodes:
            if instead and original in instead:
                rebuilt[original], count = latest(instead[original], instead[original]), count + 1
                continue
            node, inputs = original, original.inputs
            if rebuilt and not untouched(inputs):
                inputs = tuple(map(latest, inputs, inputs))
                node = rebuilt[original] = Tensor(node.op, inputs, node.axes, node.dtype, node.origin)
            if isinstance(node.op, only):
                inherit(original.origin)
                if (replacement := rule(node, original)) is not None and replacement is not node:
                    rebuilt[original], count = replacement, count + 1
    return [*map(latest, roots, roots)], count


def replace_nodes(roots: Sequence[Tensor], replacements: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The graph with each key of `replacements` exchanged for its value, also beneath the values themselves."""
    return rewrite(roots, lambda node, _: None, replacements, only=())[0]
