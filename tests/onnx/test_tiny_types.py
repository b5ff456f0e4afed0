"""Floats of 8 bits or fewer, and integers of 4 and 2 bits, against ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import axfuse as af
from axfuse.onnx import Session, load
from axfuse.onnx.element_types import CODES, TINY_BITS
from axfuse.tools.cli import main

FLOATS = [dtype for dtype in TINY_BITS if "float" in dtype.name and "e8m0" not in dtype.name]


def made(nodes, inputs=(), weights=()):
    """A model with one output for each node. `inputs` has arrays by name."""
    declared = [onnx.helper.make_tensor_value_info(name, CODES[x.dtype], x.shape) for name, x in dict(inputs).items()]
    outputs = [onnx.helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    graph = onnx.helper.make_graph(nodes, "g", declared, outputs, weights)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 26)])


def cast(name, dtype, op="Cast", **options):
    return onnx.helper.make_node(op, [name], [f"{name} as {dtype}"], to=CODES[np.dtype(dtype)], **options)


def every_value(dtype):
    return np.arange(2 ** TINY_BITS[dtype], dtype="uint8").view(dtype)


@pytest.mark.parametrize("raw", [False, True])
def test_every_value_of_a_weight_is_read_exactly(raw):
    """An odd count leaves half a byte over."""
    arrays = {dtype.name: np.resize(every_value(dtype), (3, 87)) for dtype in TINY_BITS}
    weights = [onnx.helper.make_tensor(name, CODES[x.dtype], x.shape, x, raw) for name, x in arrays.items()]
    found = Session(made([cast(name, "float32") for name in arrays], weights=weights)).run(None, {})
    for values, weight in zip(found, weights):
        np.testing.assert_array_equal(values, onnx.numpy_helper.to_array(weight).astype("float32"), weight.name)


def test_floats_round_to_the_nearest_even_code():
    feeds = {}
    for dtype in FLOATS:
        exact = np.unique(every_value(dtype).astype("float32"))
        exact = exact[np.isfinite(exact)]
        ties = (exact[1:] + exact[:-1]) / 2
        feeds[dtype.name] = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    found = Session(made([cast(dtype.name, dtype) for dtype in FLOATS], feeds)).run(None, feeds)
    for codes, dtype in zip(found, FLOATS):
        assert codes.dtype == dtype
        np.testing.assert_array_equal(codes.view("uint8"), feeds[dtype.name].astype(dtype).view("uint8"), dtype.name)


def test_every_half_keeps_its_bits():
    halves = [np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)]
    bits = np.arange(2**16).astype("uint16")
    feeds = {"bits": bits} | {dtype.name: bits.view(dtype) for dtype in halves}
    nodes = [
        node for dtype in halves for node in (cast("bits", dtype, "BitCast"), cast(dtype.name, "uint16", "BitCast"))
    ]
    found = iter(Session(made(nodes, feeds)).run(None, feeds))
    for dtype in halves:
        is_number = ~np.isnan(bits.view(dtype).astype("float32"))
        for result in (next(found).view("uint16"), next(found)):
            np.testing.assert_array_equal(result[is_number], bits[is_number])
            assert np.isnan(result[~is_number].view(dtype).astype("float32")).all()


def test_a_later_session_and_a_binding_keep_the_type(tmp_path):
    feeds = {"x": every_value(np.dtype(ml_dtypes.int4)).reshape(2, 8)}
    onnx.save(made([onnx.helper.make_node("Transpose", ["x"], ["y"])], feeds), tmp_path / "model.onnx")
    for _ in range(2):
        session = Session(tmp_path / "model.onnx")
        for found in (session.run(None, feeds)[0], session.run_with_ort_values(None, feeds)[0].numpy()):
            assert found.dtype == ml_dtypes.int4 and found.tolist() == feeds["x"].T.tolist()


def test_what_a_tiny_type_cannot_do_is_named():
    feeds = {"x": every_value(np.dtype(ml_dtypes.uint4))}
    with pytest.raises(af.Error, match="does not take the type uint4"):
        Session(made([onnx.helper.make_node("Add", ["x", "x"], ["y"])], feeds)).run(None, feeds)
    with pytest.raises(af.Error, match=r"takes an array of ml_dtypes\.uint4"):
        Session(made([cast("x", "float32")], feeds)).run(None, {"x": np.zeros(16, "float32")})
    with pytest.raises(af.Error, match="Run the model with a Session"):
        load(made([cast("x", "float32")], feeds))
    short = onnx.TensorProto(name="w", data_type=onnx.TensorProto.INT4, dims=[7], raw_data=b"abc")
    with pytest.raises(af.Error, match='"w"'):
        Session(made([cast("w", "float32")], weights=[short]))


def test_constants_are_decoded_and_a_tiny_output_can_be_dumped(tmp_path):
    value = onnx.numpy_helper.from_array(np.array([-1.5], ml_dtypes.float8_e4m3fn))
    filled = onnx.helper.make_node("ConstantOfShape", ["shape"], ["many"], value=value)
    weights = [
        onnx.numpy_helper.from_array(x, name)
        for name, x in {"shape": np.array([3]), "one": np.int32(0x3F800000)}.items()
    ]
    onnx.save(
        made([filled, cast("many", "float32"), cast("one", "float32", "BitCast")], weights=weights),
        path := tmp_path / "model.onnx",
    )
    assert [x.tolist() for x in Session(path).run(None, {})] == [[-1.5] * 3, [-1.5] * 3, 1]
    assert main(["dump", str(path)]) == 0
