"""How the kernel of an `Accumulate` shares out its work."""

from __future__ import annotations

from typing import NamedTuple

from axfuse.graph.lengths import bounds, product, typical
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.tensor import Tensor, sizes, typical_count
from axfuse.passes.powers import power_below
from axfuse.passes.target import Target

_GPU_LANES, _WARP, _LARGEST_TEAM = 4, 32, 256
_FILLS_A_GPU_UNIT = 512  # work-items


class Sweep(NamedTuple):
    along: bool  # the vectors lie along the axis, and not across it
    width: int
    team: int  # the work-items that share a row
    totals: int  # how many typically run side by side

    @property
    def step(self) -> int:
        """The elements of a row that it takes at once."""
        return self.width * self.team if self.along else 1

    def leaves_a_gpu_idle(self, target: Target) -> bool:
        return target.has.work_groups and self.totals * self.team < target.units * _FILLS_A_GPU_UNIT


def sweep_of(node: Tensor, target: Target) -> Sweep:
    """The axes of `node` are in their order in memory."""
    assert isinstance(node.op, Accumulate)
    extent, columns = sizes(node)[node.op.axis], typical(product(sizes(node)[node.op.axis + 1 :]))
    length = typical(extent)
    totals = typical_count(node) // max(length, 1)
    across = Sweep(False, 1, 1, totals)
    if not target.has.work_groups:
        lanes = power_below(max(length if columns == 1 else columns, 1))
        return Sweep(columns == 1, min(target.vector_width, lanes), 1, totals)
    longest = bounds(extent)[1] if across.leaves_a_gpu_idle(target) else length
    if columns > 1 or longest < _WARP:
        return across
    team = min(max(power_below(length // _GPU_LANES), _WARP), _LARGEST_TEAM, power_below(target.max_group))
    return Sweep(True, _GPU_LANES, team, totals)
