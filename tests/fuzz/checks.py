"""Checking a graph after each pass, with no device, and many graphs at once on a device."""

import itertools
import random
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import pyopencl as cl
from fuzz.oracle import Oracle

import axfuse as af
from axfuse.codegen.compilation import Compilation
from axfuse.codegen.verify import verify_compilation
from axfuse.graph import size_classes
from axfuse.graph.binding import BoundGraph
from axfuse.passes.analysis.verify import verify
from axfuse.passes.context import Context
from axfuse.passes.pipeline import OPTIONAL
from axfuse.passes.tiling import choice as tiling
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device import memory
from axfuse.runtime.launch.direct import Account
from axfuse.runtime.reference import evaluate

_THRESHOLDS = {"WORTH_A_COPY", "_WORTH_A_LAUNCH", "_FEWEST_KEYS", "_WORTH_REUSING", "_WORTH_SPARING"}


@dataclass(frozen=True)
class Setting:
    """One way to compile."""

    limits: dict = field(default_factory=dict)  # `Target` fields to imitate
    disable: tuple = ()
    precision: str = "fp32"
    convolution: str = "auto"
    copies: bool = False  # small contractions get the layout copies of large ones
    any_tile: bool = False  # any tile that the tuner could choose, in place of the likeliest
    typical: int = 0  # every open length stays open, even at 1, and choices of speed are made for this value

    @contextmanager
    def applied(self):
        with ExitStack() as patches:
            for module in [module for name, module in sys.modules.items() if name.startswith("axfuse.passes.")]:
                for threshold in _THRESHOLDS.intersection(vars(module)) if self.copies else ():
                    patches.enter_context(mock.patch.object(module, threshold, 0))
            if self.any_tile:
                patches.enter_context(mock.patch.object(tiling, "candidates", _shuffled(tiling.candidates)))
            if self.typical:
                patches.enter_context(mock.patch.object(size_classes, "_typical_values", self._typical_values))
            direct = itertools.cycle([True, True, False]).__next__
            patches.enter_context(mock.patch.object(Account, "favours_direct", staticmethod(direct)))
            patches.enter_context(programs_not_cached())
            yield

    def _typical_values(self, lengths, wide):
        return [self.typical] * len(lengths)


def programs_not_cached():
    """For tests that patch the compiler, which the cache cannot know."""
    return mock.patch.object(Compiler, "cached_runnable", lambda self, device: self.runnable(device, None))


def _shuffled(candidates):
    def shuffled(nest, context):
        tiles = sorted(candidates(nest, context), key=repr)
        return random.Random(str(nest.extents)).sample(tiles, len(tiles))

    return shuffled


def random_setting(choices, target, precision="fp32"):
    """Half are the device as it is. The others imitate the other skeleton, and weaker and wider devices."""
    limits = {}
    if choices.random() < 0.6:
        limits = {"units": choices.choice([1, 2, 8, 64]), "max_arguments": 128}
        if target.gpu or choices.random() < 0.65:
            group = min(choices.choice([1, 64, 256, 256, 256]), target.max_group)
            limits |= {"gpu": True, "max_group": group, "local_bytes": choices.choice([16384, 32768])}
            limits |= {"tensor_cores": choices.choice(["", "mma"]) if target.tensor_cores and group == 256 else ""}
            limits |= {"local_bytes": target.local_bytes} if limits["tensor_cores"] else {}
        else:
            limits |= {"vector_width": choices.choice([4, 8, 16]), "vector_registers": choices.choice([16, 32])}
            limits |= {} if limits["vector_width"] == target.vector_width else {"integer_dots": ""}
    disable = tuple(name for name in OPTIONAL if choices.random() < 0.1)
    copies, any_tile = choices.random() < 0.4, choices.random() < 0.4
    return Setting(limits, disable, precision, choices.choice(["auto", "auto", "winograd"]), copies, any_tile)


def context_for(graph, target, setting):
    target, updated = replace(target, **setting.limits), tuple(graph.computation.updates)
    return Context(target, precision=setting.precision, updated=updated, convolution=setting.convolution)


def check_stages(graph, target, setting):
    """Each pass must leave a well-formed graph that has the same values. This builds no kernel."""
    (roots, given), context = graph.bound(), context_for(graph, target, setting)
    inputs = [x for x in given if not isinstance(x, af.Variable)]
    with setting.applied():
        plan = Compilation(BoundGraph(roots, inputs), context, setting.disable)
    oracle, before = Oracle(roots, given, setting.precision), roots
    for stage in plan.optimised.stages[1:]:
        if any(new is not old for new, old in zip(stage.roots, before)):
            verify(stage.roots, roots)
            oracle.check(evaluate(stage.roots, given), f"after {stage.name}")
        before = stage.roots
    verify_compilation(plan)
    return plan


@contextmanager
def poisoned_memory():
    """New buffers are full of NaN, so that reading what was never written shows."""
    allocate = memory.allocate

    def poisoned(device, size):
        buffer = allocate(device, size)
        cl.enqueue_copy(device.queue, buffer, np.full(buffer.size, 255, np.uint8))
        return buffer

    with mock.patch.object(memory, "allocate", poisoned):
        yield


def check_on_device(graphs, device, setting):
    """Run `graphs` as one executor, twice, with variables assigned between. Returns (results, excused results).

    With `setting.typical`, the same program then runs at other lengths.
    """
    device = device.imitating(**setting.limits) if setting.limits else device
    outputs = [output for graph in graphs for output in graph.outputs]
    feeds = {node: array for graph in graphs for node, array in graph.feeds.items()}
    updates = {variable: new for graph in graphs for variable, new in graph.updates.items()}
    checked, excused, choices = 0, 0, random.Random(0)
    with setting.applied(), poisoned_memory():
        options = {name: getattr(setting, name) for name in ("precision", "disable", "convolution")}
        with af.executor(outputs, *feeds, updates=updates, device=device, **options) as run:
            for call in (
                "first call",
                "second call",
                *(f"stretched call {n}" for n in range(4 * bool(setting.typical))),
            ):
                for graph in graphs if "stretched" in call else ():
                    graph.stretch(choices)
                    feeds |= graph.feeds
                oracles = [Oracle(*graph.bound(), setting.precision) for graph in graphs]
                results = iter(run(*feeds.values()))
                for graph, oracle in zip(graphs, oracles):
                    own = [next(results) for _ in graph.outputs] + [v.numpy() for v in graph.computation.updates]
                    assert [array.dtype for array in own] == [root.dtype for root in oracle.roots]
                    oracle.check(own, call)
                    checked, excused = checked + len(own), excused + oracle.excused
                    for variable in graph.variables[::2]:
                        variable.assign(np.roll(variable.numpy(), 1))
    return checked, excused
