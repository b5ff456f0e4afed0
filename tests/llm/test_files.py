"""A file that axfuse cannot run gets one line that names the cause."""

import json
import shutil
import struct

import gguf
import pytest

import axfuse as af
from axfuse import llm
from axfuse.tools.cli import main


def refusal(source, **options):
    with pytest.raises(af.Error) as caught:
        llm.load(source, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny().folder, tmp_path / "model")


@pytest.fixture
def file(tiny, tmp_path):
    return tiny().as_gguf(tmp_path / "model.gguf")


def test_files_that_are_cut_off(folder, file):
    for path, source in ((file, file), (folder / "model.safetensors", folder)):
        whole = path.read_bytes()
        for length in (6, 20, 300, 2000, len(whole) // 2, len(whole) - 1):
            path.write_bytes(whole[:length])
            assert "cut off" in refusal(source)
        path.write_bytes(b"")
        assert "empty" in refusal(source)
    (folder / "config.json").write_text('{"model_type": "lla')
    assert "config.json is cut off" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised in a format"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"rope_scaling": {"type": "dynamic"}}, '"dynamic"'),
        ({"rope_scaling": {"type": "linear"}}, "lacks the setting 'factor'"),
        ({"rope_scaling": {"rope_theta": float("nan")}}, "must be finite and above 0"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "must be finite and above 0"),
        ({"rms_norm_eps": -1}, "finite and not negative"),
        ({"num_hidden_layers": 10**9}, '"num_hidden_layers" must be'),
        ({"num_hidden_layers": 3}, "lacks the tensor blk.2"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"hidden_size": 32}, "has the shape"),
        ({"tie_word_embeddings": False}, "no lm_head"),
    ],
)
def test_settings(folder, changes, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert message in refusal(folder)


def test_gguf_headers(file):
    whole = file.read_bytes()
    kind = whole.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16

    def patched(start, data):
        file.write_bytes(whole[:start] + data + whole[start + len(data) :])
        return refusal(file)

    assert "not a GGUF file" in patched(0, b"<html>")
    assert "version 1" in patched(4, struct.pack("<I", 1))
    assert "damaged" in patched(8, struct.pack("<Q", 2**60))
    assert "architecture 'mamba'" in patched(whole.index(b"llama"), b"mamba")
    assert "as iq4_nl" in patched(kind, struct.pack("<I", gguf.GGMLQuantizationType.IQ4_NL))
    assert "9999" in patched(kind, struct.pack("<I", 9999))


def test_what_is_missing(folder, tmp_path, capsys):
    assert "unknown format" in refusal(folder, weights="q3")
    assert "no config.json" in refusal(tmp_path)
    (folder / "model.safetensors").unlink()
    assert "model.safetensors is missing" in refusal(folder)
    assert main(["chat", "absent.gguf", "--prompt", "Hello"]) == 1
    assert capsys.readouterr().err == "axfuse: there is no file or folder absent.gguf.\n"


def test_a_shard_lies_in_the_folder(folder):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    assert "outside its folder" in refusal(folder)
