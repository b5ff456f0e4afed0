"""Ops against ONNX Runtime, with the attributes, opsets and sizes that the node tests leave out."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

import axfuse as af
import axfuse.onnx
from axfuse.graph.walk import in_order
from axfuse.tools.onnx_input import onnx_graph


@pytest.fixture
def compare(model, agrees):
    """Each line is a node whose outputs are compared. Arrays in `constants` become initializers."""

    def check(lines, feeds, opset=21, tolerance=1e-5, **constants):
        kinds = {"float32": "float", "float64": "double"}
        inputs = ", ".join(
            f"{kinds.get(array.dtype.name, array.dtype.name)}{list(array.shape) or ''} {name}"
            for name, array in feeds.items()
        )
        nodes = [line if " = " in line.split("<")[0] else f"y{number} = {line}" for number, line in enumerate(lines)]
        outputs = ", ".join(node.split(" = ")[0] for node in nodes)
        weights = {name: np.asarray(value) for name, value in constants.items()}
        agrees(
            model(f"g ({inputs}) => ({outputs}) {{ {' '.join(nodes)} }}", opset, **weights), feeds, tolerance=tolerance
        )

    return check


def floats(*values):
    return np.array(values, "float32")


def test_convolutions(compare, normal):
    compare(
        [
            "Conv <group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 3]> (x, w, b)",
            'Conv <group = 2, strides = [2, 3], auto_pad = "SAME_LOWER"> (x, w)',
            "Conv <group = 4, pads = [1, 1, 1, 1]> (x, depthwise)",
            "ConvTranspose <group = 2, strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 2]> (x, t, b)",
            'ConvTranspose <group = 2, strides = [2, 2], auto_pad = "SAME_LOWER"> (x, t)',
            "ConvTranspose <strides = [2, 2], dilations = [2, 1], output_shape = [14, 15]> (x, t)",
        ],
        {"x": normal(2, 4, 7, 8)},
        w=normal(6, 2, 3, 2),
        b=normal(6),
        depthwise=normal(4, 1, 3, 3),
        t=normal(4, 3, 3, 2),
    )


@pytest.mark.slow
@pytest.mark.parametrize("open_lengths", ["2, 12, 5, 4", "N, 12, H, W"])
@pytest.mark.parametrize("groups", [1, 3, 12, 5])
def test_an_instance_norm_of_a_reshaped_image(model, agrees, normal, open_lengths, groups):
    """This is how PyTorch writes a group norm. Five groups cut across the channels."""
    nodes = "r = Reshape (x, grouped) n = InstanceNormalization (r, s, b) shape = Shape (x) y = Reshape (n, shape)"
    weights = {"grouped": np.array([0, groups, -1]), "s": normal(groups), "b": normal(groups)}
    source = model(f"g (float[{open_lengths}] x) => (n, y) {{ {nodes} }}", **weights)
    feeds = {"x": normal(2, 12, 5, 4)}
    wanted = agrees(source, feeds).run(["y"], feeds)[0]
    imported = axfuse.onnx.load(source)
    x, y = imported.inputs["x"], imported.outputs["y"]
    gradients = af.grad(af.sum(af.sin(y), y.axes.names), [x, imported.values["r"]])
    found, to_image, to_groups = af.executor([y, *gradients], x)(feeds["x"])
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert to_image.any() and np.array_equal(to_image.ravel(), to_groups.ravel())


def test_pooling(compare, normal):
    compare(
        [
            "v, i = MaxPool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1], ceil_mode = 1> (x)",
            "u, j = MaxPool <kernel_shape = [2, 2], storage_order = 1> (x)",
            "AveragePool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (x)",
            'AveragePool <kernel_shape = [2, 3], auto_pad = "SAME_LOWER"> (x)',
            "LpPool <kernel_shape = [2, 2], p = 3> (x)",
        ],
        {"x": normal(2, 3, 7, 8)},
    )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(compare, normal, mode):
    transformations = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    lines = [
        f'Resize <mode = "{mode}", coordinate_transformation_mode = "{transformation}"> (x, , {target})'
        for transformation, target in itertools.product(transformations, ["scales", ", sizes"])
    ]
    compare(lines, {"x": normal(1, 2, 7, 10)}, tolerance=1e-4, scales=floats(1, 1, 2, 0.7), sizes=[1, 2, 4, 23])


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_old_opsets(compare, normal, opset):
    lines = [
        "Softmax <axis = 1> (x)",
        "Clip <min = -0.5> (x)",
        "Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 1.5> (x)",
        'Pad <pads = [0, 0, 1, 2, 0, 0, 2, 1], mode = "reflect"> (x)',
        "a, b = Split <axis = 1, split = [1, 2]> (x)",
        "Squeeze <axes = [1]> (a)",
        "Unsqueeze <axes = [0, 5]> (x)",
        "ReduceSum <axes = [1, 3], keepdims = 0> (x)",
        "BatchNormalization (x, c, c, c, c)",
        "Dropout <ratio = 0.5> (x)",
    ]
    resize = {
        7: "Upsample <{}, scales = [1.0, 1.0, 2.0, 1.5]> (x)",
        9: "Upsample <{}> (x, s)",
        10: "Resize <{}> (x, s)",
    }
    lines += [resize[opset].format(f'mode = "{mode}"') for mode in ("nearest", "linear")]
    if opset < 10:
        lines += ["Slice <starts = [1, -3], ends = [100, -1], axes = [1, 3]> (x)", "v, i = TopK <k = 2> (x)"]
    compare(lines, {"x": normal(2, 3, 4, 6)}, opset, c=floats(1, 2, 3), s=floats(1, 1, 2, 1.5))


def test_matrix_products_broadcast(compare, normal):
    feeds = {"a": normal(2, 1, 3, 4), "b": normal(5, 4, 2), "v": normal(4), "m": normal(1, 1, 4, 3)}
    pairs = ["a, b", "a, v", "v, b", "v, v", "a, m", "m, a"]
    equations = ['Einsum <equation = "...ij,...jk,j->...ki"> (a, m, v)', 'Einsum <equation = "abij,kjl"> (a, b)']
    compare([f"MatMul ({pair})" for pair in pairs] + equations, feeds)


def test_determinants(compare, normal):
    x = normal(3, 5, 5)
    x[0, 0, 0], x[1, :, 2] = 0, 0
    compare(["Det (x)"], {"x": x})


def test_reshapes_of_transposes(compare):
    shapes = [[4, 6, 5], [5, 1, 24], [0, -1], [1, 2, 2, 1, 30], [120], [3, 2, 10, 2]]
    lines = ["t = Transpose <perm = [2, 0, 3, 1]> (x)", *(f"Reshape (t, s{number})" for number in range(len(shapes)))]
    compare(lines, {"x": np.arange(120).reshape(2, 3, 4, 5)}, **{f"s{n}": shape for n, shape in enumerate(shapes)})


def test_slices_at_the_edges(compare):
    cases = list(itertools.product([-100, -2, 3, 100], [-(2**63), -1, 2, 2**40], [2, -1]))
    constants = {f"{part}{n}": [value] for n, case in enumerate(cases) for part, value in zip("abc", case)}
    compare([f"Slice (x, a{n}, b{n}, , c{n})" for n in range(len(cases))], {"x": np.arange(5)}, **constants)


def test_gathering_and_scattering(compare, normal):
    feeds = {"x": normal(3, 4, 5), "i": np.array([[[-1, 0], [2, 2]], [[1, -4], [0, 3]]]), "u": normal(2, 2, 2)}
    feeds |= {"tuples": np.array([[[0, -1], [2, 1]], [[0, 3], [-3, 3]]]), "rows": normal(2, 2, 5)}
    lines = [
        "Gather <axis = 1> (x, i)",
        "Gather <axis = 2> (x, descending)",
        "GatherElements <axis = 2> (x, i)",
        "GatherND (x, tuples)",
        *(f'ScatterElements <axis = 2, reduction = "{how}"> (x, i, u)' for how in ("add", "mul", "max")),
        *(f'ScatterND <reduction = "{how}"> (x, tuples, rows)' for how in ("add", "min")),
    ]
    compare(lines, feeds, descending=[-1, 2, 0])


def test_top_k_of_a_long_axis_with_ties(compare):
    x = np.random.default_rng(0).integers(200, size=(3, 3001)).astype("float32")
    compare(["a, i = TopK (x, k)", "b, j = TopK <largest = 0> (x, k)"], {"x": x}, k=[20])


def test_non_max_suppression(compare, normal):
    corners = normal(2, 30, 2)
    feeds = {"boxes": np.concatenate([corners, corners + 1.5], axis=2), "scores": normal(2, 3, 30)}
    constants = {"most": [2**62], "overlap": floats(0.3), "least": floats(0.6)}
    compare(["NonMaxSuppression (boxes, scores, most, overlap, least)"], feeds, **constants)


@pytest.mark.parametrize(
    ("op", "gates", "options"),
    [
        ("RNN", 1, 'activations = ["Relu", "Tanh"]'),
        ("GRU", 3, "linear_before_reset = 1"),
        (
            "GRU",
            3,
            'activations = ["HardSigmoid", "Tanh", "Sigmoid", "Softsign"], activation_alpha = [0.3]',
        ),
        ("LSTM", 4, "clip = 1.5"),
    ],
)
def test_recurrent_layers_with_lengths(compare, normal, op, gates, options):
    feeds = {"x": normal(4, 3, 2), "n": np.array([4, 1, 3], "int32"), "h": normal(2, 3, 5)}
    weights = {"w": normal(2, 5 * gates, 2), "r": normal(2, 5 * gates, 5) / 2, "b": normal(2, 10 * gates)}
    outputs, inputs = ("y, last, cell", ", h, p") if op == "LSTM" else ("y, last", "")
    line = f'{outputs} = {op} <hidden_size = 5, direction = "bidirectional", {options}> (x, w, r, b, n, h{inputs})'
    compare([line], feeds, **weights, p=normal(2, 15))


def test_sampling(compare, normal):
    boxes = floats([0, 0, 5, 4], [-2, 1, 3, 9], [2, 2, 2.2, 2.1])
    feeds = {"x": normal(2, 3, 6, 7), "grid": normal(2, 3, 4, 2), "boxes": boxes, "images": np.array([1, 0, 1])}
    lines = [
        *(f'GridSample <padding_mode = "{padding}"> (x, grid)' for padding in ("zeros", "border", "reflection")),
        'GridSample <mode = "cubic", padding_mode = "reflection", align_corners = 1> (x, grid)',
        "RoiAlign <output_height = 2, output_width = 3> (x, boxes, images)",
        'RoiAlign <mode = "avg", sampling_ratio = 2, spatial_scale = 0.5> (x, boxes, images)',
    ]
    compare(lines, feeds, tolerance=1e-4)


def test_integer_arithmetic_is_exact(compare):
    feeds = {"a": np.array([-7, 7, 2**53 + 1, -1, 3]), "b": np.array([2, -2, 1, 5, 30])}
    compare(["Div (a, b)", "Mod (a, b)", "Mul (a, b)", "Pow (b, three)"], feeds, three=3)


def test_quantised_layers(compare, normal):
    rng = np.random.default_rng(0)
    lines = [
        "q, scale, zero = DynamicQuantizeLinear (x)",
        "MatMulInteger (q, w, zero, w_zero)",
        "DequantizeLinear <axis = 1> (w, w_scale, w_zero)",
        "ConvInteger <pads = [1, 1, 1, 1]> (q, filter, zero)",
    ]
    weights = {"w": rng.integers(-60, 60, (5, 3), "int8"), "filter": rng.integers(0, 255, (3, 2, 3, 3), "uint8")}
    compare(lines, {"x": normal(1, 2, 4, 5)}, **weights, w_zero=np.array([1, -2, 0], "int8"), w_scale=floats(1, 2, 3))


@pytest.mark.parametrize("scale, zero, same", [(0.03, 7, True), (0.0411, 7, False), (0.03, 8, False)])
def test_bytes_that_are_quantised_again_in_their_own_steps_stay(scale, zero, same, model, agrees):
    proto = model(
        """g (uint8[16, 16] x) => (y) {
            floats = DequantizeLinear (x, scale, zero)
            turned = Transpose (floats)
            y = QuantizeLinear (turned, new_scale, new_zero)
        }""",
        scale=np.array(0.03, "float32"),
        zero=np.array(7, "uint8"),
        new_scale=np.array(scale, "float32"),
        new_zero=np.array(zero, "uint8"),
    )
    agrees(proto, {"x": np.arange(256, dtype="uint8").reshape(16, 16)})
    loaded = af.onnx.load(proto)
    assert all(node.dtype == "uint8" for node in in_order(list(loaded.outputs.values()))) == same


def test_fused_ops_of_onnx_runtime(model, agrees, normal):
    proto = model(
        """g (float[2, 3, 4] x) => (a, b, c, d, e, total) {
            a = com.microsoft.BiasGelu (x, v)
            b = com.microsoft.FastGelu (x)
            c = com.microsoft.QuickGelu (x)
            d = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (x, x)
            e, "", "", total = com.microsoft.SkipLayerNormalization <epsilon = 1e-5> (x, a, v, v, v)
        }""",
        v=normal(4),
    )
    proto.opset_import.add(domain="com.microsoft", version=1)
    agrees(proto, {"x": normal(2, 3, 4)})


def test_spelt_activations_become_one_op(normal):
    lines = ["s = Sigmoid (x)", "silu = Mul (s, x)", "d = Div (x, root)", "e = Erf (d)", "g = Add (one, e)"]
    lines += [
        "p = Mul (x, g)",
        "gelu = Mul (p, half)",
        "h = Mul (half, x)",
        "again = Mul (h, g)",
        "other = Mul (p, root)",
    ]
    numbers = ", ".join(f"float {name} = {{{x}}}" for name, x in {"root": 2**0.5, "one": 1.0, "half": 0.5}.items())
    outputs = ", ".join(f"float[50] {name}" for name in ("silu", "gelu", "again", "other"))
    text = f"""<ir_version: 8, opset_import: ["": 17]> g (float[50] x) => ({outputs})
        <{numbers}> {{ {" ".join(lines)} }}"""
    file, x = onnx.parser.parse_model(text).SerializeToString(), normal(50) * 3
    assert [y.op.label for y in onnx_graph(file)[0]] == ["silu", "gelu", "gelu", "multiply"]
    found, wanted = (kind(file).run(None, {"x": x}) for kind in (axfuse.onnx.Session, onnxruntime.InferenceSession))
    np.testing.assert_allclose(found, wanted, atol=3e-6)
