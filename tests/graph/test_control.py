"""scan, while_loop and cond, against the same computations written out in Python."""

import numpy as np
import pytest

import axfuse as af
from axfuse import nn
from axfuse.codegen.program import Loop

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype("float32")


def written_out(step, carry, xs, over, reverse=False):
    length, ys = xs.axes[over].length, {}
    for time in range(length)[:: -1 if reverse else 1]:
        carry, ys[time] = step(carry, xs[{over: time}])
    return carry, af.stack([ys[time] for time in range(length)], over)


def assert_agree(results, wanted, tolerance=2e-4):
    for result, expected in zip(results, wanted, strict=True):
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_and_two_orders_of_its_gradients(each_skeleton, reverse):
    xs, first = af.placeholder({"N": 3, "T": 6, "C": 8}), af.placeholder({"N": 3, "C": 8})
    w, b = af.variable(normal(8, 8) / 3, ("C", "K")), af.variable(normal(8), "C")

    def roots(loop):
        def step(h, x):
            h = af.tanh(af.dot(h, w, "C").rename(K="C") + af.exp(b) * x + b)
            return h, af.sum(h * h, "C")

        last, ys = loop(step, first, xs, "T", reverse)
        gradients = af.grad(af.sum(last, ("N", "C")) + af.sum(af.sin(ys), ("T", "N")), [xs, first, w, b])
        return [last, ys, *gradients, *af.grad(af.sum(gradients[0] ** 2, ("N", "T", "C")), [w, xs])]

    feeds = normal(3, 6, 8), normal(3, 8)
    wanted = af.reference(roots(written_out), xs, first)(*feeds)
    assert_agree(af.reference(roots(af.scan), xs, first)(*feeds), wanted, 1e-9)
    assert_agree(af.executor(roots(af.scan), xs, first, device=each_skeleton)(*feeds), wanted, 1e-3)


def test_scans_nest_and_take_open_lengths(each_skeleton):
    xs = af.placeholder({"A": None, "B": None, "C": 2})

    def outer(total, row):
        last, sums = af.scan(lambda h, x: (h * 0.5 + x * total, h), af.full({"C": 2}, 1.0), row, "B")
        return af.tanh(last), sums

    last, ys = af.scan(outer, af.full({"C": 2}, 0.25), xs, "A")
    roots = [last, ys, af.grad(af.sum(ys * ys, ("A", "B", "C")) + af.sum(last, "C"), xs)]
    run = af.executor(roots, xs, device=each_skeleton)
    for shape in [(5, 4), (2, 7), (0, 3), (3, 0), (6, 6)]:
        data, total, rows = normal(*shape, 2), np.full(2, 0.25), np.zeros((*shape, 2))
        for a, row in enumerate(data):
            h = np.ones(2)
            for b, x in enumerate(row):
                rows[a, b], h = h, h * 0.5 + x * total
            total = np.tanh(h)
        assert_agree(run(data), [total, rows, af.reference(roots[2], xs)(data)])
    assert run.compilations == 1


def test_a_carry_may_be_a_tree_that_swaps_its_parts():
    def step(pair, _):
        return {"a": pair["b"], "b": pair["a"] + pair["b"]}, None

    last, nothing = af.scan(step, {"a": 0, "b": 1}, af.iota({"T": 20}, "T"), "T")
    assert nothing is None and af.executor(last)() == {"a": 6765, "b": 10946}


def test_the_kernels_of_a_scan_do_not_grow_with_its_length():
    def kernels(length):
        layer, x = nn.LSTM(4, 4), af.placeholder({"N": 2, "T": length, "C": 4})
        loss = af.sum(layer(x)[0], ("N", "T", "C"))
        return len(af.executor(af.grad(loss, layer.parameters()), x).plan.kernels)

    assert kernels(2000) <= kernels(20) + 2


