"""Brief launches that run as one give the same bits as they do one by one."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from compiling import GPU, values

import axfuse as af
from axfuse.codegen.program import UNUSED, ZEROS, Loop
from axfuse.graph.binding import BoundGraph
from axfuse.passes.context import Context
from axfuse.runtime.build.binaries import binaries_for
from axfuse.runtime.build.cpu_relay import CpuRelay
from axfuse.runtime.build.gpu_relay import GpuRelay
from axfuse.runtime.build.relay_kernel import CONSTANT_BYTES, constant_bytes
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.launch.runnable import as_launched
from axfuse.runtime.proofs.relays import known_chain

RELAYING = {"slow_launches", "no_command_buffers"}
NVIDIA = replace(GPU, units=132, max_group=1024, local_bytes=49152, cuda_capability=90, quirks=("no_command_buffers",))


@pytest.fixture
def relaying(device):
    if RELAYING.isdisjoint(device.target.quirks):
        pytest.skip("this device has no relays")
    return device


def one_by_one(device):
    return device.imitating(quirks=tuple(name for name in device.target.quirks if name not in RELAYING))


def layers(device, count):
    """Each has weights of its own, and kernels of one work-item and of many."""
    x = h = af.placeholder({"T": None, "C": 192})
    for number in range(count):
        w = af.constant(values((192, 192), seed=number), ("C", "K"))
        h = af.softmax(af.dot(h, w, "C"), "T").rename(K="C") + h
    return af.executor(h, x, device=device)


def launched(f):
    return list(f.plan_for((2, 192)).runnable.launched.launches())


@pytest.mark.parametrize("units", [1, 2, 37])
def test_more_members_than_fit_the_device_give_the_same_bits(relaying, units):
    units *= 100 if relaying.target.gpu else 1
    f, plain = layers(relaying.imitating(units=units), 6), layers(one_by_one(relaying.imitating(units=units)), 6)
    for rows in (40, 17, 40, 300, *[33] * 20):
        np.testing.assert_array_equal(f(values((rows, 192))), plain(values((rows, 192))))
    assert len(launched(f)) < len(launched(plain))


@pytest.mark.parametrize("places", [448, 60])
def test_a_relay_works_out_its_own_scalars(relaying, places, monkeypatch):
    kind = GpuRelay if relaying.target.gpu else CpuRelay
    monkeypatch.setattr(kind, "table_length", places)
    monkeypatch.setattr(kind, "most_pointers", 40)
    monkeypatch.setattr(kind, "worth_deriving", 0)
    x = h = af.placeholder({"H": None, "W": None, "C": 8})
    for number in range(4):
        w = af.constant(values((8, 8, 3, 3), seed=number), ("K", "C", "R", "S"))
        h = af.tanh(af.conv(h, w, "C", {"H": "R", "W": "S"}, stride=2, pad=1)).rename(K="C")
    f, plain = (af.executor(h, x, device=each) for each in (relaying, one_by_one(relaying)))
    for shape in [(37, 50, 8), (2, 3, 8), (64, 9, 8)]:
        np.testing.assert_array_equal(f(values(shape)), plain(values(shape)))
    program = f.plan_for(shape).runnable.launched
    given = {each for launch in program.launches() for each in launch.arguments if isinstance(each, str)}
    assert (given == set(program.lengths)) == (places == 448)


def test_runs_end_where_the_parameters_or_the_source_would_be_too_many(relaying, monkeypatch):
    data = values((2, 192))
    wanted, whole = layers(one_by_one(relaying), 9)(data), layers(relaying, 9)
    np.testing.assert_array_equal(whole(data), wanted)
    assert len(launched(whole)) == 1
    for name, most in (("most_pointers", 8), ("most_source", 6000)):
        with monkeypatch.context() as patch:
            patch.setattr(GpuRelay if relaying.target.gpu else CpuRelay, name, most)
            f = layers(relaying, 9)
            np.testing.assert_array_equal(f(data), wanted)
            assert len(launched(f)) > 1


@pytest.mark.parametrize("units", [2, 37])
def test_loops_run_inside_a_relay_for_any_number_of_trips(relaying, units):
    units *= 100 if relaying.target.gpu else 1
    xs, goal = af.placeholder({"T": None, "C": 70}), af.placeholder({}, "int32")
    zeros, nothing = af.full({"C": 70}, 0.0), af.full({}, 0, "int32")
    (a, b), stack = af.scan(lambda h, x: ((af.tanh(h[1] + x), h[0]), h[0] * x), (zeros, zeros + 1), xs, "T", True)
    count, c = af.while_loop(lambda s: s[0] < goal, lambda s: (s[0] + 1, af.sin(s[1]) + b), (nothing, a))
    outputs = [stack, count, af.cond(goal % 2 == 0, lambda: af.sort(c, "C"), lambda: c * c[{"C": goal % 70}])]
    devices = relaying.imitating(units=units), one_by_one(relaying.imitating(units=units))
    f, plain = (af.executor(outputs, xs, goal, device=each) for each in devices)
    for steps, trips in [(9, 0), (2, 1), (0, 2), (1501, 1024), (40, 1025), (7, 2051)]:
        for found, wanted in zip(*(each(values((steps, 70)), trips) for each in (f, plain))):
            np.testing.assert_array_equal(found, wanted)
    loops = [step for step in f.plan_for((9, 70), ()).runnable.launched.steps if isinstance(step, Loop)]
    assert sorted(loop.limit or 0 for loop in loops) == [0, 1, 1, 1]
    assert not any(loop.stacks for loop in loops)


def test_a_thread_that_waits_can_give_its_core_away(device):
    if "llvm_intrinsics" not in device.target.quirks or sys.platform != "linux":
        pytest.skip("only Intel's runtime on Linux calls the system by name")
    runnable = layers(device, 2).plan_for((2, 192)).runnable
    binaries = binaries_for(runnable.launched.kernels, device)
    assert any(b"sched_yield" in bytes(each.binaries[0]) for each in binaries.values())


def test_the_proof_of_a_gpu_s_relay_is_one_launch_and_knows_its_results(device):
    program = known_chain(NVIDIA)[0].assembly.program
    assert len(list(program.launches())) >= 8 and len(list(as_launched(program, NVIDIA).launches())) == 1
    assert as_launched(program, replace(NVIDIA, watchdog=True)).kernels == program.kernels
    compiler, arrays, wanted = known_chain(device.target)
    np.testing.assert_array_equal(compiler.runnable(device).call(arrays[:1], Values())[0], wanted[0])


def test_a_relay_that_cannot_be_built_gives_way_to_plain_launches(gpu_skeleton):
    if gpu_skeleton.target.cuda_capability:
        pytest.skip("this device builds it")
    pretending = gpu_skeleton.imitating(units=132, quirks=(*gpu_skeleton.target.quirks, *NVIDIA.quirks), watchdog=False)
    compiler, arrays, wanted = known_chain(pretending.target)
    runnable = compiler.runnable(pretending.imitating(cuda_capability=90), None)
    with pytest.warns(UserWarning, match="launches are not joined"):
        np.testing.assert_array_equal(runnable.call(arrays[:1], Values())[0], wanted[0])


def test_a_relay_that_fails_its_proof_is_not_used(device, monkeypatch):
    monkeypatch.setattr("axfuse.runtime.proofs.relays._failure", lambda device: "it is wrong.")
    doubted = device.imitating(quirks=(*device.target.quirks, *NVIDIA.quirks))
    with pytest.warns(UserWarning, match="it is wrong"):
        af.executor(af.full({"N": 3}, 1.0), device=doubted)
    assert "no_command_buffers" not in doubted.target.quirks


@pytest.mark.slow
def test_scripts_fit_the_constant_memory_of_a_program():
    x = y = af.placeholder({"R": 64, "C": 64})
    for turn in range(1500):
        y = y - af.mean(y, "RC"[turn % 2])
    program = as_launched(Compiler(BoundGraph([y], [x]), Context(NVIDIA)).assembly.program, NVIDIA)
    assert 1 < len(program.kernels) < 9 and all(0 < constant_bytes(each) <= CONSTANT_BYTES for each in program.kernels)


def test_a_gpus_relay_holds_the_local_memory_of_all_its_functions():
    x = y = af.placeholder({"C": 512})
    for format in ("q4_0", "q8_0", "q5_k", "q6_k"):
        y = af.dot(y, af.quantize(values((512, 512)), ("K", "C"), "C", format), "C").rename(K="C")
    program = Compiler(BoundGraph([y], [x]), Context(NVIDIA)).assembly.program
    (launch,) = (launched := as_launched(program, NVIDIA)).launches()
    functions = launched.kernels[launch.kernel].source.partition("kernel void relay")[0]
    assert not re.search(r"(?m)^ *local \w+ \w+\[", functions)


def test_a_gpu_joins_a_pair_of_launches_only_if_both_are_light():
    x, w = af.placeholder({"N": 1024, "C": 256}), af.placeholder({"C": 256, "K": 1024})
    for first, launches in ((af.cumsum(x, "C"), 1), (af.dot(x, w, "C"), 2)):
        program = Compiler(BoundGraph([af.softmax(first, "N")], [x, w]), Context(NVIDIA)).assembly.program
        assert [each.brief for each in program.launches()] == [True, True]
        assert len(list(as_launched(program, NVIDIA).launches())) == launches


def test_a_few_rows_of_a_large_table_and_a_narrow_product_stay_in_a_gpu_s_relay():
    ids, w = af.placeholder({"T": 16384}, "int32"), af.placeholder({"C": 32, "K": 48})
    rows = af.take(table := af.placeholder({"V": 2**20, "C": 32}), ids, "V")
    y = af.cumsum(af.softmax(af.dot(af.gelu(af.softmax(rows, "C")), w, "C"), "K"), "K")
    program = Compiler(BoundGraph([af.softmax(y, "K")], [ids, table, w]), Context(NVIDIA)).assembly.program
    assert len(list(as_launched(program, NVIDIA).launches())) == 1


def test_a_kernel_that_layers_share_does_not_end_each_run(monkeypatch):
    """As in a DenseNet, every other kernel is new, and they fill several relays."""
    monkeypatch.setattr(GpuRelay, "most_source", 20_000)
    x = h = af.placeholder({"N": 8, "C": 64})
    for number in range(40):
        h = af.flip(af.softmax(af.flip(af.softmax(h, "C"), "N") * (number + 2), "N"), "C")
    program = Compiler(BoundGraph([h], [x]), Context(NVIDIA)).assembly.program
    relayed = as_launched(program, NVIDIA)
    assert len(list(program.launches())) == 80
    assert len(relayed.kernels) > 1 and len(list(relayed.launches())) <= 2 * len(relayed.kernels) < 30


def test_layers_that_repeat_stay_in_one_relay(monkeypatch):
    x = h = af.placeholder({"N": 8, "C": 64})
    for _ in range(32):
        h = af.flip(af.softmax(af.flip(af.softmax(h, "C"), "N"), "N"), "C")
    program = Compiler(BoundGraph([h], [x]), Context(NVIDIA)).assembly.program
    monkeypatch.setattr(GpuRelay, "most_source", sum(len(kernel.source) for kernel in program.kernels) * 3 // 4)
    assert len(list(as_launched(program, NVIDIA).launches())) == 1


def test_the_pointers_that_a_run_leaves_over_are_null(relaying, monkeypatch):
    monkeypatch.setattr(GpuRelay if relaying.target.gpu else CpuRelay, "most_pointers", 11)
    program = layers(relaying, 9).plan_for((2, 192)).runnable.launched
    roles = [program.buffers[number].role for launch in program.launches() for number in program.buffers_of(launch)]
    assert UNUSED in roles and roles.count(ZEROS) == len(list(program.launches()))
