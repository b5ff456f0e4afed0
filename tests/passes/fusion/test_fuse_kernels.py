import pytest
from compiling import CPU, GPU, WINDOW, Leaves, planned

import axfuse as af
from axfuse.codegen.memory_plan import share_slots

make = Leaves()
targets = pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
x, other, row = make.data(N=64, C=48), make.data(N=64, C=48), make.weight(C=48)
image, w, b = make.data(N=2, H=8, W=8, C=16), make.weight(K=16, C=16, R=3, S=3), make.weight(K=16)
layer = af.conv(image, w, "C", WINDOW, pad=1) + b
labels = make.given(af.reference(af.iota({"N": 64}, "N") % 48)(), "N")
product = af.dot(x, make.weight(C=48, K=32), "C")

ONE_KERNEL = {
    "an elementwise chain": af.tanh(x * other + row) - af.exp(-x) / 2,
    "a chain through views": af.pad(af.exp(x.order("C", "N")), {"N": 1})[{"C": slice(0, None, 2)}] + 1,
    "two outputs of one input": [x + 1, af.relu(x * other)],
    "a producer and its reduction": af.sum(af.exp(x - other), "C"),
    "a reduction and what follows it": af.sqrt(af.mean(x * x, "C") + 1),
    "two reductions of one input": [af.sum(x, "C"), af.max(x, "C")],
    "softmax": af.softmax(x, "C"),
    "layer norm of a residual sum": af.normalize(x + other, "C", scale=row, bias=make.weight(C=48)),
    "cross-entropy": af.cross_entropy(x, labels, "C"),
    "pooling of an activation": af.max_pool(af.relu(image), {"H": 2, "W": 2}),
    "an embedding and its scale": af.take(make.weight(V=48, D=8), labels, "V") * 2,
    "conv, bias, residual and relu": af.relu(layer + image.rename(C="K")),
    "conv and bias, reordered": af.relu(layer).order(*"NKHW"),
    "dot, bias and gelu": af.gelu(product + make.weight(K=32)),
    "a contraction and its activation as outputs": [layer, af.relu(layer)],
    "deconv, bias and relu": af.relu(af.conv_transpose(image, w, "C", WINDOW, stride=2) + b),
}


@targets
@pytest.mark.parametrize("case", ONE_KERNEL)
def test_one_kernel(case, target):
    assert len(planned(ONE_KERNEL[case], target=target).kernels) == 1


@targets
def test_what_needs_other_work_items_waits_for_them(target):
    assert len(planned(af.dot(af.relu(product), make.weight(K=32, J=32), "K"), target=target).kernels) == 2
    assert len(planned(af.sum(af.softmax(x, "C"), "N"), target=target).kernels) == 2
    assert len(planned(product + af.flip(product, "K"), target=target).kernels) == 2


def test_disabled_each_op_is_a_kernel():
    plan = planned(af.tanh(x * other) + 1, disable=("fuse_kernels",))
    assert (len(plan.kernels), plan.rewrites["fuse_kernels"]) == (3, 0)
    assert planned(af.tanh(x * other) + 1).rewrites["fuse_kernels"] == 2


def test_a_costly_value_is_not_computed_again_for_each_tap():
    plan = planned(af.avg_pool(af.tanh(image), {"H": 3, "W": 3}, stride=1))
    assert len(plan.kernels) == 2


@targets
def test_bytes_are_stored_in_place_of_the_sum_that_they_quantise(target):
    total = layer + image.rename(C="K") * 3
    codes = af.where(total > 255, 255, total).astype("uint8")
    plan = planned(af.max_pool(codes, {"H": 2, "W": 2}), target=target)
    assert [each.dtype.name for each in plan.kernels[-2].outputs] == ["uint8"]


def test_what_depends_only_on_fixed_variables_is_done_ahead():
    plan = planned(x * af.softmax(row, "C"))
    assert (len(plan.setup_kernels), len(plan.kernels)) == (1, 1)
    assert not planned(x * af.softmax(row, "C"), {row: row + 1}).setup_kernels


def test_equal_layers_share_one_source_without_their_names():
    first = af.placeholder({"secret": 9, "*/": 8}, name="*/ hidden")
    second = af.placeholder({"N": 9, "C": 8})
    sources = [
        af.executor(af.softmax(each, each.axes.names[1]), each).plan.kernels[0].source for each in (first, second)
    ]
    assert sources[0] == sources[1] and "secret" not in sources[0] and "hidden" not in sources[0]


def test_buffers_are_reused_along_a_chain():
    def peak(layers):
        y, weights = x, make.weight(C=48, K=48)
        for _ in range(layers):
            y = af.tanh(af.dot(y, weights, "C")).rename(K="C")
        return sum(slot.size for slot in planned(y).slots)

    assert peak(12) == peak(4)


def test_the_half_side_of_a_cast_is_the_one_stored():
    new = Leaves()
    x, weights = new.data("float16", T=32, C=16), new.weight("float16", K=16, C=16)
    normed = af.normalize(af.dot(x, weights, "C") + x.rename(C="K"), "K")
    narrowed = af.dot(x.astype("float32"), weights.astype("float32"), "C").astype("float16")
    for y in (normed, af.max_pool(narrowed, {"T": 2})):
        *_, first, second = planned(y, target=GPU).kernels
        assert [tensor.dtype.name for tensor in first.outputs.intersection(second.arguments)] == ["float16"]


@pytest.mark.parametrize("order", ["KC", "CK"])
def test_large_weights_in_half_are_read_in_half(order):
    new = Leaves()
    x, w = new.data("float16", N=1, C=512), new.weight("float16", **dict.fromkeys(order, 512))
    kernels = planned(af.dot(x, w, "C"), target=GPU).kernels
    assert [x.dtype for kernel in kernels for x in kernel.arguments if x.shape.count(512) == 2] == ["float16"]


def test_temporaries_of_open_sizes_take_turns_in_the_first_slots():
    tensors = [af.placeholder({"N": None, "C": width}) for width in (8, 16, 32, 32, 16)]
    slots = share_slots(dict(zip(tensors, [(0, 2), (1, 2), (2, 3), (4, 5), (6, 7)])))
    assert [len(slot.offsets) for slot in slots] == [3, 1, 1]
