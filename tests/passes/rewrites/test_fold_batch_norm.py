import numpy as np
import pytest
from compiling import WINDOW, Leaves, check, planned, values

import axfuse as af
from axfuse.graph.primitives.scalar import Map

make = Leaves()
x, w = make.data(N=2, C=3, H=6, W=6), make.weight(K=6, C=3, R=3, S=3)
y = af.conv(x, w, "C", WINDOW, pad=1)
scale, shift, mean = (make.weight(K=6) for _ in range(3))
variance = af.variable(np.linspace(0.5, 2, 6), "K")


def normalized(value, training=False):
    return af.batch_norm(value, value.axes.without("K").names, mean, variance, scale, shift, training)


FOLDED = {
    "batch_norm": normalized(y),
    "after a bias": normalized(y + make.weight(K=6)),
    "written out": (y - mean) / af.sqrt(variance + 1e-5) * scale + shift,
    "operands exchanged": shift + scale * y,
    "reordered": normalized(y.order(*"WKHN")),
    "dot": normalized(af.dot(x, make.weight(K=6, C=3), "C")),
    "depthwise": normalized(af.conv(x, make.weight(K=6, C=1, R=3, S=3), "C", WINDOW, groups=3)),
}
LEFT_ALONE = {
    "in training": (normalized(y, training=True), {}),
    "the weights are updated": (normalized(y), {w: w * 0.5}),
    "the scale is updated": (y * scale, {scale: scale * 0.5}),
    "the scale comes with the call": (y * make.data(K=6), {}),
    "the weights come with the call": (af.conv(x, make.data(K=6, C=3, R=3, S=3), "C", WINDOW) * scale, {}),
    "the plain result is read": ([normalized(y), y], {}),
    "a spatial scale": (y * make.weight(H=6), {}),
    "the result is the divisor": (scale / (y + 9), {}),
    "the result is subtracted": (shift - y, {}),
    "after an activation": (normalized(af.relu(y)), {}),
}


@pytest.mark.parametrize("case", FOLDED)
def test_fires(case):
    plan = planned(FOLDED[case])
    assert plan.rewrites["fold_batch_norm"] >= 1
    assert not {scale, variance}.intersection(x for kernel in plan.kernels for x in kernel.arguments)


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_does_not_fire(case):
    assert planned(*LEFT_ALONE[case]).rewrites["fold_batch_norm"] == 0


def test_a_call_does_no_arithmetic_besides_the_contraction():
    (group,) = (group for group in planned(normalized(y)).optimised.groups if not group.hoisted)
    assert not any(isinstance(node.op, Map) for node in group.nodes)


def test_folded_weights_follow_assignments(device):
    fresh = make.weight(K=6, C=3, R=3, S=3)
    check(af.conv(x, fresh, "C", WINDOW) * make.weight(K=6) + make.weight(K=6), device)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_norm_folds_at_open_lengths_too(dtype):
    x = af.placeholder({"N": None, "T": None, "C": 8}, dtype)
    y = af.dot(x, af.constant(values((8, 6)).astype(dtype), ("C", "K")), "C").astype("float32")
    y = y * af.constant(values((6,), seed=1), "K") + af.constant(values((6,), seed=2), "K")
    f, data = af.executor(y, x), values((5, 20, 8)).astype(dtype)
    np.testing.assert_allclose(f(data), af.reference(y, x)(data), atol=0.03 if dtype == "float16" else 1e-5)
    assert f.plan_for(data).rewrites["fold_batch_norm"] >= 2
