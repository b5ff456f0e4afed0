"""Attention whose scores a gradient reads too. The backward kernels compute them again, so they never reach memory.

All nodes that have an element for each score are found, from the product of the queries and the keys on. Each of their
other readers has to be one of these, or else nothing changes:

- the forward pass and its softmax's two reductions, which become the results of one `Attention`;
- the sum of the weights times their gradients, which equals that of the result times its gradient;
- a product that gives the gradient to the queries, the keys or the values.

PyTorch hands over the two directions as separate graphs, so either may be missing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32, HALVES, DType, carried, is_float
from axfuse.graph.index import Index, Var, assign, counter, unflatten
from axfuse.graph.lengths import ceil_div, typical
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, count, sizes, typical_count
from axfuse.graph.walk import in_order, post_order, readers, replace_nodes
from axfuse.passes.analysis.access import (
    Access,
    access,
    only_rearranges,
    own_loops,
    pads_with_zero,
    rearrangement,
)
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.analysis.scores import Mismatch, before_exponentials, in_place_of, rearranged, require, score_steps
from axfuse.passes.analysis.widening import widens
from axfuse.passes.context import Context
from axfuse.passes.lowered.attention import AttentionSize, AttentionTile, Zeroed
from axfuse.passes.lowered.attention_gradient import (
    TO_KEYS,
    TO_QUERIES,
    TO_VALUES,
    AttentionGradient,
    cpu_gradient_tile,
    gpu_gradient_tile,
)
from axfuse.passes.lowered.further import FurtherResult
from axfuse.passes.rewrites.fuse_attention import HUGE_SCORES, Forward
from axfuse.passes.target import Target
from axfuse.passes.tiling.choice import uses_tensor_cores

_MOST_NODES = 80  # that have an element for each score
_BEYOND_MEMORY = 2**31  # scores: only then do plain kernels replace tensor cores, which are faster
_LONGEST_WALK = 1024  # lines, for work-groups that are too few to fill the device
_SHORTEST = 16  # of the rows and of the keys


class _Graph(NamedTuple):
    read_by: Mapping[Tensor, Sequence[Tensor]]
    turns: Mapping[Tensor, int]
    roots: Collection[Tensor]

    def ordered(self, nodes: Collection[Tensor]) -> list[Tensor]:
        return sorted(nodes, key=self.turns.__getitem__)

    def depends(self, nodes: Sequence[Tensor], on: Collection[Tensor]) -> bool:
        first = min(map(self.turns.__getitem__, on))
        recent = post_order(nodes, lambda node: [x for x in node.inputs if self.turns.get(x, first) >= first])
        return not set(on).isdisjoint(recent)


def fuse_attention_gradients(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    if not (candidates := before_exponentials(nodes)):
        return roots, 0
    graph = _Graph(readers(nodes), {node: turn for turn, node in enumerate(nodes)}, set(roots))
    replacements: dict[Tensor, Tensor] = {}
    fired = 0
    for first in (node for node in candidates if node not in replacements):
        with contextlib.suppress(Mismatch), inheriting(first.origin):
            found = _fused(first, graph, context)
            require(replacements.keys().isdisjoint(found))
            replacements, fired = replacements | found, fired + 1
    return (replace_nodes(roots, replacements) if fired else roots), fired


def _fused(first: Tensor, graph: _Graph, context: Context) -> dict[Tensor, Tensor]:
    region, ends = _region(first, graph)
    require(any(applies(node, scalar.EXP) for node in region))
    products = [node for node in graph.ordered(ends) if isinstance(node.op, Contract)]
    on_tensor_cores = any(uses_tensor_cores(LoopNest(x), context) for x in (first, *products))
    require(products)
    forward = _forward(region, products, graph, context)
    if on_tensor_cores:
        with contextlib.suppress(Mismatch):
            return _replacements(first, region, ends, forward, True, graph, context)
        require(typical_count(first) > _BEYOND_MEMORY)
    return _replacements(first, region, ends, forward, False, graph, context)


def _replacements(
    first: Tensor,
    region: set[Tensor],
    ends: set[Tensor],
    forward: Forward | None,
    tensor_cores: bool,
    graph: _Graph,
    context: Context,
) -> dict[Tensor, Tensor]:
    found: dict[Tensor, Tensor] = {}
    if forward:
        tile = forward.tile(tensor_cores)
        require(tensor_cores == (isinstance(tile, AttentionTile) and tile.tensor_cores))
        require(forward.softmax.zeroed is not Zeroed.ANY and _pays(forward.size, tensor_cores, context.target))
        require(context.target.has.work_groups or forward.pays(tile))
        found = forward.replacements(tile, statistics=True)
        require(not graph.depends(list(found.values()), on=found))
    if not ends - found.keys():
        return found
    second = _second_product(region, graph)
    more, more_ends = _region(second, graph)
    require(more_ends <= ends)
    for keys_first in (False, True):
        with contextlib.suppress(Mismatch):
            backward = _Backward(first, second, graph.ordered(region | more), keys_first)
            rest = graph.ordered(ends - found.keys())
            return found | backward.replacements(rest, forward, tensor_cores, graph, context.target)
    raise Mismatch


def _pays(size: AttentionSize, tensor_cores: bool, target: Target) -> bool:
    """A GPU's two kernels both compute the scores again. Without tensor cores, only the saved memory repays that."""
    short, long = sorted((size.rows, size.keys))
    if not target.has.work_groups:
        return short >= _SHORTEST
    # The work-groups that own the short side walk all of the long one, which a contraction would share out.
    fills = long <= _LONGEST_WALK or 4 * size.batch * ceil_div(short, 64) >= target.units
    return (tensor_cores and short >= _SHORTEST and fills) or size.batch * short * long > HUGE_SCORES


