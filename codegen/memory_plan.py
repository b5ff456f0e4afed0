"""Where temporaries lie: they take turns in a few large allocations, by their lifetimes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from axfuse.codegen.emit.kernel import GroupKernel
from axfuse.graph.lengths import ceil_div
from axfuse.graph.tensor import Tensor, count

_ALIGNMENT = 256
_MOST_TRIED = 128  # buffers for one tensor, which bounds the time to plan a huge graph


def byte_size(tensor: Tensor) -> int:
    return count(tensor) * tensor.dtype.itemsize


@dataclass(eq=False)
class Slot:
    """One buffer, and the tensors that take turns in it, or lie side by side.

    Kernels are told the offsets. With sub-buffers, NVIDIA's driver took 70 µs for each launch.
    """

    size: int
    offsets: dict[Tensor, int] = field(default_factory=dict)
    busy: dict[tuple[int, int], int] = field(default_factory=dict)  # for each byte range, a bit for each launch

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.offsets)

    def room_for(self, size: int, turns: range) -> int | None:
        """The lowest offset at which `size` bytes are free during all of `turns`."""
        offset, wanted = 0, _bits(turns)
        for start, stop in sorted(taken for taken, launches in self.busy.items() if launches & wanted):
            if start - offset >= size:
                break
            offset = max(offset, ceil_div(stop, _ALIGNMENT) * _ALIGNMENT)
        return offset if offset + size <= self.size else None

    def take(self, tensor: Tensor, offset: int, turns: range) -> None:
        self.offsets[tensor], taken = offset, (offset, offset + byte_size(tensor))
        self.busy[taken] = self.busy.get(taken, 0) | _bits(turns)


def _bits(turns: range) -> int:
    return (1 << len(turns)) - 1 << turns.start


def lifetimes(kernels: Sequence[GroupKernel], temporary: set[Tensor]) -> dict[Tensor, tuple[int, int]]:
    spans: dict[Tensor, tuple[int, int]] = {}
    for turn, kernel in enumerate(kernels):
        for tensor in kernel.arguments:
            if tensor in temporary:
                spans[tensor] = (spans.get(tensor, (turn,))[0], turn)
    return spans


def share_slots(spans: Mapping[Tensor, tuple[int, int]]) -> list[Slot]:
    """Largest first, each tensor takes the first room that is free for its whole life.

    There are several buffers because one allocation is often capped at a quarter of the device.
    """
    slots: list[Slot] = []
    for tensor in sorted(spans, key=byte_size, reverse=True):
        size, turns = byte_size(tensor), range(spans[tensor][0], spans[tensor][1] + 1)
        rooms = ((slot, slot.room_for(size, turns)) for slot in slots[-_MOST_TRIED:])
        slot, offset = next(((slot, offset) for slot, offset in rooms if offset is not None), (Slot(size), 0))
        slots += [slot] * (not slot.offsets)
        slot.take(tensor, offset, turns)
    return slots
