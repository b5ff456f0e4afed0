"""Binaries of Intel's CPU runtime without their bitcode."""

import numpy as np
import pyopencl as cl
import pytest

from axfuse.runtime.build import builder
from axfuse.runtime.build.machine_code import without_bitcode

SOURCE = "kernel void doubled(global float *x) { x[get_global_id(0)] = 2 * exp(x[get_global_id(0)]); }"


def test_what_is_left_is_smaller_and_runs(device):
    if "parses_bitcode" not in device.target.quirks:
        pytest.skip("this driver's binaries have another form")
    whole = bytes(cl.Program(device.context, SOURCE).build(builder.options(device), cache_dir=False).binaries[0])
    lean = without_bitcode(whole)
    assert len(lean) < len(whole) and without_bitcode(lean) == lean
    x = np.linspace(0, 1, 64, dtype=np.float32)
    buffer, found = cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x), np.empty_like(x)
    cl.Kernel(builder.from_binary(lean, device), "doubled")(device.queue, x.shape, None, buffer)
    cl.enqueue_copy(device.queue, found, buffer)
    np.testing.assert_allclose(found, 2 * np.exp(x), rtol=1e-5)


def test_a_driver_that_refuses_it_gets_the_whole_binary(device, monkeypatch):
    monkeypatch.setattr(builder, "without_bitcode", lambda binary: b"not a program" * 10)
    assert builder._from_source(SOURCE, device).kernel_names == "doubled"


@pytest.mark.parametrize("binary", [b"", b"// PTX", b"\x7fELF\1\1" + bytes(60)])
def test_another_form_stays_as_it_is(binary):
    assert without_bitcode(binary) == binary
