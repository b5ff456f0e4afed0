"""Huge pages are taken only while they come quickly, and the buffers work either way."""

import itertools
import mmap
import time

import numpy as np
import pyopencl as cl
import pytest

from axfuse.runtime.device import huge_pages

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="only Linux has them")


class Mapping(dict):
    def madvise(self, *arguments):
        pass


@pytest.mark.parametrize("seconds, taken", [(1e-4, 20), (1e-2, 1)])
def test_slow_pages_end_the_asking(seconds, taken, monkeypatch):
    monkeypatch.setattr(time, "thread_time", itertools.count(0, seconds).__next__)
    huge_pages._take_huge_pages(touched := Mapping(), range(0, 20 * 2**21, 2**21))
    assert len(touched) == taken


def test_buffers_do_not_overlap(device):
    sizes = [2**22 + 4, 12, 2**23]
    buffers = huge_pages.allocate_together(device, sizes)
    for number, (buffer, size) in enumerate(zip(buffers, sizes)):
        cl.enqueue_copy(device.queue, buffer, np.full(size, number + 1, np.uint8))
    for number, (buffer, size) in enumerate(zip(buffers, sizes)):
        cl.enqueue_copy(device.queue, found := np.empty(size, np.uint8), buffer)
        assert (found == number + 1).all()
