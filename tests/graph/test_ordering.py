"""Sorting, Fourier transforms and what stands on them, against NumPy."""

import itertools

import numpy as np
import pytest

import axfuse as af

RNG = np.random.default_rng(0)


def hard_values(dtype, shape):
    if np.dtype(dtype).kind != "f":
        info = np.iinfo(dtype)
        return RNG.choice(np.array([info.min, info.max, 0, 1, 2, info.max // 3, info.min // 2], dtype), shape)
    special = RNG.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1], shape)
    return np.where(RNG.random(shape) < 0.4, special, RNG.standard_normal(shape)).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "int64", "uint32"])
def test_argsort_is_stable_at_every_length(each_skeleton, dtype):
    x = af.placeholder({"T": None, "N": 3}, dtype)
    run = af.executor(
        [af.argsort(x, "T"), af.argsort(x, "T", descending=True), af.sort(x, "T")], x, device=each_skeleton
    )
    for length in (16, 17, 100, 1023):
        data = hard_values(dtype, (length, 3))
        falling = length - 1 - np.argsort(data[::-1], 0, kind="stable")[::-1]
        for found, wanted in zip(run(data), [np.argsort(data, 0, kind="stable"), falling, np.sort(data, 0)]):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("declared", [None, 9000])
def test_top_k(declared):
    x = af.placeholder({"N": 2, "V": declared})
    values, places = af.top_k(x, 5, "V")
    run = af.executor([values, places, af.grad(af.sum(values, ("N", "V")), x)], x)
    for length in [9000] if declared else [5, 70, 9000]:
        data = RNG.integers(0, 3000, (2, length)).astype("float32")
        found, at, gradient = run(data)
        np.testing.assert_array_equal(at, np.argsort(-data, 1, kind="stable")[:, :5])
        np.testing.assert_array_equal(found, np.take_along_axis(data, at, 1))
        assert gradient.sum() == np.take_along_axis(gradient, at, 1).sum() == 10
    with pytest.raises(af.AxisError):
        run(np.zeros((2, 4)))


@pytest.mark.parametrize("disable", [(), "sort_ranks"])
@pytest.mark.parametrize(("k", "lengths"), [(1, (1, 7, 16, 33)), (40, (40, 47, 1100, 70_001))])
def test_top_k_with_ties_and_the_last_rank(k, lengths, disable, each_skeleton):
    x = af.placeholder({"N": 3, "V": None}, "int32")
    run, least = af.executor(af.top_k(x, k, "V")[1], x, disable=disable, device=each_skeleton), -(2**31)
    for length in lengths:
        data = RNG.integers(-9, 9, (3, length), "int32")
        data[1, RNG.random(length) > 9 / length] = data[2] = least
        np.testing.assert_array_equal(run(data), np.argsort(-data.astype(int), 1, kind="stable")[:, :k])


def test_ops_that_stand_on_order():
    x, wanted = af.placeholder({"N": 2, "T": None}), af.placeholder({"Q": 6})
    table, bins = af.sort(x, "T"), af.abs(x).astype("int32")
    roots = [af.median(x, "T"), af.quantile(x, 0.3, "T"), af.cummax(x, "T"), af.bincount(bins, "T", 9)]
    roots += [af.searchsorted(table, wanted, "T", side) for side in ("left", "right")]
    for run, length in itertools.product((af.executor(roots, x, wanted), af.reference(roots, x, wanted)), (1, 20, 33)):
        data, probes = RNG.integers(-8, 9, (2, length)).astype("float32"), np.array([-9, -3, 0, 0.5, 8, 9], "float32")
        expected = [np.median(data, 1), np.quantile(data, 0.3, 1), np.maximum.accumulate(data, 1)]
        expected += [[np.bincount(abs(row).astype(int), minlength=9) for row in data]]
        expected += [[np.searchsorted(np.sort(row), probes, side) for row in data] for side in ("left", "right")]
        for found, each in zip(run(data, probes), expected):
            np.testing.assert_allclose(found, each, atol=1e-5)


@pytest.mark.parametrize(
    ("declared", "length"), [(1, 1), (12, 12), (37, 37), (400, 400), (2048, 2048), (262, 262), (None, 21)]
)
def test_fourier_transforms(declared, length):
    real = af.placeholder({"T": declared, "N": 2})
    imag = af.placeholder(real.axes)
    a, b = RNG.standard_normal((2, length, 2)).astype("float32")
    roots = [af.fft(real, imag, "T"), af.fft(real, imag, "T", inverse=True), af.rfft(real, "T")]
    wanted = np.fft.fft(a + 1j * b, axis=0), np.fft.ifft(a + 1j * b, axis=0), np.fft.rfft(a, axis=0)
    for (re, im), expected in zip(af.executor(roots, real, imag)(a, b), wanted):
        np.testing.assert_allclose(re + 1j * im, expected, atol=3e-6 * abs(expected).max())


def test_categories_are_drawn_with_their_probabilities():
    logits = af.broadcast(af.log(af.constant([0.1, 0.0, 0.6, 0.3], "K")), {"N": 20000})
    drawn = af.random_categorical(logits, "K", 0).eval()
    np.testing.assert_allclose(np.bincount(drawn) / 20000, [0.1, 0, 0.6, 0.3], atol=0.012)


