import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import axfuse as af
from axfuse.onnx import Session, backend

SCALE = "g (float[batch, 3] x) => (float[batch, 3] y) { y = Mul (x, w) }"
W = np.array([1, 2, 3], "float32")


def test_it_describes_inputs_and_outputs_as_onnx_runtime_does(model):
    session = Session(model(SCALE, w=W).SerializeToString(), providers=["CPUExecutionProvider"])
    described = [(info.name, info.shape, info.type) for info in (*session.get_inputs(), *session.get_outputs())]
    assert described == [("x", ["batch", 3], "tensor(float)"), ("y", ["batch", 3], "tensor(float)")]


def test_outputs_come_in_the_order_asked_for(model):
    session = Session(model("g (float[3] x) => (a, b, x, w) { a = Neg (x) b = Add (x, w) }", w=W))
    assert np.array_equal(
        session.run(["b", "w", "x", "a", "b"], {"x": [1, 1, 1]}), [W + 1, W, [1] * 3, [-1] * 3, W + 1]
    )


def test_each_shape_compiles_once_and_the_cache_is_bounded(model, compiled):
    session = Session(model(SCALE, w=W), cache_size=2, specialize=True)
    for batch in (1, 2, 1, 0, 1):
        x = np.ones((batch, 3), "float32")
        assert np.array_equal(session.run(None, {"x": x})[0], x * W)
    gc.collect()
    assert [each() is not None for each in compiled] == [True, False, True]


def test_the_cache_is_bounded_by_memory_too(model, compiled, device, monkeypatch):
    monkeypatch.setattr(device, "memory", 4 * 4000)
    session = Session(model(SCALE, w=W), specialize=True)
    for batch in (100, 200, 201):
        session.run(None, {"x": np.ones((batch, 3), "float32")})
    gc.collect()
    assert [each() is not None for each in compiled] == [False, False, True]


def test_sequences_and_optionals(model):
    text = "g (seq(float) items, optional(float[3]) extra) => (longer, extra) { longer = SequenceInsert (items, w) }"
    session = Session(model(text, w=W))
    longer, extra = session.run(None, {"items": [W[:1], W[:2]]})
    assert ([item.tolist() for item in longer], extra) == ([[1], [1, 2], [1, 2, 3]], None)
    assert session.run(["extra"], {"items": []}) == [None]
    assert np.array_equal(session.run(["extra"], {"items": [], "extra": W})[0], W)


def test_a_shape_that_is_an_input_is_specialised_on(model, compiled):
    session = Session(model("g (float[6] x, int64[2] shape) => (y) { y = Reshape (x, shape) }"))
    shape = np.array([2, 3])
    for wanted in ([2, 3], [3, 2], [2, 3]):
        shape[:] = wanted
        assert session.run(None, {"x": np.zeros(6, "float32"), "shape": shape})[0].shape == tuple(wanted)
    assert len(compiled) == 2


def test_shapes_and_branches_that_are_computed(model, agrees, compiled):
    proto = model(
        """g (float[4] x) => (y, places, same) {
            total = ReduceSum <keepdims = 0> (x)
            positive = Greater (total, zero)
            y = If (positive) <
                then_branch = a () => (float[?] r) { r = Concat <axis = 0> (x, x) },
                else_branch = b () => (float[?] r) { r = Neg (x) }>
            rectified = Relu (y)
            places = NonZero (rectified)
            again = Relu (y)
            same = NonZero (again)
        }""",
        zero=np.array(0, "float32"),
    )
    values = [[1, 2, -1, 0], [-3, 1, 0, 0], [0, 5, 6, -1], [0, 0, 0, 0]]
    agrees(proto, *({"x": np.array(x, "float32")} for x in values))
    assert len(compiled) == 4  # the branches differ in shape, so each has its condition and its results


def test_a_loop_that_ends_on_a_condition(model, agrees):
    proto = model(
        """g (float x) => (last, all) {
            last, all = Loop (many, yes, x) <body = b (int64 i, bool c, float v) => (bool going, float w, float z) {
                w = Add (v, v)
                z = Identity (w)
                going = Less (w, limit)
            }>
        }""",
        many=np.array(2**62),
        yes=np.array(True),
        limit=np.array(10, "float32"),
    )
    agrees(proto, {"x": np.array(3, "float32")}, {"x": np.array(20, "float32")})


def test_random_ops_are_new_at_each_run_and_agree_within_one(model):
    proto = model(
        """g () => (u, kept) {
            u = RandomUniform <shape = [400]> ()
            high = Greater (u, half)
            kept = Compress (u, high)
        }""",
        half=np.array(0.5, "float32"),
    )
    session = Session(proto)
    runs = [session.run(None, {}) for _ in range(2)]
    for u, kept in runs:
        assert np.array_equal(kept, u[u > 0.5]) and 150 < len(kept) < 250
    assert not np.array_equal(runs[0][0], runs[1][0])
    assert np.array_equal(Session(proto).run(None, {})[0], runs[0][0])


