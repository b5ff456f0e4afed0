"""Model files: external data, damage, and small files that ask for too much."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import axfuse as af
from axfuse.onnx import Session

SCALE = "g (float[3] x) => (float[3] y) { y = Mul (x, w) }"
W = np.array([1, 2, 3], "float32")


@pytest.fixture
def external(model, tmp_path):
    """Writes a model in a folder of its own, whose weight is said to lie at `location`."""

    def write(location, folder="model"):
        proto, path = model(SCALE, w=W), tmp_path / folder / "model.onnx"
        onnx.external_data_helper.set_external_data(proto.graph.initializer[0], str(location), offset=4, length=12)
        proto.graph.initializer[0].ClearField("raw_data")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(proto.SerializeToString())
        return path

    return write


def test_external_data(external):
    path = external("weights.bin")
    with pytest.raises(af.Error, match=r'"weights.bin", which holds "w", is missing'):
        Session(path)
    (path.parent / "weights.bin").write_bytes(bytes(4) + W.tobytes()[:-1])
    with pytest.raises(af.Error, match="cut off"):
        Session(path)
    (path.parent / "weights.bin").write_bytes(bytes(4) + W.tobytes())
    assert np.array_equal(Session(path).run(None, {"x": W})[0], W * W)
    with pytest.raises(af.Error, match="give the model as a path"):
        Session(path.read_bytes())


def test_external_data_stays_in_the_folder(external, tmp_path):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(bytes(16))
    (external("link.bin").parent / "link.bin").symlink_to(outside)
    for location in ("../outside.bin", outside, "link.bin"):
        with pytest.raises(af.Error, match="outside the model's folder"):
            Session(external(location))


def test_external_data_in_a_hugging_face_cache(external, tmp_path):
    path, blob = external("weights.bin", "snapshots/abc/onnx"), tmp_path / "blobs" / "123"
    blob.parent.mkdir()
    blob.write_bytes(bytes(4) + W.tobytes())
    (path.parent / "weights.bin").symlink_to(blob)
    assert np.array_equal(Session(path).run(None, {"x": W})[0], W * W)


def test_a_file_cut_off_anywhere_is_refused(model):
    proto = model(SCALE, w=W)
    del proto.opset_import[1]
    data = proto.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(af.Error, match="cut off"):
            Session(data[:length])


def test_damaged_files_give_only_our_errors(model):
    text = """g (float[1, 1, 4] x) => (y) {
        c = Conv <pads = [1, 1]> (x, w)
        r = Reshape (c, shape)
        y = Softmax <axis = 0> (r)
    }"""
    data = model(text, w=W.reshape(1, 1, 3), shape=np.array([2, 2])).SerializeToString()
    rng, refused = np.random.default_rng(0), 0
    for _ in range(1000):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.integers(256)
        try:
            af.onnx.load(damaged)
        except af.Error:
            refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"\x89PNG\r\n\x1a\n" + bytes(40), "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("no such file.onnx", "cannot read no such file.onnx"),
        (".", "cannot read"),
        (3, "path, bytes or a ModelProto"),
    ],
)
def test_what_is_not_a_model(source, message):
    with pytest.raises(af.Error, match=message):
        Session(source)


def test_one_error_lists_everything_unsupported(model):
    proto = model(
        """g (float[3] x, bool c, string[1] s) => (y) {
            [first] a = local.Mystery (x)
            [second] b = Relu <novel = 1> (a)
            [third] e = Cast <to = 14> (b)
            y = If (c) <then_branch = t () => (r) { [inner] r = local.Mystery (e) },
                        else_branch = f () => (r) { r = Invented (e) }>
        }"""
    )
    with pytest.raises(af.Error) as caught:
        Session(proto)
    assert str(caught.value).splitlines()[1:] == [
        '  the type tensor(string): "s"',
        '  local.Mystery: node "first", node "inner"',
        '  Relu with the attribute "novel": node "second"',
        '  the type complex64: node "third"',
        '  Invented: the node that makes "r"',
    ]


@pytest.mark.parametrize(("opset", "message"), [(6, "Mul of opset 6"), (1000, "later onnx package")])
def test_opsets_out_of_range(model, opset, message):
    with pytest.raises(af.Error, match=message):
        Session(model(SCALE, opset, w=W))


def function(name, body):
    return f'<domain: "local", opset_import: ["": 21, "local": 1]> {name} (a) => (b) {{ {body} }}'


CALL = "g () => (y) { y = local.F0 (huge) }"
DOUBLING = [function(f"F{n}", f"c = local.F{n + 1} (a) b = local.F{n + 1} (c)") for n in range(30)]
LOOP = "b (int64 i, bool c, v) => (bool c, w) { w = Neg (v) }"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g () => (y) { y = ConstantOfShape (huge) }", "over 8,589,934,592 elements"),
        (f"g () => (y) {{ y = Loop (huge, , huge) <body = {LOOP}> }}", "the limit is 16,777,216"),
        (f"g () => (y) {{ y = Loop (, , huge) <body = {LOOP}> }}".replace("(, ,", '("", "",'), "never ends"),
        (CALL + function("F0", "b = local.F0 (a)"), "calls itself"),
        (CALL + "".join(DOUBLING) + function("F30", "b = Neg (a)"), "over 200,000 nodes"),
        ("g () => (y) { y = Neg (z) z = Neg (y) }", "depends on itself"),
        ("g () => (y) { y = Neg (nothing) }", 'reads "nothing"'),
        ("g () => (y) { y = Add (huge) }", "not valid"),
        ("g () => (y) { y = LayerNormalization <axis = 7> (huge, huge) }", "axis 7 is out of range"),
    ],
    ids=["constant", "trips", "endless", "recursion", "doubling", "cycle", "undefined", "inputs", "axis"],
)
def test_small_files_that_ask_for_the_impossible(model, text, message):
    with pytest.raises(af.Error, match=message):
        Session(model(text, huge=np.array([2**50]))).run(None, {})


def test_a_weight_that_declares_more_than_it_holds(model):
    proto = model(SCALE, w=W)
    proto.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(af.Error, match='the data of "w" does not fit'):
        Session(proto.SerializeToString())


def test_without_the_onnx_package_the_error_says_what_to_install():
    script = "import sys; sys.modules['onnx'] = None; import axfuse.onnx"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install "axfuse[onnx]"' in result.stderr.splitlines()[-1]
