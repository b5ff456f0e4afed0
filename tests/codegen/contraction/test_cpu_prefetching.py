"""The loops that a CPU kernel takes only for tensors beyond its cache."""

import re
from dataclasses import replace

import numpy as np
import pytest
from compiling import CPU, Leaves, planned, values

import axfuse as af

make = Leaves()


@pytest.fixture(params=[8, 16], ids=["avx2", "avx512"])
def cpu(request, device):
    if not device.is_cpu:
        pytest.skip("these kernels are for a CPU")
    return device.imitating(gpu=False, units=2, vector_width=request.param, vector_registers=2 * request.param)


@pytest.mark.parametrize(("m", "n", "k"), [(1001, 1000, 1100), (1100, 248, 70), (2050, 140, 333)])
@pytest.mark.parametrize("left", ["MK", "KM"])
def test_a_large_product_with_ragged_edges(cpu, left, m, n, k):
    lengths = {"M": m, "N": n, "K": k}
    inputs = [af.placeholder({name: lengths[name] for name in axes}) for axes in (left, "KN", "MN")]
    a, b, c = arrays = [values(x.shape) for x in inputs]
    f = af.executor(af.dot(inputs[0], inputs[1], "K") + inputs[2], *inputs, device=cpu)
    assert "prefetch" in f.plan.kernels[-1].source
    np.testing.assert_allclose(f(*arrays), (a if left == "MK" else a.T).astype("float64") @ b + c, atol=2e-4)


@pytest.mark.parametrize("shape", [(5000, 72), (300, 1000), (70, 4100)])
def test_large_column_sums_and_variances(cpu, shape):
    x, data = af.placeholder(dict(zip("NC", shape))), values(shape) + 3
    mean, variance = af.executor(list(af.moments(x, "N")), x, device=cpu)(data)
    np.testing.assert_allclose(mean, data.mean(0, "float64"), rtol=1e-6)
    np.testing.assert_allclose(variance, data.var(0, "float64"), rtol=1e-5)


@pytest.mark.parametrize(("m", "n"), [(4104, 2048), (8220, 1008), (2058, 4320)])
def test_the_largest_blocks_fit_a_thread_s_stack(m, n):
    """A transposed product keeps sums, panels and a band there. As slices, its operands are not copied first."""
    inputs = af.placeholder({"K": 2049, "M": m}), af.placeholder({"K": 2049, "N": n})
    a, b = (x[{"K": slice(1, None)}] for x in inputs)
    device = af.device().imitating(gpu=False, units=2, vector_width=16, vector_registers=32, tensor_cores="")
    plan = af.executor(af.dot(a, b, "K").order("N", "M"), *inputs, device=device).plan.compilation
    (kernel,) = [kernel for kernel in plan.kernels if kernel.groups[0].anchor is not None]
    arrays = re.findall(r"^ *float(\d*) \w+\[(\d+)\]\[(\d+)\]", kernel.source, re.MULTILINE)
    assert len(arrays) == 3 and sum(4 * int(w or 1) * int(rows) * int(n) for w, rows, n in arrays) < 2_000_000


def test_a_filter_s_transform_writes_the_panels_itself():
    x, w = make.data(N=2, H=8, W=8, C=3), make.data(K=64, C=3, R=3, S=3)
    y = af.conv(x, w, "C", {"H": "R", "W": "S"}, pad=1)
    plan = planned(y, target=replace(CPU, units=1), convolution="winograd")
    (product,) = [kernel for kernel in plan.kernels if kernel.groups[0].anchor is not None]
    assert len(plan.kernels) == 4 and "panels" not in product.source
