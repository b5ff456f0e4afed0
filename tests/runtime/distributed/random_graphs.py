"""Run under mpiexec: `random_graphs.py FIRST_SEED COUNT`. Each rank compiles for another imagined device."""

import random
import sys
from pathlib import Path

from mpi4py import MPI

sys.path.insert(0, str(Path(__file__).parents[2]))

from fuzz.checks import poisoned_memory, random_setting
from fuzz.graphs import random_graph
from fuzz.oracle import Oracle

import axfuse as af


def check_call(f, graph, label):
    oracle = Oracle(*graph.bound())
    results = f(*graph.feeds.values()) + [variable.numpy() for variable in graph.computation.updates]
    assert [array.dtype for array in results] == [root.dtype for root in oracle.roots]
    oracle.check(results, label)
    assert len(set(MPI.COMM_WORLD.allgather(b"".join(array.tobytes() for array in results)))) == 1


def check(seed):
    """Whether the graph could be sharded."""
    choices, device = random.Random(seed), af.device()
    graph = random_graph(choices, fp64=device.target.fp64, stretches=seed % 2 == 1, closing=0.5)
    names = sorted({name for leaf in [*graph.feeds, *graph.variables] for name in leaf.axes.names})
    setting = random_setting(random.Random(seed * 64 + MPI.COMM_WORLD.rank), device.target)
    options = {"updates": graph.updates, "device": device.imitating(**setting.limits), "disable": setting.disable}
    for axis in choices.sample(names, len(names)):
        try:
            with setting.applied(), poisoned_memory():
                f = af.executor(graph.outputs, *graph.feeds, shard=axis, **options)
                for _ in range(3 if seed % 2 else 1):
                    check_call(f, graph, f"seed {seed}, axis {axis}")
                    if seed % 2:
                        graph.stretch(choices)
        except af.AxisError as error:
            assert str(error).startswith(f'cannot shard "{axis}"')
            continue
        return True
    return False


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    sharded = sum(check(seed) for seed in range(first, first + count))
    if MPI.COMM_WORLD.rank == 0:
        print(sharded)
