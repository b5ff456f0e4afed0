"""On a GPU, a sort's first step takes over the merges after it, as far as their runs fit in local memory."""

from __future__ import annotations

from axfuse.graph.lengths import ceil_div, typical
from axfuse.graph.primitives.sorting import BLOCK, MergeRuns
from axfuse.graph.tensor import Tensor, sizes, typical_count, with_op
from axfuse.graph.walk import rewrite
from axfuse.passes.context import Context
from axfuse.passes.target import Target

_KEY_BYTES = 10  # in local memory, with the gaps between the work-items' shares
MOST_KEYS_EACH = 16  # for a work-item
_LONGEST = 4 * BLOCK  # longer blocks were slower


def sorts_together(target: Target) -> bool:
    """Whether a work-group can sort a block in its local memory."""
    return target.has.work_groups and target.max_group >= 64 and target.local_bytes >= _KEY_BYTES * BLOCK


def lengthen_runs(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    if not sorts_together(context.target):
        return roots, 0

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        (blocks,) = node.inputs
        if not isinstance(first := blocks.op, MergeRuns) or first.level != 0:
            return None
        if node.op != MergeRuns(first.block_levels):
            return None
        longer = first.block_levels + 1
        return with_op(blocks, block_levels=longer) if _pays(node, 2**longer, context.target) else None

    return rewrite(roots, rule, only=MergeRuns)


def _pays(keys: Tensor, block: int, target: Target) -> bool:
    """Longer blocks leave units idle unless there are many. That is worth it to sort a short row in one launch."""
    fits = block <= min(_LONGEST, target.most_local_bytes // _KEY_BYTES, MOST_KEYS_EACH * target.max_group)
    return fits and (typical(sizes(keys)[-1]) <= 2 * BLOCK or 3 * ceil_div(typical_count(keys), block) >= target.units)
