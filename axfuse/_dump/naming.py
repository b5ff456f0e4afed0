"""What a model file calls its tensors, carried through the passes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from axfuse._dump.records import Records, Stage
from axfuse.graph.tensor import Tensor


def with_names(records: Records, names: Mapping[str, Tensor], outputs: Sequence[Tensor]) -> Records:
    """Passes replace tensors, but keep their origins and the order of the roots.

    So an output's name goes to its root, and any other name to the ops that come from the model's node that makes it.
    """
    by_output: dict[Tensor, list[str]] = {output: [] for output in outputs}
    by_origin: dict[str, list[str]] = defaultdict(list)
    for name, tensor in names.items():
        (by_output[tensor] if tensor in by_output else by_origin[tensor.origin.file]).append(name)

    def named(stage: Stage) -> Stage:
        by_root: dict[int, list[str]] = defaultdict(list)
        for root, output in zip(stage.roots, outputs):
            by_root[root] += by_output[output]
        found = [dict.fromkeys([*by_root[node.id], *by_origin[node.file]]) for node in stage.nodes]
        return replace(stage, nodes=[replace(node, names=tuple(each)) for node, each in zip(stage.nodes, found)])

    return replace(records, stages=[named(stage) for stage in records.stages]) if names else records
