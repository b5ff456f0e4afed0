"""Loops whose shapes change or that carry sequences, for any number of trips."""

import numpy as np
import pytest

import axfuse as af
from axfuse.onnx import Session

NUMBERS = {
    "many": np.array(2**62),
    "yes": np.array(True),
    "zero": np.array(0),
    "one": np.array(1),
    "front": np.array([0]),
    "last": np.array([-1]),
}

DECODER = """g (float[N, 4] x, float limit) => (all, totals) {
    first = Unsqueeze (x, front)
    turned = Transpose (w)
    shape = Shape (x)
    all, totals = Loop (many, yes, first) <body = b (int64 i, bool c, past) => (bool going, grown, float total) {
        mean = ReduceMean <keepdims = 0> (past, front)
        flat = Reshape (mean, last)
        again = Reshape (flat, shape)
        mixed = MatMul (again, turned)
        new = Tanh (mixed)
        row = Unsqueeze (new, front)
        grown = Concat <axis = 0> (past, row)
        lifted = Exp (grown)
        total = ReduceSum <keepdims = 0> (lifted)
        going = Less (total, limit)
    }>
}"""


def test_a_cache_that_grows_until_the_data_ends_the_loop(model, agrees, normal):
    def feeds(batch, limit):
        return {"x": normal(batch, 4), "limit": np.array(limit, "float32")}

    session = agrees(model(DECODER, w=normal(4, 4) / 4, **NUMBERS), feeds(2, 1500), feeds(3, 0), feeds(5, 100))
    before = session.compilations
    assert len(session.run(None, feeds(4, 3000))[0]) > 100 and session.compilations == before <= 6


def test_another_session_finds_the_parts_in_the_cache(model, normal, compiled):
    source = model(DECODER, w=normal(4, 4) / 4, **NUMBERS).SerializeToString()
    feeds = {"x": normal(2, 4), "limit": np.array(50, "float32")}
    wanted, count = Session(source).run(["totals"], feeds), len(compiled)
    assert np.array_equal(Session(source).run(["totals"], feeds), wanted) and len(compiled) == count


def test_sequences_of_unlike_parts(model, agrees, normal):
    proto = model(
        """g (float[T, 3] x, int64[K] lengths) => (y, count, latest) {
            parts = SplitToSequence (x, lengths)
            trips = SequenceLength (parts)
            start = SequenceConstruct (x, x)
            kept = Loop (trips, "", start) <body = b (int64 i, bool c, seq(float) before) => (bool d, after) {
                part = SequenceAt (parts, i)
                total = ReduceSum <keepdims = 0> (part)
                wanted = Greater (total, nothing)
                after = If (wanted) <
                    then_branch = t () => (seq(float) more) {
                        bent = Tanh (part)
                        more = SequenceInsert (before, bent, one)
                    },
                    else_branch = e () => (seq(float) same) { same = Identity (before) }
                >
                d = Identity (c)
            }>
            rest = SequenceErase (kept, zero)
            count = SequenceLength (rest)
            latest = SequenceAt (rest, zero)
            whole = ConcatFromSequence <axis = 0> (rest)
            y = Neg (whole)
        }""",
        nothing=np.array(0, "float32"),
        **NUMBERS,
    )
    every = [np.arange(count) % 5 for count in (90, 7, 33)]
    session = agrees(proto, *({"x": normal(lengths.sum(), 3), "lengths": lengths} for lengths in every))
    before = session.compilations
    session.run(None, {"x": normal(200, 3), "lengths": np.full(100, 2)})
    assert session.compilations == before
    with pytest.raises(af.AxisError, match=r"SplitToSequence.*length of 5"):
        session.run(None, {"x": normal(5, 3), "lengths": np.array([2, 2])})


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 1), (-1, 1), (0, 0), (1, 0)])
def test_a_sequence_that_only_collects_needs_no_stepping(axis, new_axis, model, agrees, normal):
    proto = model(
        f"""g (float[T, 2, 3] x, float[2, 3] first) => (y) {{
            shape = Shape (x)
            trips = Gather (shape, zero)
            start = SequenceConstruct (first)
            all, state = Loop (trips, yes, start, first) <
                body = b (int64 i, bool c, seq(float) before, h) => (bool d, seq(float) after, new) {{
                    row = Gather (x, i)
                    sum = Add (h, row)
                    new = Tanh (sum)
                    after = SequenceInsert (before, new)
                    d = Identity (yes)
                }}
            >
            y = ConcatFromSequence <axis = {axis}, new_axis = {new_axis}> (all)
        }}""",
        **NUMBERS,
    )
    session = agrees(proto, *({"x": normal(steps, 2, 3), "first": normal(2, 3)} for steps in (5, 0, 12)))
    assert session.compilations == 1


PREFIXES = """g (float[T] x) => (sums, same) {
    shape = Shape (x)
    trips = Gather (shape, zero)
    stop = Add (one, zero)
    offset = Mul (stop, stop)
    same, sums = Loop (trips, yes, x) <body = b (int64 stop, bool c, v) => (bool c, v, float sum) {
        next = Add (stop, offset)
        bound = Unsqueeze (next, front)
        part = Slice (v, front, bound)
        %s
    }>
}"""


def test_a_body_may_reuse_an_outer_name_and_make_no_trips(model, normal):
    session = Session(model(PREFIXES % "sum = ReduceSum <keepdims = 0> (part)", **NUMBERS))
    for x in (normal(70), normal(0), normal(9)):
        sums, same = session.run(None, {"x": x})
        np.testing.assert_allclose(sums, np.cumsum(x), atol=1e-5, strict=True)
        assert np.array_equal(same, x) and not np.shares_memory(same, x)


def test_each_trip_draws_its_own_numbers(model, normal):
    body = """drawn = RandomUniform <shape = [1]> ()
        scaled = Mul (part, drawn)
        sum = ReduceMax <keepdims = 0> (scaled)"""
    proto, feeds = model(PREFIXES % body, **NUMBERS), {"x": np.ones(20, "float32")}
    session = Session(proto)
    first, second = (session.run(["sums"], feeds)[0] for _ in range(2))
    assert len({*first, *second}) == 40 and np.array_equal(Session(proto).run(["sums"], feeds)[0], first)
