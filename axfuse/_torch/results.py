"""An executor's results as tensors on the device. A storage takes long to make, so a dead one is used again."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence

import torch

import axfuse as af
from axfuse._torch import residence
from axfuse._torch.tensors import inverse
from axfuse.runtime.launch.leases import Lease
from axfuse.runtime.launch.quantities import Shapes
from axfuse.runtime.launch.result_pool import Layout

Kind = tuple[torch.dtype, Sequence[int] | None]  # with the tensor's dimensions in the order of the result's axes

_NO_MEMORY = Lease(None)


class _Shell:
    """A tensor that nobody else sees. The results are its copies, which share its storage."""

    __slots__ = ("handle", "memory", "storage", "tensor", "unused")

    def __init__(self, layout: Layout, dtype: torch.dtype, order: Sequence[int] | None) -> None:
        order = tuple(order or range(len(layout.shape)))
        shape = tuple(layout.shape[place] for place in inverse(order))
        strides = residence.strides_in(order, shape)
        self.tensor = residence.tensor_on(_NO_MEMORY, layout.size, shape, strides, dtype)
        self.storage, self.memory = self.tensor.untyped_storage(), residence.memory_of(self.tensor)
        self.handle = self.storage._cdata
        self.unused = self.users()

    def users(self) -> tuple[int, int]:
        return torch._C._storage_Use_Count(self.handle), sys.getrefcount(self.storage)


class Results:
    """Called like its executor."""

    def __init__(self, executor: af.Executor, kinds: Sequence[Kind]) -> None:
        self._executor, self._kinds, self._lock = executor, kinds, threading.Lock()
        self._shells: list[_Shell | None] = []
        self._made_for: tuple[list[Layout] | None, bool] = None, False

    def __call__(self, shapes: Shapes, given: Sequence[Lease]) -> list[torch.Tensor]:
        with self._lock:
            self._shells = shells = [x if x and x.users() == x.unused else None for x in self._shells]
            for shell in filter(None, shells):
                shell.memory.lease = _NO_MEMORY  # so that the executor writes to the same buffer again
            leases, layouts = residence.enqueue(self._executor, shapes, given)
            if (made_for := (layouts, torch.is_inference_mode_enabled())) != self._made_for:
                shells[:], self._made_for = [None] * len(layouts), made_for
            results = []
            for place, lease in enumerate(leases):
                shell = shells[place] = shells[place] or _Shell(layouts[place], *self._kinds[place])
                shell.memory.lease, shell.memory.shared = lease, False
                results.append(shell.tensor.data)
            return results
