"""Models with float64 inside, on a device that has none."""

import numpy as np
import onnx.parser
import pytest

import axfuse as af
from axfuse.onnx import Session

X = np.array([1, 2, 3], "float32")


@pytest.fixture
def run(device):
    def run(body, result="float", opset=18):
        text = f'<ir_version: 9, opset_import: ["": {opset}]> g (float[3] x) => ({result}[3] y) {{ {body} }}'
        return Session(onnx.parser.parse_model(text), device=device.imitating(fp64=False)).run(None, {"x": X})[0]

    return run


@pytest.mark.filterwarnings("error")
def test_constants_are_worked_out_before_they_are_rounded(run):
    body = """
        a = Constant<value = double[3] {1e10, 2e10, 3e10}>()
        b = Constant<value = double[3] {9999999999, 19999999998, 29999999997}>()
        difference = Sub(a, b)
        narrow = Cast<to = 1>(difference)
        y = Mul(x, narrow)
    """
    assert np.array_equal(run(body), [1, 4, 9])


def test_computed_values_are_narrowed_with_a_warning_unless_they_are_returned(run):
    body = "wide = Cast<to = 11>(x) c = Constant<value = double {0.1}>() product = Mul(wide, c)"
    with pytest.warns(UserWarning, match="no float64"):
        np.testing.assert_allclose(run(body + " y = Cast<to = 1>(product)"), 0.1 * X, rtol=1e-6)
    with pytest.raises(af.DeviceError, match="no float64"):
        run(body + " y = Identity(product)", "double")


def test_the_bits_of_a_double_are_not_those_of_a_float(run):
    with pytest.raises(af.DeviceError, match="no float64"):
        run("wide = Cast<to = 11>(x) y = BitCast<to = 7>(wide)", "int64", opset=26)
