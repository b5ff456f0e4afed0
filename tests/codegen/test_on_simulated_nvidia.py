"""NVIDIA's kernels without its hardware. `--simulate` runs any other test there too."""

import numpy as np
import pytest
from marks import slow
from simulator import simulated_device, take_fault

import axfuse as af
from axfuse.codegen.contraction import bulk
from axfuse.runtime.proofs.gpu_dots import prove_byte_dots
from axfuse.runtime.proofs.relays import prove_relays
from axfuse.runtime.proofs.tensor_cores import prove_tensor_cores
from axfuse.tools import selftest
from axfuse.tools.selftest_cases import CASES


@pytest.fixture
def h100():
    return simulated_device() or pytest.skip("the simulator needs PoCL and gcc, on Linux for x86-64")


@pytest.mark.parametrize("prove", [prove_tensor_cores, slow(prove_byte_dots), slow(prove_relays)])
def test_the_fastest_paths_pass_their_proofs(h100, prove):
    prove(fresh := h100.imitating())
    assert fresh.target == h100.target


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if not case.large], ids=lambda case: case.name)
def test_the_selftest_passes(h100, case):
    result = selftest.check(case, h100)
    assert result["status"] == "ok", result["reason"]


@pytest.mark.slow
def test_a_barrier_that_nobody_reaches_is_noticed(h100, monkeypatch):
    prove_tensor_cores(h100)
    body = bulk.BulkContraction.body
    monkeypatch.setattr(bulk.BulkContraction, "body", lambda self: body(self).replace("b64 [%0], 1;", "b64 [%0], 2;"))
    a, b = (af.placeholder({name: 512, "K": 512}, "float16") for name in "MN")
    af.executor(af.dot(a, b, "K"), a, b, device=h100)(*np.ones((2, 512, 512)))
    assert "waits for ever" in take_fault()


@pytest.mark.parametrize("dtype", ["float16", slow("bfloat16")])
def test_activations_of_every_half_are_within_one_last_place(h100, dtype):
    device = af.device() if af.device().target.cuda_capability else h100
    x, every = af.placeholder({"A": 2**16}, dtype), np.arange(2**16, dtype="uint16").view(dtype)
    outputs = [af.gelu(x), af.gelu(x, approximate=True), af.silu(x), af.sigmoid(x)]
    for got, wanted in zip(af.executor(outputs, x, device=device)(every), af.reference(outputs, x)(every)):
        with np.errstate(all="ignore"):
            got, wanted = (each.astype(dtype) for each in (got, wanted))
            apart = np.abs(got.view("int16").astype(int) - wanted.view("int16"))
            tiny = np.abs(got.astype("float32") - wanted.astype("float32")) < 1e-24
            assert np.all((apart <= 1) | tiny | (np.isnan(got) & np.isnan(wanted)))


@pytest.mark.parametrize("divisor", [6, 255, 0.1, 1 - 2**-24, 3e-9])
def test_a_division_by_a_constant_is_rounded_correctly(h100, divisor):
    device = af.device() if af.device().target.cuda_capability else h100
    data = np.arange(0, 2**32, 65521).astype("uint32").view("float32")
    data = np.concatenate([np.float32([1, 0.0, -0.0, 3, np.inf, -np.inf, 3 * 2**-149, 9 * 2**-149]), data])
    for length in (len(data) // 4 * 4, 3):  # in vectors, and one by one
        x = af.placeholder({"A": length})
        f = af.executor(x / divisor, x, device=device)
        with np.errstate(all="ignore"):
            found, wanted = f(data[:length]), data[:length] / np.float32(divisor)
        assert "by_constant" in f.plan.kernels[0].source
        np.testing.assert_array_equal(found, wanted)
        np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))
