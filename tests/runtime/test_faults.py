"""A call that fails changes nothing, and says why."""

import itertools
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from compiling import output_of, start_python
from numpy.testing import assert_array_equal

import axfuse as af
from axfuse.codegen.program import Kernel
from axfuse.runtime.build import builder
from axfuse.runtime.device import memory
from axfuse.runtime.launch.replay import Replay


class Trainer:
    """With rows to spare, the table is updated in place."""

    def __init__(self, device, rows=4):
        self.table, self.steps = af.variable(np.zeros((rows, 2)), ("V", "D")), af.variable(0)
        x, picks = af.placeholder({"N": None, "D": 2}), af.placeholder({"N": None}, "int32")
        gradient = af.grad(af.take(self.table, picks, "V"), self.table, x)
        updates = {self.table: self.table - gradient * -1, self.steps: self.steps + 1}
        self.run = af.executor(af.sum(x, "N"), x, picks, updates=updates, device=device)

    def step(self, picks=(0, 1, 2, 3)):
        return self.run(np.ones((len(picks), 2)), picks)

    def whole_steps(self):
        assert_array_equal(self.table.numpy()[:4], np.full((4, 2), self.steps.numpy()))
        return self.steps.numpy()


@pytest.mark.parametrize("rows", [4, 40])
def test_failed_calls_leave_variables_alone(device, monkeypatch, rows):
    small = device.imitating()
    small.largest_buffer = 4096
    trainer = Trainer(small, rows)

    def exhausted():
        def refuse(device, size):
            raise MemoryError

        trainer.run.close()
        with monkeypatch.context() as patch:
            patch.setattr(memory, "allocate", refuse)
            patch.setattr(memory, "allocate_visible", refuse)
            trainer.step()

    failures = {
        "index 40 is out of range": lambda: trainer.step([0, 1, 40, 3]),
        '"N" has length': lambda: trainer.run(np.ones((4, 2)), [0]),
        "at most 4,096 in one buffer": lambda: trainer.step([0] * 1000),
        "which fit the device.*but an allocation failed": exhausted,
    }
    for done, (message, fail) in enumerate(failures.items(), 1):
        assert_array_equal(trainer.step(), [4, 4])
        with pytest.raises(af.Error, match=message):
            fail()
        assert trainer.whole_steps() == done
    trainer.step()
    assert trainer.whole_steps() == len(failures) + 1


def test_out_of_memory_names_the_size_and_the_largest_tensors():
    x = af.placeholder({"A": 2**20})
    with pytest.raises(af.DeviceError, match=r"needs 4,398,0[\d,]+ bytes.*B=1048576.*test_faults.py"):
        af.executor(af.broadcast(x, {"B": 2**20}) + 1, x)(np.zeros(2**20, "float32"))


def test_an_allocation_that_fails_though_it_fits_says_so(monkeypatch):
    def refused(*arguments):
        raise MemoryError

    x = af.placeholder({"A": 3})
    run = af.executor(x + 1, x)
    with monkeypatch.context() as patch:
        patch.setattr("axfuse.runtime.launch.runnable.Runnable.ready", refused)
        with pytest.raises(af.DeviceError, match=r"which fit the device's .* an allocation failed.*ulimit -v"):
            run([1, 2, 3])
    assert run([1, 2, 3]).tolist() == [2, 3, 4]


def test_scratch_is_spread_over_buffers_that_fit(device):
    small, x = device.imitating(), af.placeholder({"A": 1000})
    small.largest_buffer = 4000
    run = af.executor(sum(af.flip(x * n, "A") for n in (2, 3, 4)) * x, x, device=small, disable=["fuse_kernels"])
    assert run.plan.peak_bytes > 3 * small.largest_buffer
    assert_array_equal(run(np.ones(1000)), np.full(1000, 9))


@pytest.mark.parametrize("rows", [4, 40])
def test_ctrl_c_at_any_line_leaves_whole_steps(device, rows):
    trainer = Trainer(device, rows)
    assert trainer.run.plan_for((4, 2), (4,)).rewrites["sparse_updates"] == (rows > 4)
    for stop in itertools.count():
        trainer.step()
        lines = itertools.count()

        def interrupt(frame, event, argument, lines=lines, stop=stop):
            if event == "line" and "runtime" in frame.f_code.co_filename and next(lines) == stop:
                signal.raise_signal(signal.SIGINT)
            return interrupt

        before, tracer = trainer.whole_steps(), sys.gettrace()
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
        sys.settrace(interrupt)
        try:
            trainer.step()
            if next(lines) <= stop:
                break
        except KeyboardInterrupt:
            assert trainer.whole_steps() in (before, before + 1)
        finally:
            sys.settrace(tracer)
            signal.signal(signal.SIGINT, handler)
            while device.lock._is_owned():  # unlike a signal, a tracer can interrupt the end of a `with`
                device.lock.release()
    assert stop > 20 and trainer.whole_steps() == before + 1


def test_an_interrupted_call_does_not_blame_the_next_for_its_bad_index(device, monkeypatch):
    trainer, enqueue = Trainer(device), Replay.enqueue

    def interrupted(replay):
        enqueue(replay)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Replay, "enqueue", interrupted)
        trainer.step([0, 1, 2, 9])
    trainer.step()
    assert trainer.whole_steps() == 1


def test_a_build_failure_shows_the_log_and_keeps_the_source(monkeypatch):
    x, build = af.placeholder({}), builder.build
    broken = Kernel("broken", "int broken = no_such_name;", "", 1, False)
    monkeypatch.setattr(builder, "build", lambda kernels, device: build([broken], device))
    with pytest.raises(af.DeviceError, match="no_such_name") as caught:
        af.executor(x + 0.40302, x)(0)  # a kernel that no cache has, since it is never built
    saved = Path(re.search(r"The source is in (\S+\.cl)", str(caught.value))[1])
    assert "no_such_name" in saved.read_text()
    saved.unlink()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_fork_gets_an_error_and_not_a_hang():
    script = """
        import os, signal
        import axfuse as af

        def in_a_child(action):
            if not (child := os.fork()):
                signal.alarm(120)
                try:
                    print(action(), flush=True)
                except af.DeviceError as error:
                    print(error, flush=True)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        w = af.variable(1.0)
        in_a_child(lambda: f"an early child got {af.executor(w + 1)()}")
        run = af.executor(w + 1)
        run()
        for action in (run, w.numpy, af.devices, lambda: af.executor(w * 3, device=run.device)()):
            in_a_child(action)
        print("the parent got", run())
    """
    output = output_of(start_python(script))
    assert "an early child got 2.0" in output and "the parent got 2.0" in output
    assert output.count('"spawn"') == 4