def _region(product: Tensor, graph: _Graph) -> tuple[set[Tensor], set[Tensor]]:
    """`product` with all that follows from it element by element, and the contractions and reductions of those."""
    region, ends, waiting = {product}, set(), [product]
    while waiting:
        node = waiting.pop()
        require(node not in graph.roots and len(region) <= _MOST_NODES)
        for reader in graph.read_by[node]:
            if isinstance(reader.op, (Contract, Reduce)):
                ends.add(reader)
            elif reader not in region:
                require(isinstance(reader.op, (Map, View)) and count(reader) == count(node))
                region.add(reader)
                waiting.append(reader)
    return region, ends


def _forward(region: set[Tensor], products: Sequence[Tensor], graph: _Graph, context: Context) -> Forward | None:
    for last in products:
        beneath = post_order([x for x in last.inputs if x in region], lambda x: [y for y in x.inputs if y in region])
        with contextlib.suppress(Mismatch):
            return Forward(graph.ordered(beneath), LoopNest(last), context)
    return None


def _second_product(region: set[Tensor], graph: _Graph) -> Tensor:
    """The upstream times the values, which is the only other contraction whose whole result goes into the region."""
    others = {x for node in region if isinstance(node.op, Map) for x in node.inputs if x not in region}
    beneath = post_order(others, lambda x: x.inputs if isinstance(x.op, Map) or only_rearranges(x) else ())
    found = {x for x in beneath if isinstance(x.op, Contract) and x not in region}
    require(len(found) == 1)
    return found.pop()


def _unconverted(node: Tensor) -> Tensor:
    while (applies(node, scalar.CAST) and is_float(node.inputs[0].dtype)) or only_rearranges(node):
        node = node.inputs[0]
    return node


def _operand(nest: LoopNest, side: int, loops: Mapping[Index, Index]) -> Access:
    at = [loop.substitute(loops) for loop in nest.at((nest.op.left, nest.op.right)[side])]
    return access(nest.node.inputs[side], at, through=lambda x: pads_with_zero(x) or widens(x))


def _same(one: Access, other: Access) -> bool:
    return one.base is other.base and (one.index, one.guards) == (other.index, other.guards)


def _spread(nest: LoopNest, loops: Sequence[int], flat: Index) -> dict[Index, Index]:
    return dict(zip(nest.at(loops), unflatten(flat, [nest.lengths[loop] for loop in loops])))


