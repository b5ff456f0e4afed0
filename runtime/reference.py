"""The NumPy reference: the unoptimised graph, one primitive at a time, in float64."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, Self

import numpy as np

from axfuse.graph.axes import numbered
from axfuse.graph.binding import bind_graph
from axfuse.graph.computation import Computation
from axfuse.graph.dtypes import BOOL, FLOAT64, DType, convert, is_float, limits
from axfuse.graph.errors import Error
from axfuse.graph.index import Index, Quotient, Remainder, counters
from axfuse.graph.lengths import Atom, bind, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import Constant, Fill, Iota, State, Variable, placeholder
from axfuse.graph.primitives.loops import Carried, Handover, Repeat, Result, Role, Scope, Within, handovers, scopes
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.sorting import Lowest, MergeRuns
from axfuse.graph.primitives.suppression import NO_RANK, Suppress
from axfuse.graph.primitives.views import Fold, IndexMap, View
from axfuse.graph.tensor import Tensor, fixed_shape, is_open
from axfuse.graph.trees import Tree
from axfuse.graph.walk import in_order
from axfuse.passes.lowered.attention import Attention, unfused
from axfuse.passes.lowered.attention_gradient import AttentionGradient, unfused_gradient
from axfuse.passes.lowered.further import FurtherResult
from axfuse.passes.lowered.packed import GROUP, Packed, PackedProduct, unpack_codes
from axfuse.passes.lowered.table import FromTable
from axfuse.passes.lowered.transform import Transform
from axfuse.passes.lowered.winograd import Winograd
from axfuse.passes.rewrites.sparse_updates import ScatterInPlace, ScatterOver

Trips = Mapping[Atom, int]  # the positions of the loops that are running


class Reference:
    """Called as an executor is. Float results are float64."""

    def __init__(self, computation: Computation) -> None:
        self._computation = computation
        self._own: dict[Tensor, np.ndarray] = {v: v.numpy().astype(_wide(v.dtype)) for v in computation.updates}

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        computation = self._computation
        given = [
            convert(data, _wide(node.dtype), label)
            for data, node, label in zip(computation.arrange(arrays, named), computation.inputs, computation.labels)
        ]

        def values_of(roots: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[np.ndarray]:
            return evaluate(roots, {**self._own, **dict(zip(inputs, given))})

        def measure(node: Tensor, inputs: Sequence[Tensor]) -> int:
            return int(values_of([node], inputs)[0])

        lengths = computation.lengths([array.shape for array in given])
        graph = bind_graph(computation.roots, computation.inputs, lengths, measure=measure)
        results = [np.array(result) for result in values_of(graph.roots, graph.inputs)]
        count = len(computation.outputs)
        self._own.update(zip(computation.updates, results[count:]))
        return computation.packed(results[:count])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


def reference(outputs: Tree, *inputs: Tensor, updates: Mapping[Variable, Tensor] | None = None) -> Reference:
    """The call that `executor` compiles, evaluated by NumPy in float64. Updates go to its own copy of the variables."""
    return Reference(Computation(outputs, inputs, updates))


def evaluate(roots: Sequence[Tensor], given: Mapping[Tensor, np.ndarray]) -> list[np.ndarray]:
    """The values of `roots`, whose lengths are bound, with the nodes in `given` taken as known."""
    nodes = in_order(roots)
    uses, inside = Counter([*roots, *(source for node in nodes for source in _sources(node))]), scopes(nodes)
    values: dict[Tensor, Any] = {}
    with np.errstate(all="ignore"):
        for node in (node for node in nodes if not inside[node]):
            values[node] = _typed(given[node], node) if node in given else _value(node, values, inside, {})
            for source in _sources(node):
                uses[source] -= 1
                if not uses[source]:
                    values.pop(source, None)
    return [values[root] for root in roots]


def _sources(node: Tensor) -> Sequence[Tensor]:
    return node.inputs[0].inputs if isinstance(node.op, FurtherResult) else node.inputs


def _typed(value: Any, node: Tensor) -> np.ndarray:
    return np.broadcast_to(np.asarray(value, _wide(node.dtype)), fixed_shape(node))


def _value(node: Tensor, values: MutableMapping[Tensor, Any], inside: Mapping[Tensor, Scope], at: Trips) -> Any:
    op = node.op
    if isinstance(op, Repeat):
        return _repeat(node, op, values, inside, at)
    if isinstance(op, Result):
        found = values[node.inputs[0]][op]
        return _typed(np.array(found).reshape(fixed_shape(node)), node)
    inputs = [values[source] for source in _sources(node)]
    if op.transparent or isinstance(op, Handover | Within | Packed):
        return _typed(inputs[0], node)
    op = op.bind(lambda size: bind(size, at)) if at and is_open(node) else op
    return _typed(RULES[type(op)](op, node, *inputs), node)


def _repeat(
    node: Tensor, op: Repeat, values: MutableMapping[Tensor, Any], inside: Mapping[Tensor, Scope], at: Trips
) -> dict[Result, Any]:
    firsts, nexts, rows = (handovers(node, role) for role in Role)
    running = {*at, op.trip}
    body = [x for x in in_order([*nexts.values(), *rows.values()], values) if inside[x] <= running]
    state, stacks = {key: values[x] for key, x in firsts.items()}, {key: list[np.ndarray]() for key in rows}
    limit, step = op.trip.limit, -1 if op.trip.reverse else 1
    for position in itertools.count() if limit is None else range(typical(limit))[::step]:
        if op.guarded and not state[0]:
            for key, x in rows.items():
                stacks[key] += [np.zeros(fixed_shape(x), _wide(x.dtype))] * (typical(limit or 0) - position)
            break
        own, here = ChainMap({}, values), {**at, op.trip: position}
        for x in body:
            own[x] = state[x.op.key] if isinstance(x.op, Carried) else _value(x, own, inside, here)
        state = {key: own[x] for key, x in nexts.items()}
        for key, x in rows.items():
            stacks[key].append(own[x])
    return {Result(k, False): x for k, x in state.items()} | {Result(k, True): x[::step] for k, x in stacks.items()}


def _merge_runs(op: MergeRuns, node: Tensor, keys: np.ndarray) -> np.ndarray:
    length = keys.shape[-1]
    pair = min(max(2 << typical(op.level), 2**op.block_levels), length or 1)
    padded = np.pad(keys, [(0, 0)] * (keys.ndim - 1) + [(0, -length % pair)], constant_values=np.uint64(2**64 - 1))
    return np.sort(padded.reshape(-1, pair)).reshape(padded.shape)[..., :length]


def _in_first_order(keys: np.ndarray) -> np.ndarray:
    """The ranks that sorted `keys` were made of."""
    return np.take_along_axis(keys >> 32, np.argsort(keys.astype(np.uint32)), -1)


def _suppress(op: Suppress, node: Tensor, ranks: np.ndarray, *others: np.ndarray) -> np.ndarray:
    ranks = _in_first_order(ranks) if ranks.dtype.itemsize == 8 else ranks
    *sides, limit, wanted = others
    boxes, kept = np.stack(sides, -1).astype(np.float32), np.full(fixed_shape(node), -1)
    for image, kind in np.ndindex(ranks.shape[:2]):
        starts, ends = np.split(boxes[image], 2, -1)
        areas, waiting = np.prod(ends - starts, -1), np.argsort(ranks[image, kind], kind="stable")
        waiting, slot = waiting[ranks[image, kind, waiting] != NO_RANK], 0
        while waiting.size and slot < min(int(wanted), kept.shape[-1]):
            best, waiting = waiting[0], waiting[1:]
            shared = (
                (np.minimum(ends[waiting], ends[best]) - np.maximum(starts[waiting], starts[best])).clip(0).prod(-1)
            )
            waiting = waiting[~((shared > 0) & (shared / (areas[best] + areas[waiting] - shared) > np.float32(limit)))]
            kept[image, kind, slot], slot = best, slot + 1
    return kept


def _wide(dtype: DType) -> DType:
    return FLOAT64 if is_float(dtype) else dtype


def index_values(index: Index, shape: Sequence[int]) -> np.ndarray:
    """A form over `counters(shape)` at every position, as an array that broadcasts to `shape`."""
    grid = dict(zip(counters(shape), np.indices(shape, np.int64, sparse=True)))

    def value(form: Index) -> Any:
        if isinstance(form, Quotient | Remainder):
            operand = value(form.operand)
            return operand // form.divisor if isinstance(form, Quotient) else operand % form.divisor
        if form.terms and form in grid:
            return grid[form]
        return sum((value(atom) * coefficient for atom, coefficient in form.terms), np.int64(typical(form.constant)))

    return np.asarray(value(index))


def _reach(op: IndexMap, source: Tensor, shape: Sequence[int]) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The source positions, clipped, and where they are real."""
    inside = np.asarray(True)
    for guard in op.conditions(source.axes):
        position = index_values(guard.position, shape)
        inside = inside & (position >= 0) & (position < guard.length)
    return tuple(np.clip(index_values(form, shape), 0, n - 1) for form, n in zip(op.index, fixed_shape(source))), inside


