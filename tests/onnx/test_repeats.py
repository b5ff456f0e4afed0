"""A call that is like the last one skips most checks, and so has to be like it in all that those look at."""

import numpy as np
import pytest

import axfuse as af
from axfuse.onnx import Session

TWO = "g (float[n, 2] a, float[n, 2] b) => (float[n, 2] less, float[n, 2] more) { less = Sub (a, b) more = Add (a, b) }"
A, B = np.arange(8, dtype="float32").reshape(2, 2, 2) ** 2


@pytest.fixture
def warm(model):
    session = Session(model(TWO))
    for _ in range(2):
        session.run(None, {"a": A, "b": B})
    return session


def test_other_values_orders_strides_and_outputs(warm):
    for feeds in ({"a": B, "b": A}, {"b": B, "a": A}, {"a": A.T, "b": B}, {"a": A[:1], "b": B[:1].tolist()}):
        for names in (None, ["more"], ["less"], ["more", "less"]):
            wanted = {"less": feeds["a"] - feeds["b"], "more": feeds["a"] + feeds["b"]}
            for _ in range(2):
                np.testing.assert_array_equal(warm.run(names, feeds), [wanted[name] for name in names or wanted])


def test_a_list_of_names_that_is_changed_in_place(warm):
    warm.run(names := ["more"], {"a": A, "b": B})
    names[0] = "less"
    np.testing.assert_array_equal(warm.run(names, {"a": A, "b": B})[0], A - B)


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [({"a": A, "b": B.view("int32")}, "takes float32"), ({"a": A}, "lack"), ({"a": A, "c": B}, 'no input "c"')],
)
def test_wrong_calls_are_still_refused(warm, feeds, cause):
    with pytest.raises(af.Error, match=cause):
        warm.run(None, feeds)


def test_values_that_decide_a_shape_or_are_out_of_range(model):
    text = "g (float[6] x, int64[2] to, int64[1] at) => (y) { r = Reshape (x, to) y = Gather (r, at) }"
    session, x = Session(model(text)), np.arange(6, dtype="float32")
    for to in ([2, 3], [2, 3], [3, 2], [3, 2], [2, 3]):
        feeds = {"x": x, "to": np.array(to), "at": np.array([1])}
        np.testing.assert_array_equal(session.run(None, feeds)[0], x.reshape(to)[1:2])
        with pytest.raises(af.Error, match="out of range"):
            session.run(None, feeds | {"at": np.array([5])})


def test_random_draws_stay_new(model):
    session = Session(model("g (float[2, 2] a) => (float[2, 2] y) { y = RandomUniformLike (a) }"))
    assert len({session.run(None, {"a": A})[0].tobytes() for _ in range(4)}) == 4


def test_other_lengths_of_one_class_need_no_search_for_the_program(warm, monkeypatch):
    monkeypatch.delattr(type(warm._routes), "answer")
    for n in (5, 100, 0, 2):
        a = np.arange(2 * n, dtype="float32").reshape(n, 2)
        np.testing.assert_array_equal(warm.run(None, {"a": a, "b": 3 * a}), [-2 * a, 4 * a])


def test_another_class_gets_its_own_program(warm):
    for n, programs in (1, 2), (7, 2), (5000, 3), (1, 3):
        ones = np.ones((n, 2), "float32")
        np.testing.assert_array_equal(warm.run(None, {"a": ones, "b": ones}), [0 * ones, 2 * ones])
        assert warm.compilations == programs


@pytest.mark.parametrize("shapes", [[(4, 3), (4, 3)], [(4, 2), (4, 3)], [(4,), (4,)], [(4, 2), (5, 2)]])
def test_wrong_shapes_are_still_refused(warm, shapes):
    with pytest.raises(af.AxisError):
        warm.run(None, {name: np.ones(shape, "float32") for name, shape in zip("ab", shapes)})
