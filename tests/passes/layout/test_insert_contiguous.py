import pytest
from compiling import CPU, GPU, WINDOW, Leaves, check, nodes_of, planned

import axfuse as af
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.tensor import sizes
from axfuse.passes.analysis.access import Contiguous, access
from axfuse.passes.lowered.attention import Attention

make = Leaves()
targets = pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])


def conv(x, filters=48):
    return af.conv(x, make.weight(K=filters, C=x.axes["C"].length, R=3, S=3), "C", WINDOW, pad=1).rename(K="C")


def copied(outputs, target):
    """What each call copies."""
    plan = planned(outputs, target=target, disable=("winograd",))
    each_call = {node for group in plan.optimised.groups if not group.hoisted for node in group.nodes}
    return [access(node.inputs[0]).base for node in nodes_of(plan.roots, Contiguous) if node in each_call]


@targets
def test_an_input_in_a_poor_order_is_copied_once_for_all_its_readers(target):
    x = make.data(N=4, C=32, H=14, W=14)
    assert [base is x for base in copied([conv(x), conv(x, 64), conv(x.order(*"WHCN"))], target)] == [True]


@targets
def test_an_input_in_the_right_order_is_not_copied(target):
    assert not copied(conv(make.data(N=4, H=14, W=14, C=32)), target)
    assert not copied(af.dot(make.data(M=256, K=256), make.data(K=256, N=256), "K"), target)


@targets
def test_a_reorder_that_only_renames_costs_nothing(target):
    assert not copied(conv(make.data(N=4, H=14, W=14, C=32).order(*"NCHW")), target)


@targets
def test_a_small_contraction_reads_any_order(target):
    assert not copied(conv(make.data(N=1, C=4, H=5, W=5), 4), target)


@targets
def test_without_a_contraction_nothing_is_copied(target):
    x = make.data(N=4, C=32, H=14, W=14)
    assert not copied([af.max_pool(x, {"H": 2, "W": 2}), af.softmax(x.order(*"WCHN"), "C")], target)


@targets
def test_a_producer_stores_in_the_order_that_its_reader_needs(target):
    x = make.data(N=4, C=32, H=14, W=14)
    outputs = conv(af.relu(conv(af.tanh(x))))
    assert not copied(outputs, target)
    plan = planned(outputs, target=target, disable=("winograd",))
    assert [sizes(access(node.inputs[0]).base)[-1] for node in nodes_of(plan.roots, Contract)] == [32, 48]


@targets
def test_fixed_weights_are_packed_ahead_of_the_calls(target):
    x, w = make.data(N=64, C=96), make.weight(K=80, C=96)
    plan = planned(af.dot(x, w, "C"), target=target)
    assert [w in set(kernel.arguments) for kernel in plan.setup_kernels] == [True]
    assert not any(w in set(kernel.arguments) for kernel in plan.kernels)
    assert not planned(af.dot(x, w, "C"), {w: w * 0.5}, target=target).setup_kernels


@targets
def test_can_be_disabled(target):
    plan = planned(conv(make.data(N=4, C=32, H=14, W=14)), target=target, disable=("insert_contiguous", "winograd"))
    assert plan.rewrites["insert_contiguous"] == 0 and not nodes_of(plan.roots, Contiguous)


def resized(x, name, length):
    places = ((2 * af.iota({name: length}, name) + 1) * x.axes[name].length - length) // (2 * length)
    return af.take(x, af.clip(places, 0, x.axes[name].length - 1), name)


def test_a_resizing_and_its_gradient_keep_the_channels_innermost(each_skeleton):
    image = conv(Leaves().data(N=2, C=5, H=7, W=9))
    y = conv(resized(resized(image, "W", 20), "H", 11))
    outputs = [y, af.grad(af.sum(y * y, y.axes.names), image)]
    lookups = nodes_of(planned(outputs, disable=("winograd",)).roots, Gather | Scatter)
    assert [sizes(node)[-1] for node in lookups] == [48] * 4
    check(outputs, each_skeleton)


def test_the_places_of_a_resizing_are_worked_out_once():
    plan = planned(resized(Leaves().data(C=40, H=60, W=30), "W", 70))
    assert [sizes(x) for kernel in plan.setup_kernels for x in kernel.outputs] == [(70,)]


@pytest.mark.parametrize(("target", "innermost"), [(CPU, 128), (GPU, 160)])
def test_a_fixed_bias_of_attention_lies_as_the_kernel_reads_it(target, innermost):
    new = Leaves()
    q, k, v = (new.data(H=8, **{name: length}, D=16) for name, length in (("T", 128), ("S", 160), ("S", 160)))
    y = af.attention(q, k, v, "D", "S", mask=new.weight(T=128, S=160, H=8))
    (attention,) = nodes_of(planned(y, target=target).roots, Attention)
    assert sizes(access(attention.inputs[3]).base)[-1] == innermost
