"""Attention as one op, and the tiles of its kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32, HALVES, DType
from axfuse.graph.index import Index, counter
from axfuse.graph.lengths import Size, ceil_div, product, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import contract
from axfuse.graph.primitives.elementwise import cast, exp, isnan, where
from axfuse.graph.primitives.leaves import placeholder
from axfuse.graph.primitives.reductions import peak, sum
from axfuse.graph.primitives.scalar import Map, ScalarOp
from axfuse.graph.tensor import Op, Tensor, sizes
from axfuse.passes.analysis.access import Access, access, own_loops
from axfuse.passes.lowered.values import Apply, Literal, Product, Read, Store, Value, choose
from axfuse.passes.target import Target
from axfuse.passes.tiling.cpu_tiles import rows_in_registers

# Rows, keys, features and columns, without tensor cores.
_PLAIN_TILES = ((64, 64, 64, 64), (64, 48, 64, 128), (64, 32, 32, 128), (32, 32, 32, 64), (16, 16, 16, 32))
_LONG = 1024

# An attention's further results, as [batch..., rows...]: the greatest score, and the sum of exp(score - greatest).
TOP, TOTAL = "top_score", "total_weight"


class Zeroed(Enum):
    """The rows whose weights are zeros in place of NaN."""

    NONE = auto()
    MASKED = auto()  # those whose scores are all -inf
    ANY = auto()


class Step(NamedTuple):
    """One op on the scores. Operands count through the product, the op's inputs past the third, and earlier steps."""

    scalar: ScalarOp
    dtype: DType
    operands: tuple[int, ...]


class AttentionSize(NamedTuple):
    batch: int
    rows: int
    keys: int
    features: int
    columns: int


def expected(length: Size) -> int:
    """Of the rows or the keys. The larger classes of open lengths have no upper end, and the long calls matter most."""
    return (
        max(typical(length), _LONG)
        if not isinstance(length, int) and typical(length) >= _LONG // 4
        else typical(length)
    )


