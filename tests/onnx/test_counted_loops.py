"""Loops as TensorFlow and Paddle export them: with a counter, a condition on it, and weights that are carried."""

import numpy as np
import pytest

import axfuse as af
from axfuse.graph.measured import with_measures
from axfuse.graph.primitives.loops import Repeat
from axfuse.onnx import Session, load

NUMBERS = {"yes": np.array(True), "zero": np.array(0), "one": np.array(1), "unit": np.array(1, "float32")}

RECURRENT = """g (float[T, 2, 8] x, float[2, 8] first) => (last, rows, end, same) {
    shape = Shape (x)
    length = Gather (shape, zero)
    begins = Less (zero, length)
    end, last, limit, same, rows = Loop ("", begins, zero, first, length, w) <
        body = b (int64 trip, bool c, int64 i, float[2, 8] h, int64 n, float[8, 8] v) =>
                 (bool going, int64 next, float[2, 8] new, int64 m, float[8, 8] u, float[2, 8] row) {
            next = Add (i, one)
            given = Gather (x, i)
            driven = MatMul (given, v)
            recalled = MatMul (h, v)
            total = Add (driven, recalled)
            new = Tanh (total)
            row = MatMul (new, v)
            m = Identity (n)
            u = Identity (v)
            a = Cast <to = 1> (next)
            z = Cast <to = 1> (n)
            going = Less (a, z)
        }>
}"""


def loops_in(outputs):
    return [node.op for node in with_measures(outputs) if isinstance(node.op, Repeat)]


def test_a_loop_over_an_open_length_is_one_scan(model, agrees, normal):
    proto = model(RECURRENT, w=normal(8, 8) / 3, **NUMBERS)
    session = agrees(proto, *({"x": normal(length, 2, 8), "first": normal(2, 8)} for length in (20, 21, 300)))
    assert session.compilations == 1
    agrees(proto, *({"x": normal(length, 2, 8), "first": normal(2, 8)} for length in (0, 1, 2)))
    loaded = load(proto.SerializeToString(), shapes={"x": (30, 2, 8)})
    (loop,) = loops_in(loaded.outputs.values())
    assert loop.trip.limit == 30 and not loop.guarded
    assert af.executor(loaded.outputs, *loaded.inputs.values()).plan.rewrites["batch_trips"] == 2


@pytest.mark.parametrize(
    ("start", "step", "test", "bound", "trips"),
    [
        (0, 3, "Less", 20, 100),
        (0, 3, "LessOrEqual", 21, 100),
        (5, 1, "Less", 2, 100),
        (-7, 2, "Less", 6, 4),
        (20, -3, "Greater", 2, 100),
        (20, -3, "GreaterOrEqual", 2, 100),
        (0, 1, "LessOrEqual", 2**63 - 1, 9),
        (0, -1, "Less", 5, 9),
        (0, 0, "Less", 5, 9),
        (0, 1, "Less", 5, -1),
    ],
)
def test_each_kind_of_range(model, agrees, normal, start, step, test, bound, trips):
    text = f"""g (float[3] x) => (end, last, seen) {{
        end, last, seen = Loop (trips, yes, start, x) <
            body = b (int64 trip, bool c, int64 i, float[3] h) => (bool going, int64 next, float[3] new, int64 row) {{
                next = Add (i, step)
                row = Mul (i, trip)
                new = Sin (h)
                inside = {test} (next, bound)
                going = And (c, inside)
            }}>
    }}"""
    numbers = {"start": start, "step": step, "bound": bound, "trips": trips}
    agrees(model(text, yes=np.array(True), **{name: np.array(n) for name, n in numbers.items()}), {"x": normal(3)})


