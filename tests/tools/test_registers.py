"""The kernels for AMD's and Intel's GPUs, through their makers' compilers."""

import json
import shutil

import pytest
from compiling import Leaves, planned

import axfuse as af
from axfuse.codegen.program import Kernel
from axfuse.tools.cli import main
from axfuse.tools.gpu_compilers import MissingCompiler
from axfuse.tools.registers import CARDS, target_of

GREEDY = """
kernel void greedy(global float *a, int n) {
    float s[300];
    #pragma unroll
    for (int i = 0; i < 300; i++) s[i] = a[i * 64 + get_global_id(0)];
    for (int j = 0; j < n; j++) {
        #pragma unroll
        for (int i = 0; i < 300; i++) s[i] = fma(s[i], a[j], s[(i + 1) % 300]);
    }
    #pragma unroll
    for (int i = 0; i < 300; i++) a[i * 64 + get_global_id(0)] = s[i];
}"""
MODEST = "kernel void modest(global float *a) { a[get_global_id(0)] = exp(a[1]); }"


def usage(family, *sources):
    try:
        return CARDS[family].usage([Kernel("", source, "", 1, False) for source in sources])
    except MissingCompiler as error:
        pytest.skip(str(error))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["rdna3", "arc"])
def test_spills_and_faults_are_noticed(family):
    found = usage(family, GREEDY, MODEST)
    assert found["greedy"].spilled_bytes > 0 == found["modest"].spilled_bytes
    assert found["greedy"].registers > found["modest"].registers > 0
    with pytest.raises(af.Error, match="could not build"):
        usage(family, MODEST.replace("exp(", "exp(("))


@pytest.mark.slow
def test_a_function_that_amds_libraries_lack_is_noticed():
    usage("gcn", MODEST)
    with pytest.raises(af.Error, match="lack absent"):
        usage("gcn", "float absent(float);" + MODEST.replace("exp", "absent"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gcn", "rdna3", "xe"])
def test_the_compilers_offer_subgroups(family):
    (kernel,) = planned(af.softmax(Leaves().data(A=64, B=1024), "B"), target=target_of(family)).kernels
    assert "#ifdef SUBGROUPS" in kernel.source
    assert kernel.name in usage(family, kernel.source, "#ifndef SUBGROUPS\n#error\n#endif")


@pytest.mark.slow
@pytest.mark.parametrize("family, batch", [*((family, "1") for family in CARDS), ("rdna3", "16")])
def test_the_usual_models_build_without_spills(family, batch, capsys):
    usage(family, MODEST)
    if batch != "1" and not shutil.which("clang-16"):
        pytest.skip("clang 15 leaves half of the registers unused")
    status = main(["registers", "--family", family, "--batch", batch, "--json"])
    kernels = {name: x for each in json.loads(capsys.readouterr().out) for name, x in each["kernels"].items()}
    assert [name for name, kernel in kernels.items() if kernel["spilled_bytes"]] == []
    assert status == 0 and len(kernels) > 50


@pytest.mark.parametrize("family, package", [("gcn", "rocm-device-libs"), ("xe", "intel-opencl-icd")])
def test_a_missing_compiler_is_named(family, package, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(af.Error, match=package):
        CARDS[family].usage([])
