"""Kinds of fault that tensor compilers have shipped, each with its neighbours."""

from functools import reduce

import numpy as np
import pytest
from compiling import Leaves, as_graph
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import axfuse as af

make = Leaves()


def vector(items, dtype="float32", name="A"):
    return make.given(np.array(items, dtype), name)


@pytest.fixture
def expect(each_skeleton):
    def expect(*pairs, disable=()):
        graph = as_graph([output for output, _ in pairs])
        run = af.executor(graph.outputs, *graph.feeds, device=each_skeleton, disable=disable)
        for number, (actual, (_, expected)) in enumerate(zip(run(*graph.feeds.values()), pairs)):
            actual, expected = actual.astype("float64"), np.asarray(expected, "float64")
            assert_allclose(actual, expected, rtol=1e-5, err_msg=f"case {number}", strict=True)

    return expect


@pytest.mark.parametrize("disable", [(), ("fuse_kernels",)])
def test_a_recomputed_producer_rounds_the_same(expect, disable):
    x, long = vector([1e12, 0]) * 1.7, vector([1e12] + [0] * 200_000) * 1.7
    square = vector([1.1e6, 0.7]) * vector([1.3e6, 0.9])
    expect(
        (af.softmax(x, "A"), [1, 0]),
        (af.log_softmax(x, "A"), [0, -1.7e12]),
        (af.softmax(long, "A")[{"A": slice(2)}], [1, 0]),
        (af.argmax(long + 0.3, "A"), 0),
        (square - af.max(square, "A") == 0, [1, 0]),
        disable=disable,
    )


def test_padding_stays_where_it_was_put(expect):
    zero = vector([0])
    filters = af.constant(np.ones((2, 2, 3)), ("K", "C", "S"))
    expect(
        (af.pad(af.exp(zero), {"A": 1}), [0, 1, 0]),
        (af.exp(af.pad(zero, {"A": 1})), [1, 1, 1]),
        (af.pad(zero + 2, {"A": 1}) + 1, [1, 3, 1]),
        (af.pad(1 / zero, {"A": 1}), [0, inf, 0]),
        (af.pad(af.pad(zero, {"A": (1, 0)}, 5), {"A": (1, 1)}, 7), [7, 5, 0, 7]),
        (
            af.conv(af.exp(make.given(np.zeros((2, 2), "float32"), "C", "W")), filters, "C", {"W": "S"}, pad=1),
            [[4, 4]] * 2,
        ),
        (af.max_pool(vector([-3, -2]), {"A": 2}, 1, pad=1), [-3, -2, -2]),
    )


def test_algebra_holds_in_floating_point(expect):
    x = vector([nan, inf, 1])
    expect(
        (x * 0, [nan, nan, 0]),
        (x - x, [nan, nan, 0]),
        (x / x, [nan, nan, 1]),
        (x == x, [0, 1, 1]),
        (vector([2049]).astype("float16").astype("float32"), [2048]),
        (vector([257]).astype("bfloat16").astype("float32"), [256]),
        (vector([2.5]).astype("int32").astype("float32"), [2]),
        (vector([1]) + 1e8 - 1e8, [0]),
        (1 / (vector([-0.0]) + 0), [inf]),
        (
            af.dot(make.given(np.full((2, 2), inf, "float32"), "M", "K"), af.full({"K": 2, "N": 2}, 0), "K"),
            [[nan] * 2] * 2,
        ),
    )


def test_values_merge_by_identity(expect):
    a, b, x, y = af.variable(3.0), af.variable(3.0), vector([1, 2]), vector([1, 5])
    expect(
        *zip(af.grad(a + b, [a, b]), [1, 1]),
        *zip(af.grad(a + a, [a, b]), [2, 0]),
        (x + x, [2, 4]),
        (x + y, [2, 7]),
        (1 / (x * 0.0), [inf, inf]),
        (1 / (x * -0.0), [-inf, -inf]),
    )


def test_a_buffer_lives_as_long_as_it_is_needed(expect):
    rows, picks = np.arange(12.0).reshape(4, 3), [1, 1, 3]
    table = af.variable(rows, ("V", "D"))
    logits = af.dot(af.take(table, vector(picks, "int32", "T"), "V"), table, "D")
    expected = np.tile(rows[picks].sum(0), (4, 1))
    np.add.at(expected, picks, rows.sum(0))
    expect((af.grad(af.sum(logits, ("T", "V")), table), expected))


