"""Copies between the host and a GPU through pinned memory, which the GPU reaches several times as fast."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl

from axfuse.runtime.device.devices import Device

if TYPE_CHECKING:
    from multiprocessing.pool import ThreadPool

WORTH_THREADS = 2**23  # bytes. One core copies more slowly than the bus, but others take long to wake.
MOST_BYTES = 2**29
_PIECE = 2**21
_Copy = tuple[np.ndarray, np.ndarray]  # to, and from


@cache
def _copiers() -> ThreadPool:
    from multiprocessing.pool import ThreadPool  # most processes do without it

    pool = ThreadPool(min(os.cpu_count() or 1, 4))
    atexit.register(pool.close)
    return pool


class Staging:
    """The GPU moves one piece while the host copies the next."""

    def __init__(self, device: Device, size: int) -> None:
        self._queue, flags = device.queue, cl.map_flags.READ | cl.map_flags.WRITE
        buffer = cl.Buffer(device.context, cl.mem_flags.ALLOC_HOST_PTR, size)
        self._pinned, _ = cl.enqueue_map_buffer(device.queue, buffer, flags, 0, (size,), np.uint8)
        self._copying: Iterator[None] = iter(())

    def upload(self, data: np.ndarray, buffer: cl.Buffer) -> list[cl.Event]:
        list(self._copying)  # what Ctrl-C left running would overwrite this call's data
        pieces = self._pieces(data.size)
        self._copying = _copied([(x, data[start : start + x.size]) for start, x in pieces], data.size)
        return [
            cl.enqueue_copy(self._queue, buffer, piece, dst_offset=start, is_blocking=False)
            for _, (start, piece) in zip(self._copying, pieces)
        ]

    def download(self, data: np.ndarray, buffer: cl.Buffer) -> None:
        pieces = self._pieces(data.size)
        events = [cl.enqueue_copy(self._queue, x, buffer, src_offset=start, is_blocking=False) for start, x in pieces]

        def arrived() -> Iterator[_Copy]:
            for event, (start, piece) in zip(events, pieces):
                event.wait()
                yield data[start : start + piece.size], piece

        list(_copied(arrived(), data.size))

    def _pieces(self, size: int) -> list[tuple[int, np.ndarray]]:
        return [(start, self._pinned[start : min(start + _PIECE, size)]) for start in range(0, size, _PIECE)]


def _copied(copies: Iterable[_Copy], size: int) -> Iterator[None]:
    """It advances as the copies end."""
    return (map if size < WORTH_THREADS else _copiers().imap)(lambda copy: np.copyto(*copy), copies)
