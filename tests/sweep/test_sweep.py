"""Every public op and every ONNX converter against a judge that shares no code with axfuse."""

import dataclasses
import inspect

import onnx
import pytest
from sweep import converters, public_ops
from sweep.judging import faults

import axfuse as af
from axfuse.onnx.converters import CONVERTERS

ROWS = [*public_ops.ROWS, *converters.ROWS]
TYPES = ("float32", "float64", "float16", "bfloat16")


def test_every_public_op_has_a_row():
    functions = {name for name in af.__all__ if not inspect.isclass(getattr(af, name))}
    covered = {row.name.split()[0] for row in public_ops.ROWS}
    assert functions - public_ops.NOT_OPS - covered == set(), "add a row to tests/sweep/public_ops.py"


def test_every_onnx_op_has_a_row():
    schemas = (each for each in onnx.defs.get_all_schemas() if not each.domain)
    expanded = {each.name for each in schemas if each.has_function or each.has_context_dependent_function}
    covered = set().union(*(row.ops for row in converters.ROWS))
    assert {*CONVERTERS, *expanded} - covered == set(), "add a row to tests/sweep/converters/"


def test_the_formulas_of_elementwise_ops():
    """The reference is in float64, so this finds a wrong formula, and the slow test one that cancels."""
    rows = (row for row in ROWS if row.elementwise)
    assert {row.name: found for row in rows if (found := faults(row, "float32", af.reference))} == {}


@pytest.mark.parametrize(
    ("name", "wrong", "fault"),
    [
        ("expm1", lambda x: af.exp(x) - 1, "value"),
        ("sigmoid", af.custom_gradient(af.sigmoid, lambda g, y, x: g * y * (1 - y)), "first derivative"),
        ("exp", af.custom_gradient(af.exp, lambda g, y, x: g * af.stop_gradient(y)), "second derivative"),
    ],
)
def test_a_planted_fault_is_found(name, wrong, fault):
    (row,) = (each for each in ROWS if each.name == name)
    assert fault in faults(dataclasses.replace(row, ours=wrong), "float32", af.executor)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "dtype"),
    [pytest.param(row, dtype, id=f"{row.name}-{dtype}") for row in ROWS for dtype in TYPES if dtype not in row.skip],
)
def test_on_the_device(row, dtype):
    assert faults(row, dtype, af.executor) == []
