import io
import warnings

import numpy as np
import pytest
import torch

import axfuse as af
from axfuse.onnx import Session, load

NET = """g (float[batch, 2, 6, 6] x) => (float[batch, 3] logits) {
    c = Conv <pads = [1, 1, 1, 1]> (x, filter)
    n = BatchNormalization (c, scale, shift, mean, variance)
    r = Relu (n)
    p = GlobalAveragePool (r)
    features = Flatten (p)
    logits = Gemm <transB = 1> (features, head)
}"""


@pytest.fixture
def net(model, normal):
    vectors = {name: np.abs(normal(4)) for name in ("scale", "shift", "mean", "variance")}
    return model(NET, filter=normal(4, 2, 3, 3), head=normal(3, 4), **vectors)


def test_axes_have_names_and_open_lengths_stay_open(net):
    imported = load(net, trainable=True)
    assert repr(imported.inputs["x"].axes) == "(batch=None, C=2, H=6, W=6)"
    assert repr(imported.values["features"].axes) == "(batch=None, C=4)"
    assert repr(imported.outputs["logits"].axes) == "(batch=None, K=3)"
    names = {name: "".join(weight.axes.names) for name, weight in imported.weights.items()}
    assert names == {"filter": "KCRS", "head": "KC", "scale": "C", "shift": "C"}
    assert load(net, shapes={"x": (5, None, 6, 6)}).outputs["logits"].shape == (5, 3)
    assert list(load(net, trainable=["head"]).weights) == ["head"]
    assert not load(net).weights


def test_training_then_saving(net, normal, agrees, tmp_path):
    imported = load(net.SerializeToString(), trainable=True)
    x, logits, labels = imported.inputs["x"], imported.outputs["logits"], af.placeholder({"batch": None}, "int32")
    loss = af.mean(af.cross_entropy(logits, labels, "K"), "batch")
    weights = list(imported.weights.values())
    step = af.executor(loss, x, labels, updates={w: w - 0.02 * g for w, g in zip(weights, af.grad(loss, weights))})
    images = normal(6, 2, 6, 6)
    losses = [step(images, np.arange(6) % 3) for _ in range(30)]
    assert losses[-1] < 0.7 * losses[0]
    imported.save(tmp_path / "tuned.onnx")
    session = agrees(str(tmp_path / "tuned.onnx"), {"x": images})
    np.testing.assert_allclose(session.run(None, {"x": images})[0], af.reference(logits, x)(images), atol=1e-4)
    with pytest.raises(af.Error, match="cannot write"):
        imported.save(tmp_path / "missing" / "tuned.onnx")


def test_tensors_of_ones_own_as_inputs(model):
    proto = model("g (float[6] x, int64[2] shape) => (y) { y = Reshape (x, shape) }")
    with pytest.raises(af.Error, match='depends on the values of placeholder "shape"'):
        load(proto)
    own = {"x": af.iota({"T": 6}, "T", "float32"), "shape": af.constant(np.array([3, 2]), "C")}
    assert af.reference(load(proto, inputs=own).outputs["y"])().tolist() == [[0, 1], [2, 3], [4, 5]]


def test_an_op_that_needs_an_open_length_asks_for_shapes(model):
    proto = model("g (float[n] x) => (b) { b = Squeeze (x) }")
    with pytest.raises(af.Error, match="shapes="):
        load(proto)
    assert load(proto, shapes={"x": [5]}).outputs["b"].shape == (5,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"y": (1,)}}, 'no input "y"'),
        ({"shapes": {"x": (1, 2)}}, "2 axes, not 4"),
        ({"trainable": ["haed"]}, 'Did you mean "head"'),
        ({"inputs": {"x": np.zeros(3)}}, "needs a tensor"),
    ],
)
def test_wrong_arguments(net, options, message):
    with pytest.raises(af.Error, match=message):
        load(net, **options)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(11, 8), torch.nn.Embedding(9, 8)
        self.mix, self.norm = torch.nn.Linear(8, 24), torch.nn.LayerNorm(8)

    def forward(self, tokens):
        batch, length = tokens.shape
        x = self.words(tokens) + self.places(torch.arange(length))
        q, k, v = self.mix(x).reshape(batch, length, 3, 2, -1).permute(2, 0, 3, 1, 4)
        attended = torch.softmax(q @ k.transpose(-1, -2) / 2, -1) @ v
        return torch.nn.functional.gelu(self.norm(x + attended.transpose(1, 2).reshape(batch, length, 8)))


@pytest.mark.slow
def test_gradients_through_an_export_with_open_lengths_match_pytorch():
    torch.manual_seed(0)
    network, file = Encoder(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["tokens"], "dynamic_axes": {"tokens": {0: "N", 1: "T"}}, "opset_version": 14}
        torch.onnx.export(network, (torch.zeros(2, 3).long(),), file, dynamo=False, **options)
    imported = load(file.getvalue(), trainable=["words.weight", "mix.bias"])
    (y,) = imported.outputs.values()
    gradients = af.executor(af.grad(af.sum(y * y, y.axes), list(imported.weights.values())), imported.inputs["tokens"])
    for shape in ((1, 4), (3, 7)):
        tokens = torch.randint(11, shape)
        wanted = torch.autograd.grad(network(tokens).square().sum(), [network.words.weight, network.mix.bias])
        for found, expected in zip(gradients(tokens.numpy()), wanted):
            np.testing.assert_allclose(found, expected, atol=1e-4)
    found = Session(file.getvalue()).run(None, {"tokens": tokens.numpy()})[0]
    np.testing.assert_allclose(found, network(tokens).detach(), atol=1e-5)


def test_an_import_needs_no_more_kernels_than_the_same_graph_by_hand(model, normal):
    text = """g (float[2, 16, 32] x) => (y) {
        mean = ReduceMean <axes = [-1]> (x)
        centred = Sub (x, mean)
        squares = Pow (centred, two)
        variance = ReduceMean <axes = [-1]> (squares)
        padded = Add (variance, eps)
        deviation = Sqrt (padded)
        normed = Div (centred, deviation)
        rows = Reshape (normed, flat)
        product = Gemm (rows, w, b)
        heads = Reshape (product, split)
        moved = Transpose <perm = [0, 2, 1, 3]> (heads)
        y = Relu (moved)
    }"""
    numbers = {"two": np.array(2, "float32"), "eps": np.array(1e-5, "float32")}
    w, b = normal(32, 64), normal(64)
    imported = load(model(text, 13, w=w, b=b, flat=np.array([-1, 32]), split=np.array([2, 16, 4, 16]), **numbers))
    x = af.placeholder({"N": 2, "T": 16, "C": 32})
    y = af.dot(af.normalize(x, "C"), af.constant(w, ("C", "K")), "C") + af.constant(b, "K")
    by_hand = af.executor(af.relu(af.split(y, "K", {"G": 4, "K": 16}).order(*"NGTK")), x)
    from_file = af.executor(imported.outputs["y"], imported.inputs["x"])
    assert len(from_file.plan.kernels) <= len(by_hand.plan.kernels)
    data = normal(2, 16, 32)
    np.testing.assert_allclose(from_file(data), by_hand(data), atol=1e-4)
