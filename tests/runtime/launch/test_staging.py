import numpy as np
import pytest

import axfuse as af
from axfuse.runtime.device import memory
from axfuse.runtime.launch.staging import WORTH_THREADS, Staging


@pytest.mark.parametrize("size", [WORTH_THREADS // 3, WORTH_THREADS + 77])
def test_bytes_go_there_and_back(size, device):
    staging, buffer = Staging(device, size + 5), memory.allocate(device, size)
    for seed in range(2):
        data, back = np.random.default_rng(seed).integers(256, size=size, dtype="uint8"), np.empty(size, "uint8")
        staging.upload(data, buffer)
        np.testing.assert_array_equal(memory.download(device, buffer, (size,), data.dtype), data)
        staging.download(back, memory.upload(device, ~data))
        np.testing.assert_array_equal(back, ~data)


def test_large_results_stay_as_they_were_while_they_are_held(each_skeleton):
    x = af.placeholder({"N": None}, "int32")
    f, lengths = af.executor(x + 1, x, device=each_skeleton), [WORTH_THREADS // 4 + n for n in (9, 0, 2**20, 5)]
    results = [f(np.arange(length, dtype="int32") - length) for length in lengths]
    for result, length in zip(results, lengths):
        np.testing.assert_array_equal(result, np.arange(length) - length + 1)
