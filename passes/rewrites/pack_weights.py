"""Quantised weights are laid out once, at their own size, and products with them decode them or run in integers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32, INT32, DType
from axfuse.graph.index import Index, Var, as_index, counter, flatten
from axfuse.graph.lengths import ceil_div, typical
from axfuse.graph.ops.normalization import Normalized
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.fields import Field
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import Fill, full
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map, applies
from axfuse.graph.primitives.views import View, view
from axfuse.graph.tensor import Tensor, count, sizes
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes.analysis.access import Access, access, own_loops, permute
from axfuse.passes.analysis.affine import Affine, as_affine, holds_codes, sources, varies_with, whole_range
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.analysis.matrix_form import MatrixForm, matrix_form, positional
from axfuse.passes.context import Context
from axfuse.passes.lowered.packed import (
    GROUP,
    PANEL,
    Packed,
    PackedProduct,
    bytes_in_tiles,
    in_panels,
    may_chain,
    pack_codes,
    packed,
    rounded_in_tiles,
    unpack_codes,
)
from axfuse.passes.tiling.packed_tiles import FEW_ROWS, LONGEST_SUM, stages_row


def pack_weights(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    if not any(isinstance(node.op, Field) or holds_codes(node) for node in nodes):
        return roots, 0
    fixed = context.fixed(nodes)
    orders: dict[Tensor, Sequence[int]] = {}  # in which products want quantised data

    products: dict[Tensor, Tensor] = {}
    for node in nodes:
        if (form := matrix_form(node, node, fixed)) and (weight := as_affine(form.weights.base)):
            with inheriting(node.origin):
                if (lowered := _Product(form, weight, context, orders).lowered()) is not None:
                    products[node] = lowered

    def store(node: Tensor, original: Tensor) -> Tensor | None:
        op = node.op
        if isinstance(op, Field) and count(node) and node.axes:
            (x,) = node.inputs
            return unpack_codes(pack_codes(x, op.bits), op.bits, node.axes) if op.bits else in_panels(x)
        if original in orders and isinstance(op, Map):  # its other readers, such as a residual sum, read the same bytes
            return view(_stored_in(node, orders[original]), node.axes, own_loops(node))
        if isinstance(op, Packed) and isinstance(node.inputs[0].op, View):
            read = access(node.inputs[0])
            if isinstance(read.base.op, Packed) and _is_all_of(read, node):
                return positional(read, own_loops(node))
        return None

    return rewrite(roots, store, instead=products)


class _Product:
    """A contraction whose weights are quantised."""

    def __init__(self, form: MatrixForm, weight: Affine, context: Context, orders: dict[Tensor, Sequence[int]]) -> None:
        self._form, self._nest, self._context, self._orders = form, form.nest, context, orders
        self._summed, self._column, self._term = form.summed, form.column, form.term
        self._given, self._weight = weight, weight.moved(form.matrix)

    def lowered(self) -> Tensor | None:
        nest, target = self._nest, self._context.target
        tiled = not target.has.work_groups and nest.size(nest.summed) <= LONGEST_SUM
        in_tiles = target.has.work_groups and target.byte_dots and target.max_group >= 32
        in_tiles = in_tiles and nest.size(nest.summed) <= LONGEST_SUM
        if (tiled or in_tiles) and (form := self._form_for_integers()):
            in_form = self if form is self._form else _Product(form, self._given, self._context, self._orders)
            if (exact := in_form._in_integers()) is not None:
                return exact
        # A convolution's weights are few and its methods many, so those are decoded once.
        if nest.node.dtype != FLOAT32 or not (self._is_marked or len(nest.op.right) <= 2) or not self._block:
            return None
        left = nest.operand(0)
        if in_tiles and self._context.precision == "int8" and nest.extent(nest.rows) != 1:
            codes, steps = rounded_in_tiles(self._form.left(left))
            op = PackedProduct(self._weight.bits, self._block, "rounded", in_tiles=True)
            return self._form.result(self._product(op, codes, FLOAT32, [steps]))
        if target.has.work_groups and nest.size(nest.rows) <= FEW_ROWS and target.max_group >= PANEL:
            return self._streamed(left)
        if not tiled:
            return self._with_decoded_weights()
        rounds = self._context.precision == "int8" and target.integer_dots
        op = PackedProduct(self._weight.bits, self._block, "rounded" if rounds else "float", self._weight.lift == 64)
        return self._form.result(self._product(op, self._form.left(left), FLOAT32))

    def _form_for_integers(self) -> MatrixForm | None:
        form, target, required = self._form, self._context.target, self._nest.node.dtype == INT32
        if target.has.work_groups:
            return form if required or form.has_runs_of(GROUP // 2) else None
        speed = 4 if target.integer_dots != "pairs" else 2 if self._weight.lift == 64 else 1
        in_runs = form.in_runs_of(GROUP // 2, speed) if target.integer_dots else None
        return in_runs or (form if required else None)

    def _streamed(self, left: Access) -> Tensor:
        """A GPU's product for a few rows. It computes a single one itself, and also an RMS norm of that."""
        target, rows, terms = self._context.target, self._nest.extent(self._nest.rows), typical(extent(self._summed))
        rounds = self._context.precision == "int8" and target.byte_dots and stages_row("rounded", rows, terms, target)
        op, further = PackedProduct(self._weight.bits, self._block, "rounded" if rounds else "float"), []
        if not stages_row(op.left, rows, terms, target):  # every column reads it, so it is not computed there
            left = replace(left, base=packed(left.base)) if isinstance(left.base.op, (Map, Concat)) else left
        elif variables(left.index) == self._summed[-1:] == self._summed and (norm := _as_rms_norm(left.base, terms)):
            op, further = replace(op, norm=norm.eps), [self._form.left(replace(left, base=norm.x))]
            left = replace(left, base=norm.scaled)
        return self._form.result(self._product(op, self._form.left(left), FLOAT32, further))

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

    def _product(self, op: PackedProduct, left: Tensor, dtype: DType, further: Sequence[Tensor] = ()) -> Tensor:
        codes, zero, stored = self._weight.codes, self._zero(dtype), self._codes
        if op.signed:
            zero, stored = _or_else(self._weight.zero, 0, codes, dtype), stored - self._weight.lift
            further = [may_chain(stored)] * op.reduced_range
        scale, shift = (None, None) if op.left == "integer" else self._weight[2:]
        factors = [zero, _or_else(scale, 1, codes, dtype), _or_else(shift, 0, codes, dtype)]
        inputs = [left, *(self._for_each_block(x, op.block) for x in factors), *pack_codes(stored, op.bits)]
        return Tensor(op, [*inputs, *further], numbered([*sizes(left)[:-1], extent(self._form.columns)]), dtype)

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
        read, weight = self._form.data, self._weight
        data = as_affine(read.base)
        data = data and data.moved(lambda part: positional(access(part), own_loops(part)))
        if data is None or data.codes.dtype.itemsize != 1 or data.shift is not None or weight.shift is not None:
            return None
        if not self._integers_hold(data, padded=bool(read.guards or self._form.padding)):
            return None
        of_data = frozenset().union(*(varies_with(part, read.index) for part in data[1:]))
        of_weight = frozenset().union(*(varies_with(part, (self._column, self._term)) for part in weight[1:]))
        if not of_data.isdisjoint(self._summed) or self._term in of_weight or (read.guards and of_data):
            return None

        def for_each_row(part: Tensor, loops: Sequence[Index]) -> Tensor:
            at = [form if form.variables & of_data else as_index(0) for form in read.index]
            return positional(Access(part, tuple(at)), loops)

        # Signed weights mostly have no zero point, and then need no sums of the rows.
        target, in_pairs = self._context.target, self._context.target.integer_dots == "pairs"
        reduced = weight.lift == 64 and in_pairs
        signed = weight.signed and weight.bits == 8 and (reduced or not in_pairs) and not target.has.work_groups
        # The instructions take one operand with a sign and one without. This one's zero point is taken off after.
        zero = _or_else(data.zero, 0, data.codes, INT32)
        read_once = target.has.work_groups and len(self._summed) < 2  # by the copy into tiles
        centred = cast(data.codes if read_once else self._channels_last(data.codes, read), INT32) - zero
        lift = 0 if data.signed != signed else 128 if signed else -128
        moved = zero + lift if lift else zero
        left = self._form.left(replace(read, base=centred)) + for_each_row(moved, [*self._form.rows, self._term])
        op = PackedProduct(weight.bits, GROUP, "integer", reduced, signed=signed, in_tiles=target.has.work_groups)
        product = self._product(op, bytes_in_tiles(left) if op.in_tiles else left, INT32)
        loops = [*self._form.rows, self._column]
        if whole_range(zero) != (-lift, -lift):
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


