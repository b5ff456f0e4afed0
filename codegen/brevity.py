"""Which launches are so brief that they are better run as stages of one: see runtime/launch/relays.py."""

from __future__ import annotations

from axfuse.codegen.emit.kernel import GroupKernel
from axfuse.codegen.program import RELAY_GROUP
from axfuse.graph.lengths import typical
from axfuse.graph.primitives.indexing import Gather
from axfuse.graph.primitives.leaves import State
from axfuse.graph.tensor import Tensor, typical_count
from axfuse.passes.analysis.access import access
from axfuse.passes.analysis.inverse import typical_extent
from axfuse.passes.lowered.values import reads
from axfuse.passes.lowered.work import flops
from axfuse.passes.pipeline import operations
from axfuse.passes.rewrites.sparse_updates import ScatterInPlace
from axfuse.passes.target import Target

_ON_A_CORE = 2**31  # operations, beside which a launch still counts
_MOST_TURNS = 8  # that each work-item of a relay takes. With more, a launch is quicker, since a unit then holds more.


def is_brief(kernel: GroupKernel, target: Target) -> bool:
    work = sum(typical(flops(node)) for group in kernel.groups for node in operations(group.nodes))
    if not target.has.work_groups:
        return work <= _ON_A_CORE * target.units
    # A GPU's relay is slower than a launch where there is much to do.
    if "no_command_buffers" not in target.quirks:
        return False
    if kernel.streams_weights:  # it starts on them while the stage before it ends
        return True
    work += sum(_touched(x, kernel) for x in kernel.outputs)
    largest = max((min(_touched(x, kernel), work) * x.dtype.itemsize for x in kernel.arguments), default=0)
    return typical(kernel.work_items) <= _MOST_TURNS * RELAY_GROUP * target.units and target.finds_slight(work, largest)


def _touched(x: Tensor, kernel: GroupKernel) -> int:
    """Elements. A call reads only some rows of a table, and reads and writes only a part of a cache."""
    if isinstance(x.op, ScatterInPlace):
        return typical_count(x.inputs[2])
    if picks := [y for y in kernel.lookups if isinstance(y.op, Gather) and access(y.inputs[0]).base is x]:
        return min(sum(map(typical_count, picks)), typical_count(x))
    if not isinstance(x.op, State):
        return typical_count(x)
    own = (read for group in kernel.groups for read in reads(group.values) if read.tensor is x)
    extents = (typical_extent({loop for form in read.index for loop in form.variables}) for read in own)
    return min(sum(extents) or typical_count(x), typical_count(x))
