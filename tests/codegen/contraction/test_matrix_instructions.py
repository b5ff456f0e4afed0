"""AMD's and Intel's matrix instructions, against emulations of what their makers' manuals say."""

from dataclasses import replace

import pytest
from compiling import WINDOW, Leaves, check, planned
from marks import slow

import axfuse as af
from axfuse.passes.tiling.matrix_instructions import MATRIX_INSTRUCTIONS
from axfuse.runtime.build import builder
from axfuse.runtime.proofs import matrix_instructions as proof
from axfuse.tools.gpu_compilers import MissingCompiler, amd_usage, intel_usage
from axfuse.tools.registers import target_of

# Where each element lies, as (lane, half) of A[i][k] and of B[k][j], and (lane, register) of D[i][j]. The sources are
# AMD's Matrix Instruction Calculator, and the specification of cl_intel_subgroup_matrix_multiply_accumulate.
MANUALS = {
    # Each half of the wave computes its rows from its own copy of the operands.
    "wmma": ("i + 16 * (i % 2), k", "j + 16 * (i % 2), k", "j + 16 * (i % 2), i / 2"),
    "mfma": ("i + 16 * (k / 4), k % 4", "j + 16 * (k / 4), k % 4", "j + 16 * (i / 4), i % 4"),
    "dpas": ("k / 2, 2 * i + k % 2", "j, k", "j, i"),
}
SHAPES = {"wmma": (32, 16, 8, 8), "mfma": (64, 16, 2, 4), "dpas": (8, 8, 8, 8)}  # lanes, side, words and sums
EMULATION = """
#ifndef EMULATED
#define EMULATED
#define HALF_AT(operand, lane, place) vload_half(place, (local half *)(registers + ((first + lane) * 2 + operand) * 8))
#define REGISTER_AT(lane, place) (lane == me - first ? place : -1)
static float{sums} emulated(uint{words} a, uint{words} b, float{sums} c, local uint *registers) {{
    const int me = get_local_id(0), first = me - me % {lanes};
    barrier(CLK_LOCAL_MEM_FENCE);
    vstore{words}(a, 0, registers + me * 16);
    vstore{words}(b, 0, registers + me * 16 + 8);
    barrier(CLK_LOCAL_MEM_FENCE);
    float d[{sums}];
    vstore{sums}(c, 0, d);
    for (int place = 0; place < {side} * {side}; place++) {{
        const int i = place / {side}, j = place % {side}, mine = REGISTER_AT(({}), ({}));
        for (int k = 0; k < 16 && mine >= 0; k++) d[mine] += HALF_AT(0, {left}) * HALF_AT(1, {right});
    }}
    return vload{sums}(0, d);
}}
#endif
"""


@pytest.fixture
def emulating(gpu_skeleton, monkeypatch):
    def device_with(name, **changes):
        (left, right, result), (lanes, side, words, sums) = MANUALS[name], SHAPES[name]
        sizes = {"lanes": lanes, "side": side, "words": words, "sums": sums}
        text = EMULATION.format(*result.split(","), left=left, right=right, **sizes)
        row = MATRIX_INSTRUCTIONS[name]._replace(call="emulated({a}, {b}, {c}, registers)", attribute="", **changes)
        monkeypatch.setitem(MATRIX_INSTRUCTIONS, name, row)

        def with_emulation(kernel):
            source = kernel.source.replace("local uint a_tile", "local uint registers[256 * 16];\nlocal uint a_tile")
            return kernel._replace(source=text + source) if source != kernel.source else kernel

        build = builder.build
        monkeypatch.setattr(builder, "build", lambda kernels, device: build(list(map(with_emulation, kernels)), device))
        return gpu_skeleton.imitating(matrix_instruction=name)

    return device_with


def products():
    make = Leaves()
    x, w = make.data("float16", N=2, C=12, H=13, W=9), make.weight("float16", K=40, C=12, R=3, S=3)
    linear = af.dot(make.data("float16", M=128, K=96), make.weight("float16", K=96, N=64), "K")
    return [
        af.relu(af.conv(x, w, "C", WINDOW, stride=2, pad=1) + make.weight("float16", K=40)),
        af.gelu(linear + make.weight("float16", N=64)),
        af.dot(make.data("float16", B=2, K=19, M=35), make.data("float16", B=2, N=67, K=19), "K"),
        af.dot(make.data("float16", M=33, K=1030), make.data("float16", K=1030, N=34), "K"),
    ]


@pytest.mark.parametrize("name", ["wmma", slow("mfma"), slow("dpas")])
def test_the_known_products_come_out_on_the_emulation(name, emulating, cache_folder):
    assert proof.multiplies_exactly(emulating(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", MATRIX_INSTRUCTIONS)
def test_convolutions_epilogues_and_ragged_products(name, emulating, monkeypatch, cache_folder):
    device = emulating(name)
    monkeypatch.setattr(proof, "_verdict", lambda device: proof.FASTER)
    assert sum("emulated(" in kernel.source for kernel in planned(products(), target=device.target).kernels) == 4
    check(products(), device)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"result_row": "{i} + lane / 16 * 8"}, {"left": ("lane % 16", "7 - {i}")}])
def test_the_trial_notices_another_layout(change, emulating, cache_folder):
    assert proof.trial(emulating("wmma", **change)) == proof.WRONG


@pytest.mark.parametrize("seconds, verdict", [(0.5, proof.FASTER), (0.99, proof.SLOWER)])
def test_it_has_to_be_faster(seconds, verdict, gpu_skeleton, monkeypatch):
    monkeypatch.setattr(proof, "multiplies_exactly", lambda device: True)
    monkeypatch.setattr(proof, "_seconds", lambda device: seconds if device.target.matrix_instruction else 1)
    assert proof.trial(gpu_skeleton.imitating(matrix_instruction="dpas")) == verdict


@pytest.mark.slow
def test_a_device_without_the_instruction_it_claims_does_without(gpu_skeleton, cache_folder):
    if gpu_skeleton.target.matrix_instruction == "mfma":
        pytest.skip("the device has it")
    device, make = gpu_skeleton.imitating(matrix_instruction="mfma"), Leaves()
    with pytest.warns(UserWarning, match="mfma failed its trial"):
        check(af.dot(make.data("float16", M=64, K=32), make.data("float16", K=32, N=64), "K"), device)
    assert (
        not device.target.matrix_instruction and proof._verdict(device.imitating(matrix_instruction="mfma")) == "wrong"
    )
    assert list(cache_folder.glob("*.trial"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, family, usage, chip",
    [
        ("wmma", "rdna3", amd_usage, "gfx1100"),
        ("mfma", "gcn", amd_usage, "gfx90a"),
        ("dpas", "arc", intel_usage, "acm-g10"),
    ],
)
def test_the_makers_compilers_build_them_without_spills(name, family, usage, chip):
    kernels = planned(products(), target=replace(target_of(family), matrix_instruction=name)).kernels
    kernels = [kernel for kernel in kernels if "sums0_0" in kernel.source]
    try:
        found = usage(kernels, chip)
    except MissingCompiler as error:
        pytest.skip(str(error))
    lanes = MATRIX_INSTRUCTIONS[name].lanes
    assert [(found[kernel.name].lanes, found[kernel.name].spilled_bytes) for kernel in kernels] == [(lanes, 0)] * 4
