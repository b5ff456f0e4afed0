"""The hooks of attention/cpu_gradient.cl.j2."""

from __future__ import annotations

from axfuse.codegen.attention.cpu import RowVectors
from axfuse.codegen.attention.description import GradientKernel, can_hide
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.index import Index
from axfuse.graph.lengths import fixed_factor
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention_gradient import CpuGradientTile

_SIDES = {"queries": ("m", "feature"), "keys": ("key", "feature"), "values": ("key", "n"), "upstream": ("m", "n")}


class CpuAttentionGradient(GradientKernel):
    group_size = 1

    def __init__(self, group: Group, writer: Writer, tile: CpuGradientTile) -> None:
        super().__init__(group, writer)
        self.tile, self.width = tile, writer.target.vector_width
        self.work_items = self.lengths["batch"] * tile.parts
        self.widths = {side: fixed_factor(self.lengths[side], self.width) for side in ("feature", "n")}
        self.rows, self.can_hide = RowVectors(self.lengths["m"], self.width), can_hide(self._factors[:1])
        self.can_hide &= can_hide(self._factors[1:])

    def body(self) -> str:
        return render("attention/cpu_gradient", kernel=self, tile=self.tile, index=self.writer.index_type)

    def decode_item(self) -> str:
        return declare(self.writer, "item", {"batch": self.lengths["batch"], "part": self.tile.parts})

    def load(self, operand: str, destination: str) -> str:
        """The piece `feature_vector` or `n_vector` of the line `m` or `key`."""
        line, side = _SIDES[operand]
        at = {line: self._counter(line), side: self._vector(side, self.widths[side])}
        return self._read(list(_SIDES).index(operand), destination, self.widths[side], **at)

    def slope_and_weight(self) -> str:
        def assigned(rows: Index) -> str:
            return self._slope_and_weight(self.position(m=rows, key=self._counter("key")), self.width)

        differ = self._differ_by_row(self._factors)
        return f"float{self.width} slope, weight;\n{self.rows.at_lanes(assigned, differ, self.writer)}"
