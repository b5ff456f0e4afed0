"""The hooks of contraction/packed_gpu.cl.j2: a few rows times quantised weights, which are read once."""

from __future__ import annotations

from axfuse.codegen.contraction.packed import PackedKernel
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.index import counter
from axfuse.graph.lengths import ceil_div, typical
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.packed import PANEL, PackedProduct
from axfuse.passes.tiling.packed_tiles import FEW_ROWS

_MOST_THREADS = 256


class GpuPacked(PackedKernel):
    def __init__(self, group: Group, writer: Writer, op: PackedProduct) -> None:
        super().__init__(group, writer, op)
        self.rows = max(min(typical(self.m), FEW_ROWS), 1)
        self.slices = min(min(writer.target.max_group, _MOST_THREADS) // PANEL, self.groups)
        self.group_size = self.slices * PANEL
        self._items = {"row_block": ceil_div(self.m, self.rows), "panel": self.panels}
        self.work_items = self._items["row_block"] * self.panels * self.group_size

    def body(self) -> str:
        return render("contraction/packed_gpu", kernel=self, index=self.writer.index_type)

    def decode_item(self) -> str:
        return declare(self.writer, "item", self._items)

    def factors(self, part: int) -> str:
        """Declares `zero`, `scale` and `shift` of this work-item's column, for one block of the group."""
        return self._factors_at(part, "", 1, counter("place", PANEL))
