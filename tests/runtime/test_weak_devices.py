"""Devices with limits that the usual ones lack."""

import numpy as np
import onnx.parser
import pyopencl as cl
import pytest
from compiling import WINDOW, Leaves, check, values

import axfuse as af
from axfuse.onnx import Session
from axfuse.runtime.device import group_limit
from axfuse.runtime.launch import host_arrays, replay, watchdog


@pytest.fixture(autouse=True)
def _launches_go_through_pyopencl(monkeypatch):
    monkeypatch.setattr(replay, "EventlessLauncher", lambda queue: None)


@pytest.fixture
def launches(monkeypatch):
    """The sizes and the offset of each launch."""
    seen, enqueue = [], cl.enqueue_nd_range_kernel

    def recorded(queue, kernel, *sizes):
        seen.append(sizes)
        return enqueue(queue, kernel, *sizes)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", recorded)
    return seen


def counted_product(device):
    """An executor that also counts its calls in a variable, its arguments, and the right result."""
    a, b, calls = af.placeholder({"M": 70, "K": 33}), af.placeholder({"K": 33, "N": 90}), af.variable(0.0, ())
    f = af.executor(af.dot(a, b, "K"), a, b, updates={calls: calls + 1}, device=device)
    arrays = values(a.shape), values(b.shape)
    return f, calls, arrays, arrays[0] @ arrays[1]


def test_a_kernel_that_allows_only_small_groups_is_compiled_again(gpu_skeleton, monkeypatch):
    monkeypatch.setattr(group_limit, "_in_doubt", lambda size, device: size > 1)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *question: 24)
    f, calls, arrays, expected = counted_product(gpu_skeleton)
    assert max(kernel.group_size for kernel in f.plan.kernels) > 24
    np.testing.assert_allclose(f(*arrays), expected, atol=1e-5)
    assert max(kernel.group_size for kernel in f.plan.kernels) == 16 and calls.numpy() == 1


def test_so_is_one_of_an_onnx_model(gpu_skeleton, monkeypatch, launches):
    monkeypatch.setattr(group_limit, "_in_doubt", lambda size, device: size > 1)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *question: 24)
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[N, 70] x) => (float[N, 70] y) { y = MatMul(x, x) }'
    x = values((70, 70))
    (y,) = Session(onnx.parser.parse_model(text), device=gpu_skeleton).run(None, {"x": x})
    np.testing.assert_allclose(y, x @ x, atol=1e-5)
    assert max(group for _, (group,), *_ in launches) == 16


