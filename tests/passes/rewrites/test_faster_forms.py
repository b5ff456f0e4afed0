"""The passes that exchange an op for a faster form of it."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import CPU, GPU, WINDOW, Leaves, after, check, nodes_of, planned
from marks import slow
from template_cases import with_gradients

import axfuse as af
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.views import view_by_name
from axfuse.graph.tensor import count

make = Leaves()


def layer(shape, taps=(3, 3), filters=5, dtype="float32", **options):
    x, b = make.data(dtype, **shape), make.weight(dtype, K=filters)
    w = make.weight(dtype, K=filters, C=shape["C"] // options.get("groups", 1), R=taps[0], S=taps[1])
    return with_gradients(make, af.conv(x, w, "C", WINDOW, **options) + b, x, w, b)


IMAGE = {"N": 2, "C": 4, "H": 7, "W": 10}


@pytest.mark.parametrize(("side", "pad"), [(4, 0), slow(5, 1), (6, (2, 0)), slow(11, 1)])
@pytest.mark.parametrize("taps", [3, 5])
def test_winograd_keeps_the_values_at_any_length_and_pad(side, pad, taps):
    outputs = layer({"H": side + taps - 2, "C": 3, "N": 2, "W": side + taps - 3}, (taps, taps), pad=pad)
    assert planned(outputs, convolution="winograd").rewrites["winograd"]


@pytest.mark.slow
@pytest.mark.parametrize("taps", [3, 5])
def test_winograd_and_its_gradients_on_the_device(each_skeleton, taps):
    check(layer(IMAGE, (taps, taps), pad=1), each_skeleton, convolution="winograd", disable=("detect_dbias",))


@pytest.mark.slow
def test_winograd_on_dilated_and_upsampled_images(device):
    """Only the forward pass, which is a third of the kernels of the next two tests."""
    x, w = make.data(N=2, C=4, H=11, W=14), make.weight(K=5, C=4, R=3, S=3)
    outputs = [
        af.conv(x, w, "C", WINDOW, dilation=3, pad=(4, 1)),
        af.conv(af.upsample(make.data(N=2, C=4, H=5, W=4), {"H": 2, "W": 2}), w, "C", WINDOW, pad=1),
    ]
    assert planned(outputs, convolution="winograd").rewrites["winograd"] == 2
    check(outputs, device, convolution="winograd")


@pytest.mark.slow
@pytest.mark.parametrize(("dilation", "pad"), [(2, 2), (2, 0), (3, (4, 1)), ({"H": 1, "W": 4}, 3), (5, 5)], ids=str)
def test_winograd_takes_each_phase_of_a_dilated_window(each_skeleton, dilation, pad):
    outputs = layer({"N": 2, "C": 4, "H": 11, "W": 14}, dilation=dilation, pad=pad)
    setting = {"convolution": "winograd", "disable": ("detect_dbias",)}
    assert planned(outputs, **setting).rewrites["winograd"] == 3
    check(outputs, each_skeleton, **setting)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [2, 3])
def test_winograd_reads_through_upsampling(each_skeleton, scale):
    x, w = make.data(N=2, C=4, H=5, W=4), make.weight(K=5, C=4, R=3, S=3)
    y = af.conv(af.upsample(x, {"H": scale, "W": scale}), w, "C", WINDOW, pad=1)
    assert planned(y, convolution="winograd").rewrites["winograd"] == 1
    check(with_gradients(make, y, x, w), each_skeleton, convolution="winograd")


@pytest.mark.parametrize(("dilation", "skips"), [(1, False), (7, True), (20, True)])
def test_a_cpu_skips_taps_where_many_lie_in_the_padding(device, dilation, skips):
    outputs = layer({"N": 2, "H": 13, "W": 17, "C": 20}, filters=24, dilation=dilation, pad=dilation)
    assert any("continue;" in kernel.source for kernel in planned(outputs[0], convolution="direct").kernels) == skips
    check(outputs, device, convolution="direct")


def test_a_flattened_image_is_copied_to_the_order_of_the_matrix(each_skeleton):
    x, w = make.data(C=3, H=8, W=8), make.weight(K=16, C=3, R=3, S=3)
    flat = af.merge(af.relu(af.conv(x, w, "C", WINDOW)), ("K", "H", "W"), "F")
    y = af.dot(flat, make.weight(O=300, F=576), "F")
    assert (576,) in [each.shape for each in planned(y, disable=("pack_floats",)).kernels[-1].arguments]
    check(y, each_skeleton)


@pytest.mark.parametrize(
    "options",
    [{"taps": (3, 5)}, {"taps": (1, 1)}, {"stride": 2}, {"dilation": 8, "pad": 8}, {"dtype": "float16"}],
    ids=str,
)
def test_winograd_leaves_other_convolutions_alone(options):
    assert planned(layer(IMAGE, **options)[0], convolution="winograd").rewrites["winograd"] == 0


def test_a_direct_convolution_keeps_an_infinity_within_its_window(device):
    x, image = af.placeholder({"N": 8, "H": 16, "W": 16, "C": 64}), np.zeros((8, 16, 16, 64), "float32")
    image[0, 5, 5, 0] = np.inf
    y = af.conv(x, af.constant(np.ones((3, 3, 64, 64)), ("R", "S", "C", "K")), "C", WINDOW, pad=1)
    assert np.count_nonzero(af.executor(y, x, device=device, convolution="direct")(image)) == 9 * 64


def test_few_channels_are_unfolded_only_on_a_gpu_and_where_it_pays(gpu_skeleton):
    stem = layer({"N": 2, "C": 3, "H": 13, "W": 11}, (7, 7), stride=2, pad=3)
    options = {"copies": True, "disable": ("detect_dbias",)}
    assert planned(stem, target=GPU, **options).rewrites["unfold_channels"] == 2
    assert planned(stem, **options).rewrites["unfold_channels"] == 0
    assert planned(stem, target=GPU).rewrites["unfold_channels"] == 0
    assert planned(layer(IMAGE)[0], target=GPU, **options).rewrites["unfold_channels"] == 0
    check(stem, gpu_skeleton, **options)


def test_a_large_filter_gradient_is_unfolded_although_its_bias_then_needs_a_sum(gpu_skeleton, monkeypatch):
    monkeypatch.setattr("axfuse.passes.rewrites.unfold_channels._WORTH_A_LAUNCH", 0)
    stem = layer({"N": 2, "C": 3, "H": 13, "W": 11}, stride=2, pad=1)
    assert not nodes_of(planned(stem, target=GPU).roots, BiasGradient)
    check(stem, gpu_skeleton)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_operands_are_rounded_only_for_tensor_cores_and_when_allowed(precision):
    hopper = replace(GPU, cuda_capability=90, tensor_cores="wgmma", local_bytes=49152)
    outputs = layer(IMAGE, filters=8, pad=1)
    assert bool(planned(outputs, target=hopper, precision=precision).rewrites["round_operands"]) == (
        precision != "fp32"
    )
    assert planned(outputs, target=GPU, precision=precision).rewrites["round_operands"] == 0


def embedding():
    table = make.weight(V=50, D=6)
    rows = af.take(table, make.given(np.array([7, 49, 7, 0], "int32"), "T"), "V")
    return table, rows, af.grad(af.sum(rows * rows, ("T", "D")), table)


def test_a_sparse_update_is_in_place_and_every_reader_sees_the_old_table(each_skeleton):
    table, rows, gradient = embedding()
    shadow = make.weight(V=50, D=6)
    outputs, updates = [rows, table, gradient], {table: table - make.data() * gradient, shadow: shadow + table}
    assert planned(outputs, updates).rewrites["sparse_updates"] == 1
    check(outputs, each_skeleton, updates)


def test_two_sparse_updates_may_read_each_other_s_table(device):
    first, second, picks = make.weight(V=9, D=2), make.weight(V=9, D=2), make.given(np.array([3, 3], "int32"), "T")
    loss = af.sum(af.take(first, picks, "V") * af.take(second, picks, "V"), ("T", "D"))
    updates = {table: table - 0.5 * af.grad(loss, table) for table in (first, second)}
    assert planned(loss, updates).rewrites["sparse_updates"] == 2
    check(loss, device, updates)


def test_other_updates_are_dense():
    table, _, gradient = embedding()
    stepped = table - 0.1 * gradient
    cases = [
        ([stepped], stepped),
        ([stepped * 2], stepped),
        ([], table * 0.99 - 0.1 * gradient),
        ([], table - 0.1 * (gradient + table)),
        ([], table - make.data(V=50) * gradient),
    ]
    for outputs, new in cases:
        assert planned(outputs, {table: new}).rewrites["sparse_updates"] == 0


@pytest.mark.slow
def test_winograd_takes_a_filter_gradient_that_also_sums_the_bias_s(each_skeleton):
    outputs = layer(IMAGE, pad=1)
    rewrites = planned(outputs, convolution="winograd").rewrites
    assert (rewrites["detect_dbias"], rewrites["winograd"]) == (1, 4)
    check(outputs, each_skeleton, convolution="winograd")


@pytest.mark.parametrize(
    "options",
    [
        {"pad": (3, 0)},
        *map(slow, [{}, {"pad": 1}, {"dilation": 2, "pad": 2}, {"taps": (2, 5)}, {"stride": {"H": 1, "W": 2}}]),
    ],
    ids=str,
)
def test_few_filters_are_widened_by_their_taps(each_skeleton, options):
    outputs = layer({"N": 2, "C": 40, "H": 12, "W": 15}, filters=3, **options)
    setting = {"copies": True, "convolution": "direct"}
    assert planned(outputs, **setting).rewrites["widen_filters"] == 1
    check(outputs, each_skeleton, **setting)


@pytest.mark.slow
def test_the_gradient_to_an_image_is_widened_too(each_skeleton):
    outputs = layer({"H": 9, "W": 14, "C": 3}, filters=40, pad=1)
    assert planned(outputs, copies=True).rewrites["widen_filters"] == 1
    check(outputs, each_skeleton, copies=True)


def test_many_filters_and_small_images_are_not_widened():
    assert not planned(layer({"C": 40, "H": 12, "W": 15}, filters=32)[0], copies=True).rewrites["widen_filters"]
    assert not planned(layer({"C": 40, "H": 12, "W": 15}, filters=3)[0]).rewrites["widen_filters"]


@pytest.mark.parametrize(("channels", "side"), [slow(32, 8), (80, 9), slow(16, 37), slow(192, 12)])
def test_a_cpu_sums_a_group_s_channels_last(device, channels, side):
    x, scale = make.data(N=2, H=side, W=side, C=channels), make.weight(C=channels)
    y = af.group_norm(x + 3, "C", 8, ("H", "W"), scale, make.weight(C=channels))
    for stage in ("split_sums", "insert_contiguous"):
        assert planned(y, copies=True).rewrites[stage] >= 2
    peaks = af.max(af.split(x, "C", {"G": 8, "C": None}), ("H", "W", "C"))
    check([*with_gradients(make, y, x, scale), peaks], device, copies=True)


@pytest.mark.parametrize(("groups", "columns"), [(24, 4), slow(12, 4), slow(8, 8), (6, 8), slow(4, 16)])
def test_small_groups_get_short_vectors(device, groups, columns):
    outputs = layer({"N": 2, "H": 9, "W": 10, "C": 48}, filters=48, groups=groups, pad=1)
    wide = {"gpu": False, "vector_width": 16, "vector_registers": 32, "tensor_cores": ""}
    plan = planned(outputs[0], target=replace(CPU, **wide), copies=True)
    assert [node.op.tile.columns for node in nodes_of(plan.roots, Contract)] == [columns]
    if device.is_cpu:
        check(outputs, device.imitating(**wide), copies=True)


@pytest.mark.parametrize(("scale", "length"), [(2, 28), (2, 13), (4, 7), (2, 3)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_short_last_loop_shares_its_vectors(device, scale, length, dtype):
    x = af.upsample(make.data(dtype, C=3, W=length), {"W": scale})
    shuffled = af.merge(make.data(dtype, C=3, P=scale, W=length), ("W", "P"), "W")
    outputs = [x, af.exp(shuffled + af.iota(x.axes, "W").astype(dtype) / 64) * x]
    assert "vstore8(" in planned(x.astype("float32")).kernels[0].source
    check(outputs, device)


@pytest.mark.parametrize(
    ("multiplier", "options"), [(2, {"stride": 2, "pad": 1}), slow(3, {"taps": (5, 5)}), slow(4, {"dtype": "float16"})]
)
def test_a_few_filters_for_each_channel_are_still_a_plain_sum(each_skeleton, multiplier, options):
    outputs = layer({"N": 2, "C": 12, "H": 9, "W": 10}, filters=12 * multiplier, groups=12, **options)
    assert not nodes_of(planned(outputs[0]).optimised.roots, Contract)
    check(outputs, each_skeleton)


@pytest.mark.parametrize(("dtype", "terms", "columns"), [("float32", 300, 53), ("float16", 37, 96)])
def test_a_cpu_packs_changing_weights_by_transposing_squares(dtype, terms, columns, device):
    y = af.dot(make.data(dtype, N=9, C=terms), make.data(dtype, K=columns, C=terms), "C")
    assert "shuffle2" in planned(y).kernels[-1].source
    check(y, device)


def test_the_sum_of_a_strided_layers_data_gradient_stays_out_of_its_product():
    image, bias = make.data(H=8, W=8, C=4), make.data(C=4)
    y = af.conv(image + view_by_name(bias, image.axes, {}), make.weight(K=5, C=4, R=3, S=3), "C", WINDOW, 2, 1)
    (product,) = nodes_of(after(planned(af.grad(y, bias, make.data(K=5, H=4, W=4))), "lower_folds"), Contract)
    assert count(product) == count(image)
