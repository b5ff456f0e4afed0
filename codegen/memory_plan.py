"""Where temporaries lie: they take turns in a few large allocations, by their lifetimes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from axfuse.codegen.emit.kernel import GroupKernel
from axfuse.graph.lengths import Size, ceil_div, last_round, typical
from axfuse.graph.tensor import Tensor, count

_ALIGNMENT = 256
_MOST_TRIED = 128  # buffers for one tensor, which bounds the time to plan a huge graph


def byte_size(tensor: Tensor) -> Size:
    return count(tensor) * tensor.dtype.itemsize


@dataclass(eq=False)
class Slot:
    """One buffer, and the tensors that take turns in it, or lie side by side.

    Kernels are told the offsets. With sub-buffers, NVIDIA's driver took 70 µs for each launch.
    """

    sizes: list[Size]  # it is as large as the greatest
    offsets: dict[Tensor, int] = field(default_factory=dict)
    busy: dict[tuple[int, int], int] = field(default_factory=dict)  # for each byte range, a bit for each launch
    full: int = 0  # those of the whole range

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.offsets)

    @property
    def size(self) -> int:
        return max(map(typical, self.sizes))

    def room_for(self, size: int, turns: int) -> int | None:
        """The lowest offset at which `size` bytes are free during all of `turns`."""
        offset = 0
        for start, stop in sorted([taken for taken, launches in self.busy.items() if launches & turns]):
            if start - offset >= size:
                break
            offset = max(offset, ceil_div(stop, _ALIGNMENT) * _ALIGNMENT)
        return offset if offset + size <= typical(self.sizes[0]) else None

    def take(self, tensor: Tensor, offset: int, turns: int) -> None:
        self.offsets[tensor], taken = offset, (offset, offset + typical(byte_size(tensor)))
        self.busy[taken] = self.busy.get(taken, 0) | turns
        if taken == (0, typical(self.sizes[0])):
            self.full = self.busy[taken]


def _bits(first: int, last: int) -> int:
    return (2 << last - first) - 1 << first


def lifetimes(
    kernels: Sequence[GroupKernel], temporary: set[Tensor], loops: Sequence[Sequence[GroupKernel]] = ()
) -> dict[Tensor, tuple[int, int]]:
    """The first and the last turn of each. What a loop reads from outside lasts until that loop ends."""
    spans: dict[Tensor, tuple[int, int]] = {}
    for turn, kernel in enumerate(kernels):
        for tensor in kernel.arguments:
            if tensor in temporary:
                spans[tensor] = (spans.get(tensor, (turn,))[0], turn)
    turns = {kernel: turn for turn, kernel in enumerate(kernels)} if loops else {}
    for body in filter(None, loops):
        for tensor in {x for kernel in body for x in kernel.arguments if x in spans and spans[x][0] < turns[body[0]]}:
            spans[tensor] = spans[tensor][0], max(spans[tensor][1], turns[body[-1]])
    return spans


def with_heirs(spans: Mapping[Tensor, tuple[int, int]], heirs: Mapping[Tensor, Tensor]) -> list[Slot]:
    """`share_slots`, where each of `heirs` is written over the tensor that is its key."""
    joined = dict(spans)
    for tensor in sorted(heirs, key=spans.__getitem__, reverse=True):
        joined[tensor] = spans[tensor][0], joined.pop(heirs[tensor])[1]
    slots = share_slots(joined)
    for slot in slots:
        for tensor in slot.tensors:
            while tensor in heirs:
                slot.offsets[heirs[tensor]], tensor = slot.offsets[tensor], heirs[tensor]
    return slots


def share_slots(spans: Mapping[Tensor, tuple[int, int]]) -> list[Slot]:
    """Largest first, each tensor takes the first room that is free for its whole life.

    There are several buffers because one allocation is often capped at a quarter of the device.
    """
    slots: list[Slot] = []
    stretching: dict[int, list[Slot]] = defaultdict(list)  # one cannot grow while it holds a tensor of an earlier round
    for tensor in sorted(spans, key=lambda x: typical(byte_size(x)), reverse=True):
        size, turns = byte_size(tensor), _bits(*spans[tensor])
        if not isinstance(size, int):
            _place_open(tensor, turns, stretching[last_round(size)])
            continue
        rooms = ((slot, slot.room_for(size, turns)) for slot in slots[-_MOST_TRIED:] if not slot.full & turns)
        slot, offset = next(((slot, offset) for slot, offset in rooms if offset is not None), (Slot([size]), 0))
        slots += [slot] * (not slot.offsets)
        slot.take(tensor, offset, turns)
    return [*slots, *(slot for own in stretching.values() for slot in own)]


def _place_open(tensor: Tensor, turns: int, slots: list[Slot]) -> None:
    """A tensor of open size has a whole slot for its life, so that no offset changes with the lengths.

    The first slots are used most, and so are the likeliest to be in a cache.
    """
    size = byte_size(tensor)
    free = (slot for slot in slots[-_MOST_TRIED:] if not any(taken & turns for taken in slot.busy.values()))
    slot = next(free, Slot([]))
    slots += [slot] * (not slot.offsets)
    slot.sizes += [size] * (size not in slot.sizes)
    slot.take(tensor, 0, turns)
