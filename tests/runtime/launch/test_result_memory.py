import weakref

import numpy as np

from axfuse.runtime.launch.result_memory import ResultMemory


def test_results_that_are_held_keep_their_values_and_little_more_memory():
    random, memory, held = np.random.default_rng(0), ResultMemory(128), {}
    for turn in range(250):
        result = memory.take(size := int(2 ** random.uniform(10, 15)))
        assert result.size == size and result.ctypes.data % 128 == 0 and result.base.size <= 9 * size
        result[:] = turn
        held[int(random.integers(3))] = turn, result[1:].reshape(1, -1)
        del result
        assert all(np.all(values == own) for own, values in held.values())


def test_results_of_changing_sizes_soon_need_no_new_memory():
    memory, sizes = ResultMemory(128), [4000, 1500, 7000, 2000, 3000] * 6
    blocks = []
    for size in sizes:
        result = memory.take(size)  # while the last one is still in use
        blocks.append(weakref.ref(result.base))
    assert all(block() is not None for block in blocks[10:])