class _Backward:
    """Follows one score, at `batch`, `rows` and `key`, through the region."""

    def __init__(self, first: Tensor, second: Tensor, region: Sequence[Tensor], keys_first: bool) -> None:
        scores, upstream = LoopNest(first), LoopNest(second)
        rows, keys = (scores.columns, scores.rows) if keys_first else (scores.rows, scores.columns)
        self.key, self.feature = Var("key", scores.extent(keys)), counter("feature", scores.extent(scores.summed))
        self.column = counter("column", upstream.extent(upstream.summed))
        own = {loop: counter(f"outer{loop}", scores.lengths[loop]) for loop in (*scores.batch, *rows)}
        self.batch, self.rows = (variables(own[loop] for loop in loops) for loops in (scores.batch, rows))
        self._products, self._region = [first, second], region

        loops = {scores.loops[loop]: form for loop, form in own.items()} | _spread(scores, keys, self.key)
        loops |= _spread(scores, scores.summed, self.feature)
        self.q, self.k = (_operand(scores, side, loops) for side in (int(keys_first), int(not keys_first)))
        self._at = {first: tuple(loop.substitute(loops) for loop in own_loops(first))}
        for node in region:
            if node is not first and (known := [x for x in node.inputs if x in self._at]):
                self._at[node] = self._moved(node, known[0])

    def _moved(self, node: Tensor, source: Tensor) -> tuple[Index, ...]:
        if isinstance(node.op, Map):
            return self._at[source]
        if (inverse := rearrangement(node)) is None:
            raise Mismatch
        here = assign(own_loops(source), self._at[source])
        return tuple(form.substitute(here) for form in inverse.of(own_loops(node)))

    def replacements(
        self, ends: Sequence[Tensor], forward: Forward | None, tensor_cores: bool, graph: _Graph, target: Target
    ) -> dict[Tensor, Tensor]:
        sums = [node for node in ends if isinstance(node.op, Reduce)]
        products = [LoopNest(node) for node in ends if isinstance(node.op, Contract)]
        factors = [rearranged(x, self._at[x]) for nest in products for x in nest.node.inputs if x in self._at]
        require(products and len(factors) == len(products))
        (_, position), extras, steps, slots = score_steps(factors, self._products, self._region)
        second = LoopNest(self._products[1])
        loops = dict(zip(second.loops, position)) | _spread(second, second.summed, self.column)
        u, v = sorted((_operand(second, side, loops) for side in (0, 1)), key=lambda x: self.key in x.variables)
        require(self.key not in u.variables and v.variables.isdisjoint(self.rows))

        outer, by_key = (*self.batch, *self.rows), (*self.batch, self.key)
        wanted = {
            TO_QUERIES: (self.k, (*outer, self.feature)),
            TO_KEYS: (self.q, (*by_key, self.feature)),
            TO_VALUES: (u, (*by_key, self.column)),
        }
        results: dict[str, Access] = {}
        used: dict[bool, int] = {}  # the slot of the weights under True, and that of the slopes under False
        for nest, slot in zip(products, slots):
            matches = {name: self._result(nest, *each) for name, each in wanted.items() if name not in results}
            name, result = next(((name, x) for name, x in matches.items() if x), ("", None))
            if result is None or used.setdefault(name == TO_VALUES, slot) != slot:
                raise Mismatch
            results[name] = result

        features, columns = (x.size if isinstance(x, Var) else 1 for x in (self.feature, self.column))
        require(isinstance(features, int) and isinstance(columns, int) and False in used)
        size = AttentionSize(*map(typical, (extent(self.batch), extent(self.rows), self.key.size, features, columns)))
        on_gpu = target.has.work_groups
        tile = gpu_gradient_tile(size, tensor_cores, target) if on_gpu else cpu_gradient_tile(size, target)
        if tile is None or not _pays(size, tensor_cores, target):
            raise Mismatch
        require(all(carried(x.dtype) == FLOAT32 for x in self._products))
        dtypes = {x.base.dtype for x in (self.q, self.k, v, u, *factors)}
        require(not tensor_cores or (len(dtypes) == 1 and dtypes.issubset(HALVES)))
        inputs = [
            self.q.as_node([*outer, self.feature]),
            self.k.as_node([*by_key, self.feature]),
            v.as_node([*by_key, self.column]),
            u.as_node([*outer, self.column]),
            *(extra.as_node([*outer, self.key]) for extra in extras),
        ]
        require(not graph.depends(inputs, on=[nest.node for nest in products]))

        found = {node: self._weighted_sum(node, forward, u, v, position) for node in sums}
        require(not found or not graph.depends(list(found.values()), on=found))
        # A GPU's work-groups own queries for one kernel, and keys for the other.
        kernels = [[TO_QUERIES], [TO_KEYS, TO_VALUES]] if on_gpu else [list(wanted)]
        for names in filter(None, (tuple(name for name in each if name in results) for each in kernels)):
            op = AttentionGradient(len(self.batch), steps, used[False], used.get(True, used[False]), names, tile)
            chains = [_up_to_rounding(results[name].base, graph) if on_gpu else [results[name].base] for name in names]
            kept = [chain[-1].dtype if on_gpu else FLOAT32 for chain in chains]
            for name, chain, node in zip(names, chains, _results_of(op, inputs, kept)):
                found[chain[0]] = new = in_place_of(results[name], node, wanted[name][1])
                for view in chain[1:-1]:
                    new = Tensor(view.op, [new], view.axes, new.dtype)
                found[chain[-1]] = new
        return {old: cast(new, old.dtype) for old, new in found.items()}

    def _result(self, nest: LoopNest, other: Access, kept: Sequence[Index]) -> Access | None:
        """The contraction's result in the loops `kept`, if it is the sum of some scores times `other`."""
        side = int(nest.node.inputs[1] in self._at)
        own, last = nest.rows if side else nest.columns, kept[-1]
        if nest.op.biased or nest.op.sums_right or nest.extent(own) != extent(variables([last])):
            return None
        loops = dict(zip(nest.at((nest.op.left, nest.op.right)[side]), self._at[nest.node.inputs[side]]))
        loops |= _spread(nest, own, last)
        result = Access(nest.node, tuple(loop.substitute(loops) for loop in own_loops(nest.node)))
        fits = result.variables == set(variables(kept)) and count(nest.node) == extent(variables(kept))
        return result if fits and _same(_operand(nest, 1 - side, loops), other) else None

    def _weighted_sum(
        self, node: Tensor, forward: Forward | None, u: Access, v: Access, position: tuple[Index, ...]
    ) -> Tensor:
        """`sum(weights * (u @ v.T))` over the keys, as `sum(u * (weights @ v))` over the columns."""
        op, (terms,), outer = node.op, node.inputs, (*self.batch, *self.rows)
        if forward is None or not isinstance(op, Reduce) or op.combine is not scalar.ADD:
            raise Mismatch
        require(applies(terms, scalar.MULTIPLY) and node.dtype == FLOAT32)
        require(set(map(_unconverted, terms.inputs)) == {forward.softmax.weights, self._products[1]})
        require(score_steps([Access(terms, self._at[terms])], self._products, self._region).positions[1] == position)
        loops, second = (*outer, self.column), self._products[1]
        if (attended := self._result(forward.last, v, loops)) is None or second.inputs[2:]:
            raise Mismatch
        upstream, result = (cast(x.as_node(loops), FLOAT32) for x in (u, attended))
        products = Tensor(Map(scalar.MULTIPLY), [upstream, result], upstream.axes, FLOAT32)
        total = Tensor(Reduce(scalar.ADD, (len(outer),)), [products], upstream.axes[:-1], FLOAT32)
        row = tuple(form for axis, form in enumerate(self._at[terms]) if axis not in op.over)
        return in_place_of(Access(node, row), total, outer)


