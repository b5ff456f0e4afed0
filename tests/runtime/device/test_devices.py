import os
import sys
from pathlib import Path

import pytest
from compiling import output_of, start_python

import axfuse as af
from axfuse.runtime.device import drivers, ranking

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists drivers in files")


def test_a_device_is_found_by_index_or_by_part_of_its_name():
    for number, each in enumerate(af.devices()):
        assert af.device(number) is af.device(str(number)) is af.device(each) is each
        assert each.name[1:].upper() in af.device(each.name[1:].upper()).name.upper()


def test_gpus_come_first_and_nothing_is_listed_twice():
    found = af.devices()
    assert [each.kind for each in found] == sorted((each.kind for each in found), key=ranking.KINDS.index)
    assert len({each.cl_device for each in found}) == len(found)


def test_the_default_is_the_best_or_the_one_in_the_environment(monkeypatch):
    monkeypatch.delenv("AXFUSE_DEVICE", raising=False)
    assert af.device() is af.devices()[0]
    monkeypatch.setenv("AXFUSE_DEVICE", str(len(af.devices()) - 1))
    assert af.executor([]).device is af.devices()[-1]
    monkeypatch.setenv("AXFUSE_DEVICE", "abacus")
    with pytest.raises(af.DeviceError, match=r'"abacus" \(from AXFUSE_DEVICE\)'):
        af.device()


@pytest.mark.parametrize("which", ["abacus", 99, -1])
def test_a_missing_device_lists_those_there_are(which):
    with pytest.raises(af.DeviceError, match="There are: 0: "):
        af.device(which)


@pytest.fixture
def visible(tmp_path, monkeypatch):
    """The libraries that the loader is shown, on a machine with these .icd files and these drivers."""

    def visible(listed, nvidia=False, embedded=None):
        for number, library in enumerate(listed):
            (tmp_path / f"{number}.icd").write_text(library + "\n")
        monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
        monkeypatch.setattr(drivers, "_has_nvidia_driver", lambda: nvidia)
        monkeypatch.setattr(drivers, "embedded_runtime", lambda: embedded)
        with drivers.all_drivers_visible():
            found = drivers.system_drivers()
        assert os.environ["OCL_ICD_VENDORS"] == str(tmp_path)
        return found

    return visible


@linux
def test_our_drivers_are_added_beside_the_system_s(visible):
    found = visible(["libpocl.so", "/gone/libintelocl.so"], nvidia=True, embedded=Path("/env/libintelocl.so"))
    assert {"libpocl.so", "libnvidia-opencl.so.1", "/env/libintelocl.so"} <= set(found)


@linux
def test_a_driver_that_is_listed_is_not_added_again(visible):
    assert visible(["/usr/lib/libnvidia-opencl.so.1"], nvidia=True) == ["/usr/lib/libnvidia-opencl.so.1"]


@linux
def test_without_a_writable_temporary_folder_the_system_s_drivers_remain(visible, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert visible(["libpocl.so"], nvidia=True) == ["libpocl.so"]


@linux
def test_with_no_driver_the_error_says_what_to_install(tmp_path):
    script = """
        import pyopencl
        import axfuse as af

        def no_platforms():
            raise pyopencl.LogicError("clGetPlatformIDs failed")

        pyopencl.get_platforms = no_platforms
        print(af.devices(), af.reference(af.full({}, 2) + 1)())
        try:
            af.executor([])
        except af.DeviceError as error:
            print(error)
    """
    output = output_of(start_python(script))
    assert "[] 3.0" in output and "pocl-opencl-icd" in output


@pytest.mark.skipif(drivers.embedded_runtime() is None, reason="Intel's runtime is not installed")
def test_the_embedded_runtime_needs_no_set_up(tmp_path):
    script = "import axfuse as af; print([each.platform for each in af.devices()])"
    assert "Intel" in output_of(start_python(script, OCL_ICD_VENDORS=tmp_path))


@pytest.fixture
def vendors(tmp_path, monkeypatch):
    """A system with one driver, and a Python environment with one that works and one that is gone."""
    own = tmp_path / "conda/etc/OpenCL/vendors"
    for file, library in {
        tmp_path / "system/a.icd": "libsystem.so",
        tmp_path / "elsewhere/b.icd": "libelsewhere.so",
        own / "pocl.icd": __file__,
        own / "dead.icd": "/gone/libintelocl.so",
    }.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(library + "\n")
    monkeypatch.setattr(drivers, "_SYSTEM_VENDORS", str(tmp_path / "system"))
    for name in ("prefix", "base_prefix"):
        monkeypatch.setattr(sys, name, str(tmp_path / "conda"))
    for name in ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@linux
@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, ["libsystem.so", __file__]),
        ({"OCL_ICD_VENDORS": ""}, ["libsystem.so", __file__]),
        ({"OCL_ICD_VENDORS": "a.icd"}, ["libsystem.so"]),
        ({"OCL_ICD_VENDORS": "elsewhere"}, ["libelsewhere.so"]),
        ({"OCL_ICD_VENDORS": "elsewhere/b.icd"}, ["libelsewhere.so"]),
        ({"OCL_ICD_VENDORS": "libnamed.so"}, ["libnamed.so"]),
        ({"OPENCL_VENDOR_PATH": "elsewhere"}, ["libelsewhere.so"]),
        ({"OPENCL_VENDOR_PATH": "elsewhere", "OCL_ICD_VENDORS": "b.icd"}, ["libelsewhere.so"]),
    ],
)
def test_drivers_are_found_where_a_loader_looks(vendors, monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert drivers.system_drivers() == expected


def test_on_windows_the_embedded_runtime_is_added_to_the_loader_s_list(tmp_path, monkeypatch):
    packages, library = tmp_path / "Lib/site-packages", tmp_path / "Library/bin/intelocl64.dll"
    packages.mkdir(parents=True)
    library.parent.mkdir(parents=True)
    library.touch()
    monkeypatch.setenv("OCL_ICD_FILENAMES", "mine.dll")
    before = dict(os.environ)
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setattr(sys, "path", [str(packages)])
        with drivers.all_drivers_visible():
            listed = os.environ["OCL_ICD_FILENAMES"]
        assert "apt" not in drivers.advice()
    assert listed == f"mine.dll;{library.resolve()}" and dict(os.environ) == before
