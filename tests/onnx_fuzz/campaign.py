"""Checks random ONNX graphs against ONNX Runtime. From the folder tests:

python -m onnx_fuzz.campaign --graphs 5000
python -m onnx_fuzz.campaign --first 1234 --graphs 1 --show
"""

import argparse
import sys

import numpy as np
import onnx
from onnx_fuzz.graphs import CALLS, make_model
from onnx_fuzz.steps import random_graph

import axfuse.onnx


def joined(graphs):
    def gathered(part):
        return [item for graph in graphs for item in getattr(graph, part)]

    outputs = [value.name for value in gathered("outputs")]
    return make_model(gathered("nodes"), gathered("declared"), outputs, gathered("initializers"))


def faults(graphs):
    """A line for each output that differs from ONNX Runtime's, and for each graph that fails to run."""
    try:
        return list(_differences(graphs))
    except Exception as error:
        if len(graphs) == 1:
            return [f"seed {graphs[0].seed}: {type(error).__name__}: {error}"]
        halves = faults(graphs[: len(graphs) // 2]) + faults(graphs[len(graphs) // 2 :])
        return halves or [f"seeds {graphs[0].seed} to {graphs[-1].seed}, only together: {error!r}"]


def _differences(graphs):
    with axfuse.onnx.Session(joined(graphs)) as session:
        for call in range(CALLS):
            feeds = {value.name: value.arrays[call] for graph in graphs for value in graph.inputs}
            results = iter(session.run(None, feeds))
            for graph in graphs:
                for value in graph.outputs:
                    if difference := _difference(next(results), value.arrays[call], value.allowed(call)):
                        yield f"seed {graph.seed}, call {call}: {value.name} {difference}"


def _difference(found, wanted, allowed):
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return f"is {found.dtype} {found.shape}, not {wanted.dtype} {wanted.shape}"
    error = np.abs(found.astype("float64") - wanted).max(initial=0)
    return None if error <= allowed else f"is off by {error:.3g}, where {allowed:.3g} is allowed"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--graphs", type=int, default=5000)
    parser.add_argument("--open", type=float, default=0.5, help="the share of graphs that have open lengths")
    parser.add_argument("--batch", type=int, default=1, help="graphs in one model, which then needs more programs")
    parser.add_argument("--show", action="store_true", help="print the graphs")
    args = parser.parse_args()
    seeds, failures = range(args.first, args.first + args.graphs), 0
    for start in range(0, len(seeds), args.batch):
        graphs = [random_graph(seed, args.open) for seed in seeds[start : start + args.batch]]
        if args.show:
            print(onnx.printer.to_text(joined(graphs)))
        found = faults(graphs)
        failures += len(found)
        print(*found, f"{start + len(graphs)} graphs, {failures} faults", sep="\n", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
