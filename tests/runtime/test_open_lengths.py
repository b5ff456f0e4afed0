"""One program serves every length, also those that the data decides."""

import numpy as np
import pytest

import axfuse as af

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype("float32")


def test_new_lengths_cost_no_compile_unless_asked():
    x = af.placeholder({"N": None, "T": None, "C": 16})
    y = af.mean(af.attention(x, x.rename(T="S"), x.rename(T="S"), "C", "S"), "T")
    general, exact = (af.executor(y, x, specialize=asked) for asked in (False, True))
    for shape in [(2, 3), (3, 17), (0, 5), (2, 100)]:
        data = normal(*shape, 16)
        np.testing.assert_allclose(general(data), af.reference(y, x)(data), atol=1e-5)
        exact.plan_for(data)
    assert (general.compilations, exact.compilations) == (1, 4)


def test_lengths_that_contradict_each_other_change_no_variable():
    a, b, total = af.placeholder({"N": None}), af.placeholder({"N": None}), af.variable(0.0, ())
    step = af.executor([], a, b, updates={total: total + af.sum(a * b, "N")})
    step(np.ones(3), np.ones(3))
    with pytest.raises(af.AxisError, match=r'"N" has length [34] in one and [34] in the other'):
        step(np.ones(3), np.ones(4))
    assert total.numpy() == 3 and step.compilations == 1


def test_a_long_open_sum_keeps_its_precision():
    x = af.placeholder({"T": None, "C": None})
    data = np.full((1_000_000, 2), 0.1, "float32")
    np.testing.assert_allclose(af.executor(af.sum(x, "T"), x)(data), 1e5, rtol=2e-5)


def test_a_cache_is_written_in_place_and_read_up_to_its_position(each_skeleton):
    cache = af.variable(np.zeros((2, 4096, 8), "float32"), ("H", "T", "C"))
    row, position = af.placeholder({"H": 2, "C": 8}), af.placeholder({}, "int32")
    new = af.set_slice(cache, {"T": position}, row)
    live = new[{"T": slice(position + 1)}]
    roots = [af.dot(af.softmax(af.dot(row, live, "C"), "T"), live, "T"), new[{"T": position}], live]
    step = af.executor(roots, row, position, updates={cache: new}, device=each_skeleton)
    rows = normal(20, 2, 8)
    for at, data in enumerate(rows):
        attended, same, seen = step(data, at)
        weights = np.exp(np.einsum("hc,thc->ht", data, rows[: at + 1]))
        wanted = np.einsum("ht,thc->hc", weights / weights.sum(1, keepdims=True), rows[: at + 1])
        np.testing.assert_allclose(attended, wanted, atol=1e-5)
        assert np.array_equal(same, data) and np.array_equal(seen, rows[: at + 1].swapaxes(0, 1))
    assert step.plan.peak_bytes < 1.1 * cache.numpy().nbytes
    with pytest.raises(af.Error, match="out of range"):
        step(rows[0], 4096)
    assert np.array_equal(cache.numpy()[:, :20], rows.swapaxes(0, 1)) and not cache.numpy()[:, 20:].any()


def test_positions_that_are_tensors_count_from_the_end_as_numbers_do():
    x, at = af.placeholder({"A": 5, "B": 4}), af.placeholder({}, "int64")
    roots = [x[{"A": at, "B": 1}], x[{"A": slice(at, None)}], af.set_slice(x, {"A": slice(at), "B": at}, 7.0)]
    data = normal(5, 4)
    for run in (af.executor(roots, x, at), af.reference(roots, x, at)):
        for position in (0, 3, -2):
            written = data.copy()
            written[:position, position] = 7
            for found, wanted in zip(run(data, position), (data[position, 1], data[position:], written)):
                np.testing.assert_array_equal(found, wanted)


def test_a_fixed_slice_of_a_variable_is_updated_in_place():
    table = af.variable(np.zeros((3, 1000), "float32"), ("A", "B"))
    step = af.executor([], updates={table: af.set_slice(table, {"B": slice(8, 2, -2)}, af.iota({"B": 3}, "B") + 1.0)})
    step()
    assert step.plan.peak_bytes < 1.1 * 12000 and list(table.numpy()[2, :10]) == [0, 0, 0, 0, 3, 0, 2, 0, 1, 0]


@pytest.mark.slow
def test_a_long_chain_of_reshapes_is_right_and_compiles():
    data = np.arange(2 * 3 * 5 * 7 * 11, dtype="float32")
    y = x = af.placeholder({"L": data.size})
    wanted = data
    for rows in RNG.choice([6, 10, 14, 15, 21, 33, 35, 55, 77], 60).tolist():
        y = af.merge(af.split(y, "L", {"A": rows, "B": None}), ("B", "A"), "L") * 1.0
        wanted = wanted.reshape(rows, -1).T.ravel()
    found, back = af.executor([y, af.grad(y, x, y)], x)(data)
    assert np.array_equal(found, wanted) and np.array_equal(back, data)


def test_the_gradient_to_a_strided_slice_that_starts_from_an_open_end():
    x = af.placeholder({"A": None})
    value = af.placeholder(x[{"A": slice(-2, None, -2)}].axes)
    gradient = af.grad(af.set_slice(x, {"A": slice(-2, None, -2)}, value), value, x)
    run = af.executor(gradient, x, value)
    for data in map(normal, (40, 41)):
        np.testing.assert_array_equal(run(data, data[-2::-2]), data[-2::-2])


def test_a_bias_has_its_gradient_where_the_weights_are_empty():
    x, bias = af.placeholder({"N": 9, "C": None}), af.variable(normal(5), "K")
    w = af.placeholder([x.axes["C"], af.Axis("K", 5)])
    run = af.executor(af.grad(af.sum(af.dot(x, w, "C") + bias, ("N", "K")), [w, bias]), x, w)
    assert list(run(normal(9, 0), normal(0, 5))[1]) == [9] * 5


def test_an_open_length_with_a_small_bound_is_not_overrun():
    x, n = af.placeholder({"P": 40, "D": 16}), af.placeholder({}, "int32")
    joined = af.concat([x[{"P": slice(1)}], x[{"P": slice(n)}]], "P")
    f, data = af.executor(joined * af.iota(joined.axes, "D"), x, n), np.arange(640).reshape(40, 16)
    for length in (0, 3, 40):
        assert np.array_equal(f(data, length), np.concatenate([data[:1], data[:length]]) * np.arange(16))


def test_a_shape_that_returns_after_many_others_is_checked_and_sized_as_before(each_skeleton):
    x, y = (af.placeholder({"T": None, "C": 3}) for _ in range(2))
    f = af.executor(af.cumsum(x[{"T": slice(1, None)}] + y, "T"), x, y, device=each_skeleton)
    for length in [20, 21, 20, *range(22, 60), 20, 59]:
        np.testing.assert_array_equal(f(np.ones((length + 1, 3)), np.ones((length, 3)))[-1], [2 * length] * 3)
        with pytest.raises(af.AxisError):
            f(np.ones((length, 3)), np.ones((length, 3)))
