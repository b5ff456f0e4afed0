"""A file that is not whole gets one clear line."""

import io
import json
import random

import pytest
from saved_cases import recurrent

import axfuse as af
from axfuse._saved import tensor_file


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    recurrent()[0].save(path := tmp_path_factory.mktemp("saved") / "net.axf", lengths={"T": 5}, binaries=False)
    return path.read_bytes()


def refusal(data):
    with pytest.raises(af.Error) as caught:
        af.load(data)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def rewritten(data, change):
    """With other metadata, and a checksum that fits."""
    metadata, entries = tensor_file.read_metadata(data)
    tensors = tensor_file.read_tensors(data, metadata, entries).tensors
    del metadata["axfuse.checksum"]
    kept = {name: array for name, array in tensors.items() if not name.startswith("padding")}
    tensor_file.write_tensors(file := io.BytesIO(), metadata | change(metadata), kept)
    return file.getvalue()


def test_a_cut_off_or_lengthened_file(whole):
    for length in [0, 7, 60, *range(100, len(whole), len(whole) // 50), len(whole) - 1]:
        assert "damaged" in refusal(whole[:length])
    assert "1 bytes follow" in refusal(whole + b"\0")


def test_any_changed_bit(whole):
    rng = random.Random(0)
    for position in [*range(0, 100, 3), *rng.sample(range(len(whole)), 150), len(whole) - 1]:
        data = bytearray(whole)
        data[position] ^= 1 << rng.randrange(8)
        assert "damaged" in refusal(bytes(data)), position


def test_a_newer_version(whole):
    assert "Install a newer axfuse" in refusal(rewritten(whole, lambda _: {"axfuse.program_version": "2"}))


def test_something_else(tmp_path):
    assert "is not a saved program" in refusal(b"\x08\x07 an ONNX model")
    assert "cannot read" in refusal(tmp_path / "missing.axf")
    assert "cannot read" in refusal(tmp_path)


def test_every_number_of_a_buffer_a_slot_or_a_kernel_is_checked(whole):
    def with_program(change):
        def changed(metadata):
            manifest = json.loads(metadata["axfuse.program"])
            change(manifest["programs"][0]["="])
            return {"axfuse.program": json.dumps(manifest)}

        return rewritten(whole, changed)

    def buffers(role, field, value):
        return lambda program: [x["="].__setitem__(field, value) for x in program[0] if x["="][0] == role]

    assert af.load(with_program(lambda program: None))
    for change, words in (
        (buffers("constant", 3, 2**40), "size does not fit"),
        (buffers("constant", 7, 99), "number 99"),
        (buffers("temporary", 8, 2**40), "slot"),
        (buffers("result", 3, "s999"), "before it is known"),
        (buffers("input", 0, "what"), "not as it was declared"),
        (lambda program: program[10].pop(), "in a list of"),
        (lambda program: program.pop(), "malformed"),
    ):
        assert words in refusal(with_program(change))
