"""The passes that are always run: lower_folds, thin_contractions and split_sums; and the verifier."""

import itertools
import math
from dataclasses import replace

import pytest
from compiling import CPU, GPU, WINDOW, Leaves, after, check, nodes_of, planned

import axfuse as af
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import Fold
from axfuse.graph.tensor import Tensor, count
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.analysis.verify import verify
from axfuse.passes.rewrites.lower_folds import lower_folds
from axfuse.passes.rewrites.split_sums import split_sums
from axfuse.passes.rewrites.thin_contractions import thin_contractions

make = Leaves()


def data_gradient(y, x):
    return af.grad(y, x, make.data(**dict(zip(y.axes.names, y.shape))))


def test_every_window_geometry_folds_to_the_same_values():
    x = make.data(C=2, W=11)
    for taps, stride, dilation, pad in itertools.product((1, 2, 3, 4), (1, 2, 3, 4), (1, 2, 3), (0, (2, 1))):
        y = af.conv(x, make.weight(K=2, C=2, S=taps), "C", {"W": "S"}, stride, pad, dilation)
        pooled = af.avg_pool(x, {"W": taps}, stride, pad, dilation=dilation)
        plan = planned([data_gradient(y, x), data_gradient(pooled, x)])
        assert not nodes_of(plan.roots, Fold)
        assert lower_folds(after(plan, "lower_folds"), plan.context)[1] == 0


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_a_strided_data_gradient_does_the_work_of_the_convolution(stride):
    x = make.data(N=2, C=5, H=64, W=64)
    y = af.conv(x, make.weight(K=6, C=5, R=4, S=4), "C", WINDOW, stride)
    (gradient,) = nodes_of(after(planned(data_gradient(y, x)), "lower_folds"), Contract)
    assert math.prod(LoopNest(gradient).lengths) <= 1.2 * math.prod(LoopNest(y).lengths)


def test_a_bias_sums_a_product_that_is_needed_anyway():
    w, b = make.weight(D=4, C=3), make.weight(D=4)
    keys = af.split(af.dot(make.data(R=10, C=3), w, "C") + b, "R", {"B": 2, "S": 5})
    scores = af.dot(make.data(B=2, T=50, D=4), keys, "D")
    plan = planned(af.grad(scores, [w, b], make.data(B=2, T=50, S=5)))
    assert len(nodes_of(after(plan, "lower_folds"), Contract)) == 2


def test_the_fold_of_a_slice_or_a_reshape_sums_nothing():
    x = make.data(A=6, B=4)
    y = af.merge(af.flip(x, "B")[{"A": slice(1, None, 2)}], ("B", "A"), "M")
    assert not nodes_of(planned(data_gradient(y, x)).roots, Reduce)


@pytest.mark.parametrize(
    ("output", "thin"),
    [
        (af.dot(make.data(M=8, K=8), make.data(K=8), "K"), True),
        (af.dot(make.data(M=8, K=1), make.data(K=1, N=8), "K"), True),
        (af.conv(make.data(C=4, H=6, W=6), make.weight(K=4, C=1, R=3, S=3), "C", WINDOW, groups=4), True),
        (af.dot(make.data("float64", M=8, K=8), make.data("float64", K=8, N=8), "K"), True),
        (af.dot(make.data(M=8, K=8), make.data(K=8, N=8), "K"), False),
        (af.conv(make.data(C=16, H=6, W=6), make.weight(K=32, C=8, R=3, S=3), "C", WINDOW, groups=2), False),
    ],
)
def test_only_a_contraction_without_reuse_becomes_a_sum(output, thin):
    plan = planned(output)
    assert plan.rewrites["thin_contractions"] == thin
    assert len(nodes_of(plan.roots, Contract)) == (not thin)
    assert thin_contractions(after(plan, "thin_contractions"), plan.context)[1] == 0


@pytest.mark.parametrize("target", [replace(CPU, units=16), GPU], ids=["cpu", "gpu"])
def test_only_long_sums_with_few_results_are_split(target):
    long = make.data(A=1_000_003)
    for reduction in (af.sum, af.max):
        plan = planned(reduction(long - 2, "A"), target=target)
        assert len(nodes_of(plan.roots, Reduce)) > 1
    assert len(nodes_of(planned(af.sum(make.data(A=4096, B=100), "B"), target=target).roots, Reduce)) == 1

    deep = af.dot(make.data(M=8, K=50_021), make.weight(K=50_021, N=8), "K") + make.weight(N=8)
    plan = planned(deep, target=target)
    assert [node.op.parts > 1 for node in nodes_of(plan.roots, Contract)] == [True]
    plan = planned(af.dot(make.data(M=256, K=32), make.data(K=32, N=256), "K"), target=target)
    assert [node.op.parts for node in nodes_of(plan.roots, Contract)] == [1]
    assert split_sums(after(plan, "split_sums"), plan.context)[1] == 0


def test_a_gpu_is_filled_where_its_work_items_take_many_sums_each(gpu_skeleton):
    x, w = make.data(N=2, H=24, W=24, C=512), make.weight(C=512, R=3, S=3)
    y = af.conv(x, w, None, WINDOW, pad=1)
    depthwise = af.grad(af.sum(y * make.data(N=2, H=24, W=24, C=512), y.axes.names), w)
    crossed = af.sum(make.data(K=32, A=9000) * make.data(A=9000, K=32), "A")
    for total in (depthwise, crossed):
        assert len(nodes_of(planned(total, target=replace(GPU, units=32)).roots, Reduce)) == 2
    check([depthwise, crossed], gpu_skeleton)


def test_no_serial_sum_is_long_enough_to_lose_float32_precision():
    x = af.placeholder({"A": 2**26})
    for target in (replace(CPU, units=1), replace(GPU, units=1, max_group=1)):
        roots, _ = split_sums([af.sum(x, "A")], replace(planned(make.data(A=2)).context, target=target))
        assert all(count(node.inputs[0]) // count(node) <= 2**17 for node in nodes_of(roots, Reduce))


def test_the_verifier_refuses_malformed_graphs():
    x, short = make.data(A=4), make.data(A=3)
    malformed = [
        short,
        x.astype("float16"),
        Tensor(Map(scalar.ADD), [x, short], x.axes, x.dtype),
        Tensor(Map(scalar.ADD), [x, x.astype("int32")], x.axes, x.dtype),
        Tensor(Reduce(scalar.ADD, (0,)), [make.data(A=4, B=5)], x.axes, x.dtype),
    ]
    verify([x + x], [x])
    for root in malformed:
        with pytest.raises(AssertionError):
            verify([root], [x])
