"""A CPU that has instructions for bfloat16 gives them its products: where `precision` allows, or nothing is lost."""

from __future__ import annotations

from axfuse.graph.dtypes import BFLOAT16, FLOAT32, carried
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.tensor import Tensor, count, typical_count, with_op
from axfuse.graph.walk import in_order
from axfuse.passes.analysis.access import access
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.analysis.matrix_form import MatrixForm, form_with_weights, matrix_form
from axfuse.passes.analysis.widening import before_widening
from axfuse.passes.context import Context
from axfuse.passes.lowered.packed import GROUP, PANEL
from axfuse.passes.rewrites.pack_floats import packed_product
from axfuse.passes.rewrites.thin_contractions import rewrite_contractions
from axfuse.passes.rewrites.winograd import winograd_beats
from axfuse.passes.tiling.packed_tiles import LONGEST_SUM

_SPEEDS = {"pairs": 2, "tiles": 4}  # beside float32. AMX's is what copying the rows leaves of it.
_SPEED_OF_PAIRS = 1.7  # beside the direct method in float32, as measured on whole layers
_REPAYS_PACKING = 128  # uses of each element of an operand that is packed in every call


def pack_pairs(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    if context.target.has.work_groups or not (dots := context.target.bfloat16_dots):
        return roots, 0
    fixed = context.fixed(in_order(roots))

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        types = {before_widening(access(operand).base).dtype for operand in node.inputs[:2]}
        if context.precision != "bf16" and types != {BFLOAT16}:
            return None
        if original in fixed or carried(node.dtype) != FLOAT32 or (nest := LoopNest(node)).op.exact:
            return None
        if not (form := (with_fixed := matrix_form(node, original, fixed)) or _with_changing_weights(nest)):
            return None
        _, _, columns, terms = form.nest.extents
        if columns < PANEL or not GROUP <= terms <= LONGEST_SUM // 4:
            return None
        if dots == "pairs" and winograd_beats(nest, _SPEED_OF_PAIRS, bool(with_fixed), context):
            return None
        if not (in_runs := form.in_runs_of(GROUP // 2, _SPEEDS[dots])):
            return None
        return packed_product(in_runs, cast(before_widening(form.weights.base), BFLOAT16), in_pairs=True)

    return rewrite_contractions(roots, rule)


def _with_changing_weights(nest: LoopNest) -> MatrixForm | None:
    """A filter gradient copies both of its operands, so there the order of the result decides which is the matrix."""
    node, op = nest.node, nest.op
    if not all(map(count, node.inputs)):
        return None
    if not op.filter_gradient:
        form = form_with_weights(node, op.weight)
        return form if form and form.nest.extents[1] >= _REPAYS_PACKING else None
    has_windows = any(typical_count(x) > typical_count(nest.operand(n).base) for n, x in enumerate(node.inputs[:2]))
    if has_windows or min(nest.extents[1:3]) < _REPAYS_PACKING:
        return None
    return form_with_weights(with_op(node, sums_right=False), int(nest.rank - 1 in op.right))
