"""The hooks of attention/gpu_gradient.cl.j2, which has `me`, `own_block` and `other_block`."""

from __future__ import annotations

from axfuse.codegen.attention.description import GradientKernel
from axfuse.codegen.attention.gpu import Loader, Side
from axfuse.codegen.attention.survey import Survey
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.index import as_index, counter
from axfuse.graph.lengths import ceil_div, fixed_factor
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import AttentionTile
from axfuse.passes.lowered.attention_gradient import TO_QUERIES


class GpuAttentionGradient(GradientKernel):
    """A work-group owns some lines of the side `own`, the queries or the keys, and passes all of the `other`."""

    def __init__(self, group: Group, writer: Writer, tile: AttentionTile) -> None:
        super().__init__(group, writer)
        self.tile, (self.own, self.other) = tile, ("m", "key") if TO_QUERIES in self.results else ("key", "m")
        surveys = [Survey(value) for value in self._factors]
        self.survey, self._factors = surveys[0], [each.score for each in surveys]
        spans = {self.own: tile.rows, self.other: tile.keys, "feature": tile.features, "n": tile.features}
        self.blocks = {name: ceil_div(self.lengths[name], span) for name, span in spans.items()}
        self.group_size, self.work_items = tile.threads, self.lengths["batch"] * self.blocks[self.own] * tile.threads
        self.widths = {side: fixed_factor(self.lengths[side], 4) for side in ("feature", "n")}

        names = {self.own: "own_block", self.other: "other_block", "feature": "depth_block", "n": "depth_block"}
        sides = {name: Side(name, counter(names[name], self.blocks[name]), span) for name, span in spans.items()}
        q, k, v, u = self._operands
        operands = {("m", "feature"): q, ("key", "feature"): k, ("key", "n"): v, ("m", "n"): u}
        # For the two products that give the scores and their gradients, and for those that give the results.
        self.terms = {at: Loader(self, tile, x, sides[at[0]], sides[at[1]]) for at, x in operands.items()}
        self.factors = {
            side: Loader(
                self, tile, operands[self.other, side], sides[self.other], Side(side, as_index(0), tile.columns)
            )
            for side in ("feature", "n")
        }

    def body(self) -> str:
        return render("attention/gpu_gradient", kernel=self, tile=self.tile, index=self.writer.index_type)

    def decode_item(self) -> str:
        return declare(self.writer, "item", {"batch": self.lengths["batch"], "own_block": self.blocks[self.own]})

    def slope_and_weight(self) -> str:
        at = self.position(m=self._counter("m"), key=self._counter("key"))
        return f"float slope, weight;\n{self._slope_and_weight(at, 1)}"