class _RmsNorm(NamedTuple):
    x: Tensor
    scaled: Tensor  # the result, were it not divided
    eps: float


def _as_rms_norm(node: Tensor, length: int) -> _RmsNorm | None:
    """If `node` is one over all its `length` elements."""
    if not isinstance(node.op, Normalized) or node.op.centred or node.dtype != FLOAT32 or count(node) != length:
        return None
    _, x, scale, _, _, inverse = node.inputs
    if count(inverse) != 1 or not applies(inverse, scalar.RSQRT) or not applies(inverse.inputs[0], scalar.ADD):
        return None
    eps = access(inverse.inputs[0].inputs[1]).base.op
    return _RmsNorm(x, x * scale, float(eps.value)) if isinstance(eps, Fill) else None


def _stored_in(x: Tensor, order: Sequence[int]) -> Tensor:
    return positional(Access(packed(permute(x, order)), tuple(own_loops(x)[axis] for axis in order)), own_loops(x))


def _is_all_of(read: Access, node: Tensor) -> bool:
    """Whether `node` is what it reads, as that lies."""
    return not read.guards and sizes(read.base) == sizes(node) and tuple(read.index) == tuple(own_loops(node))


def _or_else(part: Tensor | None, number: int, like: Tensor, dtype: DType) -> Tensor:
    return full(like.axes, number, dtype) if part is None else cast(part, dtype)
