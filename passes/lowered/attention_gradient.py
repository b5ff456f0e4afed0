"""Attention's backward pass as one op, which computes the scores again, and the tiles of its kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Index, counter, counters
from axfuse.graph.lengths import Size, ceil_div, product
from axfuse.graph.primitives.contraction import contract
from axfuse.graph.primitives.elementwise import cast, where
from axfuse.graph.primitives.leaves import iota, placeholder
from axfuse.graph.records import record
from axfuse.graph.tensor import Op, Tensor, sizes
from axfuse.passes.analysis.access import Access, access, reindex
from axfuse.passes.lowered.attention import (
    AttentionSize,
    AttentionTile,
    Step,
    as_nodes,
    as_read,
    as_values,
    attention_tile,
)
from axfuse.passes.lowered.values import Product, Value
from axfuse.passes.target import Target
from axfuse.passes.tiling.cpu_tiles import rows_in_registers

TO_QUERIES, TO_KEYS, TO_VALUES = "to_queries", "to_keys", "to_values"

_WIDEST = 256  # features or columns, of which a CPU keeps several tiles on its stack
_ROWS, _KEYS = 64, 48  # of a CPU's tile, at most
_BUSY = 0.85  # the share of a CPU's time that has to be filled before the rows are cut into no more parts


@dataclass(frozen=True)
class CpuGradientTile:
    """A work-item takes `rows` queries past `keys` at a time. The registers hold `lines` of `vectors` each."""

    rows: int
    keys: int
    lines: int
    vectors: int
    parts: int  # the work-items that take turns at the blocks of queries of one batch


@dataclass(frozen=True)
class AttentionGradient(Op):
    """Its inputs are q[batch..., rows..., feature], k[batch..., key, feature], v[batch..., key, column], the upstream
    u[batch..., rows..., column], and what else the steps read, as [batch..., rows..., key].

    The steps' first two slots are `q @ k.T` and `u @ v.T`. The results, which may be rounded to a half type, are:

    TO_QUERIES   slopes @ k     [batch..., rows..., feature]
    TO_KEYS      slopes.T @ q   [part, batch..., key, feature], of which only the sum over the parts has a meaning
    TO_VALUES    weights.T @ u  [part, batch..., key, column], likewise. A single part has no axis.
    """

    batch: int  # how many axes
    steps: tuple[Step, ...]
    slopes: int  # a slot
    weights: int
    results: tuple[str, ...]  # the node's own, and then its further results
    tile: AttentionTile | CpuGradientTile

    @property
    def label(self) -> str:
        return "attention_gradient"

    @property
    def parts(self) -> int:
        return self.tile.parts if isinstance(self.tile, CpuGradientTile) else 1


@record
class UpstreamProduct(Product):
    """An element of `u @ v.T`."""


class GradientLoopNest:
    def __init__(self, node: Tensor) -> None:
        assert isinstance(node.op, AttentionGradient)
        self.node, self.op = node, node.op
        *outer, features = sizes(node.inputs[0])
        self.batch, self.rows = counters(outer)[: self.op.batch], counters(outer)[self.op.batch :]
        keys, columns = sizes(node.inputs[2])[-2:]
        self.key, self.feature = counter("any_key", keys), counter("any_feature", features)
        self.column = counter("any_column", columns)

    @property
    def operands(self) -> list[Access]:
        own = (*self.rows, self.feature), (self.key, self.feature), (self.key, self.column), (*self.rows, self.column)
        return [access(x, (*self.batch, *at)) for x, at in zip(self.node.inputs, own)]

    @property
    def flops(self) -> Size:
        (*outer, features), (keys, columns) = sizes(self.node.inputs[0]), sizes(self.node.inputs[2])[-2:]
        widths = [features, columns, *(columns if name == TO_VALUES else features for name in self.op.results)]
        return 2 * product(outer) * keys * sum(widths)

    def values(self, lower: Callable[[Tensor, tuple[Index, ...]], Value]) -> tuple[Value, ...]:
        """The four operands, and the slope and the weight as functions of their two products."""
        extras = [lower(x, (*self.batch, *self.rows, self.key)) for x in self.node.inputs[4:]]
        slots = as_values([Product(FLOAT32, ()), UpstreamProduct(FLOAT32, ()), *extras], self.op.steps)
        return *map(as_read, self.operands), slots[self.op.slopes], slots[self.op.weights]


def unfused_gradient(node: Tensor, further: str = "") -> tuple[Tensor, list[Tensor]]:
    """What one of the results means, in primitives, and the placeholders that stand for the inputs."""
    op = node.op
    assert isinstance(op, AttentionGradient)
    inputs = [placeholder(numbered(sizes(x)), x.dtype) for x in node.inputs]
    q, k, v, u = (cast(x, FLOAT32) for x in inputs[:4])
    by_row, by_key = list(range(len(q.axes) - 1)), [*range(op.batch), "key"]
    axes, in_scores = numbered([*sizes(q)[:-1], sizes(k)[-2]]), [*by_row, "key"]
    products = [contract(a, [*by_row, "x"], b, [*by_key, "x"], axes, in_scores) for a, b in ((q, k), (u, v))]
    slots, name = as_nodes([*products, *inputs[4:]], op.steps), further or op.results[0]
    if name == TO_QUERIES:
        return contract(cast(slots[op.slopes], FLOAT32), in_scores, k, [*by_key, "x"], q.axes, [*by_row, "x"]), inputs
    slot, other, like = (op.slopes, q, k) if name == TO_KEYS else (op.weights, u, v)
    whole = contract(cast(slots[slot], FLOAT32), in_scores, other, [*by_row, "x"], like.axes, [*by_key, "x"])
    if op.parts == 1:
        return whole, inputs
    parted = numbered([op.parts, *sizes(like)])
    return where(iota(parted, parted.names[0]) == 0, reindex(whole, parted, counters(parted.extents)[1:]), 0), inputs


def cpu_gradient_tile(size: AttentionSize, target: Target) -> CpuGradientTile | None:
    if max(size.features, size.columns) > _WIDEST:
        return None
    vectors = 2
    lines, span = rows_in_registers(vectors, 8, target), vectors * target.vector_width
    rows = min(ceil_div(size.rows, span) * span, _ROWS)
    choices = range(1, min(ceil_div(size.rows, rows), target.units) + 1)

    def busy(parts: int) -> float:
        return min(size.batch * parts / target.units / ceil_div(size.batch * parts, target.units), _BUSY)

    return CpuGradientTile(rows, _KEYS // lines * lines, lines, vectors, max(choices, key=busy))


def gpu_gradient_tile(size: AttentionSize, tensor_cores: bool, target: Target) -> AttentionTile | None:
    """Here `rows` are the lines that a work-group owns, queries or else keys, and `keys` those that pass."""
    widest, longest = max(size.features, size.columns), max(size.rows, size.keys)
    if tensor_cores:
        features, columns = (ceil_div(length, 16) * 16 for length in (size.features, size.columns))
        return AttentionTile(True, 128, 64, 64 if widest <= 64 else 32, features, columns) if widest <= 128 else None
    tile = attention_tile(AttentionSize(size.batch, longest, longest, widest, widest), {FLOAT32}, target)
    return tile if tile and widest <= tile.columns else None