def _view(op: View, node: Tensor, x: np.ndarray) -> np.ndarray:
    fill = np.asarray(op.fill.value if op.fill else 0, x.dtype)
    if not x.size:
        return fill
    index, inside = _reach(op, node.inputs[0], fixed_shape(node))
    return x[index] if inside.all() else np.where(inside, x[index], fill)


def _fold(op: Fold, node: Tensor, x: np.ndarray) -> np.ndarray:
    result = np.zeros(math.prod(fixed_shape(node)), x.dtype)
    if result.size and x.size:
        index, inside = _reach(op, node, x.shape)
        flat = np.ravel_multi_index(index, fixed_shape(node)) if index else 0
        np.add.at(result, np.broadcast_to(flat, x.shape).ravel(), np.where(inside, x, 0).ravel())
    return result.reshape(fixed_shape(node))


def _map(op: Map, node: Tensor, *operands: np.ndarray) -> Any:
    if op.scalar is not scalar.CAST:
        return op.scalar.numpy(*operands)
    (x,) = operands
    if x.dtype == FLOAT64 and not is_float(node.dtype) and node.dtype != BOOL:
        register = node.dtype if node.dtype.itemsize >= 4 else np.dtype("int32")
        low, high = limits(register)
        x = np.where(x >= high, np.asarray(high, register), np.clip(np.nan_to_num(x), low, None).astype(register))
    widens = is_float(node.inputs[0].dtype) and node.dtype.itemsize > node.inputs[0].dtype.itemsize
    return x if is_float(node.dtype) and (widens or _narrows_back(node)) else x.astype(node.dtype)


