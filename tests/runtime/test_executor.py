import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from compiling import check, values
from numpy.testing import assert_allclose, assert_array_equal
from template_cases import contractions

import axfuse as af

x, y = af.placeholder({"A": 3}, name="x"), af.placeholder({"A": 3}, name="y")


@pytest.fixture(params=[af.executor, af.reference])
def compiled(request):
    return request.param


def test_one_output_gives_an_array_and_a_list_gives_a_list(compiled):
    with compiled(x + y, x, y) as run:
        assert_array_equal(run([1, 2, 3], [1, 1, 1]), [2, 3, 4])
    (only,) = compiled([x + y], x, y)([1, 2, 3], [1, 1, 1])
    assert only.shape == (3,)
    assert compiled([], x)([1, 2, 3]) == []


def test_inputs_go_by_position_or_name_and_may_be_unused(compiled):
    run = compiled(x - y, x, y, af.placeholder({}, name="unused"))
    assert_array_equal(run([5, 5, 5], unused=0, y=[1, 2, 3]), [4, 3, 2])


@pytest.mark.parametrize(
    ("positional", "named", "message"),
    [
        (1, [], 'lacks input "y"'),
        (3, [], "expected 2 arrays"),
        (1, ["Y"], 'Did you mean "y"'),
        (2, ["x"], "given twice"),
    ],
)
def test_a_wrong_call_is_explained(compiled, positional, named, message):
    with pytest.raises(af.Error, match=message):
        compiled(x + y, x, y)(*[[1, 2, 3]] * positional, **dict.fromkeys(named, (1, 2, 3)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: af.executor(x + y, x), "List it among the inputs"),
        (lambda: af.executor(x + y, [x, y]), "its own argument"),
        (lambda: af.executor(x, x, x), "twice"),
        (lambda: af.executor(x, x + 1), "must be a placeholder"),
        (lambda: af.executor(np.ones(3)), "needs a tensor"),
        (lambda: af.executor(x, x, updates={x: x + 1}), "only a variable"),
        (lambda: af.executor(x, x, updates={af.variable([1.0], "B"): x}), "cannot update"),
        (lambda: af.executor(x, x, precision="half"), "fp32, tf32"),
        (lambda: af.executor(x, x, disable=["fuse_bias"]), 'Did you mean "fuse_conv_bias"'),
        (lambda: af.executor(x, x, disable=["simplify"]), "is needed"),
        (lambda: af.executor(af.size(af.placeholder({"N": None}), "N")), "no input gives the length"),
    ],
)
def test_a_wrong_executor_is_explained(make, message):
    with pytest.raises(af.Error, match=message):
        make()


@pytest.mark.parametrize("length", [3, 100_000])
def test_the_caller_owns_the_results(compiled, length):
    data, w = af.placeholder({"A": length}), af.variable(np.ones(length), "A")
    total = data + w
    run = compiled([total, total, data, w, af.constant(np.ones(length), "A"), af.ones_like(w)], data)
    given = np.ones(length, "float32")
    first = run(given)
    for number, array in enumerate(first):
        array[:] = -number
    assert [array.max() for array in run(given)] == [2, 2, 1, 1, 1, 1]
    assert [array.max() for array in first] == [0, -1, -2, -3, -4, -5]
    assert given.min() == w.numpy().min() == 1


def test_outputs_and_updates_read_the_old_values(compiled):
    a, b = af.variable([1.0, 2.0], "A"), af.variable([10.0, 20.0], "A")
    run = compiled([a, a + b], updates={a: b, b: af.flip(a, "A")})
    assert_array_equal(run(), [[1, 2], [11, 22]])
    assert_array_equal(run(), [[10, 20], [12, 21]])
    assert_array_equal(a.numpy(), [1, 2] if compiled is af.reference else [2, 1])


def test_the_reference_works_in_float64():
    result = af.reference(x + 1e8 - 1e8, x)([1, 2, 3])
    assert result.dtype == "float64" and result.tolist() == [1, 2, 3]


def test_what_was_packed_from_a_variable_follows_every_change():
    data, w = af.placeholder({"N": 4, "C": 8}), af.variable(values((5, 8)), ("K", "C"))
    infer, double = af.executor(af.dot(data, w, "C"), data), af.executor([], updates={w: w * 2})
    assert infer.plan.setup_kernels
    given, start = values((4, 8)), w.numpy()
    for change, factor in [(lambda: None, 1), (double, 2), (double, 4), (lambda: w.assign(-start), -1), (double, -2)]:
        change()
        assert_allclose(infer(given), given @ start.T * factor, atol=1e-5)


def test_a_variable_keeps_its_own_copy():
    source = np.ones(3, "float32")
    w = af.variable(source, "A")
    source[:] = 2
    w.numpy()[:] = 3
    assert_array_equal(af.executor(w + 0)(), [1, 1, 1])
    w.assign(source)
    source[:] = 4
    with pytest.raises(af.AxisError, match="shape"):
        w.assign([1, 2])
    assert_array_equal(w.numpy(), [2, 2, 2])


