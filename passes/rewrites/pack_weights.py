"""Quantised weights are laid out once, at their own size, and products with them decode them or run in integers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32, INT32, DType
from axfuse.graph.index import Index, Var, as_index, counter, flatten
from axfuse.graph.lengths import ceil_div
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.fields import Field
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import full
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View, view
from axfuse.graph.tensor import Tensor, count, sizes
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes.analysis.access import Access, access, own_loops, permute
from axfuse.passes.analysis.affine import Affine, as_affine, holds_codes, sources, varies_with
from axfuse.passes.analysis.inverse import extent
from axfuse.passes.analysis.matrix_form import MatrixForm, matrix_form, positional
from axfuse.passes.context import Context
from axfuse.passes.lowered.packed import (
    GROUP,
    PANEL,
    Packed,
    PackedProduct,
    in_panels,
    pack_codes,
    packed,
    unpack_codes,
)
from axfuse.passes.tiling.packed_tiles import FEW_ROWS, LONGEST_SUM


def pack_weights(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    if not any(isinstance(node.op, Field) or holds_codes(node) for node in nodes):
        return roots, 0
    fixed = context.fixed(nodes)
    orders: dict[Tensor, Sequence[int]] = {}  # in which products want quantised data

    def lower_product(node: Tensor, original: Tensor) -> Tensor | None:
        form = matrix_form(node, original, fixed)
        weight = form and as_affine(form.weights.base)
        return _Product(form, weight, context, orders).lowered() if form and weight else None

    def store_field(node: Tensor, original: Tensor) -> Tensor | None:
        if not isinstance(node.op, Field) or not count(node) or not node.axes:
            return None
        if not node.op.bits:
            return in_panels(node.inputs[0])
        return unpack_codes(pack_codes(node.inputs[0], node.op.bits), node.op.bits, node.axes)

    def store_data(node: Tensor, original: Tensor) -> Tensor | None:
        """So that its other readers, such as a residual sum, read the same bytes."""
        if original in orders and isinstance(node.op, Map):
            return view(_stored_in(node, orders[original]), node.axes, own_loops(node))
        if isinstance(node.op, Packed) and isinstance(node.inputs[0].op, View):
            read = access(node.inputs[0])
            return (
                positional(read, own_loops(node))
                if isinstance(read.base.op, Packed) and _is_all_of(read, node)
                else None
            )
        return None

    roots, products = rewrite(roots, lower_product)
    roots, _ = rewrite(roots, store_data)
    roots, fields = rewrite(roots, store_field)
    return roots, products + fields


class _Product:
    """A contraction whose weights are quantised."""

    def __init__(self, form: MatrixForm, weight: Affine, context: Context, orders: dict[Tensor, Sequence[int]]) -> None:
        self._form, self._nest, self._context, self._orders = form, form.nest, context, orders
        self._summed, self._column, self._term = form.summed, form.column, form.term
        self._weight = weight.moved(form.matrix)

    def lowered(self) -> Tensor | None:
        nest, target = self._nest, self._context.target
        tiled = not target.has.work_groups and nest.size(nest.summed) <= LONGEST_SUM
        integers = nest.node.dtype == INT32 or (target.integer_dots and self._form.has_runs_of(GROUP // 2))
        if tiled and integers and (exact := self._in_integers()) is not None:
            return exact
        # A convolution's weights are few and its methods many, so those are decoded once.
        if nest.node.dtype != FLOAT32 or not (self._is_marked or len(nest.op.right) <= 2) or not self._block:
            return None
        left = nest.operand(0)
        if target.has.work_groups and nest.size(nest.rows) <= FEW_ROWS and target.max_group >= PANEL:
            # Every column reads it, so it is not computed there.
            left = replace(left, base=packed(left.base)) if isinstance(left.base.op, Map | Concat) else left
        elif not tiled:
            return self._with_decoded_weights()
        rounds = self._context.precision == "int8" and tiled and target.integer_dots
        op = PackedProduct(self._weight.bits, self._block, "rounded" if rounds else "float", self._weight.lift == 64)
        return self._form.result(self._product(op, self._form.left(left), FLOAT32))

    @property
    def _is_marked(self) -> bool:
        return isinstance(access(self._weight.codes).base.op, Field)

    @cached_property
    def _block(self) -> int:
        """How many neighbouring terms surely share their scale, or 0 if too few do."""
        for length in (GROUP, GROUP // 2):
            step = Var("step", length)
            term = counter("block", ceil_div(extent(self._summed), length)) * length + step
            if not any(step in varies_with(part, (self._column, term)) for part in self._weight[1:]):
                return length
        return 0

    @cached_property
    def _codes(self) -> Tensor:
        """From 0 up."""
        read = access(self._weight.codes)
        base = read.base.inputs[0] if isinstance(read.base.op, Field) else read.base
        codes = cast(positional(replace(read, base=base), own_loops(self._weight.codes)), INT32)
        return codes + self._weight.lift if self._weight.signed else codes

    def _zero(self, dtype: DType) -> Tensor:
        zero = _or_else(self._weight.zero, 0, self._weight.codes, dtype)
        return zero + self._weight.lift if self._weight.signed else zero

    def _product(self, op: PackedProduct, left: Tensor, dtype: DType) -> Tensor:
        codes, zero = self._weight.codes, self._zero(dtype)
        scale, shift = (None, None) if op.left == "integer" else self._weight[2:]
        factors = [zero, _or_else(scale, 1, codes, dtype), _or_else(shift, 0, codes, dtype)]
        inputs = [left, *(self._for_each_block(x, op.block) for x in factors), *pack_codes(self._codes, op.bits)]
        return Tensor(op, inputs, numbered([*sizes(left)[:-1], extent(self._form.columns)]), dtype)

    def _for_each_block(self, part: Tensor, length: int) -> Tensor:
        block = counter("block", ceil_div(extent(self._summed), length))
        at = (self._column, block * length)
        each = Access(part, at).as_node([self._column, block])
        marked = any(isinstance(source.op, Field) for source, _ in sources(part, at))
        return in_panels(each) if len(varies_with(part, at)) == 2 and not marked else each

    def _with_decoded_weights(self) -> Tensor:
        nest, weight = self._nest, self._weight
        codes = unpack_codes(pack_codes(self._codes, weight.bits), weight.bits, self._codes.axes)
        decoded = cast(codes, FLOAT32) - self._zero(FLOAT32)
        decoded = decoded if weight.scale is None else decoded * weight.scale
        decoded = decoded if weight.shift is None else decoded + weight.shift
        index = tuple(flatten(loops, [loop.size for loop in loops]) for loops in (self._form.columns, self._summed))
        right = Access(decoded, index).as_node(nest.at(nest.op.right))
        return Tensor(replace(nest.op, weight=1), [nest.node.inputs[0], right], nest.node.axes, FLOAT32)

    def _in_integers(self) -> Tensor | None:
        """Where the left operand is quantised too, and no zero point or scale changes along the sum."""
        read, weight = self._nest.operand(0), self._weight
        data = as_affine(read.base)
        data = data and data.moved(lambda part: positional(access(part), own_loops(part)))
        if data is None or data.codes.dtype.itemsize != 1 or data.shift is not None or weight.shift is not None:
            return None
        if not self._integers_hold(data, padded=bool(read.guards)):
            return None
        of_data = frozenset().union(*(varies_with(part, read.index) for part in data[1:]))
        of_weight = frozenset().union(*(varies_with(part, (self._column, self._term)) for part in weight[1:]))
        if not of_data.isdisjoint(self._summed) or self._term in of_weight or (read.guards and of_data):
            return None

        def for_each_row(part: Tensor, loops: Sequence[Index]) -> Tensor:
            at = [form if form.variables & of_data else as_index(0) for form in read.index]
            return positional(Access(part, tuple(at)), loops)

        # The instructions take signed bytes, so the sum is made with those, and their zero point is taken off after.
        zero = _or_else(data.zero, 0, data.codes, INT32)
        centred = cast(self._channels_last(data.codes, read), INT32) - zero
        moved = zero if data.signed else zero - 128
        left = self._form.left(replace(read, base=centred)) + for_each_row(moved, [*self._form.rows, self._term])
        product = self._product(PackedProduct(weight.bits, GROUP, "integer", weight.lift == 64), left, INT32)
        loops = [*self._form.rows, self._column]
        sums = Tensor(Reduce(scalar.ADD, (1,)), [self._codes - self._zero(INT32)], self._codes.axes[:1], INT32)
        product = product - for_each_row(moved, loops) * positional(Access(sums, (self._column,)), loops)
        product = cast(product, self._nest.node.dtype)
        scales = [] if data.scale is None else [for_each_row(data.scale, loops)]
        scales += [] if weight.scale is None else [positional(Access(weight.scale, (self._column, as_index(0))), loops)]
        return self._form.result(product * reduce(operator.mul, scales) if scales else product)

    def _integers_hold(self, data: Affine, padded: bool) -> bool:
        """Padding becomes the code that stands for zero, so there must be one. Only an integer result may wrap."""
        left, right = data.ranges, self._weight.ranges
        if left is None or right is None:
            return False
        codes, zero = left
        if padded and not codes[0] <= zero[0] <= zero[1] <= codes[1]:
            return False
        a, b = (max(codes[1] - zero[0], zero[1] - codes[0]) for codes, zero in (left, right))
        return self._nest.node.dtype != FLOAT32 or a * b * self._nest.size(self._nest.summed) < 2**31

    def _channels_last(self, codes: Tensor, read: Access) -> Tensor:
        """`codes` from a buffer of bytes, in which the innermost terms lie side by side."""
        axes = range(len(codes.axes))
        order = sorted(axes, key=lambda axis: not read.index[axis].variables.isdisjoint(self._summed[-1:]))
        if _is_all_of(source := access(codes), codes):
            self._orders.setdefault(source.base, order)
        return _stored_in(codes, order)


def _stored_in(x: Tensor, order: Sequence[int]) -> Tensor:
    return positional(Access(packed(permute(x, order)), tuple(own_loops(x)[axis] for axis in order)), own_loops(x))


def _is_all_of(read: Access, node: Tensor) -> bool:
    """Whether `node` is what it reads, as that lies."""
    return not read.guards and sizes(read.base) == sizes(node) and tuple(read.index) == tuple(own_loops(node))


def _or_else(part: Tensor | None, number: int, like: Tensor, dtype: DType) -> Tensor:
    return full(like.axes, number, dtype) if part is None else cast(part, dtype)