def _narrows_back(cast: Tensor) -> bool:
    """Whether `cast` gets values that had its type before. They were never rounded here, so `x == max(x)` needs
    them to stay as they are.
    """
    (node,) = cast.inputs
    while isinstance(node.op, View) or (isinstance(node.op, Reduce) and node.op.combine.exact):
        (node,) = node.inputs
    return node.op == cast.op and node.inputs[0].dtype == cast.dtype


def _reduce(op: Reduce, node: Tensor, x: np.ndarray) -> Any:
    function: Any = op.combine.numpy
    over = op.over
    if node.dtype == FLOAT64:  # it has no digits to spare, and NumPy sums pairwise only what lies side by side
        over = tuple(range(-len(over), 0))
        x = np.asarray(np.moveaxis(x, op.over, over), order="C")
    return function.reduce(x, axis=over, dtype=x.dtype, initial=op.identity(node.dtype))


def accumulated(op: Accumulate, function: Any, x: np.ndarray) -> np.ndarray:
    turned = op.axis if op.reverse else ()
    return np.flip(function.accumulate(np.flip(x, turned), op.axis, x.dtype), turned)


def _contract(op: Contract, node: Tensor, left: np.ndarray, right: np.ndarray, bias: Any = 0) -> Any:
    rank = len(node.axes) - (op.parts > 1)
    result = np.einsum(left, list(op.left), right, list(op.right), list(range(rank)), optimize=True) + bias
    return _in_first_part(result, op.parts)


def _bias_gradient(op: BiasGradient, node: Tensor, product: np.ndarray, right: np.ndarray) -> np.ndarray:
    contraction = node.inputs[0]
    assert isinstance(contraction.op, Contract)
    loops, parts = contraction.op.right, contraction.op.parts
    kept = sorted(loop for loop in loops if loop < product.ndim - (parts > 1))
    return _in_first_part(np.einsum(right, list(loops), kept), parts)


def _in_first_part(total: np.ndarray, parts: int) -> np.ndarray:
    return total if parts == 1 else np.stack([total, *[np.zeros_like(total)] * (parts - 1)])


