"""Loops and branches. Each function that they take is called once, on symbolic tensors, to build the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from axfuse.graph.axes import Axes, Axis
from axfuse.graph.computation import Updating
from axfuse.graph.dtypes import BOOL
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.index import counters
from axfuse.graph.primitives.leaves import Constant, Fill, State, constant, full, zeros_like
from axfuse.graph.primitives.loops import Loop, Within
from axfuse.graph.primitives.views import View, align, view
from axfuse.graph.tensor import Tensor, check_tensors, sizes, with_inputs
from axfuse.graph.trees import Structure, Tree, flatten


def scan(
    step: Callable[[Tree, Tree], tuple[Tree, Tree]], carry: Tree, xs: Tree, over: str, reverse: bool = False
) -> tuple[Tree, Tree]:
    """Call `step(carry, x)`, which gives `(carry, y)`, for each position of `xs` along `over`.

    Gives the last carry, and each `y` stacked along a first axis `over`. With `reverse` it starts from the end.
    """
    (firsts, structure), (sequences, layout) = _leaves(carry), flatten(xs)
    check_tensors("scan over", *sequences)
    if not sequences:
        raise Error(f'scan needs a tensor in xs, to give the length of "{over}". af.iota makes one.')
    for x in sequences:
        x.axes.position(over, "scan over")
    time = sequences[0].axes[over]
    sequences = [align(x, Axes([time, *x.axes.without(over)]), "scan over") for x in sequences]
    loop = Loop(time.extent, bool(reverse))
    with loop.body():
        given = step(structure.rebuild(map(loop.carry, firsts)), layout.rebuild(map(loop.row, sequences)))
    if not isinstance(given, (tuple, list)) or len(given) != 2:
        raise Error(f"the step of a scan must give (carry, y), but gave {given!r}. y may be None.")
    nexts, (rows, shape) = _matching(given[0], firsts, structure, "the carry"), _leaves(given[1])
    for y in rows:
        if over in y.axes:
            raise AxisError(f'cannot stack {y.axes} along "{over}": it has that axis already. Rename it.')
    lasts, stacks = _closed(loop, nexts, rows)
    stacks = [view(x, [Axis(over, time.extent), *y.axes], counters(sizes(x))) for x, y in zip(stacks, rows)]
    return structure.rebuild(lasts), shape.rebuild(stacks)


def while_loop(condition: Callable[[Tree], Tensor], body: Callable[[Tree], Tree], state: Tree) -> Tree:
    """Replace `state` by `body(state)` while `condition(state)` holds, and give the last. It has no gradient."""
    return repeat_while(condition, lambda current: (body(current), []), state, None)[0]


def repeat_while(
    condition: Callable[[Tree], Tensor],
    step: Callable[[Tree], tuple[Tree, list[Tensor]]],
    state: Tree,
    limit: int | None,
) -> tuple[Tree, list[Tensor]]:
    """With a `limit` to its trips, `step` may also give rows to stack. Those of trips that it never made are unset."""
    firsts, structure = _leaves(state)
    going = _predicate(condition(structure.rebuild(firsts)), "the condition of a while_loop")
    loop = Loop(limit)
    loop.carry(going)
    with loop.body():
        following, rows = step(structure.rebuild(map(loop.carry, firsts)))
        nexts = _matching(following, firsts, structure, "the state")
        going = _predicate(condition(structure.rebuild(nexts)), "the condition of a while_loop")
    lasts, stacks = _closed(loop, [going, *nexts], rows, guarded=True)
    return structure.rebuild(lasts[1:]), stacks


def cond(predicate: Tensor, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
    """`if_true()` or `if_false()`, of which only one is computed. Both give the same axes and types."""
    chosen = _predicate(predicate, "the predicate of a cond")
    loop = Loop(1)
    values, structure = _leaves(if_true())
    results = _once(loop, chosen, values, [zeros_like(value) for value in values])
    loop = Loop(1)
    values = _matching(if_false(), values, structure, "the result of if_false", "that of if_true")
    return structure.rebuild(_once(loop, ~chosen, values, results))


def _once(loop: Loop, going: Tensor, values: Sequence[Tensor], otherwise: Sequence[Tensor]) -> list[Tensor]:
    """A branch is a loop of at most one trip. What was made since that was begun is moved into it."""
    moved: dict[Tensor, Tensor] = {}

    def inside(x: Tensor) -> Tensor:
        if x not in moved:
            moved[x] = x if _is_weight(x) else Tensor(Within(loop.trip), [x], x.axes, x.dtype)
        return moved[x]

    for node in loop.made_since(values):
        moved[node] = with_inputs(node, list(map(inside, node.inputs)))
    for first in (going, *otherwise):
        loop.carry(first)
    return loop.close([full((), False, BOOL), *map(inside, values)], guarded=True)[0][1:]


def _is_weight(x: Tensor) -> bool:
    """Those stay outside, where they are packed once."""
    while isinstance(x.op, View):
        (x,) = x.inputs
    return isinstance(x.op, (Constant, State, Fill))


def _closed(
    loop: Loop, nexts: Sequence[Tensor], rows: Sequence[Tensor] = (), guarded: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    for node in loop.made_since([*nexts, *rows]):
        if isinstance(node.op, Updating) and not node.op.suits_loops:
            raise Error(
                f"the op made at {node.origin} updates a variable, which happens once in a call and not in each trip "
                "of a loop. Make it before the loop, for all trips."
            )
    return loop.close(nexts, rows, guarded)


def _leaves(tree: Tree) -> tuple[list[Tensor], Structure]:
    leaves, structure = flatten(tree)
    tensors = [constant(leaf, ()) if isinstance(leaf, (bool, int, float)) else leaf for leaf in leaves]
    check_tensors("loop or branch with", *tensors)
    return tensors, structure


def _matching(tree: Tree, models: Sequence[Tensor], structure: Structure, what: str, other: str = "") -> list[Tensor]:
    """The leaves of `tree`, each with the axes of its model."""
    matched = []
    for leaf, model, path in zip(structure.leaves_of(tree, what), models, structure.paths()):
        x = full(model.axes, leaf, model.dtype) if isinstance(leaf, (bool, int, float)) else leaf
        check_tensors(f"give as {what}", x)
        same_names = set(x.axes.names) == set(model.axes.names)
        if not same_names or x.dtype != model.dtype or any(_differ(axis, model.axes[axis.name]) for axis in x.axes):
            raise (Error if x.dtype != model.dtype and same_names else AxisError)(
                f"{what}{f' at {path}' * bool(path)} is {x.axes} {x.dtype}, but {other or 'it started as'} "
                f"{'is ' * bool(other)}{model.axes} {model.dtype}. Both need the same axes and type."
            )
        matched.append(align(x, model.axes, "match"))
    return matched


def _differ(first: Axis, second: Axis) -> bool:
    return None not in (first.length, second.length) and first.length != second.length


def _predicate(x: Any, what: str) -> Tensor:
    x = full((), x, BOOL) if isinstance(x, bool) else x
    if not isinstance(x, Tensor) or x.axes or x.dtype != BOOL:
        raise Error(f"{what} must be a bool tensor with no axes, but is {x!r}.")
    return x
