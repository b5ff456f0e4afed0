"""The C project: it builds without a warning, is clean under the sanitisers, and gives the bits that Python does."""

import os
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from marks import slow
from saved_cases import (
    LAYER,
    RANDOM,
    RESHAPE,
    arrays_in,
    assert_same_bits,
    cached,
    measured,
    normal,
    quantised,
    recurrent,
    training,
    write_model,
)

import axfuse as af
from axfuse._saved.c_project import write_project
from axfuse._saved.executors import bundle_of
from axfuse.onnx import Session
from axfuse.tools.cli import main

pytestmark = pytest.mark.skipif(not (shutil.which("make") and shutil.which("cc")), reason="needs make and cc")

STRICT = "CFLAGS=-g -Wall -Wextra -pedantic -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Builds the project in the folder c. The objects that every project has are compiled once."""
    kept = tmp_path_factory.mktemp("objects")

    def build(*targets):
        for each in kept.iterdir():
            shutil.copy(each, "c")
        done = subprocess.run(["make", "-C", "c", STRICT, *targets], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        for each in set(Path("c").glob("*.o")) - {Path("c/model.o")}:
            shutil.copy(each, kept)

    return build


def project_of(f, binaries=True, **lengths):
    write_project(bundle_of(f, lengths, binaries), f.device, Path("c"))


def started(*command, **settings):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)


def run(arrays, count, *options):
    """The outputs, or else the one line of complaint."""
    for number, array in enumerate(arrays):
        np.save(f"in{number}.npy", array)
    outputs = [f"out{number}.npy" for number in range(count)]
    done = started("c/run", *options, *(f"in{number}.npy" for number in range(len(arrays))), *outputs)
    assert done.stderr.count("\n") == done.returncode <= 1, done.stderr
    return done.stderr or list(map(np.load, outputs))


def test_open_lengths_loops_and_refusals(make):
    f, calls = recurrent()
    project_of(f, T=[1, 5])
    make()
    for arrays in calls[:3]:
        assert_same_bits(run(arrays, 3), f(*arrays))
    assert 'index 11 is out of range on "V", which has length 11' in run([[3, 11], 1], 3)
    assert 'input "ids" has the shape (?), but got an array with 2 axes' in run([[[3]], 1], 3)
    assert 'no OpenCL device matches "abacus"' in run(calls[0], 3, "--device", "abacus")
    assert "input ids: int32 ?\n" in started("c/run").stderr
    assert "cannot load OpenCL" in started("c/run", "in0.npy", "in1.npy", *"abc", AXFUSE_OPENCL="none.so").stderr
    whole = Path("c/model.weights").read_bytes()
    for damaged in (whole[:-1], whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:]):
        Path("c/model.weights").write_bytes(damaged)
        assert "model.weights is damaged" in run(calls[0], 3)


@pytest.mark.slow
@pytest.mark.parametrize("case", [recurrent, cached, measured, quantised])
def test_every_size_class_on_each_skeleton(case, each_skeleton, make):
    f, calls = case(device=each_skeleton)
    project_of(f)
    make()
    for arrays in calls:
        wanted = arrays_in(f(*arrays))
        assert_same_bits(run(arrays, len(wanted), "--repeat", "1"), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"gpu": True, "max_group": 64, "local_bytes": 32768, "watchdog": True}])
def test_updates(limits, device, make):
    f, calls = training(device=device.imitating(**limits))
    project_of(f, binaries=bool(limits))
    make()
    assert_same_bits(run(calls[0], 1, "--repeat", "2"), [f(*arrays) for arrays in calls][-1])


@pytest.mark.parametrize(
    ("text", "options", "feeds"),
    [
        (RANDOM, [], {"x": normal(5)}),
        slow(LAYER, [], {"x": normal(700, 32)}),
        slow(RESHAPE, ["-i", "axes=axes.npy"], {"x": normal(2, 3), "axes": np.int64([1])}),
    ],
    ids=["random", "layer", "condition"],
)
def test_the_command(text, options, feeds, make):
    np.save("axes.npy", [1])
    assert main(["compile", write_model(text), "--c", "c", *options]) == 0
    make()
    session = Session("model.onnx")
    wanted = [session.run(None, feeds) for _ in range(3)][-1]
    assert_same_bits(run(list(feeds.values()), len(wanted), "--repeat", "2"), wanted)
    if options:
        assert "other values of the inputs" in run([feeds["x"], [0]], 1)


