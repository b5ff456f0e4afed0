"""Any fault in the cache on disk costs only a rebuild."""

import errno
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from compiling import output_of, start_python

import axfuse as af
from axfuse.graph.origin import Origin, inheriting
from axfuse.runtime.build import builder, cache


@pytest.fixture
def folder(cache_folder):
    return cache_folder


@pytest.fixture
def builds(device, folder, monkeypatch):
    """Runs a graph as a new process would, and returns whether that took a build."""
    calls, build = [], builder.build
    monkeypatch.setattr(builder, "build", lambda *arguments: calls.append(1) or build(*arguments))

    def builds(addend=1, identity=device.identity):
        fresh, x = device.imitating(), af.placeholder({"A": 2})
        fresh.binaries, fresh.identity = {}, identity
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


def test_another_process_runs_no_pass_and_writes_no_kernel(folder):
    script = """
        import sys
        import axfuse as af
        from axfuse.codegen import compilation
        from compiling import as_graph
        from template_cases import EVERY_TEMPLATE

        passes, optimise = [], compilation.optimise
        compilation.optimise = lambda *arguments: passes.append(1) or optimise(*arguments)
        graphs = [as_graph(case()) for case in EVERY_TEMPLATE]
        devices = [af.device(), af.device().imitating(gpu=True, units=8, max_group=256, local_bytes=32768)]
        plans = [af.executor(graph.outputs, *graph.feeds, device=each).plan for graph in graphs for each in devices]
        print([([k.source for k in plan.kernels], plan.rewrites, plan.op_count, plan.peak_bytes) for plan in plans])
        print(bool(passes), "jinja2" in sys.modules)
    """
    first, second = (output_of(start_python(script)).splitlines() for _ in range(2))
    assert first[0] == second[0] and (first[1], second[1]) == ("True True", "False False")


def test_a_changed_graph_option_target_or_compiler_is_compiled_anew(folder, device, monkeypatch):
    def is_new(op=af.exp, lengths=(4, 4), dtype="float32", **options):
        before, x = set(folder.glob("*.json")), af.placeholder(dict(zip("AB", lengths)), dtype)
        af.executor(af.dot(op(x), x.rename(B="C"), "A"), x, **options)
        return set(folder.glob("*.json")) != before

    assert [is_new(), is_new()] == [True, False]
    own = [af.ScalarOp("own", text, np.negative) for text in ("-{0}", "0 - {0}")]
    changes = [
        {"op": af.log},
        *({"op": lambda x, number=number: x * number} for number in (0.0, -0.0)),
        *({"op": lambda x, op=op: af.apply(op, x)} for op in own),
        {"lengths": (4, 5)},
        {"dtype": "float16"},
        {"precision": "bf16"},
        {"disable": ["fuse_kernels"]},
        {"convolution": "winograd"},
        {"device": device.imitating(units=77)},
    ]
    for change in changes:
        assert [is_new(**change), is_new(**change)] == [True, False], change
    monkeypatch.setattr(cache, "source_digest", lambda: "another")
    assert is_new()


def test_a_cached_program_takes_its_weights_and_lines_from_the_graph_at_hand(folder):
    def lookup(table):
        picks = af.placeholder({"N": 1}, "int32")
        with inheriting(Origin(f"the line of {table[0]}")):
            return af.executor(af.take(af.constant(table, "V") * af.variable(table, "V"), picks, "V"), picks)

    first, second = lookup([1.0, 2.0]), lookup([3.0, 4.0])
    assert len(list(folder.glob("*.json"))) == 1
    assert (first([1]), second([1])) == (4, 16)
    with pytest.raises(af.Error, match="made at the line of 3"):
        second([2])


def test_the_digest_of_the_source_covers_subfolders_and_templates(folder, monkeypatch):
    read = []
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.as_posix()) or b"")
    cache.source_digest.__wrapped__()
    for end in ("rewrites/winograd.py", "contraction/cpu.cl.j2", "primitives/scalar.py", "onnx/ops/shapes.py"):
        assert sum(path.endswith(end) for path in read) == 1


def test_the_source_is_read_again_only_after_an_edit(folder, tmp_path, monkeypatch):
    source = tmp_path / "package" / "__init__.py"
    source.parent.mkdir()
    source.write_text("one = 1")
    monkeypatch.setattr(af, "__file__", str(source))
    monkeypatch.setattr(cache, "_SETTLED_NS", 10**12)
    assert cache.source_digest.__wrapped__() and not list(folder.glob("*.digest"))
    monkeypatch.setattr(cache, "_SETTLED_NS", 0)
    first, read, read_bytes = cache.source_digest.__wrapped__(), [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.suffix) or read_bytes(path))
    assert cache.source_digest.__wrapped__() == first and read == [".digest"]
    before = source.stat()
    source.write_text("one = 2")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.source_digest.__wrapped__() != first


def test_a_tilde_in_the_folder_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("AXFUSE_CACHE_DIR", "~/c")
    assert cache.cache_folder() == Path.home() / "c"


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
        cache.save(str(number), bytes(9960))
        os.utime(folder / str(number), (number, number))
    cache.load("0")
    cache.trim(30_000)
    assert sorted(path.name for path in folder.iterdir()) == ["0", "4", "5"]


@pytest.mark.slow
def test_eight_processes_share_one(folder):
    script = """
        import axfuse as af
        from axfuse.runtime.build import cache

        x = af.placeholder({"A": 2})
        for addend in (1, 2, 1, 2):
            af.device().binaries.clear()
            assert af.executor(x + addend, x)([1, 2]).tolist() == [1 + addend, 2 + addend]
            cache.trim(8192)
    """
    for process in [start_python(script) for _ in range(8)]:
        output_of(process)
    assert not list(folder.glob(".writing-*"))


def test_a_binary_that_mostly_serves_another_program_is_passed_over(device, folder, monkeypatch):
    built, build = [], builder.build
    monkeypatch.setattr(builder, "build", lambda kernels, device: built.append(len(kernels)) or build(kernels, device))

    def kernels_built(lengths):
        fresh, inputs = device.imitating(quirks=()), [af.placeholder({"A": length}) for length in lengths]
        fresh.binaries = {}
        built.clear()
        af.executor([af.sum(x, "A") for x in inputs], *inputs, device=fresh)(*(np.ones(n) for n in lengths))
        return sum(built)

    if device.target.gpu:
        pytest.skip("a GPU runs these sums as one kernel")
    many, few = range(2, 14), [2, 3]
    assert [kernels_built(each) for each in (many, many[:-1], few, few, many)] == [12, 0, 2, 0, 0]
