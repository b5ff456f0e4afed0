import numpy as np
import pytest
from compiling import Leaves, check, output_of, start_python

import axfuse as af
from axfuse.runtime.device import fma, processor
from axfuse.runtime.device.quirks import INTEL_CPU, POCL_CPU


def test_the_verdict_is_kept_for_each_driver(device, cache_folder, monkeypatch):
    timings = [40, 0.5]
    monkeypatch.setattr(fma, "_slowness", lambda context: timings.pop(0))
    verdicts = [fma.is_emulated(device.context, identity) for identity in ("old", "new", "old", "new")]
    assert verdicts == [True, False, True, False]


def test_where_it_is_emulated_kernels_multiply_and_add(device):
    x = af.placeholder({"N": 1})
    square_less_one = af.apply(af.ScalarOp("fused", "fma({0}, {0}, -1.0f)", lambda x: x * x - 1), x)
    results = [
        af.executor(square_less_one, x, device=device.imitating(emulated_fma=emulated))([1 + 2**-13])
        for emulated in (False, True)
    ]
    assert np.array_equal(results, [[2**-12 + 2**-26], [2**-12]])


def test_products_and_functions_stay_right_without_it(device):
    new = Leaves()
    a, b = new.data(M=19, K=37), new.data(K=37, N=21)
    check([af.dot(a, b, "K"), af.exp(80 * a), af.gelu(4 * a)], device.imitating(emulated_fma=True))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "emulated"), [("corei7", True), ("core-avx2", False)])
def test_the_probe_tells_a_processor_without_it(name, emulated, tmp_path):
    if not any(each.is_cpu and "Intel" in each.platform for each in af.devices()):
        pytest.skip("only Intel's runtime can compile for an older processor")
    script = "import axfuse as af; print(next(d for d in af.devices() if d.is_cpu).target.emulated_fma)"
    output = output_of(start_python(script, CL_CONFIG_CPU_TARGET_ARCH=name, AXFUSE_CACHE_DIR=tmp_path))
    assert output.split()[-1] == str(emulated)


@pytest.mark.parametrize(("name", "lanes", "dots"), [("corei7", 4, ""), ("core-avx2", 8, "pairs")])
def test_tiles_and_dots_follow_the_processor_that_a_driver_is_told_of(name, lanes, dots, monkeypatch):
    monkeypatch.setenv("CL_CONFIG_CPU_TARGET_ARCH", name)
    monkeypatch.setattr(processor, "host_features", lambda: "avx2 avx_vnni avx512_vnni")
    assert (processor.most_lanes(INTEL_CPU), processor.claimed(processor.DOT_FEATURES[8], INTEL_CPU)) == (lanes, dots)
    assert processor.most_lanes(POCL_CPU) == 16
