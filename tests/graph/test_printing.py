import re

import numpy as np
import pyopencl.array
import pytest

import axfuse as af
from axfuse import nn


@pytest.mark.parametrize("engine", [af.reference, af.executor])
def test_values_are_printed_at_each_call_and_the_results_stay_the_same(engine, capsys):
    x = af.placeholder({"N": None})
    y = af.sum(nn.Sequential(af.relu, af.debug_print)(x) ** 2, "N")
    f = engine({"y": y, "slope": af.debug_print(af.grad(y, x), "slope")}, x)
    for _ in range(2):
        results = f([-1, 2])
        assert (results["y"], results["slope"].tolist()) == (4, [0, 4])
        assert re.sub(r"test_printing.py:\d+", "here", capsys.readouterr().out).splitlines() == [
            "relu in layers.1 at here, float32 (N=2):",
            "[0. 2.]",
            "slope at here, float32 (N=2):",
            "[0. 4.]",
        ]


def test_printing_from_an_update_and_from_an_enqueued_call(capsys):
    x, total = af.placeholder({"N": 2}), af.variable(0.0)
    f = af.executor(x + 1, x, updates={total: af.debug_print(total + af.sum(x, "N"))})
    data = pyopencl.array.to_device(f.device.queue, np.array([1, 2], "float32"))
    assert f.enqueue(data, out=data).get().tolist() == [2, 3]
    assert capsys.readouterr().out.endswith("float32 ():\n3.0\n")


def test_a_length_that_no_input_gives_is_explained():
    x = af.placeholder({"N": None})
    with pytest.raises(af.AxisError, match=r'x.axes\["N"\]'):
        af.executor(af.random_uniform({"N": None}, 0) * x, x)([1, 2])


def test_updates_that_are_a_function_are_explained():
    with pytest.raises(af.Error, match=r"minimize\(loss\)"):
        af.executor([], updates=lambda loss: {})