def test_a_while_loop_ends_by_its_data(each_skeleton):
    start = af.placeholder({}, "int32")

    def collatz(state):
        n, steps = state
        return af.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

    steps = af.while_loop(lambda state: state[0] != 1, collatz, (start, 0))[1]
    for run in (af.executor(steps, start, device=each_skeleton), af.reference(steps, start)):
        assert [run(n) for n in (27, 1, 6)] == [111, 0, 8]


def test_only_one_branch_runs_and_it_has_the_gradient(each_skeleton):
    x, at, chosen = af.placeholder({"C": 4}), af.placeholder({}, "int32"), af.placeholder({}, "bool")
    y = af.cond(chosen, lambda: x * af.take(x, at, "C"), lambda: af.sqrt(x))
    roots = [y, af.grad(af.sum(y, "C"), x)]
    data = np.array([1, 4, 9, 16], "float32")
    for run in (af.executor(roots, x, at, chosen, device=each_skeleton), af.reference(roots, x, at, chosen)):
        assert_agree(run(-data, 1, True), [data * 4, [-4, -34, -4, -4]])
        assert_agree(run(data, 99, False), [np.sqrt(data), 0.5 / np.sqrt(data)])


@pytest.mark.parametrize(("length", "stays"), [(4, False), (2**17, True)])
def test_only_a_branch_that_takes_long_stays_one(length, stays):
    x, chosen = af.placeholder({"C": length}), af.placeholder({}, "bool")
    y = af.cond(chosen, lambda: af.sqrt(x), lambda: -x)
    run, data = af.executor([y, af.grad(af.sum(y, "C"), x)], x, chosen), np.full(length, 4, "float32")
    assert any(isinstance(step, Loop) for step in run.plan.program.steps) == stays
    assert_agree([*run(data, True), *run(-data, False)], [data / 2, data / 16, data, data / -4])


def test_a_branch_in_a_scan_has_a_gradient():
    """The gradient runs the branch again, and needs fewer of its carries than the scan does."""
    xs, w = af.placeholder({"T": 5, "C": 256}), af.placeholder({"C": 256, "K": 256})

    def gradients(choose):
        def step(h, x):
            new = choose(af.sum(x, "C") > 0, lambda: af.tanh(af.dot(h.rename(C="K"), w, "K")), lambda: h / 2 + x)
            return new, new

        return af.grad(af.sum(af.scan(step, xs[{"T": 0}], xs, "T")[1], ("T", "C")), [xs, w])

    feeds = normal(5, 256), normal(256, 256) / 32
    wanted = af.reference(gradients(lambda chosen, a, b: af.where(chosen, a(), b())), xs, w)(*feeds)
    assert_agree(af.executor(gradients(af.cond), xs, w)(*feeds), wanted)


def test_debug_takes_scans_and_branches():
    xs = af.placeholder({"T": 5})
    last, _ = af.scan(lambda h, x: (af.cond(x > 0, lambda: h + x, lambda: h * 2), None), 1.0, xs, "T")
    for debug in (None, "compare"):
        assert af.executor(last, xs, debug=debug)([1, -1, 2, -1, 3]) == 15


def test_lengths_stop_each_sequence_of_a_recurrent_layer():
    layer, x = nn.GRU(3, 5, rng=1), af.placeholder({"N": None, "T": None, "C": 3})
    lengths = af.placeholder([x.axes["N"]], "int32")
    outputs, (last,) = layer(x, lengths=lengths)
    data = normal(2, 7, 3)
    found, ends = af.executor([outputs, last], x, lengths)(data, [7, 4])
    alone = af.reference(layer(x)[0], x)(data)
    assert_agree([found[0], found[1, :4], found[1, 4:], ends], [alone[0], alone[1, :4], 0, alone[[0, 1], [6, 3]]])


