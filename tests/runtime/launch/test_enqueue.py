import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from numpy.testing import assert_array_equal

import axfuse as af

x = af.placeholder({"A": None}, name="x")
RAMP = np.arange(1000, dtype="float32")


@pytest.fixture
def put(device):
    return lambda array: cl.array.to_device(device.queue, array)


@pytest.fixture(scope="module")
def mirror():
    return af.executor(af.flip(x, "A") + 1, x)


def test_device_arrays_in_and_out(mirror, put):
    first = mirror.enqueue(put(RAMP))
    second = mirror.enqueue(x=first)
    assert isinstance(second, cl.array.Array)
    assert_array_equal(mirror(RAMP * 2), RAMP[::-1] * 2 + 1)
    assert_array_equal([first.get(), second.get()], [RAMP[::-1] + 1, RAMP + 2])


def test_out_may_name_an_input(mirror, put):
    array = put(RAMP)
    assert mirror.enqueue(array, out=array) is array
    assert_array_equal(array.get(), RAMP[::-1] + 1)


def test_outputs_may_exchange_inputs(put):
    y, a, b = af.placeholder({"A": None}), put(RAMP), put(-RAMP)
    af.executor([y, x], x, y).enqueue(a, b, out=[a, b])
    assert_array_equal([a.get(), b.get()], [-RAMP, RAMP])


def test_overlapping_slices_of_one_buffer(mirror, put):
    whole, expected = put(np.arange(1010, dtype="float32")), np.arange(1010, dtype="float32")
    mirror.enqueue(whole[3:1003], out=whole[7:1007])
    expected[7:1007] = expected[3:1003][::-1] + 1
    assert_array_equal(whole.get(), expected)


def test_empty_arrays(mirror, put):
    empty = put(RAMP[:0])
    assert mirror.enqueue(empty).shape == mirror.enqueue(empty, out=empty).shape == (0,)
    total = put(np.ones((), "float32"))
    assert af.executor(af.sum(x, "A"), x).enqueue(empty, out=total).get() == 0


def test_it_does_not_wait(mirror, put, device):
    array = put(RAMP)
    mirror.enqueue(array).get()
    gate = cl.UserEvent(device.context)
    cl.enqueue_barrier(device.queue, wait_for=[gate])
    try:
        result = mirror.enqueue(array)
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert_array_equal(result.get(), RAMP[::-1] + 1)


def test_updates_take_effect_in_order(put):
    total = af.variable(0.0)
    step = af.executor(total, x, updates={total: total * 2 + af.sum(x, "A")})
    seen = [step.enqueue(put(RAMP[1:2].copy())) for _ in range(4)]
    assert [each.get() for each in seen] == [0, 1, 3, 7] and total.numpy() == 15


def test_a_bad_index_is_reported_by_finish(put):
    picks = af.placeholder({"P": 1}, "int32")
    run = af.executor(af.take(x, picks, "A"), x, picks)
    run.enqueue(put(RAMP), put(np.array([1000], "int32")))
    with pytest.raises(af.Error, match="index 1000"):
        run.finish()
    assert run(RAMP, [999]) == 999


def test_wrong_arrays_are_explained(mirror, put, device):
    context = cl.Context([device.cl_device])
    elsewhere = cl.array.to_device(cl.CommandQueue(context), RAMP)
    wrong = {"pyopencl.array.Array": RAMP, "int32": put(RAMP.astype("int32")), "contiguous": put(RAMP)[::2]}
    for message, array in {**wrong, "is not on": elsewhere}.items():
        with pytest.raises(af.Error, match=message):
            mirror.enqueue(array)
        with pytest.raises(af.Error, match=message):
            mirror.enqueue(put(RAMP), out=array)
    with pytest.raises(af.AxisError, match="shape"):
        mirror.enqueue(put(RAMP), out=put(RAMP[:5]))
    with pytest.raises(af.Error, match="out= has 2"):
        mirror.enqueue(put(RAMP), out=[put(RAMP), put(RAMP)])


def test_a_result_s_memory_is_used_again_only_when_nothing_refers_to_it(mirror, put, device):
    given, seen = put(RAMP), set()
    view, part = mirror.enqueue(given)[10:], mirror.enqueue(given + 1).data.get_sub_region(0, 400)
    for _ in range(30):
        seen.add(mirror.enqueue(given * 0).data.int_ptr)
        mirror.finish()
    assert len(seen) <= 4
    assert_array_equal(view.get(), RAMP[::-1][10:] + 1)
    assert_array_equal(cl.array.Array(device.queue, 100, "float32", data=part).get(), RAMP[::-1][:100] + 2)