def test_dropout_and_draws_have_the_right_distribution(model):
    proto = model(
        """g (float[4000] x) => (y, mask, coins, draws) {
            y, mask = Dropout (x, ratio, yes)
            coins = Bernoulli (x)
            draws = Multinomial <sample_size = 4000> (logits)
        }""",
        ratio=np.array(0.75, "float32"),
        yes=np.array(True),
        logits=np.log([[0.2, 0.8]], dtype="float32"),
    )
    y, mask, coins, draws = Session(proto).run(None, {"x": np.full(4000, 0.125, "float32")})
    np.testing.assert_allclose(y, mask * 0.5, rtol=1e-6)
    np.testing.assert_allclose([mask.mean(), coins.mean(), draws.mean()], [0.25, 0.125, 0.8], atol=0.03)


def test_a_weight_that_is_listed_as_an_input_can_be_overridden(model):
    session = Session(model("g (float[3] x, float[3] w) => (y) { y = Mul (x, w) }", w=W))
    assert [info.name for info in session.get_inputs()] == ["x"]
    assert np.array_equal(session.run(None, {"x": W})[0], W * W)
    assert np.array_equal(session.run(None, {"x": W, "w": -W})[0], -W * W)


def test_functions_unsorted_nodes_and_half_precision(model, agrees, normal):
    proto = model(
        """g (float[2, 8] x) => (y) {
            y = Cast <to = 1> (leaky)
            leaky = local.Layer <slope = 0.5> (half, w)
            half = Cast <to = 10> (x)
        }
        <domain: "local", opset_import: ["": 21]>
        Layer <slope> (a, b) => (c) { p = MatMul (a, b) c = LeakyRelu <alpha: float = @slope> (p) }""",
        w=normal(8, 4).astype("float16"),
    )
    agrees(proto, {"x": normal(2, 8)}, tolerance=2e-3)


def test_any_name_works():
    names = ['my "input" */ \\\n', "出力 {left} {{x}}", "#error\\"]
    info = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [names[1]]) for name in names[:2]]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Neg", names[:1], names[1:2], names[2])], "g", info[:1], info[1:]
    )
    assert np.array_equal(Session(onnx.helper.make_model(graph)).run(names[1:2], {names[0]: W})[0], -W)


def test_threads_share_a_session(model):
    session = Session(model(SCALE, w=W))
    inputs = [np.full((1 + number % 2, 3), number, "float32") for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: session.run(None, {"x": x})[0], inputs)
    assert all(np.array_equal(y, x * W) for x, y in zip(inputs, results))


def test_the_backend_interface(model):
    assert np.array_equal(backend.run_node(onnx.helper.make_node("Add", ["a", "b"], ["c"]), [W, W])["c"], W + W)
    assert np.array_equal(backend.run_model(model(SCALE, w=W), W[None])[0], [W * W])
    assert backend.is_compatible(model(SCALE, w=W))
    assert not backend.is_compatible(model("g (float[3] x) => (y) { y = local.Unknown (x) }"))


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"X": W[None]}, 'no input "X".*Did you mean "x"'),
        (None, {}, 'lack the input "x"'),
        (None, {"x": W}, "1 axes, not 2"),
        (None, {"x": np.ones((1, 4), "float32")}, "axis 1 must have length 3"),
        (None, {"x": np.ones((1, 3))}, "takes float32, but got float64"),
        (None, {"x": "text"}, "array of real numbers"),
        (None, [W], "dict of arrays"),
        (["z"], {"x": W[None]}, 'no output "z"'),
        ("y", {"x": W[None]}, "list of output names"),
    ],
)
def test_wrong_feeds(model, names, feeds, message):
    with pytest.raises(af.Error, match=message):
        Session(model(SCALE, w=W)).run(names, feeds)


def test_an_index_out_of_range_names_its_node_and_the_session_goes_on(model):
    session = Session(model("g (int64[2] i) => (y) { [lookup] y = Gather (w, i) }", w=W))
    for index in (3, -4):
        with pytest.raises(af.Error, match=r'out of range.*node "lookup"'):
            session.run(None, {"i": np.array([0, index])})
    assert session.run(None, {"i": np.array([-3, 2])})[0].tolist() == [1, 3]


def test_shapes_that_do_not_fit_name_their_node(model):
    session = Session(model("g (float[?] x) => (y) { [join] y = Add (x, w) }", w=W))
    with pytest.raises(af.AxisError, match=r'node "join" \(Add\): cannot broadcast'):
        session.run(None, {"x": np.ones(2, "float32")})
