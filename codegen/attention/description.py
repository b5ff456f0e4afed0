"""What the attention skeletons share.

Each takes a block of queries past all the keys, a tile at a time. For each row it keeps the greatest score so far, and
rescales its sums whenever that rises. Their C code has the variable `batch`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from axfuse.codegen.contraction.description import Operand, Position
from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.c_types import Term
from axfuse.codegen.emit.kernel import Writer
from axfuse.codegen.emit.loops import flat_stores, spread, with_offsets
from axfuse.graph.dtypes import BFLOAT16, FLOAT32, is_float
from axfuse.graph.index import Index, counter, flatten
from axfuse.graph.lengths import typical
from axfuse.graph.primitives import scalar
from axfuse.graph.tensor import sizes
from axfuse.passes.analysis.access import Access
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import TOP, TOTAL, AttentionLoopNest, AttentionSize, expected
from axfuse.passes.lowered.attention_gradient import TO_QUERIES, TO_VALUES, GradientLoopNest, UpstreamProduct
from axfuse.passes.lowered.values import Apply, Product, Read, Store, Value, walk

_CACHE_LINE = 64  # bytes
_GENTLE = scalar.ADD, scalar.MULTIPLY, scalar.CAST, scalar.WHERE, scalar.KEEP


class ScoresKernel:
    """`loops` has those of "batch", "m" (the rows), "n" (the columns), "key" and "feature"."""

    def __init__(self, writer: Writer, loops: Mapping[str, Sequence[Index]], operands: Iterable[Access]) -> None:
        self.writer, self._loops = writer, {name: variables(own) for name, own in loops.items()}
        self.lengths = {name: extent(own) for name, own in self._loops.items()}
        self._operands = [Operand(x.base, flatten(x.index, sizes(x.base)), x.guards) for x in operands]

    @property
    def expected_size(self) -> AttentionSize:
        rest = (expected(self.lengths[name]) for name in ("m", "key", "feature", "n"))
        return AttentionSize(typical(self.lengths["batch"]), *rest)

    def position(self, **flat: Index) -> Position:
        flat["batch"] = counter("batch", self.lengths["batch"])
        return {loop: at for name, form in flat.items() for loop, at in spread(form, self._loops[name]).items()}

    def _counter(self, side: str, suffix: int | str = "") -> Index:
        return counter(f"{side}{suffix}", self.lengths[side])

    def _vector(self, side: str, width: int) -> Index:
        """The lanes of the C variable `<side>_vector`."""
        return counter(f"{side}_vector", self.lengths[side] // width) * width + lane_of(width)

    def _with_product(
        self, at: Position, width: int, values: Iterable[Value], others: Mapping[Value, Term] | None = None
    ) -> Block:
        """A block in which the C variables `product` and `upstream_product` are known."""
        names = {Product: "product", UpstreamProduct: "upstream_product"}
        known: dict[Value, Term] = {x: Term(names[type(x)], width) for x in walk(values) if isinstance(x, Product)}
        return Block(self.writer, at, width, {**known, **(others or {})})

    def _differ_by_row(self, values: Iterable[Value]) -> bool:
        return any(not form.variables.isdisjoint(self._loops["m"]) for value in walk(values) for form in value.forms)

    def _read(self, operand: int, destination: str, width: int, **at: Index) -> str:
        block = Block(self.writer, width=width)
        value = block.widened(self._operands[operand].at(self.position(**at)).value, width)
        return f"{block}\n{destination} = {value};"

    def _fetch_line(self, operand: int, side: str, helper: str, **at: Index) -> str:
        """Asks a CPU's cache for one row of an operand. Rows lie too far apart for its own prefetcher."""
        block, along, length = Block(self.writer), self._counter(side), self.lengths[side]
        tensor, offset, *_ = self._operands[operand].at(self.position(**at, **{side: along}))
        if isinstance(length, int) and along.terms and offset.stride(along) == 1:
            for start in range(0, length, _CACHE_LINE // tensor.dtype.itemsize):
                address = block.address(tensor, offset.substitute({along: start}))
                block.lines.append(f"{self.writer.helper(helper, 1)}({address});")
        return str(block)


class AttentionKernel(ScoresKernel):
    store_width: int

    def __init__(self, group: Group, writer: Writer) -> None:
        assert group.anchor is not None
        nest = AttentionLoopNest(group.anchor)
        loops = {"batch": nest.batch, "m": nest.rows, "n": nest.columns, "key": [nest.key], "feature": [nest.feature]}
        super().__init__(writer, loops, nest.operands)
        self.zeroed, self.statistics = nest.op.zeroed.name, {x.op.label: x for x in group.results}
        (self._score,), self._stores = with_offsets(group.operands[3:]), flat_stores(group.stores)

    def store_statistics(self, top: str, total: str) -> str:
        """Of row `m`. The running maximum passes over a NaN, and the running total subtracts no -inf."""
        block = Block(self.writer)
        place = block.index(self._counter("batch") * self.lengths["m"] + self._counter("m"))
        undefined = f"{top} == -INFINITY && {self.writer.size(self.lengths['key'])} > 0 ? NAN : "
        values = {
            TOP: f"isnan({total}) && {top} != INFINITY ? NAN : {top}",
            TOTAL: undefined * (self.zeroed == "NONE") + total,
        }
        for name, tensor in self.statistics.items():
            block.lines.append(f"{self.writer.buffer(tensor, written=True)}[{place}] = {values[name]};")
        return str(block)

    def _in_row(self, along: str, width: int, values: Iterable[Value] = ()) -> Block:
        """At row `m`, and the vector `<along>_vector`."""
        at = self.position(m=self._counter("m"), **{along: self._vector(along, width)})
        return self._with_product(at, width, values)

    def _set_score(self, value: Value, width: int) -> str:
        block = self._in_row("key", width, [value])
        score = block.widened(value, width)
        return f"{block}\nscore = {score};"

    def _widest_store(self, most: int) -> int:
        return next((width for width in (16, 8, 4, 2) if width <= most and self._stores_vectors(width)), 1)

    def _stores_vectors(self, width: int) -> bool:
        if self.lengths["n"] % width:
            return False
        block = self._in_row("n", width)
        return not any(block.varies(guard.position) for store in self._stores for guard in block.guards(store.guards))

    def store_results(self) -> str:
        block = self._in_row("n", self.store_width, [store.value for store in self._stores])
        for store in self._stores:
            block.store(store)
        return str(block)


class GradientKernel(ScoresKernel):
    """Its operands are the queries, the keys, the values and the upstream, in that order."""

    def __init__(self, group: Group, writer: Writer) -> None:
        assert group.anchor is not None
        nest = GradientLoopNest(group.anchor)
        loops = {"batch": nest.batch, "m": nest.rows, "n": [nest.column], "key": [nest.key], "feature": [nest.feature]}
        super().__init__(writer, loops, nest.operands)
        self.results = {nest.op.results[0]: group.anchor} | {x.op.label: x for x in group.results}
        self._parts, self._factors = nest.op.parts, with_offsets(group.operands[4:])

    def _slope_and_weight(self, at: Position, width: int) -> str:
        """Assigns both."""
        block = self._with_product(at, width, self._factors)
        slope, weight = (block.widened(value, width) for value in self._factors)
        return f"{block}\nslope = {slope}, weight = {weight};"

    def store(self, result: str, value: str, width: int, adds: bool = False) -> str:
        """Of the vector `feature_vector` or `n_vector`, in the line `m` or `key` of a result."""
        line, side = "m" if result == TO_QUERIES else "key", "n" if result == TO_VALUES else "feature"
        part = counter("part", 1 if result == TO_QUERIES else self._parts)
        place = [part, self._counter("batch"), self._counter(line), self._vector(side, width)]
        offset = flatten(place, [self._parts, *(self.lengths[name] for name in ("batch", line, side))])
        tensor, stored = self.results[result], Product(FLOAT32, ())
        self.writer.buffer(tensor, written=True)
        block = Block(self.writer, width=width, known={stored: Term(value, width)})
        total = Apply(FLOAT32, (Read(FLOAT32, (), tensor, (offset,)), stored), scalar.ADD) if adds else stored
        block.store(Store(tensor, (offset,), total))
        return str(block)


def can_hide(values: Iterable[Value]) -> bool:
    """Whether a mask chooses among what follows from the products, and nothing else would drop a NaN in them.

    If such a value is no NaN where the products are, it does not depend on them.
    """
    following = _following_products(values)
    chooses = any(isinstance(x, Apply) and x.op in (scalar.WHERE, scalar.KEEP) for x in following)
    return chooses and all(is_float(x.dtype) for x in following)


def adds_mask(score: Value) -> bool:
    """Whether something is added to the product, and the score moves with that no faster than in proportion."""
    following = _following_products([score])
    steps = [x for x in following if not isinstance(x, Product)]

    def is_gentle(step: Value) -> bool:
        moving = [place for place, x in enumerate(step.operands) if x in following]
        if not isinstance(step, Apply) or step.dtype not in (FLOAT32, BFLOAT16) or len(moving) > 1:
            return False
        return step.op in _GENTLE or (step.op is scalar.DIVIDE and moving == [0])

    return all(map(is_gentle, steps)) and any(isinstance(x, Apply) and x.op is scalar.ADD for x in steps)


def _following_products(values: Iterable[Value]) -> set[Value]:
    following: set[Value] = set()
    for value in walk(values):
        if isinstance(value, Product) or not following.isdisjoint(value.operands):
            following.add(value)
    return following
