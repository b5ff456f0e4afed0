"""Attention for a few queries, in one launch of a GPU."""

import numpy as np
import pytest
from compiling import Leaves, check, planned, values
from marks import slow
from simulator import simulated_device

import axfuse as af


def attend(q, k, v, **options):
    return af.attention(q, k, v, over="D", along="P", **options)


@pytest.mark.parametrize("rows, keys, features, columns", [(3, 77, 24, 40), slow(1, 300, 128, 128), slow(8, 2, 7, 3)])
def test_a_few_queries_take_one_kernel(rows, keys, features, columns, gpu_skeleton):
    make = Leaves()
    q, k, v = make.data(H=2, G=rows, D=features), make.data(H=2, P=keys, D=features), make.data(H=2, P=keys, E=columns)
    y = af.relu(attend(q * 2, af.tanh(k), v))
    assert planned(y, target=gpu_skeleton.target).rewrites["fuse_decoding"] == 1
    check(y, gpu_skeleton)


@pytest.mark.parametrize("order", [1, slow(-1)])
def test_a_cache_is_read_where_it_lies(order, gpu_skeleton):
    q, own = af.placeholder({"G": 2, "D": 16}), af.placeholder({"P": 1, "D": 16})
    cache = af.placeholder({"P": None, "D": 16}, "float16")
    seen = af.concat([own, cache.astype("float32")][::order], "P")
    wanted = af.reference(attend(q, seen, seen), q, own, cache)
    f = af.executor(attend(q, seen, seen), q, own, cache, device=gpu_skeleton)
    for length in (40, 700, 17):
        arrays = values((2, 16)), values((1, 16)), values((length, 16), "float16")
        assert len(f.plan_for(*arrays).kernels) == 1
        np.testing.assert_allclose(f(*arrays), wanted(*arrays), atol=1e-5)


@pytest.mark.parametrize("masked", [True, slow(False)])
def test_hidden_rows_and_values_that_are_not_finite(masked, gpu_skeleton):
    inputs = [af.placeholder({"H": 5, **axes}) for axes in ({"D": 8}, {"P": 70, "D": 8}, {"P": 70, "D": 8}, {"P": 70})]
    _, k, v, bias = arrays = [values(x.shape).copy() for x in inputs]
    bias[0], bias[1, :66], k[2, 69, 3], v[3, 69, 1], bias[4, 5] = -np.inf, -np.inf, np.nan, np.inf, np.inf
    scores = af.dot(inputs[0], inputs[1], "D") + inputs[3]
    y = attend(*inputs[:3], mask=inputs[3]) if masked else af.dot(af.softmax(scores, "P"), inputs[2], "P")
    f = af.executor(y, *inputs, device=gpu_skeleton)
    assert f.plan.rewrites["fuse_decoding"] == 1
    np.testing.assert_allclose(f(*arrays), af.reference(y, *inputs)(*arrays), atol=1e-5)


@pytest.mark.slow
def test_work_groups_share_a_long_cache_on_hopper(device):
    device = device if device.target.tensor_cores == "bulk" else simulated_device() or pytest.skip("no Hopper")
    q, own = af.placeholder({"H": 4, "G": 2, "D": 256}), af.placeholder({"H": 4, "P": 1, "D": 256})
    cache, bias = af.placeholder({"H": 4, "P": None, "D": 256}, "float16"), af.placeholder({"H": 4, "P": None})
    seen = af.concat([own, cache.astype("float32")], "P")
    y = attend(q, seen, seen, mask=bias)
    f, wanted = af.executor(y, q, own, cache, bias, device=device), af.reference(y, q, own, cache, bias)
    for length in (40, 400, 1000, 700):
        added = values((4, length + 1)).copy()
        added[0], added[1, :-5], added[2, -1] = -np.inf, -np.inf, np.nan
        arrays = values((4, 2, 256)), values((4, 1, 256)), values((4, length, 256), "float16"), added
        (kernel,) = f.plan_for(*arrays).kernels
        assert "all_parts" in kernel.source
        np.testing.assert_allclose(f(*arrays), wanted(*arrays), atol=1e-5)