def test_errors_name_their_cause():
    xs, escaped = af.placeholder({"T": 5, "C": 2}), []
    with pytest.raises(af.AxisError, match=r"is \(C=2\) float32, but it started as \(\) float32"):
        af.scan(lambda h, x: (h + x, None), 0.0, xs, "T")
    with pytest.raises(af.Error, match=r"float32, but it started as \(\) int32"):
        af.while_loop(lambda n: n < 3, lambda n: n + 0.5, 0)
    with pytest.raises(af.Error, match="has no gradient"):
        af.grad(af.while_loop(lambda x: x < 3, lambda x: x * 2, af.sum(xs, ("T", "C"))), xs)
    with pytest.raises(af.Error, match="updates a variable"):
        af.scan(lambda h, x: (h, nn.BatchNorm({"C": 2})(af.stack([x, -x], "N"))), 0.0, xs, "T")
    af.scan(lambda h, x: (h, escaped.append(x)), 0.0, xs, "T")
    with pytest.raises(af.Error, match="inside a loop"):
        af.executor(escaped, xs)


@pytest.mark.parametrize("length", [5, 1500, None])
@pytest.mark.parametrize("source", [af.RandomState, int])
def test_each_trip_draws_afresh_and_the_gradient_sees_the_same_draws(length, source):
    xs, rng = af.placeholder({"T": length, "C": 64}), source(3)
    _, ys = af.scan(lambda h, x: (h, af.dropout(x, 0.5, rng)), 0.0, xs, "T")
    run, ones = af.executor([ys, af.grad(af.sum(ys, ("T", "C")), xs)], xs), np.ones((length or 40, 64))
    (first, gradient), (second, _) = run(ones), run(ones)
    assert len(np.unique([*first, *second], axis=0)) == 2 * len(ones) and abs(first.mean() - 1) < 0.2
    np.testing.assert_array_equal(gradient, first)


def test_nested_loops_draw_what_the_reference_draws():
    def draws():
        rng = af.RandomState(1)

        def inner(h, _):
            return h, af.random_uniform({}, rng, dtype="float64")

        def outer(state):
            rows = af.scan(inner, 0.0, af.iota({"T": 30}, "T"), "T")[1]
            return state[0] + 1, af.where(af.iota({"N": 30}, "N") == state[0], rows, state[1])

        return af.while_loop(lambda state: state[0] < 30, outer, (0, af.full({"N": 30, "T": 30}, 0, "float64")))[1]

    found = af.executor(draws())()
    assert len(np.unique(found)) == 900 and abs(found.mean() - 0.5) < 0.05
    np.testing.assert_allclose(found, af.reference(draws())())


def test_a_random_condition_is_drawn_for_each_trip():
    rng = af.RandomState(0)
    run = af.executor(af.while_loop(lambda n: (af.random_uniform({}, rng) > 0.25) & (n < 99), lambda n: n + 1, 0))
    assert abs(np.mean([run() for _ in range(400)]) - 3) < 0.6


@pytest.mark.parametrize("length", [7, 700])
def test_a_loop_of_fixed_length_may_be_short_or_long(length):
    xs = af.placeholder({"T": length, "C": 3})
    last, ys = af.scan(lambda total, x: (total + x, total), af.full({"C": 3}, 0.0), xs, "T", reverse=True)
    data = RNG.integers(9, size=(length, 3))
    run = af.executor([last, ys], xs)
    for scale in (1, 2):
        assert_agree(run(scale * data), [scale * data.sum(0), scale * (data[::-1].cumsum(0)[::-1] - data)], 0)


@pytest.mark.parametrize("debug", ["nan", "compare"])
def test_debugging_looks_into_each_trip_of_a_while_loop(debug):
    x = af.placeholder({"N": 3})
    count, y = af.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, af.sqrt(s[1] - af.min(x, "N") * 0 - 1)), (0, x))
    f, data = af.executor([count, y], x, debug=debug), np.array([900, 1000, 2000], "float32")
    np.testing.assert_allclose(f(data)[1], af.reference(y, x)(data), rtol=1e-4)
    if debug == "nan":
        with pytest.raises(af.Error, match=r"sqrt.* made a NaN in 1 of 3 elements, the first at \(N=1\)"):
            f(np.array([900, 20, 2000], "float32"))
