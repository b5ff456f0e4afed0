"""Trees: tuples, named tuples, lists and dicts, nested to any depth. None is an empty tree, and all else is a leaf."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any, TypeAlias

from axfuse.graph.errors import Error

Tree: TypeAlias = Any

_DEEPEST = 100  # a tree that holds itself has no end


@dataclass(frozen=True)
class Structure:
    """A tree without its leaves."""

    kind: type | None = None  # dict, list, tuple, a named tuple's class or NoneType; None for a leaf
    keys: tuple[Hashable, ...] = ()  # a dict's keys, a named tuple's fields, or positions
    children: tuple[Structure, ...] = ()

    def rebuild(self, leaves: Iterable[Any]) -> Tree:
        """The tree that has these leaves, in the order of `flatten`."""
        return self._filled(iter(leaves))

    def leaves_of(self, tree: Tree, what: str = "the tree") -> list[Any]:
        """The leaves of another tree of this structure, in this structure's order. `what` names it for a message.

        A list may stand for a tuple, and a dict may have its keys in another order.
        """
        kind, members = _opened(tree)
        if self.kind is None and kind is None:
            return [tree]
        expected, found = _described(self.kind, self.keys), _described(kind, tuple(members))
        if self.kind is dict and kind is dict and set(members) == set(self.keys):
            parts = [members[key] for key in self.keys]
        elif expected == found and kind is not dict:
            parts = list(members.values())
        else:
            raise Error(f"{what} must be {expected}, but is {found}.")
        leaves = []
        for key, child, part in zip(self.keys, self.children, parts):
            leaves += child.leaves_of(part, f"{what}[{key!r}]")
        return leaves

    def flat(self, tree: Tree, what: str) -> list[Any]:
        """`leaves_of`, except that a plain list of leaves, or a single one, is taken as it is."""
        parts = tree if isinstance(tree, (list, tuple)) else [tree]
        nested = any(isinstance(part, (list, tuple, Mapping)) for part in parts)
        return self.leaves_of(tree, what) if nested else list(parts)

    def paths(self) -> list[str]:
        """The keys that lead to each leaf, joined by dots, as in "layers.0.weight"."""
        if self.kind is None:
            return [""]
        below = [(key, path) for key, child in zip(self.keys, self.children) for path in child.paths()]
        return [f"{key}.{path}" if path else str(key) for key, path in below]

    def _filled(self, leaves: Iterator[Any]) -> Tree:
        if self.kind is None:
            return next(leaves)
        if self.kind is NoneType:
            return None
        parts = [child._filled(leaves) for child in self.children]
        if self.kind is dict:
            return dict(zip(self.keys, parts))
        return self.kind(parts) if self.kind in (list, tuple) else self.kind(*parts)


def flatten(tree: Tree) -> tuple[list[Any], Structure]:
    """The leaves of `tree` from first to last, and the structure that rebuilds it."""
    leaves: list[Any] = []

    def visit(part: Tree, depth: int) -> Structure:
        if depth > _DEEPEST:
            raise Error(f"a tree may be nested {_DEEPEST} deep, and this one is deeper. Does it hold itself?")
        kind, members = _opened(part)
        if kind is None:
            leaves.append(part)
        return Structure(kind, tuple(members), tuple(visit(member, depth + 1) for member in members.values()))

    return leaves, visit(tree, 0)


def flatten_request(tree: Tree) -> tuple[list[Any], Structure]:
    """`flatten` for what `grad` and `executor` are asked for. They answer a plain tuple of leaves with a list."""
    leaves, structure = flatten(tree)
    if structure.kind is tuple and all(child.kind is None for child in structure.children):
        structure = Structure(list, structure.keys, structure.children)
    return leaves, structure


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """`tree` with `function(leaf)` in the place of each leaf."""
    leaves, structure = flatten(tree)
    return structure.rebuild([function(leaf) for leaf in leaves])


def _opened(tree: Tree) -> tuple[type | None, Mapping[Any, Tree]]:
    """The kind of a tree's root, and its members by key."""
    if tree is None:
        return NoneType, {}
    if isinstance(tree, Mapping):
        return dict, tree
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree), dict(zip(tree._fields, tree))
    if isinstance(tree, (list, tuple)):
        return list if isinstance(tree, list) else tuple, dict(enumerate(tree))
    return None, {}


def _described(kind: type | None, keys: tuple[Hashable, ...]) -> str:
    if kind is None:
        return "a single value"
    if kind is NoneType:
        return "None"
    return f"a dict with the keys {list(keys)}" if kind is dict else f"a tuple or list of {len(keys)}"