def _pick_rows(op: Gather | Scatter, node: Tensor, table: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, ...]:
    rows = table.shape[op.batch]
    if (outside := indices[(indices < 0) | (indices >= rows)]).size:
        raise Error(
            f'index {outside[0]} is out of range on "{op.rows}", which has length {rows}. '
            f"The op was made at {node.origin}."
        )
    return (*np.indices(indices.shape, sparse=True)[: op.batch], indices.astype(np.int64))


def _scatter(
    op: Scatter, node: Tensor, base: np.ndarray, indices: np.ndarray, updates: np.ndarray, keys: Any = None
) -> np.ndarray:
    if keys is not None:  # as the kernel does, which reads no indices then
        indices = _in_first_order(keys).reshape(indices.shape)
    result, rows = base.copy(), _pick_rows(op, node, base, indices)
    if op.combine:
        combine: Any = op.combine.numpy  # a ufunc
        combine.at(result, rows, updates)
    else:
        result[rows] = updates
    return result


def _attention(op: Attention | AttentionGradient | FurtherResult, node: Tensor, *operands: np.ndarray) -> np.ndarray:
    first, further = (node.inputs[0], op.name) if isinstance(op, FurtherResult) else (node, "")
    result, inputs = (unfused if isinstance(first.op, Attention) else unfused_gradient)(first, further)
    return evaluate([result.astype(node.dtype)], dict(zip(inputs, operands)))[0]


def _packed_product(op: PackedProduct, node: Tensor, left: np.ndarray, *parts: np.ndarray) -> np.ndarray:
    terms, columns = left.shape[-1], fixed_shape(node)[-1]
    if not op.bits:
        panels, _, lanes, _ = parts[3].shape
        return left @ parts[3].transpose(0, 2, 1, 3).reshape(panels * lanes, -1)[:columns, :terms].T
    planes = [placeholder(x.axes, x.dtype) for x in node.inputs[4 : 4 + op.planes]]
    if op.in_tiles and op.left == "rounded":
        left = left * np.repeat(parts[-1], GROUP, axis=-1)[..., :terms]
    if op.norm is not None:
        left = left / np.sqrt(np.mean(parts[-1] ** 2, -1, keepdims=True) + op.norm)
    unpacked = unpack_codes(planes, op.bits, numbered([columns, terms]))
    (codes,) = evaluate([unpacked], dict(zip(planes, parts[3:])))
    codes = codes.astype(np.int8) if op.signed else codes
    zero, scale, shift = (np.repeat(part, op.block, axis=1)[:, :terms] for part in parts[:3])
    return left @ ((codes - zero) * scale + shift).T


def _winograd(op: Winograd, node: Tensor, patches: np.ndarray, panels: np.ndarray) -> np.ndarray:
    weights = np.concatenate(np.moveaxis(panels, 2, 0), -1)[..., : fixed_shape(node)[-1]]
    products = np.einsum("pi,qj,...ijc,pqck->...pqk", op.into, op.into, patches, weights, optimize=True)
    return np.einsum("ip,jq,...xpqk->...ixjk", op.back, op.back, products, optimize=True)


RULES: dict[type, Callable[..., Any]] = {
    State: lambda op, node: node.numpy(),
    Constant: lambda op, node: op.array,
    Fill: lambda op, node: op.value,
    Iota: lambda op, node: index_values(op.formula, fixed_shape(node)).astype(_wide(node.dtype)),
    Map: _map,
    View: _view,
    Fold: _fold,
    Reduce: _reduce,
    Contract: _contract,
    PackedProduct: _packed_product,
    Winograd: _winograd,
    BiasGradient: _bias_gradient,
    Attention: _attention,
    AttentionGradient: _attention,
    FurtherResult: _attention,
    Transform: lambda op, node, x: np.moveaxis(np.tensordot(op.matrix, x, (1, op.axis)), 0, op.axis),
    FromTable: lambda op, node, codes, table: table[codes.astype(np.uint8)],
    Concat: lambda op, node, *parts: np.concatenate(parts, op.axis),
    Gather: lambda op, node, table, indices: table[_pick_rows(op, node, table, indices)],
    MergeRuns: _merge_runs,
    Lowest: lambda op, node, ranks: np.argsort(ranks, kind="stable")[..., : fixed_shape(node)[-1]],
    Suppress: _suppress,
    Accumulate: lambda op, node, x: accumulated(op, op.combine.numpy, x),
    Scatter: _scatter,
    ScatterOver: _scatter,
    ScatterInPlace: _scatter,
}
