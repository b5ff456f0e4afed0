"""A CPU streams fixed float weights past a single row, from panels."""

from __future__ import annotations

from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import BFLOAT16, FLOAT32, carried
from axfuse.graph.lengths import ceil_div
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import full
from axfuse.graph.tensor import Tensor, sizes
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes.analysis.matrix_form import MatrixForm, matrix_form
from axfuse.passes.analysis.widening import before_widening
from axfuse.passes.context import Context
from axfuse.passes.lowered.packed import GROUP, PANEL, PackedProduct, pack_floats_of, packed
from axfuse.passes.tiling.packed_tiles import LONGEST_SUM

_WORTH_STREAMING = 2**16  # weights


def pack_floats(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    if context.target.has.work_groups or not any(isinstance(node.op, Contract) for node in nodes):
        return roots, 0
    fixed = context.fixed(nodes)

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        if original in fixed or carried(node.dtype) != FLOAT32 or not (form := matrix_form(node, original, fixed)):
            return None
        (_, _, columns, terms), weights = form.nest.extents, before_widening(form.weights.base)
        single = form.nest.extent(form.nest.rows) == 1 and form.has_runs_of(GROUP // 2)
        if not single or columns < PANEL or not GROUP <= terms <= LONGEST_SUM:
            return None
        if context.precision == "bf16" and context.target.bfloat16_dots:
            return packed_product(form, cast(weights, BFLOAT16), in_pairs=False)
        return packed_product(form, weights, in_pairs=False) if columns * terms >= _WORTH_STREAMING else None

    return rewrite(roots, rule, only=Contract)


def packed_product(form: MatrixForm, weights: Tensor, in_pairs: bool) -> Tensor:
    # The cast comes before the view, so that the data may be stored in half the bytes.
    data = cast(before_widening(form.data.base), BFLOAT16 if in_pairs else FLOAT32)
    left, matrix = form.left(replace(form.data, base=data)), form.matrix(weights)
    if form.nest.op.filter_gradient:  # whose terms lie far apart
        left = packed(left)
    columns, terms = sizes(matrix)
    factors = [full(numbered([columns, ceil_div(terms, GROUP)]), number, FLOAT32) for number in (0, 1, 0)]
    inputs = [left, *factors, pack_floats_of(matrix, 2 if in_pairs else 1)]
    op = PackedProduct(0, GROUP, "bfloat16" if in_pairs else "float")
    return form.result(cast(Tensor(op, inputs, numbered([*sizes(left)[:-1], columns]), FLOAT32), form.nest.node.dtype))