def _up_to_rounding(node: Tensor, graph: _Graph) -> list[Tensor]:
    """`node`, and if it is only read to be rounded to a half type, the views and the cast that do so."""
    chain = [node]
    while chain[-1] not in graph.roots and len(graph.read_by[chain[-1]]) == 1:
        chain.append(reader := graph.read_by[chain[-1]][0])
        if applies(reader, scalar.CAST) and reader.dtype in HALVES and node.dtype == FLOAT32:
            return chain
        if not only_rearranges(reader):
            break
    return [node]


def _results_of(op: AttentionGradient, inputs: Sequence[Tensor], dtypes: Sequence[DType]) -> list[Tensor]:
    """With their parts summed."""
    q, k, v = map(sizes, inputs[:3])
    parts = [op.parts] if op.parts > 1 else []
    shapes = {TO_QUERIES: q, TO_KEYS: (*parts, *k), TO_VALUES: (*parts, *v)}
    nodes = [Tensor(op, inputs, numbered(shapes[op.results[0]]), dtypes[0])]
    for name, dtype in zip(op.results[1:], dtypes[1:]):
        nodes.append(Tensor(FurtherResult(name), nodes[:1], numbered(shapes[name]), dtype))
    return [
        Tensor(Reduce(scalar.ADD, (0,)), [x], numbered(sizes(x)[1:]), FLOAT32) if parts and name != TO_QUERIES else x
        for name, x in zip(op.results, nodes)
    ]
