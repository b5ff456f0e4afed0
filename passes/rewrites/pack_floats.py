"""A CPU streams fixed float weights from panels: past a single row, or into its instructions for bfloat16."""

from __future__ import annotations

from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import BFLOAT16, FLOAT32, HALVES, carried
from axfuse.graph.lengths import ceil_div
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import full
from axfuse.graph.primitives.scalar import CAST, applies
from axfuse.graph.tensor import Tensor, sizes
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.analysis.matrix_form import MatrixForm, matrix_form
from axfuse.passes.context import Context
from axfuse.passes.lowered.packed import GROUP, PANEL, PackedProduct, pack_floats_of
from axfuse.passes.rewrites.winograd import winograd_beats
from axfuse.passes.tiling.packed_tiles import LONGEST_SUM

_WORTH_STREAMING = 2**16  # weights
_SPEEDS = {"pairs": 2, "tiles": 4}  # beside float32. AMX's is what copying the rows leaves of it.
_SPEED_OF_PAIRS = 1.7  # beside the direct method in float32, as measured on whole layers


def pack_floats(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    if context.target.has.work_groups or not any(isinstance(node.op, Contract) for node in nodes):
        return roots, 0
    fixed = context.fixed(nodes)

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        if original in fixed or carried(node.dtype) != FLOAT32 or not (form := matrix_form(node, original, fixed)):
            return None
        _, rows, columns, terms = form.nest.extents
        if columns < PANEL or not GROUP <= terms <= LONGEST_SUM:
            return None
        weights = form.weights.base
        narrow = weights.inputs[0] if applies(weights, CAST) and weights.inputs[0].dtype in HALVES else weights
        dots = context.target.bfloat16_dots if context.precision == "bf16" and terms <= LONGEST_SUM // 4 else ""
        if dots == "tiles" or (dots and not winograd_beats(LoopNest(node), _SPEED_OF_PAIRS, context)):
            in_runs = form.in_runs_of(GROUP // 2, _SPEEDS[dots])
            return _product(in_runs, cast(narrow, BFLOAT16), in_pairs=rows > 1) if in_runs else None
        single = form.nest.extent(form.nest.rows) == 1 and form.has_runs_of(GROUP // 2)
        return _product(form, narrow, in_pairs=False) if single and columns * terms >= _WORTH_STREAMING else None

    return rewrite(roots, rule, only=Contract)


def _product(form: MatrixForm, weights: Tensor, in_pairs: bool) -> Tensor:
    data = cast(form.data.base, BFLOAT16 if in_pairs else FLOAT32)  # so it may be stored in half the bytes
    left, matrix = form.left(replace(form.data, base=data)), form.matrix(weights)
    columns, terms = sizes(matrix)
    factors = [full(numbered([columns, ceil_div(terms, GROUP)]), number, FLOAT32) for number in (0, 1, 0)]
    inputs = [left, *factors, pack_floats_of(matrix, 2 if in_pairs else 1)]
    op = PackedProduct(0, GROUP, "bfloat16" if in_pairs else "float")
    return form.result(cast(Tensor(op, inputs, numbered([*sizes(left)[:-1], columns]), FLOAT32), form.nest.node.dtype))
