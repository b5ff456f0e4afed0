"""What the tests of the compiler share: leaves with seeded values, and plans that are checked after every pass."""

import itertools
import os
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path

import numpy as np
from fuzz.checks import Setting, check_on_device, check_stages
from fuzz.graphs import Graph

import axfuse as af
from axfuse.graph.primitives.leaves import Placeholder
from axfuse.graph.walk import in_order
from axfuse.passes.target import Target

CPU = Target(units=2, vector_width=8, fp64=True)
GPU = Target(gpu=True, units=8, fp64=True)
WINDOW = {"H": "R", "W": "S"}

_arrays = weakref.WeakKeyDictionary()  # by a placeholder's op


def values(shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(dtype)


class Leaves:
    """Makes leaves whose values differ from each other, and are the same on every run."""

    def __init__(self):
        self._seeds = itertools.count()

    def data(self, dtype="float32", **lengths):
        return self.given(values(tuple(lengths.values()), dtype, next(self._seeds)), *lengths)

    def given(self, array, *names):
        node = af.placeholder(dict(zip(names, array.shape, strict=True)), array.dtype)
        _arrays[node.op] = array
        return node

    def weight(self, dtype="float32", **lengths):
        return af.variable(values(tuple(lengths.values()), dtype, next(self._seeds)), tuple(lengths), dtype=dtype)


def as_graph(outputs, updates=None):
    outputs, updates = list(outputs) if isinstance(outputs, list) else [outputs], updates or {}
    nodes = in_order([*outputs, *updates, *updates.values()])
    feeds = {node: _arrays[node.op] for node in nodes if isinstance(node.op, Placeholder)}
    return Graph(outputs, feeds, updates, [node for node in nodes if isinstance(node, af.Variable)], [])


def planned(outputs, updates=None, target=CPU, **setting):
    """The plan, once every pass has been seen to keep the values. It needs no device."""
    return check_stages(as_graph(outputs, updates), target, Setting(**setting))


def check(outputs, device, updates=None, **setting):
    """Run on `device` with buffers full of NaN, and compare with the reference."""
    checked, excused = check_on_device([as_graph(outputs, updates)], device, Setting(**setting))
    assert checked and not excused


def with_portable_dots(device, width=16, **dots):
    quirks = tuple(set(device.target.quirks) - {"llvm_intrinsics", "inline_assembly"})
    other = device.imitating(quirks=quirks, vector_width=width, vector_registers=max(2 * width, 16), **dots)
    other.proven.update(dots)
    return other


def after(plan, name):
    """The graph's roots as the pass `name` left them."""
    return next(stage.roots for stage in reversed(plan.optimised.stages) if stage.name == name)


def nodes_of(roots, kind):
    return [node for node in in_order(roots) if isinstance(node.op, kind)]


def start_python(script, *wrapper, **environment):
    """`script` in a new process, which can import what the tests can."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    command = [*wrapper, sys.executable, "-c", textwrap.dedent(script)]
    environment = {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in environment.items()}}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output_of(process):
    try:
        output, _ = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output
