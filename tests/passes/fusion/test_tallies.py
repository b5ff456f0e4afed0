"""Sums down the columns, inside the kernel that reduces the rows."""

import numpy as np
import pytest
from compiling import CPU, GPU, Leaves, check, planned
from marks import slow

import axfuse as af
from axfuse.passes.rewrites import split_sums


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(split_sums, "BEYOND_CACHE", 2**10)


def gradients(x, upstream, norm=af.normalize, **parameters):
    return af.grad(norm(x, "C", **parameters), [x, *parameters.values()], upstream)


def layer_norm(dtype="float32", **lengths):
    new = Leaves()
    x, upstream = new.data(dtype, **lengths), new.data(dtype, **lengths)
    return gradients(x, upstream, scale=new.weight(C=lengths["C"]), bias=new.weight(C=lengths["C"]))


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("lengths", [{"N": 256, "C": 64}, {"N": 7, "T": 43, "C": 72}], ids=["even", "ragged"])
def test_a_norm_reads_its_operands_in_one_kernel(target, lengths):
    outputs = layer_norm(**lengths)
    groups = planned(outputs, target=target).optimised.groups
    (reader,) = (group for group in groups if any(x.shape == outputs[0].shape for x in group.inputs))
    assert reader.run and len(reader.outputs) == 3


@pytest.mark.parametrize(
    ("dtype", "lengths"), [("float32", {"N": 7, "T": 43, "C": 72}), slow("bfloat16", {"N": 256, "C": 1544})]
)
def test_the_gradients_are_right(each_skeleton, dtype, lengths):
    check(layer_norm(dtype, **lengths), each_skeleton)


@slow
def test_any_number_of_rows(each_skeleton):
    x, upstream = (af.placeholder({"N": None, "C": 64}) for _ in range(2))
    outputs = gradients(x, upstream, af.rms_norm, scale=Leaves().weight(C=64))
    f, rng = af.executor(outputs, x, upstream, device=each_skeleton), np.random.default_rng(0)
    for rows in (1001, 700, 3, 0):
        arrays = [rng.normal(size=(rows, 64)) for _ in range(2)]
        for got, wanted in zip(f(*arrays), af.reference(outputs, x, upstream)(*arrays)):
            np.testing.assert_allclose(got, wanted, atol=1e-4, rtol=1e-4)
    assert any(group.run for group in f.plan_for((1001, 64), (1001, 64)).compilation.optimised.groups)


def test_a_column_sum_that_the_rows_need_stays_apart(device):
    new = Leaves()
    x = new.data(N=512, C=64)
    outputs = [af.sum(x * af.sum(x, "N"), "C")]
    assert not any(group.run for group in planned(outputs).optimised.groups)
    check(outputs, device)