@pytest.mark.slow
def test_the_manual(make):
    page = (Path(__file__).parents[2] / "docs/deploying.md").read_text("utf-8")
    for name, language in (("model.py", "python"), ("main.c", "c")):
        Path(name).write_text(page.partition(f"```{language}\n")[2].partition("```")[0].replace("net/", "c/"))
    assert main(["compile", "model.py:f", "--c", "c", "--shape", "N=5"]) == 0
    make()
    subprocess.run(
        ["cc", "-fsanitize=address,undefined", "-Ic", "main.c", "c/libmodel.a", "-ldl", "-pthread"], check=True
    )
    assert started("./a.out").stdout == "0\n"


def test_a_folder_with_other_files_is_left_alone(capsys):
    Path("Makefile").write_text("mine")
    assert main(["compile", write_model(LAYER), "--c", "."]) == 1
    assert "has a Makefile of its own" in capsys.readouterr().err and Path("Makefile").read_text() == "mine"


@pytest.mark.slow
def test_files_as_people_save_them(make, awkward_name):
    types = "float32", "float16", "bfloat16", "int8"
    inputs = [af.placeholder({"N": None, "C": 3}, dtype, name=f"{awkward_name}??/{dtype}") for dtype in types]
    f = af.executor([-x for x in inputs], *inputs)
    project_of(f, N=4)
    make()
    wide = np.float64(normal(400, 3)) * 10.0 ** np.random.default_rng(0).integers(-9, 5, (400, 3))
    for arrays in (
        [np.asfortranarray(wide), wide.astype(">f4"), np.float32(wide), np.int64([[-128, 127, 0]] * 2)],
        [wide.astype("float16"), np.int16([[-3, 0, 2049]] * 2), np.uint8([[255, 0, 1]] * 2), np.ones((2, 3), bool)],
    ):
        wanted = [np.float32(x) if x.dtype == ml_dtypes.bfloat16 else x for x in f(*arrays)]
        assert_same_bits(run(arrays, 4), wanted)
    assert "a number that the input's type cannot" in run([*arrays[:3], [[128] * 3]], 4)
    assert "it holds floats" in run([*arrays[:3], wide], 4)
    assert "not a .npy file of numbers" in run([["text"], *arrays[1:]], 4)
    run(arrays, 4)
    whole = Path("in0.npy").read_bytes()
    huge = whole.replace(b"(400, 3), }" + b" " * 20, b"(4" + b"0" * 22 + b", 3), }")
    for damaged in (huge, *(whole[:length] for length in (0, 9, 40, -1))):
        Path("bad.npy").write_bytes(damaged)
        done = started("c/run", "bad.npy", *["in1.npy"] * 3, *"abcd")
        assert done.returncode == 1 and done.stderr.startswith("run: cannot read bad.npy: it is")


APPLICATION = """
#include <stdio.h>
#include <stdlib.h>
#include "axfuse.h"

int main(void) {
    axfuse_model *model;
    int64_t shape[1] = {0};
    int32_t index = 0;
    float *ones = malloc(50001 * sizeof *ones);
    axfuse_array in[3], out[1];
    if (axfuse_create(&model, &AXFUSE_MODEL, "c/model.weights", NULL)) return 1;
    for (int i = 0; i < 50001; i++) ones[i] = 1;
    for (shape[0] = 5; shape[0] <= 50000; shape[0] *= 100) {
        in[0] = (axfuse_array){AXFUSE_FLOAT32, 1, shape, ones};
        in[1] = (axfuse_array){AXFUSE_FLOAT32, 1, shape, ones + 1};
        in[2] = (axfuse_array){AXFUSE_INT32, 0, NULL, &index};
        index = 4;
        if (!axfuse_run(model, in, out)) return 2;
        for (index = 0; index < 3; index++, in[0] = out[0])
            if (axfuse_run(model, in, out)) return 3;
        printf("%d %g\\n", (int)out[0].shape[0], ((const float *)out[0].data)[shape[0] - 1]);
    }
    in[1].shape = (const int64_t[]){7};
    if (axfuse_run(model, in, out)) puts(axfuse_error(model));
    axfuse_destroy(model);
    free(ones);
    return 0;
}
"""


@pytest.mark.slow
def test_an_application_grows_its_arrays_feeds_outputs_back_and_survives_errors(make):
    x, y = (af.placeholder({"N": None}) for _ in range(2))
    index, calls = af.placeholder({}, "int32"), af.variable(0.0)
    step = af.take(af.constant([10.0, 20.0, 30.0, 40.0], "V"), index, over="V")
    project_of(af.executor(af.flip(x, "N") + y + step + calls, x, y, index, updates={calls: calls + 1}))
    make()
    Path("main.c").write_text(APPLICATION)
    subprocess.run(
        ["cc", "-fsanitize=address,undefined", "-Ic", "main.c", "c/libmodel.a", "-ldl", "-pthread"], check=True
    )
    done = started("./a.out")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[:3] == ["5 67", "500 76", "50000 85"] and "50000" in done.stdout.splitlines()[3]