def test_ctc_loss_sums_over_all_alignments():
    logits, labels = af.placeholder({"N": 3, "T": 5, "K": 3}), np.array([[1, 1, 2], [2, 1, 0], [1, 1, 1]])
    lengths, counts = [5, 4, 4], [3, 2, 3]
    given = [
        af.constant(each, axes, dtype="int32") for each, axes in ((labels, ("N", "L")), (lengths, "N"), (counts, "N"))
    ]
    loss = af.ctc_loss(af.log_softmax(logits, "K"), given[0], "K", lengths=given[1], label_lengths=given[2])
    data = RNG.standard_normal((3, 5, 3))
    chances, wanted = np.exp(data) / np.exp(data).sum(-1, keepdims=True), np.zeros(3)
    for n in range(3):
        for path in itertools.product(range(3), repeat=lengths[n]):
            if [k for k, _ in itertools.groupby(path) if k] == list(labels[n, : counts[n]]):
                wanted[n] += chances[n, range(lengths[n]), path].prod()
    found, gradient = af.executor([loss, af.grad(af.sum(loss[{"N": slice(2)}], "N"), logits)], logits)(data)
    np.testing.assert_allclose(np.exp(-found), wanted, rtol=1e-5)
    assert np.isfinite(gradient).all() and not gradient[1, 4].any() and gradient[0].any()


@pytest.mark.parametrize("declared", [False, True])
def test_rows_around_the_size_of_a_block_are_sorted(each_skeleton, declared):
    shapes = [(700, 5), (3, 2048), (2, 2049), (2, 70001)]
    inputs = [af.placeholder(dict(zip("NT", shape if declared else (None, None))), "int32") for shape in shapes]
    inputs = inputs if declared else inputs[:1]
    run = af.executor([af.argsort(x, "T") for x in inputs], *inputs, device=each_skeleton)
    arrays = [RNG.integers(-900, 900, shape, "int32") for shape in shapes]
    results = run(*arrays) if declared else [run(array)[0] for array in arrays]
    for found, array in zip(results, arrays):
        np.testing.assert_array_equal(found, np.argsort(array, 1, kind="stable"))


@pytest.mark.parametrize(("length", "launches"), [(300, 1), (3000, 2)])
def test_on_a_gpu_the_maps_around_a_sort_join_its_steps(gpu_skeleton, length, launches):
    x, array = af.placeholder({"T": length, "N": 3}), RNG.normal(size=(length, 3)).astype("float32")
    run = af.executor(af.argsort(abs(x), "T") * 2, x, device=gpu_skeleton, disable="lengthen_runs")
    assert len(run.plan.kernels) == launches
    np.testing.assert_array_equal(run(array), 2 * np.argsort(abs(array), 0, kind="stable"))


@pytest.mark.slow
def test_a_long_open_length_is_transformed_without_a_table():
    real, imag = af.placeholder({"T": None, "N": 2}), af.placeholder({"T": None, "N": 2})
    spectrum = af.fft(real, imag, "T")
    energy = af.sum(spectrum[0] ** 2 + spectrum[1] ** 2, ("T", "N"))
    run = af.executor([*spectrum, af.grad(energy, real)], real, imag)
    for length in (300, 2048, 2049, 4096, 100_003):
        z = RNG.standard_normal((length, 2)) + 1j * RNG.standard_normal((length, 2))
        *found, gradient = run(z.real, z.imag)
        np.testing.assert_allclose(found[0] + 1j * found[1], np.fft.fft(z, axis=0), atol=2e-5 * length**0.5)
        np.testing.assert_allclose(gradient / (2 * length), z.real, atol=1e-4)


@pytest.mark.slow
def test_rows_that_are_mostly_nan_or_in_order_already(device):
    shares = np.array([0, 0.001, 0.3, 1])[:, None]
    sparse = np.where(RNG.random((4, 9000)) < shares, RNG.standard_normal((4, 9000)), np.nan)
    data = np.concatenate([sparse, np.arange(9000.0)[None] // [[1], [700]]]).astype("float32")
    x = af.placeholder({"N": 6, "T": 9000})
    places, (_, top) = af.executor([af.argsort(x, "T"), af.top_k(x, 5, "T")], x, device=device)(data)
    np.testing.assert_array_equal(places, np.argsort(data, kind="stable"))
    np.testing.assert_array_equal(top, af.reference(af.top_k(x, 5, "T")[1], x)(data))


@pytest.mark.parametrize(("length", "k"), [(1001, 16), (130, 8)])
def test_the_top_of_many_short_rows(length, k, device):
    x, data = af.placeholder({"N": 1100, "T": length}), hard_values("float32", (1100, length))
    run = af.executor([af.top_k(x, k, "T")[1], af.argsort(x, "T", descending=True)], x, device=device)
    top, places = run(data)
    np.testing.assert_array_equal(top, places[:, :k])


def test_the_top_of_the_least_integers(device):
    """Their keys have the last rank, and reach the second sort out of order."""
    data, x = np.full(2000, -(2**31), "int32"), af.placeholder({"T": 2000}, "int32")
    data[[1500, 700]] = 2, 1
    assert af.executor(af.top_k(x, 4, "T")[1], x, device=device)(data).tolist() == [1500, 700, 0, 1]


@pytest.mark.parametrize("length", [2049, 4097, 9000])
def test_a_gpu_starts_with_longer_blocks_where_they_fit(length, device):
    gpu = device if device.target.gpu else device.imitating(gpu=True, units=2, max_group=512, local_bytes=2**17)
    x, data = af.placeholder({"N": 50, "T": length}), hard_values("float32", (50, length))
    run = af.executor(af.argsort(x, "T"), x, device=gpu)
    assert run.plan.rewrites["lengthen_runs"]
    np.testing.assert_array_equal(run(data), np.argsort(data, 1, kind="stable"))
