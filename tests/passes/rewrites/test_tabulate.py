import numpy as np
import pytest
from compiling import CPU, GPU, Leaves, planned
from marks import slow

import axfuse as af
from axfuse.graph.ops.quantized import rounded_within


def codes(x, dtype, zero=5):
    bounds = np.iinfo(dtype)
    return (rounded_within(x / 0.03, float(bounds.min - zero), float(bounds.max - zero)) + zero).astype(dtype)


def floats(x, zero=5):
    return (x.astype("int32") - zero).astype("float32") * 0.03


def gelu(x, dtype="uint8", factor=0.5):
    """As a quantiser writes it, with each step rounded."""
    erf = floats(codes(af.erf(floats(codes(floats(x) / 2**0.5, "int8"))), "int8"))
    return codes(floats(codes(floats(x) * floats(codes(erf + 1, "int8")), dtype)) * factor, dtype)


def check_same(outputs, x, arrays, device, tables):
    f, plain = (af.executor(outputs, x, device=device, disable=names) for names in ((), "tabulate"))
    for array in arrays:
        assert f.plan_for(array).rewrites["tabulate"] == (0 if device.target.gpu else tables)
        for found, wanted in zip(f(array), plain(array)):
            np.testing.assert_array_equal(found, wanted)


def every_byte(shape, dtype):
    return np.random.default_rng(0).permutation(np.prod(shape)).astype(dtype).reshape(shape)


@pytest.mark.parametrize("given, made", [("uint8", "int8"), slow("int8", "uint8")])
@pytest.mark.parametrize("width", [None, 4])
def test_a_table_gives_the_formulas_bytes(given, made, width, device):
    x = af.placeholder({"N": None, "C": 301}, given)
    arrays = [every_byte((rows, 301), given) for rows in (9, 14)]
    check_same([gelu(x, made)], x, arrays, device.imitating(vector_width=width) if width else device, tables=1)


@pytest.mark.parametrize("channels", [8, slow(1), slow(3), slow(20)])
def test_tables_under_windows_and_joins(channels, device):
    x = af.placeholder({"H": 40, "W": 33, "C": channels}, "uint8")
    first = gelu(x)
    second = gelu(first, factor=0.9)
    outputs = [af.max_pool(floats(first), {"H": 3, "W": 3}, pad=1), af.concat([second, x], "C")]
    check_same(outputs, x, [every_byte(x.shape, "uint8")], device, tables=2)


def test_a_table_follows_the_variable_that_it_is_made_from(device):
    x, factor = af.placeholder({"N": 2000}, "uint8"), af.variable(np.float32(0.5), ())
    f, data = af.executor(gelu(x, factor=factor), x, device=device), every_byte((2000,), "uint8")
    before = f(data)
    factor.assign(np.float32(0.25))
    assert f.plan.rewrites["tabulate"] == (not device.target.gpu) and (f(data) != before).any()
    np.testing.assert_array_equal(f(data), af.executor(gelu(x, factor=0.25), x, device=device)(data))


def test_only_a_long_formula_of_one_byte_on_a_cpu():
    make = Leaves()
    x, other = (make.given(every_byte((64, 32), "uint8"), "N", "C") for _ in range(2))
    assert planned(gelu(x), target=CPU).rewrites["tabulate"] == 1
    assert not planned(gelu(x), target=GPU).rewrites["tabulate"]
    for y in (codes(floats(x) * 2, "uint8"), codes(af.erf(floats(x) + floats(other)) * make.weight(C=32), "uint8")):
        assert not planned(y, target=CPU).rewrites["tabulate"]