def test_host_strides_are_honoured(each_skeleton):
    for side in (6, 200):  # small arrays are copied, and large ones may be used where they lie
        x = af.placeholder({"A": side, "B": side})
        run = af.executor(x + 1, x, device=each_skeleton)
        base = np.arange(4 * side * side, dtype="float32").reshape(2 * side, 2 * side)
        corner = base[:side, :side]
        for array in (
            corner,
            corner.copy().T,
            corner[::-1, ::-1],
            base[::2, 1::2],
            np.broadcast_to(corner[0], corner.shape),
        ):
            assert_array_equal(run(array), array + 1)


def test_empty_reductions_and_empty_results(expect):
    empty = make.data(M=4, K=0)
    x, w = make.data(N=0, C=3, W=5), make.weight(K=2, C=3, S=3)
    y = af.conv(x, w, "C", {"W": "S"})
    expect(
        (af.dot(empty, make.data(K=0, N=4), "K"), np.zeros((4, 4))),
        (af.dot(empty, make.data(K=0, N=2), "K") + vector([1, 2], name="N"), [[1, 2]] * 4),
        (af.sum(empty, "K"), [0] * 4),
        (af.prod(empty, "K"), [1] * 4),
        (af.mean(empty, "K"), [nan] * 4),
        (af.pad(empty, {"K": 1}, 7), [[7, 7]] * 4),
        (y, np.zeros((0, 2, 3))),
        (af.grad(af.sum(y, y.axes.names), w), np.zeros((2, 3, 3))),
    )


def test_nan_is_not_swallowed(expect):
    x, long = vector([nan, -2, 1]), np.zeros((3, 1031), "float32")
    long[0, 0] = long[1, 500] = long[2, -1] = nan
    expect(
        (af.relu(x), [nan, 0, 1]),
        (af.max(vector([2, nan]), "A"), nan),
        (af.min(vector([nan, 2]), "A"), nan),
        (af.max(make.given(long, "A", "B"), "B"), [nan] * 3),
        (af.argmax(make.given(long, "A", "B"), "B"), [0, 500, 1030]),
        (af.maximum(0, x), [nan, 0, 1]),
        (af.minimum(x, 0), [nan, -2, 0]),
        (af.clip(x, -1, 0), [nan, -1, 0]),
        (af.sign(x), [nan, -1, 1]),
        (af.max_pool(x, {"A": 2}, 1), [nan, 1]),
        (x.astype("bfloat16"), [nan, -2, 1]),
    )


def test_variance_does_not_cancel(expect):
    x = vector([9999, 10000, 10001])
    expect(
        (af.normalize(x, "A", eps=0), [-(1.5**0.5), 0, 1.5**0.5]),
        (af.var(x, "A"), 2 / 3),
        (af.var(vector([1e4] * 1024), "A"), 0),
    )


def test_accumulators_are_wide_and_not_serial(expect):
    ones = make.given(np.ones((2, 5000), "float16"), "M", "K")
    table = af.variable(np.zeros((2, 1)), ("V", "D"), dtype="float16")
    picked = af.take(table, vector([1] * 5000, "int32"), "V")
    expect(
        (af.mean(vector([60000, 60000], "float16"), "A"), 60000),
        (af.sum(ones, "K"), [5000] * 2),
        (af.dot(ones, ones.rename(M="N"), "K"), [[5000] * 2] * 2),
        (af.cumsum(ones, "K")[{"K": -1}], [5000] * 2),
        (af.grad(af.sum(picked, picked.axes.names), table), [[0], [5000]]),
        (af.sum(af.broadcast(vector([1]), {"B": 2**25}), "B"), [2**25]),
    )


def test_infinities_in_a_tiled_reduction(expect):
    logits = np.full((2, 100_000), -inf, "float32")
    logits[0, 99_999] = logits[1, 5] = 3
    x = make.given(logits, "N", "K")
    loss = af.cross_entropy(x, vector([99_999, 5], "int32", "N"), "K")
    expect((loss, [0, 0]), (af.softmax(x, "K"), logits == 3), (af.grad(af.sum(loss, "N"), x), np.zeros_like(logits)))


def test_windows_at_the_edge(expect):
    x = vector([1, 2, 3, 4, 5, 6])
    expect(
        (af.max_pool(x, {"A": 1}, 2, ceil=True), [1, 3, 5]),
        (af.max_pool(x, {"A": 3}, 2, ceil=True), [3, 5, 6]),
        (af.avg_pool(x, {"A": 4}, 4, ceil=True), [2.5, 5.5]),
        (af.avg_pool(x, {"A": 3}, 3, pad=1), [1, 4]),
        (af.lrn(vector([1, 2, 3]), {"A": 2}, alpha=2, beta=1, k=1), [1 / 6, 1 / 7, 3 / 10]),
    )


