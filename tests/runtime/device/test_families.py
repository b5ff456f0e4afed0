"""GPUs as their drivers describe them, and the kernels that each family gets."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from compiling import GPU, WINDOW, Leaves, check, planned
from marks import slow
from template_cases import contractions, with_gradients

import axfuse as af
from axfuse.passes.gpu_families import GPU_FAMILIES
from axfuse.passes.tiling.gpu_tiles import gpu_tiles
from axfuse.runtime.build import builder
from axfuse.runtime.device.absent import described_device
from axfuse.runtime.device.families import (
    family_of,
    matrix_instruction_of,
    offers_half_arithmetic,
    offers_subgroups,
    units_of,
)
from axfuse.tools.devices import describe

AMD, INTEL = "Advanced Micro Devices, Inc.", "Intel(R) Corporation"
MALI = {"gpu": True, "family": "mali", "units": 4, "max_group": 256}


def reported(vendor, name, platform="", kind="GPU", extensions=""):
    facts = {"vendor": vendor, "name": name, "extensions": extensions, "max_compute_units": 96}
    return SimpleNamespace(**facts, type=getattr(cl.device_type, kind), platform=SimpleNamespace(name=platform))


@pytest.mark.parametrize(
    "device, family, units",
    [
        (reported(AMD, "gfx90a:sramecc+:xnack-"), "gcn", 96),
        (reported(AMD, "Ellesmere"), "gcn", 96),
        (reported(AMD, "gfx1030"), "rdna2", 96),
        (reported("AMD", "AMD Radeon RX 6800 XT (radeonsi, navi21, LLVM 17.0.6)", "rusticl"), "rdna2", 48),
        (reported(AMD, "gfx1100"), "rdna3", 96),
        (reported(AMD, "gfx1201"), "rdna3", 96),
        (reported(INTEL, "Intel(R) Iris(R) Xe Graphics"), "xe", 6),
        (reported("Intel", "Mesa Intel(R) Xe Graphics (TGL GT2)", "rusticl"), "xe", 96),
        (reported(INTEL, "Intel(R) Arc(TM) A770 Graphics"), "arc", 6),
        (reported(INTEL, "Graphics [0x56a0]", extensions="cl_intel_subgroup_matrix_multiply_accumulate"), "arc", 6),
        (reported("ARM", "Mali-G610 r0p0"), "mali", 96),
        (reported("QUALCOMM", "QUALCOMM Adreno(TM) 740"), "adreno", 96),
        (reported("Apple", "Apple M2 Pro"), "apple", 96),
        (reported("NVIDIA Corporation", "NVIDIA H100 80GB HBM3"), "", 96),
        (reported("Imagination Technologies", "PowerVR B-Series"), "", 96),
        (reported(INTEL, "AMD EPYC 7763", kind="CPU"), "", 96),
        (reported("Mesa/X.org", "llvmpipe (LLVM 15.0.6, 256 bits)", "rusticl"), "", 96),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_family_follows_from_what_a_device_reports(device, family, units):
    assert (family_of(device), units_of(device)) == (family, units)


@pytest.mark.parametrize("family", GPU_FAMILIES)
def test_tiles_suit_the_family_and_some_fit_the_weakest_device(family):
    target = replace(GPU, family=family)
    for tile in gpu_tiles((1, 4096, 4096, 4096), target):
        assert tile.patch_rows * tile.patch_columns <= target.hardware.patch
        assert tile.threads >= target.hardware.least_group
    assert gpu_tiles((1, 4096, 4096, 4096), replace(target, max_group=1, local_bytes=1024))


def test_the_family_reaches_another_machine_and_older_descriptions_still_open(device, tmp_path):
    def sent(facts):
        (tmp_path / "devices.json").write_text(json.dumps({"devices": [{"default": True, **facts}]}))
        return described_device(tmp_path / "devices.json", None).target

    facts = describe(device.imitating(**MALI, subgroups=True))
    assert sent(facts).family == "mali" and not sent(facts).subgroups  # those need a proof
    facts["target"]["family"] = "voodoo"
    with pytest.raises(af.Error, match="is not what"):
        sent(facts)
    del facts["target"]["family"]
    assert sent(facts).family == ""


def test_without_local_memory_a_product_stays_in_registers(device):
    make = Leaves()
    x, w, b = make.data(N=2, C=5, H=7, W=6), make.weight(K=7, C=5, R=3, S=3), make.weight(K=7)
    outputs = with_gradients(make, af.conv(x, w, "C", WINDOW, stride=2, pad=1) + b, x, w, b)
    sources = [kernel.source for kernel in planned(outputs, target=replace(GPU, family="mali")).kernels]
    products = [source for source in sources if "sums[i][j]" in source]
    assert len(products) == 3 and not any("barrier" in source or "local " in source for source in products)
    check(outputs, device, limits=MALI)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in GPU_FAMILIES if name])
def test_each_familys_products_are_right(family, device):
    make = Leaves()
    whole = af.dot(make.data(M=136, K=72), make.data(K=72, N=200), "K")
    quantised = af.dot(
        make.data(M=45, K=64), af.quantize(make.weight(N=37, K=64).numpy(), ("N", "K"), "K", "q4_0"), "K"
    )
    check([*contractions(), whole, quantised], device, limits=MALI | {"family": family})


@pytest.fixture
def with_subgroups(device):
    if not offers_subgroups(device.cl_device):
        pytest.skip("the device has no subgroups")
    return device.imitating(gpu=True, units=8, max_group=256, local_bytes=32768, subgroups=True)


def test_subgroups_pass_their_proof_and_total_rightly(with_subgroups):
    make = Leaves()
    outputs = [af.softmax(make.data(A=3, B=1031), "B"), af.normalize(make.data("float16", A=37, B=768), "B")]
    sources = "".join(kernel.source for kernel in planned(outputs, target=with_subgroups.target).kernels)
    assert "= subgroup_max_float(" in sources and "= subgroup_add_float(" in sources
    check(outputs, with_subgroups)
    assert with_subgroups.target.subgroups and "subgroups" in with_subgroups.proven


@pytest.mark.parametrize(
    "right, wrong",
    [
        ("NAN, sub_group_reduce_max(isnan(x))", "NAN, 0"),
        slow("subgroup_min_int(x) sub_group_reduce_min", "subgroup_min_int(x) sub_group_reduce_max"),
        slow("get_num_sub_groups();", "no_such_function();"),
    ],
)
def test_subgroups_that_fail_their_proof_are_not_used(right, wrong, with_subgroups, monkeypatch, cache_folder):
    def broken(kernels, device):
        return build([kernel._replace(source=kernel.source.replace(right, wrong)) for kernel in kernels], device)

    build, x = builder.build, af.placeholder({"A": 700})
    monkeypatch.setattr(builder, "build", broken)
    with_subgroups.binaries, with_subgroups.latest_binaries = {}, []
    with pytest.warns(UserWarning, match="subgroups are not used"):
        total = af.executor(af.sum(x, "A"), x, device=with_subgroups)
    assert total(range(700)) == sum(range(700)) and "sub_group" not in total.plan.kernels[0].source


@pytest.fixture
def with_halves(gpu_skeleton):
    if "cl_khr_fp16" not in gpu_skeleton.cl_device.extensions:
        pytest.skip("the device has no arithmetic in half")
    return gpu_skeleton.imitating(half_arithmetic=True)


def test_arithmetic_in_half_changes_no_bit(with_halves):
    x, y = (af.placeholder({"A": 2**16}, "float16") for _ in "xy")
    outputs = [af.relu(x * y + 3) - abs(y), x * 0.1 + y, af.clip(af.exp(x) * y, 0, 6), (x * 2.0**-30).astype("float32")]
    every = np.arange(2**16, dtype="uint16").view("float16")
    arrays = every, np.random.default_rng(0).permutation(every)
    fast, plain = (af.executor(outputs, x, y, device=with_halves.imitating(half_arithmetic=on)) for on in (True, False))
    for found, wanted in zip(fast(*arrays), plain(*arrays)):
        np.testing.assert_array_equal(found, wanted)
    assert re.search(r"convert_half\d?\(\w+\) \* convert_half", fast.plan.kernels[0].source)
    assert "convert_half" not in plain.plan.kernels[0].source


@pytest.mark.slow
def test_arithmetic_in_half_that_fails_its_proof_is_not_used(with_halves, monkeypatch, cache_folder):
    def truncating(kernels, device):
        wrong = r"convert_float\1(convert_half\1_rtz(\2 + \3))"
        sums = r"convert_float(\d?)\(convert_half\d?\((\w+)\) \+ convert_half\d?\((\w+)\)\)"
        return build([kernel._replace(source=re.sub(sums, wrong, kernel.source)) for kernel in kernels], device)

    build, x = builder.build, af.placeholder({"A": 1}, "float16")
    monkeypatch.setattr(builder, "build", truncating)
    with_halves.binaries, with_halves.latest_binaries = {}, []
    with pytest.warns(UserWarning, match="arithmetic in half is not used.*came out wrong"):
        assert af.executor(x + 3, x, device=with_halves)([2048]) == 2052


def test_arithmetic_in_half_needs_subnormal_numbers():
    usual = cl.device_fp_config.ROUND_TO_NEAREST | cl.device_fp_config.INF_NAN
    for config, offered in ((usual, False), (usual | cl.device_fp_config.DENORM, True)):
        assert offers_half_arithmetic(SimpleNamespace(extensions="cl_khr_fp16", half_fp_config=config)) == offered
    assert not offers_half_arithmetic(SimpleNamespace(extensions="cl_khr_fp64"))


def test_matrix_instructions_are_claimed_only_by_chips_that_have_them():
    claims = {"gfx1101": "wmma", "gfx90a:xnack-": "mfma", "gfx942": "mfma", "gfx906": "", "gfx1030": "", "gfx1201": ""}
    assert {name: matrix_instruction_of(reported(AMD, name)) for name in claims} == claims
    plain, split = (f"cl_intel_subgroup_{kind}matrix_multiply_accumulate" for kind in ("", "split_"))
    assert matrix_instruction_of(reported(INTEL, "Arc A770", extensions=f"{plain} {split}")) == "dpas"
    assert not matrix_instruction_of(reported(INTEL, "Arc B580", extensions=plain))
