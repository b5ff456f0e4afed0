"""How PoCL's threads are placed, and how often it builds."""

import os

import pytest
from compiling import output_of, start_python

import axfuse as af

PLACES = """
    import gc, os, numpy as np, axfuse as af

    def pinned(length, closed=False):
        x = af.placeholder({"N": length})
        function = af.executor(x + 1, x, device="pocl")
        assert function(np.zeros(length)).all()
        if closed:
            function.close()
            gc.collect()
        places = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
        return sorted(min(place) for place in places if len(place) == 1)

    assert pinned(10**6) == sorted(os.sched_getaffinity(0)) * ("POCL_AFFINITY" not in os.environ)
    assert pinned(4) == [] and pinned(10**6, closed=True) == []
"""


@pytest.fixture(autouse=True)
def only_cpu_runtimes():
    found = af.devices()
    if not all(each.is_cpu for each in found) or not any("Portable" in each.platform for each in found):
        pytest.skip("PoCL is not installed, or another driver starts threads too")


@pytest.mark.parametrize("environment", [{}, {"POCL_AFFINITY": 0}], ids=["ours", "the user's"])
def test_threads_are_kept_apart_only_for_work_that_they_share(environment):
    if not hasattr(os, "sched_getaffinity") or not 1 < len(os.sched_getaffinity(0)) == af.device("pocl").target.units:
        pytest.skip("there is not one core for each thread")
    output_of(start_python(PLACES, **environment))


def test_kernels_with_the_same_parameters_are_built_once_as_one_library(tmp_path):
    script = """
        import axfuse as af

        x, y = af.placeholder({"N": 2}), af.placeholder({"M": 3})
        f = af.executor([x + 1, y * 2], x, y, device="pocl")
        assert len(f.plan.kernels) == 2 and [list(each) for each in f([1, 2], [3, 4, 5])] == [[2, 3], [6, 8, 10]]
    """
    for _ in ("cold", "warm"):
        output_of(start_python(script, AXFUSE_CACHE_DIR=tmp_path / "ours", POCL_CACHE_DIR=tmp_path / "pocl"))
    assert len(list(tmp_path.rglob("*.so"))) == 1
