"""Every template on PoCL, and under Oclgrind, which reports invalid accesses and races."""

import shutil

import pytest
from compiling import check, output_of, start_python
from marks import slow
from template_cases import EVERY_TEMPLATE

import axfuse as af

SKELETONS = {
    "cpu": {"gpu": False, "units": 2, "vector_width": 8},
    "gpu": {"gpu": True, "units": 4, "max_group": 64, "local_bytes": 32768},
}
# Oclgrind 21.10 misreads its optimiser's vectors of bits: `a == b ? (int4)1 : (int4)0` comes out as 255.
OCLGRIND = ("oclgrind", "--data-races", "--uniform-writes", "--check-api", "--build-options", "-cl-opt-disable")
needs_oclgrind = pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")


@pytest.mark.parametrize("skeleton", ["cpu", slow("gpu")])
def test_pocl(skeleton, device):
    found = [each for each in af.devices() if "Portable" in each.platform and each.is_cpu]
    if not found or found[0] is device:
        pytest.skip("PoCL is not installed, or is running all of the tests")
    check([output for case in EVERY_TEMPLATE for output in case()], found[0], limits=SKELETONS[skeleton])


def under_oclgrind(script, tmp_path):
    """What Oclgrind found wrong."""
    log = tmp_path / "oclgrind.log"
    options = {"AXFUSE_CACHE_DIR": tmp_path, "AXFUSE_DEVICE": "oclgrind"}
    output_of(start_python(script, *OCLGRIND, "--log", str(log), **options))
    return log.read_text()


@needs_oclgrind
@pytest.mark.parametrize("skeleton", ["cpu", slow("gpu")])
def test_oclgrind_finds_nothing(skeleton, tmp_path):
    script = f"""
        import axfuse as af
        from compiling import check
        from template_cases import EVERY_TEMPLATE, contractions

        for case in EVERY_TEMPLATE:
            check(case(), af.device(), limits={SKELETONS[skeleton]})
        check(contractions()[:5], af.device(), limits={SKELETONS[skeleton]}, copies=True, convolution="winograd")
    """
    assert not under_oclgrind(script, tmp_path)


@needs_oclgrind
@pytest.mark.slow
def test_oclgrind_finds_nothing_in_products_without_local_memory(tmp_path):
    script = f"""
        import axfuse as af
        from compiling import check
        from template_cases import contractions

        check(contractions(), af.device(), limits={SKELETONS["gpu"] | {"family": "mali"}})
    """
    assert not under_oclgrind(script, tmp_path)


@pytest.mark.slow
@needs_oclgrind
def test_oclgrind_would_notice_a_missing_barrier(tmp_path):
    script = f"""
        import axfuse as af
        from axfuse.runtime.build import builder

        build = builder.build
        broken = lambda kernel: kernel._replace(source=kernel.source.replace("barrier(", "("))
        builder.build = lambda kernels, device: build(list(map(broken, kernels)), device)
        x = af.placeholder({{"A": 500}})
        af.executor(af.sum(x, "A"), x, device=af.device().imitating(**{SKELETONS["gpu"]}))(list(range(500)))
    """
    assert "data race" in under_oclgrind(script, tmp_path)
