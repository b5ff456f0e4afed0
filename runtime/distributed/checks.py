"""What the ranks compare before a call: their graphs, and their arrays' shapes."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from axfuse.graph.computation import Computation, Shape
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.fingerprint import describe_nodes
from axfuse.graph.primitives.leaves import Constant
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order
from axfuse.passes.sharding.splits import Cuts, cuts_between
from axfuse.runtime.device.memory import as_bytes
from axfuse.runtime.distributed.ranks import World


def checksum(value: object) -> int:
    """Of an array's bytes, or of any other value's repr."""
    return zlib.crc32(as_bytes(value).data if isinstance(value, np.ndarray) else repr(value).encode())


class Fingerprint:
    """A bound graph, without what may differ between processes: source lines, and the values of variables."""

    def __init__(self, roots: Sequence[Tensor], inputs: Sequence[Tensor], updated: Sequence[Tensor]) -> None:
        self._nodes = in_order([*inputs, *roots, *updated])
        numbers = {node: number for number, node in enumerate(self._nodes)}
        self._sums = [
            checksum([line, checksum(node.op.array) if isinstance(node.op, Constant) else None])
            for node, line in zip(self._nodes, describe_nodes(self._nodes))
        ]
        self.total = checksum([self._sums, [numbers[x] for x in roots], [numbers[x] for x in updated]])

    def difference(self, world: World, rank: int) -> Error:
        """The error for a `rank` whose total is not the first rank's."""
        sums = world.meet("is comparing graphs", lambda: self._sums)
        place = next((n for n, (one, other) in enumerate(zip(sums[0], sums[rank])) if one != other), None)
        place = min(len(sums[0]), len(sums[rank])) if place is None else place
        here = [f"{node!r}, made at {node.origin}" for node in self._nodes[place : place + 1]]
        first, other = (world.meet("is comparing graphs", lambda: here)[each] for each in (0, rank))
        if not first and not other:
            return Error(f"the graphs differ between ranks: rank {rank} has other outputs or updates than rank 0.")
        return Error(
            f"the graphs differ between ranks. The first op that differs is {''.join(first) or 'missing'} on rank 0, "
            f"and {''.join(other) or 'missing'} on rank {rank}. Lengths and constants have to be equal too."
        )


def check_alike(values: Sequence[object], what: str, advice: str) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise Error(f"{what} differs between rank 0 and rank {rank}. {advice}")


def whole_shapes(
    computation: Computation, axis: str | None, given: Sequence[Sequence[Sequence[int]]]
) -> tuple[list[Shape], dict[int, Cuts]]:
    """From each rank's shapes, which are slices along `axis` if there is one: the whole shapes, and the cuts."""
    shapes: list[Shape] = []
    cuts: dict[int, Cuts] = {}
    for node, label, each in zip(computation.inputs, computation.labels, zip(*given)):
        by_rank = [list(shape) for shape in each]
        if axis and axis in node.axes and all(len(shape) == len(node.axes) for shape in by_rank):
            position, declared = node.axes.position(axis), node.axes[axis].length
            lengths = [shape[position] for shape in by_rank]
            if declared not in (None, sum(lengths)):
                raise AxisError(
                    f'the ranks\' slices of {label} have the lengths {lengths} on "{axis}", which do not add up to '
                    f"{declared}. A placeholder declares the whole length, or None."
                )
            if cuts.setdefault(sum(lengths), cuts_between(lengths)) != cuts_between(lengths):
                raise AxisError(f'{label} is cut into {lengths} on "{axis}", but an earlier input is cut otherwise.')
            for shape in by_rank:
                shape[position] = sum(lengths)
        for rank, shape in enumerate(by_rank):
            if shape != by_rank[0]:
                raise AxisError(
                    f"{label} has the shape {tuple(each[0])} on rank 0, but {tuple(each[rank])} on rank {rank}."
                )
        shapes.append(tuple(by_rank[0]))
    return shapes, cuts