def test_a_variable_moves_between_devices(device):
    w = af.variable([0.0, 1.0], "A")
    others = [device.imitating(units=1), *[each for each in af.devices() if each is not device][:1]]
    steps = [af.executor([], updates={w: w + 1}, device=each) for each in (device, *others)]
    for step in steps * 2:
        step()
    assert_array_equal(w.numpy(), np.array([0, 1]) + 2 * len(steps))


def test_unknown_lengths_get_a_plan_each():
    data, other = af.placeholder({"N": None, "C": 2}), af.placeholder({"N": None})
    run = af.executor(af.mean(data * other, "N"), data, other)
    for length in (1, 5, 1):
        assert_allclose(run(np.ones((length, 2)), np.arange(length)), [(length - 1) / 2] * 2)
    assert run.plan_for((5, 2), (5,)) is run.plan_for((5, 2), (5,)) is not run.plan_for((1, 2), (1,))
    with pytest.raises(af.Error, match="plan_for"):
        run.plan  # noqa: B018
    with pytest.raises(af.AxisError, match='"N" has length'):
        run(np.ones((5, 2)), np.ones(4))


def test_the_plan_describes_itself():
    data = af.placeholder({"N": 1000, "C": 100})
    plan = af.executor(af.softmax(data, "C"), data).plan
    (kernel,) = plan.kernels
    assert f"kernel void {kernel.name}(" in kernel.source
    assert plan.peak_bytes == 2 * 4 * 1000 * 100
    assert {"fuse_conv_bias", "detect_dbias", "fold_batch_norm", "insert_contiguous"} <= set(plan.rewrites)


def test_a_closed_executor_compiles_again():
    with af.executor(x + y, x, y) as run:
        pass
    assert_array_equal(run([1, 2, 3], [1, 1, 1]), [2, 3, 4])


def test_fp32_never_rounds_operands(each_skeleton):
    a, b = af.placeholder({"M": 64, "K": 64}), af.placeholder({"K": 64, "N": 64})
    given = values((64, 64))
    assert_array_equal(af.executor(af.dot(a, b, "K"), a, b, device=each_skeleton)(given, np.eye(64)), given)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_other_precisions_round_operands_only(device, precision):
    check(contractions()[4:], device, precision=precision)
    a = af.placeholder({"M": 16, "K": 4099})
    run = af.executor(af.dot(a, a.rename(M="N"), "K"), a, precision=precision)
    assert_array_equal(run(np.ones((16, 4099))), np.full((16, 16), 4099, "float32"), strict=True)


def test_threads_share_executors():
    data, calls = af.placeholder({"N": None, "C": 64}), af.variable(0)
    centred = data - af.mean(data, "N")
    runs = [af.executor(af.sum(centred * centred, "C") * n, data, updates={calls: calls + 1}) for n in (1, 2)]
    start = threading.Barrier(6)

    def work(number):
        given = values((40 + 400 * (number % 3 == 0), 64), seed=number)
        expected = ((given - given.mean(0)) ** 2).sum(1) * (1 + number % 2)
        start.wait()
        for _ in range(40):
            assert_allclose(runs[number % 2](given), expected, rtol=1e-4)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert calls.numpy() == 240


def test_a_result_that_grows_from_the_last_one_seldom_takes_new_memory(device):
    x = af.placeholder({"T": None, "C": 256})
    f, cache, blocks = af.executor(af.pad(x + 1, {"T": (0, 1)}), x), np.zeros((200, 256), "float32"), []
    for _ in range(20):
        cache = f(cache)
        blocks += [] if any(block() is cache.base for block in blocks) else [weakref.ref(cache.base)]
    np.testing.assert_array_equal(cache[:, 0], [20] * 200 + [*range(19, -1, -1)])
    assert len(blocks) <= 4


def test_a_large_result_s_memory_is_used_again_only_when_nothing_refers_to_it(device):
    x = af.placeholder({"A": 2**19})
    f, ones = af.executor(x + 1, x), np.ones(2**19, "float32")
    first = f(ones)
    address, part = first.ctypes.data, memoryview(first[5:].reshape(-1, 1))
    del first
    others = [f(ones * n) for n in (2, 3)]
    assert np.all(np.asarray(part) == 2) and [each[0] for each in others] == [3, 4]
    assert address not in [each.ctypes.data for each in others]
    address = others.pop().ctypes.data
    blocker = np.empty(2**19 + 64, "float32")
    again = f(ones * 4)
    assert np.all(again == 5) and np.all(others[0] == 3) and not np.shares_memory(again, blocker)
    assert again.ctypes.data == address or not device.is_cpu
