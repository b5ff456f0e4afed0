"""How the kernel of an `Accumulate` shares out its work."""

from __future__ import annotations

from typing import NamedTuple

from axfuse.graph.lengths import bounds, product, typical
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.tensor import Tensor, sizes, typical_count
from axfuse.passes.target import Target

_GPU_LANES, _WARP, _LARGEST_TEAM = 4, 32, 256
_FILLS_A_GPU_UNIT = 512  # work-items


class Sweep(NamedTuple):
    along: bool  # the vectors lie along the axis, and not across it
    width: int
    team: int  # the work-items that share a row

    @property
    def step(self) -> int:
        """The elements of a row that it takes at once."""
        return self.width * self.team if self.along else 1


def sweep_of(node: Tensor, target: Target) -> Sweep:
    """The axes of `node` are in their order in memory."""
    assert isinstance(node.op, Accumulate)
    length, columns = typical(sizes(node)[node.op.axis]), typical(product(sizes(node)[node.op.axis + 1 :]))
    if not target.has.work_groups:
        return Sweep(columns == 1, min(target.vector_width, _power_within(length if columns == 1 else columns)), 1)
    longest = length if _fills(node, 1, target) else bounds(sizes(node)[node.op.axis])[1]
    if columns > 1 or longest < _WARP:
        return Sweep(False, 1, 1)
    team = min(max(_power_within(length // _GPU_LANES), _WARP), _LARGEST_TEAM, _power_within(target.max_group))
    return Sweep(True, _GPU_LANES, team)


def leaves_a_gpu_idle(node: Tensor, target: Target) -> bool:
    return target.has.work_groups and not _fills(node, sweep_of(node, target).team, target)


def _fills(node: Tensor, team: int, target: Target) -> bool:
    assert isinstance(node.op, Accumulate)
    rows = typical_count(node) // max(typical(sizes(node)[node.op.axis]), 1)
    return rows * team >= target.units * _FILLS_A_GPU_UNIT


def _power_within(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)
