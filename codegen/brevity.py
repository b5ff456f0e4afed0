"""Which launches are so brief that they are better run as stages of one: see runtime/launch/relays.py."""

from __future__ import annotations

from axfuse.codegen.emit.kernel import GroupKernel
from axfuse.codegen.program import RELAY_GROUP
from axfuse.graph.lengths import typical
from axfuse.graph.tensor import typical_count
from axfuse.passes.lowered.work import flops
from axfuse.passes.pipeline import operations
from axfuse.passes.target import Target

_ON_A_CORE, _ON_A_GPU_UNIT = 2**27, 2**23  # operations, beside which a launch still counts
_BYTES_FOR_A_GPU_UNIT = 2**16
_MOST_TURNS = 4  # a unit could hold so many times more work-items than a relay has there


def is_brief(kernel: GroupKernel, target: Target) -> bool:
    work = sum(typical(flops(node)) for group in kernel.groups for node in operations(group.nodes))
    if not target.has.work_groups:
        return work <= _ON_A_CORE * target.units
    # A GPU's relay is slower than a launch where there is much to do.
    work += sum(map(typical_count, kernel.outputs))
    largest = max((min(typical_count(x), work) * x.dtype.itemsize for x in kernel.arguments), default=0)
    if "no_command_buffers" not in target.quirks:
        return False
    if kernel.streams_weights:  # it starts on them while the stage before it ends
        return typical(kernel.work_items) <= kernel.group_size * target.units
    return typical(kernel.work_items) <= _MOST_TURNS * RELAY_GROUP * target.units and is_slight(work, largest, target)


def is_slight(work: int, largest_bytes: int, target: Target) -> bool:
    """For a GPU, by a kernel's operations and its largest buffer."""
    return work <= _ON_A_GPU_UNIT * target.units and largest_bytes <= _BYTES_FOR_A_GPU_UNIT * target.units
