import gc
from contextlib import nullcontext

import numpy as np
import pytest
from fuzz.checks import programs_not_cached
from simulator import simulated_device, take_fault

import axfuse as af
from axfuse.runtime.device import devices


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--simulate", action="store_true", help="make a simulated H100 the default device")


def pytest_configure(config):
    if config.getoption("--simulate"):
        if not simulated_device():
            raise pytest.UsageError("--simulate needs PoCL and gcc, on Linux for x86-64.")
        devices._found.insert(0, simulated_device())


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would visit all that PyTorch and the other peers have imported


@pytest.fixture(autouse=True)
def _patches_reach_the_compiler(request):
    """A test that patches anything compiles afresh, unless it has a cache folder of its own."""
    patches = "monkeypatch" in request.fixturenames and "cache_folder" not in request.fixturenames
    with programs_not_cached() if patches else nullcontext():
        yield


@pytest.fixture(autouse=True)
def _no_simulated_kernel_was_stopped():
    yield
    assert not take_fault()


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty one."""
    monkeypatch.setenv("AXFUSE_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache" / "programs"


@pytest.fixture(scope="session")
def device():
    return af.device()


@pytest.fixture
def cpu(device):
    if device.target.gpu:
        pytest.skip("the CPU skeleton needs a CPU")
    return device


@pytest.fixture(scope="session")
def gpu_skeleton(device):
    """The default device running the kernels written for GPUs, so that a machine without one tests them too."""
    return device if device.target.gpu else device.imitating(gpu=True, units=8, max_group=256, local_bytes=32768)


@pytest.fixture(params=["default", "gpu_skeleton"])
def each_skeleton(request, device, gpu_skeleton):
    if request.param == "gpu_skeleton" and gpu_skeleton is device:
        pytest.skip("the default device is a GPU")
    return device if request.param == "default" else gpu_skeleton


@pytest.fixture
def awkward_name():
    return '</script><b id="injected">&lt; "q" \\N {a|b} /*DATA*/ \n\0 名'


@pytest.fixture
def make_step():
    """A function that gives a training step of a convolution with a bias, its input array and its filter."""

    def make(name="x", channel="K", **options):
        random = np.random.default_rng(0)
        x = af.placeholder({"N": 2, "C": 8, "H": 6, "W": 6}, name=name)
        w = af.variable(random.normal(size=(16, 8, 3, 3)), (channel, "C", "R", "S"), name="w")
        b = af.variable(np.zeros(16), channel, name="b")
        y = af.relu(af.conv(x, w, "C", {"H": "R", "W": "S"}, pad=1) + b)
        loss = af.sum(y * y, y.axes.names)
        updates = {v: v - 1e-3 * g for v, g in zip([w, b], af.grad(loss, [w, b]))}
        step = af.executor(loss, x, updates=updates, **{"convolution": "direct", **options})
        return step, random.normal(size=x.shape), w

    return make