@dataclass(frozen=True)
class AttentionTile:
    """What a work-group holds at a time."""

    tensor_cores: bool
    threads: int
    rows: int
    keys: int
    features: int
    columns: int

    @property
    def local_bytes(self) -> int:
        return 2 * self.stage_bytes if self.tensor_cores else 16 * (self.left_quads + self.right_quads + 2 * self.rows)

    # Each line in local memory is padded by 16 bytes, so that neighbouring lines lie in different banks.

    @property
    def stage_bytes(self) -> int:
        """Keys and values, as halves. The queries pass through a stage on their way to registers."""
        return 2 * max(self.keys * (self.features + self.columns + 16), self.rows * (self.features + 8))

    @property
    def left_quads(self) -> int:
        """Queries, then weights, in fours of floats."""
        return self.rows * (max(self.features, self.keys) // 4 + 1)

    @property
    def right_quads(self) -> int:
        """Keys, then values."""
        return self.keys * (max(self.features, self.columns) // 4 + 1)


@dataclass(frozen=True)
class CpuAttentionTile:
    """A work-item takes `rows` queries past `keys` at a time. Of those, and of the columns, a few are in registers."""

    rows: int
    keys: int
    keys_at_once: int
    columns_at_once: int
    in_pairs: bool = False  # the factors of both products are rounded to bfloat16, and multiplied two at a time


@dataclass(frozen=True)
class RowTile:
    """A work-group has one query, and `lanes` work-items share a key. It computes its operands as it reads them."""

    threads: int
    lanes: int


AnyTile = AttentionTile | CpuAttentionTile | RowTile


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(steps(q @ k.T)) @ v`. The result is [batch..., rows..., columns...], and the inputs are

    q[batch..., rows..., feature], k[batch..., key, feature], v[batch..., key, columns...],
    and what else the steps read, as [batch..., rows..., key].
    """

    batch: int  # how many axes
    steps: tuple[Step, ...]
    zeroed: Zeroed
    tile: AnyTile


class AttentionLoopNest:
    """An attention's loops."""

    def __init__(self, node: Tensor) -> None:
        assert isinstance(node.op, Attention)
        self.node, self.op = node, node.op
        loops, batch, outer = own_loops(node), node.op.batch, len(node.inputs[0].axes) - 1
        self.batch, self.rows, self.columns = loops[:batch], loops[batch:outer], loops[outer:]
        self.keys, self.features = sizes(node.inputs[1])[-2:]
        self.key, self.feature = counter("any_key", self.keys), counter("any_feature", self.features)

    @property
    def operands(self) -> list[Access]:
        """The queries, keys and values."""
        own = (*self.rows, self.feature), (self.key, self.feature), (self.key, *self.columns)
        return [access(x, (*self.batch, *at)) for x, at in zip(self.node.inputs, own)]

    @property
    def flops(self) -> Size:
        queries, values = (sizes(self.node.inputs[n]) for n in (0, 2))
        return 2 * product(queries[:-1]) * self.keys * (self.features + product(values[self.op.batch + 1 :]))

    def values(self, lower: Callable[[Tensor, tuple[Index, ...]], Value]) -> tuple[Value, ...]:
        """The three operands, and the score as a function of their `Product`."""
        slots = [Product(FLOAT32, ()), *(lower(x, (*self.batch, *self.rows, self.key)) for x in self.node.inputs[3:])]
        if isinstance(self.op.tile, RowTile):
            given = [(lower(x.base, x.index), x.guards) for x in self.operands]
            operands = [choose(guards, value, Literal(value.dtype, (), 0.0)) for value, guards in given]
            return *operands, as_values(slots, self.op.steps)[-1]
        return *map(as_read, self.operands), as_values(slots, self.op.steps)[-1]

    @property
    def store(self) -> Store:
        result: Value = Product(FLOAT32, ())
        if self.node.dtype != FLOAT32:
            result = Apply(self.node.dtype, (result,), scalar.CAST)
        return Store(self.node, own_loops(self.node), result)


def as_read(x: Access) -> Value:
    return choose(x.guards, Read(x.base.dtype, (), x.base, x.index), Literal(x.base.dtype, (), 0.0))


def as_values(given: Sequence[Value], steps: Sequence[Step]) -> list[Value]:
    """Every slot, from those that come before the steps."""
    slots = list(given)
    for step in steps:
        slots.append(Apply(step.dtype, tuple(slots[n] for n in step.operands), step.scalar))
    return slots


def as_nodes(given: Sequence[Tensor], steps: Sequence[Step]) -> list[Tensor]:
    slots = list(given)
    for step in steps:
        slots.append(Tensor(Map(step.scalar), [slots[n] for n in step.operands], slots[0].axes, step.dtype))
    return slots


def unfused(node: Tensor, further: str = "") -> tuple[Tensor, list[Tensor]]:
    """What an attention or a further result of it means, in primitives, and the placeholders for its inputs."""
    op = node.op
    assert isinstance(op, Attention)
    q, k, v, *others = inputs = [placeholder(numbered(sizes(x)), x.dtype) for x in node.inputs]
    outer, rank = len(q.axes) - 1, len(node.axes)
    batch, in_scores = range(op.batch), [*range(outer), "key"]
    axes = numbered([*sizes(q)[:-1], sizes(k)[-2]])
    left, right = cast(q, FLOAT32), cast(k, FLOAT32)
    slots = [contract(left, [*range(outer), "feature"], right, [*batch, "key", "feature"], axes, in_scores), *others]
    scores, key = as_nodes(slots, op.steps)[-1], axes.names[-1]
    top = peak(scores, key)
    powers = exp(scores - (where(top == -math.inf, 0, top) if op.zeroed is Zeroed.MASKED else top))
    if further:
        return top if further == TOP else sum(powers, key), inputs
    weights = powers * (1 / sum(powers, key))
    if op.zeroed is not Zeroed.NONE:
        weights = where(top == -math.inf if op.zeroed is Zeroed.MASKED else isnan(weights), 0, weights)
    in_values = [*batch, "key", *range(outer, rank)]
    return contract(cast(weights, v.dtype), in_scores, v, in_values, node.axes, range(rank)), inputs


def attention_tile(size: AttentionSize, dtypes: set[DType], target: Target) -> AttentionTile | None:
    """The largest tile that fits the target and is not mostly padding."""

    def covering(length: int, step: int, most: int) -> int:
        return min(ceil_div(length, step) * step, most)

    (_, rows, keys, features, columns), tiles = size, []
    if target.tensor_cores and len(dtypes) == 1 and dtypes.issubset(HALVES) and features <= 128:
        depth, width, warps = covering(features, 16, 128), covering(columns, 16, 128), covering(rows, 16, 64) // 16
        tiles += [AttentionTile(True, 32 * warps, 16 * warps, covering(keys, 16, n), depth, width) for n in (64, 32)]
    for height, length, depth, width in _PLAIN_TILES:
        height = covering(rows, 16, height)
        shape = covering(keys, 8, length), covering(features, 4, depth), covering(columns, 32, width)
        if columns <= width or length < 64:  # each block of columns computes the scores again
            tiles.append(AttentionTile(False, 2 * height, height, *shape))
    return next((t for t in tiles if t.threads <= target.max_group and t.local_bytes <= target.local_bytes), None)


def cpu_attention_tile(size: AttentionSize, target: Target) -> CpuAttentionTile | None:
    """The tile that takes the fewest cycles, if the queries fill a vector and a block of them fits the stack."""
    if size.rows < target.vector_width or max(size.features, size.columns) > 1024:
        return None

    def cycles(length: int, at_once: int, vectors: int) -> float:
        return ceil_div(length, at_once) * (max(at_once * vectors, 8) + (at_once + vectors) / 2)

    options = {}
    for vectors in range(1, 5):
        choices = range(1, rows_in_registers(vectors, 8, target) + 1)
        keys, columns = (min((cycles(n, each, vectors), each) for each in choices) for n in (size.keys, size.columns))
        tile = CpuAttentionTile(vectors * target.vector_width, 96 // keys[1] * keys[1], keys[1], columns[1])
        turns = ceil_div(size.batch * ceil_div(size.rows, tile.rows), target.units)
        options[tile] = turns * (keys[0] * size.features + columns[0] * size.keys)
    return min(options, key=options.__getitem__)
