from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import axfuse as af
from axfuse.runtime.launch.early_upload import with_early_upload

LENGTH = 2**18


@pytest.fixture
def gpu(gpu_skeleton):
    return gpu_skeleton.imitating(host_memory=False)


@pytest.fixture
def difference(gpu):
    x, y = (af.placeholder({"N": None}, "int32") for _ in range(2))
    return af.executor([x - y, x], x, y, device=gpu)


def test_only_the_first_array_of_a_fitting_size_goes_early(gpu):
    arrays = with_early_upload([np.ones(n, "int32") for n in (9, 2**22, LENGTH, LENGTH)], gpu)
    assert [getattr(each, "buffer", None) is not None for each in arrays] == [False, False, True, False]
    assert arrays[2][1:].buffer is None and arrays[2].copy().buffer is None


def test_each_call_sees_the_present_values_whichever_way_they_come(difference):
    whole = np.arange(2**21 + 5, dtype="int32")
    for length in (LENGTH, LENGTH, 7, LENGTH + 3, len(whole), LENGTH):
        whole += 1
        left, same = difference(x := whole[:length], x[::-1])
        assert type(left) is type(same) is np.ndarray
        np.testing.assert_array_equal(left, x - x[::-1])
        np.testing.assert_array_equal(same, x)


def test_a_refused_call_gives_its_buffer_back(difference, gpu):
    with pytest.raises(af.AxisError):
        difference(np.ones(LENGTH, "int32"), np.ones(3, "int32"))
    for _ in range(2):
        assert not difference(*[np.ones(LENGTH, "int32")] * 2)[0].any()
        assert len(gpu.spare_uploads) == 1


def test_threads_get_the_results_of_their_own_inputs(difference):
    def extremes(number):
        left, _ = difference(np.full(LENGTH, number, "int32"), np.zeros(LENGTH, "int32"))
        return left.min(), left.max()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(extremes, range(40))) == [(number, number) for number in range(40)]