def test_deconvolution_with_stride_and_dilation(expect):
    def deconvolved(channels, **options):
        x = make.given(np.array([[1, 2]] * channels, "float32"), "C", "W")
        w = af.constant(np.tile([1, 10], (channels, channels, 1)) / channels, ("K", "C", "S"))
        return af.conv_transpose(x, w, "C", {"W": "S"}, **options)

    expect(
        (deconvolved(1, stride=2, dilation=3), [[1, 0, 2, 10, 0, 20]]),
        (deconvolved(4, stride=2, dilation=3), [[1, 0, 2, 10, 0, 20]] * 4),
        (deconvolved(4, stride=2, dilation=2) + 1, [[2, 1, 13, 1, 21]] * 4),
        (deconvolved(4, stride=3), [[1, 10, 0, 2, 20]] * 4),
    )


def test_overlapping_windows_and_repeated_indices(expect):
    x = vector([1, 3, 2])
    unpooled = af.max_unpool(*af.max_pool_with_indices(x, {"A": 2}, 1), {"A": 3})
    twice = vector([1, 1], "int32", "P")
    expect(
        (unpooled, [0, 3, 0]),
        (af.grad(af.sum(unpooled, "A"), x), [0, 1, 0]),
        (af.grad(af.sum(af.max_pool(x, {"A": 2}, 1), "A"), x), [0, 2, 0]),
        (af.scatter(x, twice, vector([5, 7], name="P"), "A"), [1, 7, 2]),
        (af.scatter(x, twice, vector([5, 7], name="P"), "A", add=True), [1, 15, 2]),
    )


def test_an_index_out_of_range_is_an_error(each_skeleton):
    logits, labels = af.placeholder({"N": 1, "K": 2}), af.placeholder({"N": 1}, "int64")
    loss = af.sum(af.cross_entropy(logits, labels, "K"), "N")
    readers = [loss, af.grad(loss, logits), af.svm_loss(logits, labels, "K")]
    readers += [af.scatter(logits, labels, af.full({}, 1), "K"), af.take(af.full({"K": 2}, 1), labels, "K")]
    for output in readers:
        run = af.executor(output, logits, labels, device=each_skeleton)
        for label in (100, 2, -1, 2**32, -(2**63)):
            with pytest.raises(af.Error, match=f'index {label} is out of range on "K"'):
                run([[0, 0]], [label])
        assert np.isfinite(run([[0, 0]], [1])).all()


