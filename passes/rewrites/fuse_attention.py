"""A contraction, maps, a softmax and a second contraction become one op, whose scores never reach memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Index, Var, assign, counter, unflatten
from axfuse.graph.lengths import ceil_div, typical
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import Fill
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map, ScalarOp
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order, readers, replace_nodes
from axfuse.passes.analysis.access import Access, access, only_rearranges, own_loops
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context
from axfuse.passes.lowered.attention import (
    Attention,
    AttentionSize,
    AttentionTile,
    CpuAttentionTile,
    Step,
    Zeroed,
    attention_tile,
    cpu_attention_tile,
)
from axfuse.passes.rewrites.round_operands import TO_TF32
from axfuse.passes.target import Target
from axfuse.passes.tiling.bulk_tiles import can_share_keys
from axfuse.passes.tiling.choice import uses_tensor_cores

_MOST_NODES = 40  # between the two contractions
_FEWEST_KEYS = 16
_LARGE_SCORES = 2**24  # elements: 64 MB of float32
_HUGE_SCORES = 2**28


class _Mismatch(Exception):
    """These nodes are not an attention."""


class _Softmax(NamedTuple):
    scores: Access
    zeroed: Zeroed


def fuse_attention(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    read_by, kept, turns = readers(nodes), set(roots), {node: turn for turn, node in enumerate(nodes)}
    fused: dict[Tensor, Tensor] = {}
    taken: set[Tensor] = set()
    for first in (node for node in nodes if isinstance(node.op, Contract) and node not in taken):
        try:
            between, last = _up_to_next_contraction(first, read_by, kept)
            _require(last not in taken)
            with inheriting(last.origin):
                fused[last] = _fused(sorted(between, key=turns.__getitem__), LoopNest(last), context)
            taken.add(last)
        except _Mismatch:
            continue
    return (replace_nodes(roots, fused) if fused else roots), len(fused)


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _up_to_next_contraction(
    first: Tensor, read_by: Mapping[Tensor, Sequence[Tensor]], roots: Collection[Tensor]
) -> tuple[set[Tensor], Tensor]:
    """`first` and all that follows from it, if that ends in one contraction and nowhere else."""
    between, ends, waiting = {first}, set(), [first]
    while waiting:
        node = waiting.pop()
        _require(node not in roots and len(between) <= _MOST_NODES)
        for reader in read_by[node]:
            if isinstance(reader.op, Contract):
                ends.add(reader)
            elif reader not in between:
                _require(isinstance(reader.op, Map | View | Reduce))
                between.add(reader)
                waiting.append(reader)
    _require(len(ends) == 1)
    return between, ends.pop()


def _fused(between: Sequence[Tensor], last: LoopNest, context: Context) -> Tensor:
    """The attention that stands for `last`. `between` is in order, from the first contraction on."""
    inside = set(between)
    (side, *others), first = [n for n, x in enumerate(last.node.inputs) if x in inside], LoopNest(between[0])
    _require(side < 2 and not others and not last.op.sums_right)
    keys, features = last.extent(last.summed), first.extent(first.summed)
    key, feature = Var("key", keys), counter("feature", features)
    by_key = assign(last.at(last.summed), unflatten(key, [last.lengths[loop] for loop in last.summed]))
    at = [loop.substitute(by_key) for loop in last.at((last.op.left, last.op.right)[side])]
    softmax = _softmax(_rearranged(last.node.inputs[side], at), key)
    product, extras, steps = _score_steps(softmax.scores, between)

    in_first = [*product, *unflatten(feature, [first.lengths[loop] for loop in first.summed])]
    factors = [first.operand(n).substitute(assign(first.loops, in_first)) for n in (0, 1)]
    q, k = sorted(factors, key=lambda read: key in read.variables)
    v = last.operand(1 - side).substitute(by_key)
    _require(key not in q.variables)
    columns = variables(last.at(last.rows if side else last.columns))
    outer = [loop for loop in variables(last.loops[: last.rank]) if loop not in columns]
    batch = [loop for loop in outer if loop in k.variables | v.variables]
    rows = [loop for loop in outer if loop not in batch]

    _require(isinstance(features, int) and isinstance(extent(columns), int))
    size = AttentionSize(*map(typical, (extent(batch), extent(rows), keys, features, extent(columns))))
    least_rows = 0 if isinstance(extent(rows), int) else context.target.vector_width
    size = size._replace(rows=max(size.rows, least_rows))
    dtypes, target = {x.base.dtype for x in (q, k, v)}, context.target
    tile = attention_tile(size, dtypes, target) if target.has.work_groups else cpu_attention_tile(size, target)
    if tile is None:
        raise _Mismatch
    shares_keys = (
        isinstance(tile, AttentionTile)
        and tile.tensor_cores
        and None not in last.node.shape
        and can_share_keys(size, k, v, [feature, *columns], target)
    )
    _require(shares_keys or _pays(tile, size, any(uses_tensor_cores(x, context) for x in (first, last)), target))
    inputs = [
        q.as_node([*batch, *rows, feature]),
        k.as_node([*batch, key, feature]),
        v.as_node([*batch, key, *columns]),
        *(extra.as_node([*batch, *rows, key]) for extra in extras),
    ]
    loops, node = (*batch, *rows, *columns), last.node
    op, dtype = Attention(len(batch), steps, softmax.zeroed, tile), FLOAT32 if last.op.biased else node.dtype
    attended = Tensor(op, inputs, numbered(loop.size for loop in loops), dtype)
    result = Access(attended, loops).as_node(own_loops(node), node.axes)
    for bias in node.inputs[2:]:
        result = cast(Tensor(Map(scalar.ADD), [result, cast(bias, dtype)], node.axes, dtype), node.dtype)
    return result


def _pays(
    tile: AttentionTile | CpuAttentionTile, size: AttentionSize, replaces_tensor_cores: bool, target: Target
) -> bool:
    """Whether one kernel is faster than three, as measured on an H200 and a CPU, or saves enough memory."""
    # A work-group walks all the keys, where a contraction would share a long sum out among idle units.
    groups_each, scores = size.batch * ceil_div(size.rows, tile.rows) / target.units, size.batch * size.rows * size.keys
    if isinstance(tile, CpuAttentionTile):  # it transposes the queries and the results, which few keys do not repay
        return size.keys >= _FEWEST_KEYS and (groups_each >= 1 or size.keys <= 256)
    long = size.keys > (512 if tile.tensor_cores else 256)
    if long and groups_each < 1:
        return False
    # The plain kernel needs several work-groups on a unit to hide its loads.
    if not tile.tensor_cores and (replaces_tensor_cores or (long and groups_each < 4)):
        return scores > _HUGE_SCORES
    in_one_piece = size.features <= tile.features and size.columns <= (tile.columns if tile.tensor_cores else 64)
    return in_one_piece or scores > _LARGE_SCORES


def _rearranged(node: Tensor, at: Sequence[Index]) -> Access:
    """`node` through its views, which must show every element once."""
    read = access(node, at, through=lambda each: isinstance(each.op, View) and only_rearranges(each))
    _require(not isinstance(read.base.op, View))
    return read


def _operands(node: Tensor, op: ScalarOp) -> tuple[Tensor, ...]:
    _require(node.op == Map(op))
    return node.inputs


def _is_number(node: Tensor, number: float) -> bool:
    return isinstance(node.op, Fill) and node.op.value == number


def _unless_equal(node: Tensor, number: float) -> tuple[Tensor, Tensor]:
    """`x` and `y` of `where(x == number, 0, y)`."""
    test, zero, otherwise = _operands(node, scalar.WHERE)
    tested, special = _operands(test, scalar.EQUAL)
    _require(_is_number(zero, 0) and _is_number(special, number))
    return tested, otherwise


def _softmax(weights: Access, key: Var) -> _Softmax:
    """What `weights` is the softmax of, along exactly the axes that `key` runs through."""
    rounded = scrubbed = False
    while (node := weights.base).op != Map(scalar.MULTIPLY):
        if node.op in (Map(scalar.CAST), Map(TO_TF32)) and not rounded:
            rounded = True
        else:
            test, zero, kept = _operands(node, scalar.WHERE)
            _require(_operands(test, scalar.NOT_EQUAL)[0] is test.inputs[1] is kept and _is_number(zero, 0))
            scrubbed = True
        weights = _rearranged(node.inputs[-1], weights.index)

    powers, spread_factor = node.inputs
    scores, spread_shift = _operands(_operands(powers, scalar.EXP)[0], scalar.SUBTRACT)
    factor, shift = access(spread_factor), access(spread_shift)
    inverse, top, masked = factor.base, shift.base, factor.base.op == Map(scalar.WHERE)
    if masked:
        (tested_total, inverse), (tested_top, top) = _unless_equal(inverse, 0), _unless_equal(top, -math.inf)
        _require(tested_top is top and tested_total is _operands(inverse, scalar.DIVIDE)[1])
    one, total = _operands(inverse, scalar.DIVIDE)
    _require(_is_number(one, 1) and node.dtype == FLOAT32)

    over = tuple(axis for axis, form in enumerate(weights.index) if key in form.variables)
    _require(all(weights.index[axis].variables == {key} for axis in over))
    for read, reduced, combine, source in ((factor, total, scalar.ADD, powers), (shift, top, scalar.MAXIMUM, scores)):
        op = reduced.op
        if not isinstance(op, Reduce) or op.combine is not combine or reduced.inputs[0] is not source:
            raise _Mismatch
        loops = own_loops(node)
        _require(tuple(axis for axis in op.over if loops[axis].terms) == over and not read.guards)
        _require(read.index == tuple(loop for axis, loop in enumerate(loops) if axis not in op.over))
    zeroed = Zeroed.ANY if scrubbed else Zeroed.MASKED if masked else Zeroed.NONE
    return _Softmax(_rearranged(scores, weights.index), zeroed)


def _score_steps(scores: Access, between: Sequence[Tensor]) -> tuple[tuple[Index, ...], list[Access], tuple[Step, ...]]:
    """Where the first contraction is read, what else goes into the scores, and how."""
    first, at = between[0], {scores.base: scores.index}
    sources: dict[Tensor, Tensor] = {}  # beneath the views
    extras: dict[tuple[Tensor, Tensor], Access] = {}  # by the reader and its input
    inside = set(between)
    _require(scores.base in inside)
    for node in (node for node in reversed(between) if node in at):
        _require(node is first or isinstance(node.op, Map))
        for x in node.inputs[2:] if node is first else node.inputs:
            if x in inside:
                read = _rearranged(x, at[node])
                _require(at.setdefault(read.base, read.index) == read.index)
                sources[x] = read.base
            else:
                extras[node, x] = access(x, at[node])

    steps: list[Step] = []

    def apply(step: Step) -> int:
        steps.append(step)
        return len(extras) + len(steps)

    extra_slots, product = {place: slot for slot, place in enumerate(extras, 1)}, 0
    for bias in first.inputs[2:]:
        wide = apply(Step(scalar.CAST, FLOAT32, (extra_slots[first, bias],)))
        product = apply(Step(scalar.ADD, FLOAT32, (product, wide)))
    slots = {first: apply(Step(scalar.CAST, first.dtype, (product,)))}
    for node in between:
        if node in at and isinstance(node.op, Map):
            operands = tuple(slots[sources[x]] if x in sources else extra_slots[node, x] for x in node.inputs)
            slots[node] = apply(Step(node.op.scalar, node.dtype, operands))
    return at[first], list(extras.values()), tuple(steps)
