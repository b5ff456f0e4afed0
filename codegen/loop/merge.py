"""The hooks of loop/merge.cl.j2."""

from __future__ import annotations

from axfuse.codegen.emit.kernel import Writer, render
from axfuse.graph.lengths import ceil_div
from axfuse.graph.primitives.sorting import MergeRuns
from axfuse.graph.tensor import count, sizes
from axfuse.passes.fusion.groups import Group


class MergeKernel:
    def __init__(self, group: Group, writer: Writer, op: MergeRuns) -> None:
        (keys,), (merged,), target = group.inputs, group.outputs, writer.target
        self.writer, self.level, self.length, self.total = writer, op.level, sizes(keys)[-1], count(keys)
        self.source, self.destination = writer.buffer(keys), writer.buffer(merged, written=True)
        # Each work-item searches for its start, which a CPU's few cores should do seldom.
        self.share, self.group_size = (4, min(target.max_group, 128)) if target.has.work_groups else (4096, 1)
        self.work_items = ceil_div(self.total, self.share * self.group_size) * self.group_size
        writer.reaches(4 * self.total)

    def body(self) -> str:
        return render("loop/merge", kernel=self, index=self.writer.index_type)
