"""`af.to_networkx`: a graph for networkx's algorithms."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from axfuse._dump import Subject, dump

if TYPE_CHECKING:
    import networkx


def to_networkx(subject: Subject, *, stage: str = "input") -> networkx.DiGraph:
    """The graph of tensors, an executor or a plan, with an edge from each op to each op that reads it.

    Nodes are numbered as in `dump`, and have `op`, `axes` (names to lengths), `dtype`, `file` and `line`. An edge's
    `operands` are the places among the reader's inputs that it fills. `graph["roots"]` lists the outputs, then the
    updates. `stage` is "input" for the graph as built, the name of a pass, or "kernels".
    """
    import networkx  # it takes 0.16 s

    (recorded,) = json.loads(dump(subject, format="json", stage=stage))["stages"]
    graph = networkx.DiGraph(roots=recorded["roots"])
    for node in recorded["nodes"]:
        attributes = {name: node[name] for name in ("op", "dtype", "file", "line")}
        graph.add_node(node["id"], axes=dict(node["axes"]), **attributes)
        for source in node["inputs"]:
            operands = tuple(place for place, each in enumerate(node["inputs"]) if each == source)
            graph.add_edge(source, node["id"], operands=operands)
    return graph
