"""Weights as variables, which executors pack once, and how a write to one is noticed.

A tensor's version counter misses writes through `.data` and by fused optimisers. But PyTorch can mark a storage as
copy-on-write, and whoever then asks for its memory in order to write takes the mark off. With no other copy alive,
neither step moves any data.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from axfuse._torch.tensors import graph_dtype, packed, shared_array
from axfuse.graph.axes import Axes
from axfuse.graph.primitives.leaves import Contents, State, Variable
from axfuse.runtime.device.memory import Borrowed

_SOLE_HOLDERS = 2  # of a storage: its one tensor, and its Python object

# One mark serves every program that reads a storage, so whoever renews it tells the others here.
_stamps: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_serial = itertools.count()


def stamp(tensor: torch.Tensor) -> int | None:
    """A number that changes with the tensor's storage or its contents, or None if a write could go unseen."""
    storage = tensor.untyped_storage()
    if torch._C._is_cow_tensor(tensor):
        return _stamps.get(storage)
    # NumPy, DLPack, a mapped file or another process may hold the address already, and write without asking.
    lent = torch._C._storage_Use_Count(storage._cdata) > _SOLE_HOLDERS
    if lent or not storage.resizable() or storage.is_shared():
        return None
    torch._lazy_clone(tensor.detach())
    _stamps[storage] = next(_serial)
    return _stamps[storage]


class Weight:
    """A variable that follows a CPU tensor. Its axes are the tensor's dimensions in `order`."""

    def __init__(self, tensor: torch.Tensor, order: Sequence[int], names: Sequence[str], name: str) -> None:
        self._order, axes = order, Axes(dict(zip(names, [tensor.shape[dim] for dim in order])))
        self.variable = Variable(State(name, Contents(self._borrow(tensor))), (), axes, graph_dtype(tensor))

    def follow(self, tensor: torch.Tensor) -> bool:
        """Bring the variable up to date, unless this is another module's weight or cannot be watched."""
        state = _state(tensor)
        if state == self._state:
            return True
        storage = self._storage()
        if state[0] is None or not (storage is None or storage is tensor.untyped_storage()):
            return False
        contents = self.variable.op.contents
        contents.values, contents.version = self._borrow(tensor), contents.version + 1
        return True

    def _borrow(self, tensor: torch.Tensor) -> Borrowed:
        """It is read only in a call that has followed the tensor, so it need not keep the storage alive."""
        storage = weakref.ref(tensor.untyped_storage())
        layout, dtype, order = (tensor.storage_offset(), tensor.shape, tensor.stride()), tensor.dtype, self._order
        self._storage, self._state = storage, _state(tensor)

        def read() -> np.ndarray:
            return shared_array(
                packed(torch.empty(0, dtype=dtype, device="cpu").set_(storage(), *layout).permute(order))
            )

        return Borrowed(read)


def _state(tensor: torch.Tensor) -> tuple[int | None, int, tuple[int, ...]]:
    return stamp(tensor), tensor.storage_offset(), tensor.stride()