def test_a_launch_that_is_refused_for_its_groups_is_compiled_again(gpu_skeleton, monkeypatch):
    enqueue = cl.enqueue_nd_range_kernel

    def refusing(queue, kernel, items, group, *offset):
        return enqueue(queue, kernel, items, group if group[0] <= 16 else (group[0] // 2,), *offset)

    monkeypatch.setattr(group_limit, "_in_doubt", lambda size, device: size > 1)
    monkeypatch.setattr(group_limit, "check", lambda *kernel: None)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", refusing)
    f, calls, arrays, expected = counted_product(gpu_skeleton)
    np.testing.assert_allclose(f(*arrays), expected, atol=1e-5)
    assert f.compilations > 1 and calls.numpy() == 1


def test_long_launches_are_cut_and_short_ones_are_not(gpu_skeleton, launches, monkeypatch):
    watched, new = gpu_skeleton.imitating(watchdog=True, units=1), Leaves()
    a, b = new.data(M=300, K=33), new.data(K=33, N=290)
    outputs = [af.dot(a, b, "K"), af.softmax(new.data(M=300, K=70), "K"), af.exp(b), af.sum(a, "K")]
    monkeypatch.setattr(watchdog, "_PART_SECONDS", 0)
    check(outputs, watched)
    for seconds, cut in ((0, True), (1e6, False)):
        monkeypatch.setattr(watchdog, "_PART_SECONDS", seconds)
        f, arrays = af.executor(outputs[0], a, b, device=watched), (values(a.shape), values(b.shape))
        f(*arrays)
        launches.clear()
        np.testing.assert_allclose(f(*arrays), arrays[0] @ arrays[1], atol=1e-5)
        assert (len(launches) > len(f.plan.kernels)) == cut


def test_overlapping_arrays_lie_in_one_buffer(device, monkeypatch):
    whole, other = values((100_000,)), values((30_000,))
    arrays = {0: whole[30_001:60_001], 1: other, 2: whole[1:30_001], 3: whole[50_000:80_000], 4: whole[1:30_001]}
    inputs = [af.placeholder({"N": 30_000}) for _ in arrays]
    result = af.executor(sum(x * 2**n for n, x in enumerate(inputs)), *inputs)(*arrays.values())
    np.testing.assert_allclose(result, sum(x * 2**n for n, x in arrays.items()), atol=1e-5)

    def distinct_buffers():
        found = list(host_arrays.buffers_over(arrays, cl.mem_flags.READ_ONLY, device))
        return len({buffer.int_ptr for _, buffer, _ in found})

    assert distinct_buffers() <= 2
    monkeypatch.setattr(device, "largest_buffer", 200_000)
    assert distinct_buffers() == 5


@pytest.mark.parametrize("debug", [None, "compare"])
@pytest.mark.parametrize("by_address", [False, True])
def test_large_arrays_are_used_where_they_lie_at_any_length(device, monkeypatch, by_address, debug):
    if by_address and (device.target.gpu or not device.takes_addresses):
        pytest.skip("this driver needs buffers")
    monkeypatch.setattr(device, "takes_addresses", by_address)
    if by_address:
        monkeypatch.delattr(host_arrays, "_stretches")
    x, y = af.placeholder({"N": None}), af.placeholder({"N": None}, dtype="bfloat16")
    f = af.executor([x + 1, y.astype("float32") * x, -y], x, y, debug=debug)
    whole, narrow = values((100_000,)), values((100_000,)).astype(y.dtype)
    for start, stop, writeable in (0, 90_000, True), (1, 70_000, False), (3, 10, False), (5, 100_000, True):
        a, b = whole[start:stop], narrow[start:stop]
        a.flags.writeable = b.flags.writeable = writeable
        for got, expected in zip(f(a, b), (a + 1, b.astype("float32") * a, -b)):
            np.testing.assert_array_equal(got, expected)


def test_winograd_is_given_up_where_its_workspace_does_not_fit(device):
    x, small = af.placeholder({"N": 4, "C": 16, "H": 16, "W": 16}), device.imitating()
    y, images = af.conv(x, Leaves().weight(K=16, C=16, R=3, S=3), "C", WINDOW, pad=1), values(x.shape)
    small.largest_buffer = 2 * images.nbytes
    f = af.executor(y, x, device=small, convolution="winograd")
    assert f.plan.rewrites["winograd"] == 1
    np.testing.assert_allclose(f(images), af.reference(y, x)(images), atol=1e-4)
    small.largest_buffer = images.nbytes // 2
    with pytest.raises(af.DeviceError, match="out of memory"):
        af.executor(y, x, device=small, convolution="winograd")(images)


def test_a_call_whose_loops_the_driver_cut_short_is_refused(device):
    if "limited_loops" not in device.target.quirks:
        pytest.skip("only llvmpipe does that")
    rows, total = af.placeholder({"N": None}, "int32"), af.variable(np.zeros(1), "V")
    counts = af.grad(af.sum(af.take(total, rows, "V"), "N"), total)
    f = af.executor([], rows, updates={total: af.tanh(total) + counts})
    with pytest.raises(af.DeviceError, match="65,535 turns"):
        f(np.zeros(200_000, "int32"))
    f(np.zeros(1000, "int32"))
    assert total.numpy() == 1000
