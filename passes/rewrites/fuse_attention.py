"""A contraction, maps, a softmax and a second contraction become one op, whose scores never reach memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import BFLOAT16, FLOAT32, DType
from axfuse.graph.index import Var, assign, counter, unflatten
from axfuse.graph.lengths import ceil_div, typical
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.indexing import Scatter
from axfuse.graph.primitives.leaves import Leaf
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order, readers, replace_nodes
from axfuse.passes.analysis.access import Access, access, own_loops
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.analysis.scores import (
    Mismatch,
    before_exponentials,
    in_place_of,
    rearranged,
    require,
    score_steps,
    softmax_in,
)
from axfuse.passes.analysis.widening import widens
from axfuse.passes.context import Context
from axfuse.passes.lowered.attention import (
    TOP,
    TOTAL,
    AnyTile,
    Attention,
    AttentionSize,
    AttentionTile,
    CpuAttentionTile,
    attention_tile,
    cpu_attention_tile,
    expected,
)
from axfuse.passes.lowered.further import FurtherResult
from axfuse.passes.target import Target
from axfuse.passes.tiling.bulk_tiles import bulk_attention_tile
from axfuse.passes.tiling.choice import uses_tensor_cores

_MOST_NODES = 40  # between the two contractions
_FEWEST_KEYS = 16
_LARGE_SCORES = 2**24  # elements: 64 MB of float32
HUGE_SCORES = 2**28


def fuse_attention(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    kept, has_pairs = set(roots), context.target.bfloat16_dots == "pairs"

    def tile_for(forward: Forward) -> AnyTile:
        require(forward.shares_keys(tile := forward.tile(), kept) or forward.pays(tile))
        in_pairs = has_pairs and (context.precision == "bf16" or forward.dtypes == {BFLOAT16})
        return replace(tile, in_pairs=in_pairs) if isinstance(tile, CpuAttentionTile) else tile

    return fuse(roots, context, tile_for, narrows=[BFLOAT16] * has_pairs)


def fuse(
    roots: list[Tensor], context: Context, tile_for: Callable[[Forward], AnyTile], narrows: Collection[DType] = ()
) -> tuple[list[Tensor], int]:
    """Each attention for which `tile_for` raises no mismatch."""
    nodes = in_order(roots)
    if not (candidates := before_exponentials(nodes)):
        return roots, 0
    read_by, kept, turns = readers(nodes), set(roots), {node: turn for turn, node in enumerate(nodes)}
    fused: dict[Tensor, Tensor] = {}
    taken: set[Tensor] = set()
    for first in (node for node in candidates if node not in taken):
        try:
            between, last = _up_to_next_contraction(first, read_by, kept)
            require(last not in taken)
            with inheriting(last.origin):
                forward = Forward(sorted(between, key=turns.__getitem__), LoopNest(last), context, narrows)
                fused |= forward.replacements(tile_for(forward))
            taken.add(last)
        except Mismatch:
            continue
    return (replace_nodes(roots, fused) if fused else roots), len(fused)


def _up_to_next_contraction(
    first: Tensor, read_by: Mapping[Tensor, Sequence[Tensor]], roots: Collection[Tensor]
) -> tuple[set[Tensor], Tensor]:
    """`first` and all that follows from it, if that ends in one contraction and nowhere else."""
    between, ends, waiting = {first}, set(), [first]
    while waiting:
        node = waiting.pop()
        require(node not in roots and len(between) <= _MOST_NODES)
        for reader in read_by[node]:
            if isinstance(reader.op, Contract):
                ends.add(reader)
            elif reader not in between:
                require(isinstance(reader.op, (Map, View, Reduce)))
                between.add(reader)
                waiting.append(reader)
    require(len(ends) == 1)
    return between, ends.pop()


class Forward:
    """The attention that ends in the contraction `last`. `between` is in order, from the first contraction on.

    It reads queries and keys that were widened from one of the types `narrows` as they were.
    """

    def __init__(
        self, between: Sequence[Tensor], last: LoopNest, context: Context, narrows: Collection[DType] = ()
    ) -> None:
        inside, self._context, self.last = set(between), context, last
        (side, *others), first = [n for n, x in enumerate(last.node.inputs) if x in inside], LoopNest(between[0])
        require(side < 2 and not others and not last.op.sums_right)
        keys, features = last.extent(last.summed), first.extent(first.summed)
        key, feature = Var("key", keys), counter("feature", features)
        by_key = assign(last.at(last.summed), unflatten(key, [last.lengths[loop] for loop in last.summed]))
        at = [loop.substitute(by_key) for loop in last.at((last.op.left, last.op.right)[side])]
        self.softmax = softmax_in(rearranged(last.node.inputs[side], at), key)
        (product,), extras, self._steps, _ = score_steps([self.softmax.scores], between[:1], between)

        in_first = [*product, *unflatten(feature, [first.lengths[loop] for loop in first.summed])]
        factors = [first.operand(n).substitute(assign(first.loops, in_first)) for n in (0, 1)]
        factors = [_narrowed(x, narrows) for x in factors]
        q, k = sorted(factors, key=lambda read: key in read.variables)
        v = last.operand(1 - side).substitute(by_key)
        require(key not in q.variables)
        columns = variables(last.at(last.rows if side else last.columns))
        outer = [loop for loop in variables(last.loops[: last.rank]) if loop not in columns]
        batch = [loop for loop in outer if loop in k.variables | v.variables]
        rows = [loop for loop in outer if loop not in batch]

        require(isinstance(features, int) and isinstance(extent(columns), int))
        size = AttentionSize(*map(typical, (extent(batch), extent(rows), keys, features, extent(columns))))
        self.has_fixed_rows = isinstance(extent(rows), int)
        least_rows = 0 if self.has_fixed_rows else context.target.vector_width
        self.size = size._replace(rows=max(size.rows, least_rows))
        self._keys = keys
        self.on_tensor_cores = any(uses_tensor_cores(x, context) for x in (first, last))
        self._batch, self._rows, self._columns, self._feature, self._operands = batch, rows, columns, feature, (q, k, v)
        self.dtypes = {x.base.dtype for x in (q, k, v)}
        self._inputs = [
            q.as_node([*batch, *rows, feature]),
            k.as_node([*batch, key, feature]),
            v.as_node([*batch, key, *columns]),
            *(extra.as_node([*batch, *rows, key]) for extra in extras),
        ]

    def tile(self, tensor_cores: bool = True) -> AttentionTile | CpuAttentionTile:
        size, target = self.size, self._context.target
        dtypes = self.dtypes if tensor_cores else {FLOAT32}
        tile = attention_tile(size, dtypes, target) if target.has.work_groups else cpu_attention_tile(size, target)
        if tile is None:
            raise Mismatch
        return tile

    def shares_keys(self, tile: AttentionTile | CpuAttentionTile, roots: Collection[Tensor]) -> bool:
        """Whether it is sure of the kernel that can share its keys among work-groups.

        That holds for a cache of keys and values that lies in a given order, with the features innermost.
        """
        (_, k, v), target = self._operands, self._context.target
        if target.tensor_cores != "bulk" or not isinstance(tile, AttentionTile) or not tile.tensor_cores:
            return False
        size = self.size._replace(keys=expected(self._keys))
        aligned = [k.index[-1], v.index[-1]] == [self._feature, *self._columns]
        as_given = all((isinstance(x.base.op, (Leaf, Scatter)) or x.base in roots) and not x.guards for x in (k, v))
        return (
            aligned
            and as_given
            and size.features % 8 == size.columns % 8 == 0
            and bool(bulk_attention_tile(size, target))
        )

    def pays(self, tile: AttentionTile | CpuAttentionTile) -> bool:
        return _pays(tile, self.size, self.on_tensor_cores, self._context.target)

    def replacements(self, tile: AnyTile, statistics: bool = False) -> dict[Tensor, Tensor]:
        """For the last contraction, and with `statistics` also for the softmax's two reductions."""
        outer, node = (*self._batch, *self._rows), self.last.node
        loops, dtype = (*outer, *self._columns), FLOAT32 if self.last.op.biased else node.dtype
        op = Attention(len(self._batch), self._steps, self.softmax.zeroed, tile)
        attended = Tensor(op, self._inputs, numbered(loop.size for loop in loops), dtype)
        result = Access(attended, loops).as_node(own_loops(node), node.axes)
        for bias in node.inputs[2:]:
            result = cast(Tensor(Map(scalar.ADD), [result, cast(bias, dtype)], node.axes, dtype), node.dtype)
        found = {node: result}
        for name, old in ((TOP, self.softmax.top), (TOTAL, self.softmax.total)) if statistics else ():
            new = Tensor(FurtherResult(name), [attended], numbered(loop.size for loop in outer), FLOAT32)
            found[old.base] = in_place_of(old, new, outer)
        return found


def _narrowed(read: Access, types: Collection[DType]) -> Access:
    was_narrow = widens(read.base) and read.base.inputs[0].dtype in types and not read.guards
    return access(read.base.inputs[0], read.index) if was_narrow else read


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
        return scores > HUGE_SCORES
    in_one_piece = size.features <= tile.features and size.columns <= (tile.columns if tile.tensor_cores else 64)
    return in_one_piece or scores > _LARGE_SCORES