def test_division_rounds_down(expect):
    a, b, least = vector([-7, 7], "int32"), vector([2, -2], "int32"), vector([-(2**31)], "int32")
    expect(
        (a // b, [-4, -4]),
        (a % b, [1, -1]),
        (a % 2, [1, 1]),
        (a // (b * 0), [0, 0]),
        (least // vector([-1], "int32"), [-(2**31)]),
        (a.astype("float32") // b, [-4, -4]),
        (a.astype("float32") % b, [1, -1]),
    )


def test_indices_past_32_bits(device):
    row, column = af.placeholder({"A": 50_000}), af.placeholder({"B": 50_000})
    square = af.broadcast(column, row.axes) * row
    flat = af.merge(square, ("B", "A"), "M")
    outputs = [af.sum(square, ("A", "B")), flat[{"M": slice(-2, None)}], af.iota(flat.axes, "M", "int64")[{"M": -1}]]
    ramp = np.arange(50_000) // 49_999 + 1
    total, last, position = af.executor(outputs, row, column, device=device)(ramp, ramp)
    assert_allclose(total, 50_001**2, rtol=1e-4)
    assert (last.tolist(), position) == ([2, 4], 50_000**2 - 1)


@pytest.mark.slow
def test_deep_and_widely_shared_graphs(device):
    x = af.placeholder({"A": 2})
    chain, doubled = reduce(lambda y, _: y + x, range(10_000), x), reduce(lambda y, _: y + y, range(100), x)
    outputs = [chain, af.grad(af.sum(chain, "A"), x), doubled, af.grad(af.sum(doubled, "A"), x)]
    assert len(repr(chain)) < 100
    for run in (af.executor(outputs, x, device=device), af.reference(outputs, x)):
        assert_array_equal(run([1, 2]), [[10_001, 20_002], [10_001] * 2, [2.0**100, 2.0**101], [2.0**100] * 2])


def test_many_inputs_and_outputs(each_skeleton):
    inputs = [af.placeholder({"A": 3}) for _ in range(300)]
    outputs = [sum(inputs[1:], inputs[0]), af.concat(inputs, "A"), *(x + inputs[0] for x in inputs[:150])]
    run = af.executor(outputs, *inputs, device=each_skeleton.imitating(max_arguments=128))
    assert max(len(kernel.parameters) for kernel in run.plan.kernels) <= 128
    arrays = np.arange(900, dtype="float32").reshape(300, 3)
    total, joined, *rest = run(*arrays)
    assert_array_equal(total, arrays.sum(0))
    assert_array_equal(joined, arrays.ravel())
    assert_array_equal(rest, arrays[:150] + arrays[0])


@pytest.mark.parametrize("disable", [(), ("fuse_kernels",)])
def test_a_number_that_becomes_a_half_value_is_rounded(expect, disable):
    x, large = vector([0.05, 1, 2], "float16"), vector([32768], "float16")
    expect(
        (af.argmax(af.clip(x, high=0.1), "A"), 1),
        (af.argmax(af.minimum(x, 0.1), "A"), 1),
        (af.argmin(af.pad(x, {"A": (0, 1)}, 0.01), "A"), 3),
        (af.full({}, 2049, "float16").astype("float32"), 2048),
        (af.where(x > 1, -1e9, 0 * x).astype("float32"), [0, 0, -inf]),
        (x == 0.05, [1, 0, 0]),
        (large * 2.0**-30, [2.0**-15]),
        (large / 2.0**30, [2.0**-15]),
        disable=disable,
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_saturate_as_they_become_integers(expect, dtype):
    x = vector([nan, inf, -inf, -1.9] * 5, dtype)
    expect(
        *[(x.astype(f"int{bits}"), [0, 2 ** (bits - 1) - 1, -(2 ** (bits - 1)), -1] * 5) for bits in (32, 64)],
        *[(x.astype(f"uint{bits}"), [0, 2**bits - 1, 0, 0] * 5) for bits in (32, 64)],
    )


def slope(function, x):
    y = function(x)
    return af.grad(af.sum(y, y.axes.names), x)


def test_tails_keep_their_digits(expect):
    far, wide = vector([-20, 40]), vector([1e30])
    expect(
        (slope(af.expm1, far), np.exp([-20, 40])),
        (slope(af.sigmoid, far), np.exp([-20, -40])),
        (slope(af.tanh, far), 4 * np.exp([-40, -80])),
        (slope(af.elu, far), [np.exp(-20), 1]),
        (slope(lambda x: slope(af.softplus, x), far), np.exp([-20, -40])),
        (af.gelu(vector([-6, -10])), [-5.919525870e-9, -7.619853024e-23]),
        (slope(lambda x: af.gelu(x, approximate=True), wide), [1]),
    )


def test_gelu_is_accurate_all_along(device):
    x = af.placeholder({"A": 20_001})
    ramp = np.linspace(-13, 13, 20_001, dtype="float32")
    found, wanted = af.executor(af.gelu(x), x, device=device)(ramp), af.reference(af.gelu(x), x)(ramp)
    assert (abs(found - wanted) <= 1e-6 * (1 + ramp**2 / 4) * abs(wanted)).all()


def test_a_zero_among_finite_factors_wins_whatever_overflows(expect):
    cases = [([1e30] * 40 + [0], 0), ([0] + [1e30] * 40, 0), ([inf, 0], nan), ([0, nan], nan), ([1e30] * 2, inf)]
    expect(*((af.prod(vector(factors), "A").astype("float32"), product) for factors, product in cases))


def test_the_gradient_of_a_product_divides_by_nothing(expect):
    def product(x):
        return af.prod(x, "A")

    expect(
        (slope(lambda x: slope(product, x)[{"A": 1}], vector([0, 2, 3])), [3, 0, 0]),
        (slope(lambda x: slope(product, x)[{"A": 1}], vector([0, 0, 3] + [1] * 20)), [3] + [0] * 22),
        (slope(product, vector([1e-30, 1e-30])), [1e-30, 1e-30]),
        (slope(product, vector([inf, 2])), [2, inf]),
    )


@pytest.mark.parametrize(("length", "stride"), [(2, 2), (4, 3), (5, 2)])
def test_a_tile_whose_other_rows_lie_in_the_padding(length, stride, device):
    x, w = af.placeholder({"H": length, "C": 8}), af.constant(np.ones((3, 8, 2)), ("K", "C", "R"))
    y, data = af.conv(x, w, "C", {"H": "R"}, stride, pad=2), np.arange(8.0 * length).reshape(length, 8)
    np.testing.assert_array_equal(af.executor(y, x, device=device)(data), af.reference(y, x)(data))
