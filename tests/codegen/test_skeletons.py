"""Both skeletons, at awkward sizes and on devices that are weaker than this one."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
from compiling import WINDOW, Leaves, check, planned, values
from marks import one_in, slow
from template_cases import EVERY_TEMPLATE, contractions, with_gradients

import axfuse as af
from axfuse.passes.tiling import choice as tiling
from axfuse.passes.tiling import gpu_tiles
from axfuse.passes.tiling.choice import CpuTile
from axfuse.runtime.build.binaries import binaries_for


def forcing(tile):
    return mock.patch.object(tiling, "candidates", lambda nest, context: [tile])


@pytest.mark.parametrize("case", EVERY_TEMPLATE)
def test_every_template(case, each_skeleton):
    check(case(), each_skeleton)


def test_products_at_primes_and_one(each_skeleton):
    make, outputs = Leaves(), []
    sizes = [(1, 1, 1), (1, 7, 131), (131, 1, 7), (7, 131, 1), (2, 2, 2), (3, 67, 263), (257, 5, 17), (131, 137, 521)]
    for (m, n, k), turn in zip(sizes, itertools.cycle(range(4))):
        left = make.data(M=m, K=k) if turn % 2 else make.data(K=k, M=m)
        outputs.append(af.dot(left, make.data(K=k, N=n) if turn // 2 else make.weight(N=n, K=k), "K"))
    check(outputs, each_skeleton)


@pytest.mark.slow
def test_convolutions_large_enough_for_layout_copies(each_skeleton):
    make = Leaves()
    x, w, b = make.data(N=5, C=37, H=19, W=17), make.weight(K=67, C=37, R=3, S=3), make.weight(K=67)
    outputs = with_gradients(make, af.conv(x, w, "C", WINDOW, pad=1) + b, x, w, b)
    assert planned(outputs, target=each_skeleton.target, disable=("winograd",)).rewrites["insert_contiguous"]
    check(outputs, each_skeleton, disable=("winograd",))


def one_past(rows, columns, depth):
    make = Leaves()
    product = af.dot(make.data(M=rows + 1, K=2 * depth + 1), make.data(K=2 * depth + 1, N=columns + 1), "K")
    return product + make.weight(N=columns + 1)


@pytest.mark.parametrize("tile", one_in(3, gpu_tiles._GPU_TILES), ids=str)
def test_every_gpu_tile(tile, gpu_skeleton):
    if tile.threads > gpu_skeleton.target.max_group or tile.local_bytes > gpu_skeleton.target.local_bytes:
        pytest.skip("the tile does not fit this device")
    with forcing(replace(tile, parts=1 + tile.depth // 16)):
        check(one_past(tile.rows, tile.columns, tile.depth), gpu_skeleton)


REGISTER_TILES = [(rows, vectors) for vectors in (1, 2, 3, 4) for rows in range(1, 7 if vectors == 4 else 9)]


@pytest.mark.parametrize("shape", one_in(3, REGISTER_TILES), ids=str)
def test_every_register_tile(shape, cpu):
    rows, vectors = shape
    width = (4, 8, 16)[(rows + vectors) % 3]
    tile = CpuTile(rows, vectors * width, 2 * rows, 2 * vectors * width, depth=8, parts=1 + rows % 2)
    with forcing(tile):
        check(one_past(tile.block_rows, tile.block_columns, 16), cpu, limits={"vector_width": width})


def uses(word, outputs, cpu, **setting):
    return any(word in kernel.source for kernel in planned(outputs, target=cpu.target, **setting).kernels)


@pytest.mark.parametrize(("rows", "width"), [(6, 16), slow(8, 8), (7, 4), slow(1, 8)])
def test_rows_that_lie_side_by_side_are_packed_in_bands(rows, width, cpu):
    make, setting = Leaves(), {"limits": {"vector_width": width}, "disable": ("winograd",)}
    x, w = make.data(N=2, H=7, W=5, C=144), make.weight(R=3, S=3, C=144, K=19)
    outputs = [
        af.dot(make.data(K=41, M=523), make.data(K=41, N=4 * width + 1), "K"),
        af.dot(make.data("float16", B=2, K=32, M=211), make.data("float16", B=2, K=32, N=2 * width), "K"),
        with_gradients(make, af.conv(x, w, "C", WINDOW), w)[1],
    ]
    with forcing(CpuTile(rows, width, 211 // rows * rows, 4 * width, depth=16, parts=1 + rows % 2)):
        assert all(uses("band[", output, cpu, **setting) for output in outputs)
        check(outputs, cpu, **setting)


def test_kernels_that_prefetch_past_the_end_of_a_tensor(cpu):
    make = Leaves()
    x = make.data(M=1031, K=260)
    outputs = [af.dot(x, make.weight(K=260, N=70), "K"), af.softmax(x, "K")]
    with forcing(CpuTile(6, 32, 48, 64, depth=256)):
        assert all(uses("prefetch", output, cpu) for output in outputs)
        check(outputs, cpu)


def test_a_large_filter_is_updated_in_its_own_order(cpu):
    make = Leaves()
    x, w = make.data(N=8, H=6, W=6, C=176), make.weight(K=168, C=176, R=3, S=3)
    y, gradient = with_gradients(make, af.conv(x, w, "C", WINDOW, pad=1), w)
    updates = {w: w - 0.5 * gradient}
    plan = planned(y, updates, cpu.target, disable=("winograd",))
    assert any("many cache lines" in each.reason for group in plan.optimised.groups for each in group.boundaries)
    check(y, cpu, updates, disable=("winograd",))


@pytest.mark.parametrize("width", [4, slow(8), slow(16)])
def test_vector_widths(width, cpu):
    if width != cpu.target.vector_width:
        limits = {"vector_width": width, "vector_registers": 32 if width == 16 else 16}
        check([output for case in EVERY_TEMPLATE for output in case()], cpu, limits=limits, copies=True)


@pytest.mark.parametrize("group", [slow(1), 64])
def test_small_work_groups_and_little_local_memory(group, device):
    limits = {"gpu": True, "units": 4, "max_group": group, "local_bytes": 16384, "fp64": False, "tensor_cores": ""}
    outputs = [output for case in EVERY_TEMPLATE for output in case()]
    plan = planned(outputs, target=device.target, limits=limits)
    assert max(kernel.group_size for kernel in plan.launches) <= group
    assert not any("double" in kernel.source for kernel in plan.launches)
    check(outputs, device, limits=limits)


def test_kernels_keep_within_16_kb_of_local_memory(device):
    weak = device.imitating(gpu=True, units=1, max_group=256, local_bytes=16384, tensor_cores="")
    a, b, c = (af.placeholder(axes) for axes in ({"M": 1024, "K": 512}, {"K": 512, "N": 1024}, {"A": 4096, "B": 8}))
    moments = [reduction(c * n, "A") for n in (2, 3) for reduction in (af.sum, af.max, af.min)]
    kernels = af.executor([af.dot(a, b, "K"), *moments], a, b, c, device=weak).plan.program.kernels
    for name, program in binaries_for(kernels, weak).items():
        used = cl.Kernel(program, name).get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, weak.cl_device)
        assert used <= 16384 + 64, name  # some drivers count a few bytes of their own


def test_a_gpu_stores_shuffled_channels_in_vectors(gpu_skeleton):
    make = Leaves()
    x = make.data(N=9, C=116)
    for _ in range(2):
        joined = af.concat([x[{"C": slice(58)}], af.relu(make.data(N=9, C=58))], "C")
        x = af.merge(af.split(joined, "C", {"G": 2, "C": 58}), ("C", "G"), "C")
    (kernel,) = planned(x, target=gpu_skeleton.target).kernels
    assert "*(global float4 *)(out0" in kernel.source
    check(x, gpu_skeleton)


def test_a_long_sweep_that_no_team_divides(gpu_skeleton):
    check([af.max(Leaves().data(A=3, B=length), "B") for length in (9001, 25088)], gpu_skeleton)


def test_without_float64_the_error_names_the_op(device):
    x = af.placeholder({"A": 4})
    with pytest.raises(af.DeviceError, match=r"no float64.*test_skeletons.py"):
        af.executor(af.exp(x.astype("float64")), x, device=device.imitating(fp64=False))(np.zeros(4))


@pytest.mark.slow
def test_winograd_at_awkward_sizes(each_skeleton):
    outputs = contractions()[4:5]
    assert planned(outputs, target=each_skeleton.target, convolution="winograd").rewrites["winograd"]
    check(outputs, each_skeleton, convolution="winograd")


@pytest.mark.parametrize("parts", [(8, 8), (26, 26, 7, 45), slow((12, 12)), slow((1, 40, 3, 200))])
def test_vectors_inside_across_and_beyond_the_parts_of_a_join(parts, cpu):
    make = Leaves()
    joined = af.concat([af.tanh(make.data(N=5, C=length)) * place for place, length in enumerate(parts, 1)], "C")
    check([af.exp(joined), af.flip(joined, "C") + 1, af.pad(joined, {"C": (37, 21)})[{"C": slice(1, None, 2)}]], cpu)


@pytest.mark.parametrize(("colours", "dtype"), [(3, "float32"), (2, "float16"), (5, "uint8"), slow(7, "float64")])
def test_a_short_last_axis_is_interleaved_in_vectors(colours, dtype, cpu):
    image = Leaves().given(np.arange(colours * 4 * 37).reshape(colours, 4, 37).astype(dtype), "C", "H", "W")
    y = af.pad(image, {"H": 1, "W": (2, 1)}).order("H", "W", "C")
    assert "shuffle2" in planned(y).kernels[0].source
    check(y, cpu)


def test_a_stencil_prefetches_only_what_a_later_strip_is_the_first_to_read(cpu):
    y = af.max_pool(Leaves().data(H=128, W=128, C=64), {"H": 3, "W": 3}, stride=2, pad=1)
    (source,) = [kernel.source for kernel in planned(y).kernels]
    assert source.count("prefetch_x8(in0") == 4 * source.count("vstore8(")
    check(y, cpu)


def test_tiles_of_a_short_sum_keep_within_long_lines(cpu):
    x, w = af.placeholder({"C": 3, "H": None, "W": None}), Leaves().weight(K=16, C=3, R=3, S=3)
    y = af.conv(x, w, "C", WINDOW, stride=2, pad=1).order("H", "W", "K")
    f = af.executor(y, x, device=cpu)
    for shape in [(3, 250, 301), (3, 9000, 9), (3, 4500, 16)]:  # the second has lines that are shorter than a tile
        np.testing.assert_allclose(f(values(shape)), af.reference(y, x)(values(shape)), atol=1e-5)
    assert f.compilations == 1 and any("line_start" in kernel.source for kernel in f.plan_for(shape).kernels)


def test_a_window_that_typically_stays_inside_is_still_padded_where_it_does_not(cpu):
    x = af.placeholder({"H": None, "W": None, "C": 16})
    y = af.avg_pool(x, {"H": 5, "W": 5}, stride=4, pad=2)
    f = af.executor(y, x, device=cpu)
    for shape in [(20 + extra, 40 + extra, 16) for extra in range(4)]:
        np.testing.assert_allclose(f(values(shape)), af.reference(y, x)(values(shape)), atol=1e-6)
