"""What a model file calls its tensors, carried through the passes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from axfuse._dump.records import Records, Stage
from axfuse.graph.tensor import Tensor


def with_names(records: Records, names: Mapping[str, Tensor], outputs: Sequence[Tensor]) -> Records:
    """Passes replace tensors, but keep their origins and the order of the roots.

    So an output's name goes to its root, and any other name to the last ops that come from the node that makes it.
    """
    by_output: dict[Tensor, list[str]] = {output: [] for output in outputs}
    by_origin: dict[str, list[str]] = defaultdict(list)
    for name, tensor in names.items():
        (by_output[tensor] if tensor in by_output else by_origin[tensor.origin.file]).append(name)

    def named(stage: Stage) -> Stage:
        by_root: dict[int, list[str]] = defaultdict(list)
        for root, output in zip(stage.roots, outputs):
            by_root[root] += by_output[output]
        origins = {node.id: node.file for node in stage.nodes}
        inner = {source for node in stage.nodes for source in node.inputs if origins[source] == node.file}
        nodes = []
        for node in stage.nodes:
            found = by_root[node.id] + ([] if node.id in inner else by_origin[node.file])
            nodes.append(replace(node, names=tuple(dict.fromkeys(found))))
        return replace(stage, nodes=nodes)

    return replace(records, stages=[named(stage) for stage in records.stages]) if names else records
