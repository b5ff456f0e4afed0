"""Any fault in the cache on disk costs only a rebuild."""

import errno
import os
import tempfile
from dataclasses import replace

import pytest
from compiling import CPU, Leaves, output_of, planned, start_python

import axfuse as af
from axfuse.codegen import library
from axfuse.runtime.build import builder, cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AXFUSE_CACHE_DIR", str(tmp_path))
    return tmp_path / "programs"


@pytest.fixture
def builds(device, folder, monkeypatch):
    """Runs a graph as a new process would, and returns whether that took a build."""
    calls, build = [], builder.build
    monkeypatch.setattr(builder, "build", lambda *arguments: calls.append(1) or build(*arguments))

    def builds(addend=1, identity=device.identity):
        fresh, x = device.imitating(), af.placeholder({"A": 2})
        fresh.programs, fresh.identity = {}, identity
        calls.clear()
        assert af.executor(x + addend, x, device=fresh)([1, 2]).tolist() == [1 + addend, 2 + addend]
        return bool(calls)

    return builds


def test_keys_cover_source_options_device_and_driver(builds, device, monkeypatch):
    assert [builds(), builds()] == [True, False]
    assert builds(addend=2)
    assert builds(identity="another")
    assert device.name in device.identity and device.cl_device.driver_version in device.identity
    monkeypatch.setattr(builder, "options", lambda device: ["-w", "-DOTHER"])
    assert builds()


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "one bit wrong": lambda path: path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1])),
    "gone": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(builds, folder, damage):
    builds()
    for path in sorted(folder.iterdir()):
        DAMAGE[damage](path)
        assert [builds(), builds()] == [path.suffix != ".json", False]


def test_another_process_finds_the_text_of_every_kernel(folder):
    script = """
        import sys
        from compiling import CPU, GPU, planned
        from template_cases import EVERY_TEMPLATE

        plans = [planned(case(), target=target) for case in EVERY_TEMPLATE for target in (CPU, GPU)]
        print([(k.source, k.work_items, k.arguments, k.placed, k.lookups) for plan in plans for k in plan.launches])
        print("jinja2" in sys.modules)
    """
    first, second = (output_of(start_python(script)).splitlines() for _ in range(2))
    assert first[0] == second[0] and (first[1], second[1]) == ("True", "False")


def test_a_changed_compiler_or_target_writes_its_kernels_anew(folder, monkeypatch):
    def entries(target=CPU):
        planned(Leaves().data(A=64) + 1, target=target)
        return len(list(folder.glob("*.json")))

    assert [entries(), entries(), entries(replace(CPU, vector_width=4))] == [1, 1, 2]
    monkeypatch.setattr(library, "_compiler_digest", lambda: "another")
    assert entries() == 3


def test_a_binary_that_the_driver_refuses_is_rebuilt(builds, folder):
    builds()
    cache.save(next(folder.glob("*.bin")).name, b"not a program" * 10)
    assert [builds(), builds()] == [True, False]


def test_a_file_in_place_of_the_folder(builds, folder):
    folder.write_text("in the way")
    assert [builds(), builds()] == [True, True]
    assert folder.read_text() == "in the way"


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_read_only_cache_is_still_read(builds, monkeypatch):
    builds()
    monkeypatch.setattr(tempfile, "mkstemp", failing(errno.EROFS))
    monkeypatch.setattr(os, "utime", failing(errno.EROFS))
    assert [builds(), builds(addend=2), builds(addend=2)] == [False, True, True]


def test_a_full_disk_leaves_no_litter(builds, folder, monkeypatch):
    monkeypatch.setattr(os, "replace", failing(errno.ENOSPC))
    assert builds() and not list(folder.iterdir())


def test_trimming_drops_what_was_used_longest_ago(folder):
    for number in range(6):
        cache.save(str(number), bytes(9968))
        os.utime(folder / str(number), (number, number))
    cache.load("0")
    cache.trim(30_000)
    assert sorted(path.name for path in folder.iterdir()) == ["0", "4", "5"]


def test_eight_processes_share_one(folder):
    script = """
        import axfuse as af
        from axfuse.runtime.build import cache

        x = af.placeholder({"A": 2})
        for addend in (1, 2, 1, 2):
            af.device().programs.clear()
            assert af.executor(x + addend, x)([1, 2]).tolist() == [1 + addend, 2 + addend]
            cache.trim(8192)
    """
    for process in [start_python(script) for _ in range(8)]:
        output_of(process)
    assert not list(folder.glob(".writing-*"))