def test_a_branch_on_the_counter_stays_in_the_loop(model, agrees, normal):
    text = """g (float[3] x, int64 trips) => (float[3] last) {
        last = Loop (trips, "", x) <body = b (int64 i, bool c, float[3] h) => (bool d, float[3] new) {
            d = Identity (c)
            early = Less (i, one)
            new = If (early) <
                then_branch = t () => (float[3] a) { a = Neg (h) }, else_branch = e () => (float[3] s) { s = Sin (h) }>
        }>
    }"""
    session = agrees(model(text, **NUMBERS), *({"x": normal(3), "trips": np.array(n)} for n in (5, 900, 0)))
    assert session.compilations == 1


SLICED = """g (float[N, 40, 3] x) => (y) {
    end, y = Loop (many, yes, origin, x) <
        body = b (int64 trip, bool c, int64[1] i, float[N, 40, 3] old) => (bool[1] going, int64[1] next, new) {
            wide = Cast <to = 1> (i)
            more = Add (wide, unit)
            next = Cast <to = 7> (more)
            stop = Min (next, length)
            part = Slice (old, START, stop, second)
            total = ReduceMean (part, second)
            bent = Sin (total)
            new = Add (old, bent)
            going = Less (next, length)
        }>
}"""


@pytest.mark.parametrize(("start", "is_kept"), [("i", True), ("origin", False)])
def test_a_slice_at_the_counter_is_kept_if_its_length_stays(model, agrees, normal, start, is_kept):
    numbers = {"many": np.array(1024), "origin": np.array([0]), "second": np.array([1]), "length": np.array([40])}
    proto = model(SLICED.replace("START", start), **numbers, **NUMBERS)
    agrees(proto, {"x": normal(2, 40, 3) / 99}, tolerance=1e-4)
    assert len(loops_in(load(proto.SerializeToString(), shapes={"x": (2, 40, 3)}).outputs.values())) == is_kept


DECODER = """g (float[4] x, float limit) => (last, rows) {
    last, rows = Loop (most, yes, x) <
        body = b (int64 i, bool c, float[4] h) => (bool going, float[4] new, float[4] row) {
        bent = Abs (h)
        new = Add (bent, unit)
        row = Sqrt (new)
        total = ReduceSum <keepdims = 0> (new)
        going = Less (total, limit)
    }>
}"""


@pytest.mark.parametrize(("most", "loops"), [(3, 0), (1500, 1), (2**62, 2)])
def test_a_loop_that_ends_itself_runs_once_if_its_rows_fit(model, agrees, normal, compiled, most, loops):
    proto = model(DECODER, most=np.array(most), **NUMBERS)
    session = agrees(proto, *({"x": normal(4), "limit": np.array(n, "float32")} for n in (0, 50, 5000, 9000)))
    (runnable,) = compiled
    assert session.compilations == 1 and sum(hasattr(step, "trip") for step in runnable().program.steps) == loops


def test_a_loaded_loop_that_ends_itself_has_gradients(model):
    loaded = load(model(DECODER, most=np.array(50), **NUMBERS).SerializeToString())
    x, rows = loaded.inputs["x"], loaded.outputs["rows"]
    gradient = af.executor(af.grad(af.sum(rows * rows, rows.axes.names), x), x, loaded.inputs["limit"])
    np.testing.assert_allclose(gradient(np.ones(4), 18), 4, rtol=1e-5)


@pytest.mark.parametrize("most", ["", "most"])
def test_a_loop_that_draws_until_it_ends_gives_the_draws_that_ended_it(model, most):
    text = f"""g (float bar) => (rows) {{
        rows = Loop ({most or '""'}, yes) <body = b (int64 trip, bool c) => (bool going, float drawn) {{
            some = RandomUniform <shape = [1]> ()
            drawn = Squeeze (some)
            going = Greater (drawn, bar)
        }}>
    }}"""
    session = Session(model(text, most=np.array(500), **NUMBERS).SerializeToString())
    runs = [session.run(None, {"bar": np.array(0.1, "float32")})[0] for _ in range(30)]
    assert all((rows[:-1] > 0.1).all() and rows[-1] <= 0.1 for rows in runs)
    assert 100 < len(np.unique(np.concatenate(runs))) == sum(map(len, runs))
