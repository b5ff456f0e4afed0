"""`f.save` and `af.load`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyopencl.array
import pytest
import safetensors.numpy
from marks import slow
from saved_cases import assert_same_bits, cached, measured, normal, quantised, recurrent, training

import axfuse as af


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.axf"


def layer(length=4, **options):
    x = af.placeholder({"N": length, "C": 32}, name="x")
    return af.executor(af.relu(af.dot(x, af.variable(normal(16, 32), ("K", "C")), over="C")), x, **options)


@pytest.mark.parametrize("case", [slow(recurrent), cached, training, slow(measured), slow(quantised)])
def test_a_loaded_program_gives_the_same_bits(case, path, each_skeleton):
    f, calls = case(device=each_skeleton)
    f.save(path)
    loaded = af.load(path, each_skeleton)
    for arrays in calls:
        assert_same_bits(loaded(*arrays), f(*arrays))


def test_it_is_called_as_the_executor_was(path):
    f, calls = recurrent()
    f.save(path, lengths={"T": 5})
    with af.load(path) as loaded:
        found = loaded(scale=5, ids=[0, 1, 2, 3, 4])
        assert list(found) == ["states", "rest"] and len(found["rest"]) == 2
        assert_same_bits(found, f(*calls[0]))
        assert loaded(*calls[3])["states"].shape == (3000, 8) and loaded.compilations == 1
        with pytest.raises(af.Error, match='index 11 is out of range on "V"'):
            loaded([11, 0], 1)
        with pytest.raises(af.AxisError, match='input "ids" has the shape'):
            loaded([[1]], 1)


def test_training_goes_on_from_a_file_and_a_failed_call_changes_nothing(path):
    f, (arrays, *_) = training()
    f(*arrays)
    f.save(path)
    loaded = af.load(path)
    assert_same_bits(loaded(*arrays), f(*arrays))
    before = loaded.variables["table"].numpy()
    with pytest.raises(af.Error, match="out of range"):
        loaded(arrays[0], arrays[1] + 1)
    assert_same_bits(loaded.variables["table"].numpy(), before)
    loaded.save(path)
    assert_same_bits(af.load(path)(*arrays), f(*arrays))


def test_enqueue(path):
    (f := layer()).save(path)
    loaded = af.load(path.read_bytes())
    assert_same_bits(
        loaded.enqueue(pyopencl.array.to_device(loaded.device.queue, normal(4, 32))).get(), f(normal(4, 32))
    )


def test_the_weights_are_packed_safetensors(path):
    layer().save(path, binaries=False)
    (packed,) = safetensors.numpy.load_file(path).values()
    assert sorted(packed.ravel()) == sorted(normal(16, 32).ravel())
    assert not af.load(path)._bundle.programs[0].setup


def test_loading_imports_no_compiler_and_builds_nothing(path, cache_folder):
    f, (arrays, *_) = training()
    f.save(path)
    script = f"""
import sys, numpy, axfuse as af
from axfuse.runtime.build import builder
builder.build = None
print(af.load({str(path)!r})({arrays[0].tolist()}, {arrays[1].tolist()}))
print([x for x in sys.modules if x.startswith(("onnx", "jinja2", "axfuse.passes.pipeline", "axfuse.graph.tensor"))])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == [str(f(*arrays)), "[]"], done.stderr


def test_lengths_that_were_not_saved_are_refused(path):
    layer(None).save(path, lengths={"N": 1})
    with pytest.raises(af.AxisError, match=r"no program for inputs of the shapes \(3, 32\).*take \(1, 32\)"):
        af.load(path)(normal(3, 32))
    with pytest.raises(af.Error, match='no open length is named "M"'):
        layer(None).save(path, lengths={"M": 1})


def test_a_device_that_lacks_something_is_refused(path, device):
    if not device.target.fp64:
        pytest.skip("the device has no float64")
    x = af.placeholder({"N": 4}, "float64")
    af.executor(x * 2, x).save(path)
    for limits, reason in (({"fp64": False}, "needs float64"), ({"gpu": not device.target.gpu}, "written for a")):
        with pytest.raises(af.DeviceError, match=f"was compiled for .* cannot run on .*{reason}"):
            af.load(path, device.imitating(**limits))


def test_quantised_weights_stay_small_and_need_their_instructions(path, device):
    f, calls = quantised()
    f.save(path, lengths={"N": 9}, binaries=False)
    assert sum(x.nbytes for name, x in safetensors.numpy.load_file(path).items() if "leaf" in name) < 32 * 64
    assert_same_bits(af.load(path)(*calls[1]), f(*calls[1]))
    if device.target.integer_dots:
        with pytest.raises(af.DeviceError, match="needs the dot products of avx"):
            af.load(path, device.imitating(integer_dots=""))


def test_the_kept_file_of_version_one_still_runs(device):
    if device.target.gpu:
        pytest.skip("its kernels are for a CPU")
    loaded, (f, calls) = af.load(Path(__file__).with_name("data") / "version1.axf", device), recurrent()
    for arrays in calls[:3]:
        found, wanted = loaded(*arrays), f(*arrays)
        np.testing.assert_allclose(found["states"], wanted["states"], atol=1e-5)
        assert found["rest"][1] == wanted["rest"][1]
