import numpy as np
import pytest

import axfuse as af
from axfuse.runtime import compiler
from axfuse.runtime.build import builder, workers


@pytest.fixture
def built_here(device, cache_folder, monkeypatch):
    """The sources that this process builds, while every graph counts as large."""
    if not device.is_cpu or builder._most_processes() < 2:
        pytest.skip("only a CPU with a spare core starts a worker early")
    sources, build = [], builder._from_source
    monkeypatch.setattr(builder, "_from_source", lambda text, device: sources.append(text) or build(text, device))
    monkeypatch.setattr(compiler, "_MANY_NODES", 1)
    workers._end_idle()
    yield sources
    workers._end_idle()


def add_to_ones(length):
    x = af.placeholder({"A": length})
    return af.executor(x * x + 17.25, x)(np.ones(length, np.float32))


def test_one_worker_builds_one_program_after_another_and_then_ends(built_here):
    assert (add_to_ones(131) == 18.25).all()
    (worker,) = workers._idle
    assert (add_to_ones(137) == 18.25).all()
    assert list(workers._idle) == [worker] and not built_here
    workers._idle[worker].function()
    assert not workers._idle and worker._process.poll() is not None


def test_the_share_of_a_worker_that_died_is_built_here(built_here, device):
    builder.expect_large_build(device)
    (worker,) = workers._idle
    worker._process.kill()
    assert (add_to_ones(139) == 18.25).all()
    assert len(built_here) == 1 and not workers._idle
