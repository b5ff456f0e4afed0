"""The hooks of attention/tensor_gradient.cl.j2, and those that it shares with attention/bulk_gradient.cl.j2."""

from __future__ import annotations

from typing import NamedTuple

from axfuse.codegen.attention.description import GradientKernel
from axfuse.codegen.attention.factors import Factors, Formula
from axfuse.codegen.attention.gpu import Loader, Side
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.c_types import Term
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.dtypes import FLOAT16
from axfuse.graph.index import as_index, counter
from axfuse.graph.lengths import ceil_div, fixed_factor
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import AttentionTile
from axfuse.passes.lowered.attention_gradient import TO_QUERIES, TO_VALUES


class Sum(NamedTuple):
    """A result: the `factors` of the scores, times the other lines' `operand`th operand, which runs along `side`."""

    name: str
    factors: str
    operand: int
    side: str


class OnTensorCores(GradientKernel):
    """A work-group owns some lines of the side `own`, the queries or the keys, and passes all of the `other`."""

    def __init__(self, group: Group, writer: Writer) -> None:
        super().__init__(group, writer)
        self.own, self.other = ("m", "key") if TO_QUERIES in self.results else ("key", "m")
        slope, weight = self._factors
        self.factors = Factors(slope, weight if TO_VALUES in self.results else None, self._loops["key"])
        self.survey = self.factors.survey
        self.sums = [
            Sum(x, "weights", 1, "n") if x == TO_VALUES else Sum(x, "slopes", 0, "feature") for x in self.results
        ]
        dtype = self._operands[0].tensor.dtype
        self.type, self.pair = "f16" if dtype == FLOAT16 else "bf16", writer.helper(f"to_{dtype}_x", 2)

    def terms(self, formula: Formula, destination: str) -> str:
        """Of row `m`, into an array."""
        block = Block(self.writer, self.position(m=self._counter("m")))
        puts = [f"{destination}[{number}] = {block.value(term).text};" for number, term in enumerate(formula.terms)]
        return "\n".join([*block.lines, *puts])

    def slope_and_weight(self, formula: Formula) -> str:
        """At `m` and `key`, from the two products and the row's `term0`, `term1` and so on."""
        at = self.position(m=self._counter("m"), key=self._counter("key"))
        known = {term: Term(f"term{number}") for number, term in enumerate(formula.terms)}
        block = self._with_product(at, 1, formula[:2], known)
        slope, weight = (block.value(value).text for value in (formula.slope, formula.weight))
        return f"{block}\nconst float slope = {slope}, weight = {weight};"


class TensorAttentionGradient(OnTensorCores):
    """The C code has `me`, `own_block` and `other_block`."""

    def __init__(self, group: Group, writer: Writer, tile: AttentionTile) -> None:
        super().__init__(group, writer)
        self.tile, spans = tile, {self.own: tile.rows, self.other: tile.keys}
        self.blocks = {name: ceil_div(self.lengths[name], span) for name, span in spans.items()}
        self.group_size, self.work_items = tile.threads, self.lengths["batch"] * self.blocks[self.own] * tile.threads
        self.widths = {side: fixed_factor(self.lengths[side], 2) for side in ("feature", "n")}

        q, k, v, u = self._operands
        operands = {"m": (q, u), "key": (k, v)}
        depths = Side("feature", as_index(0), tile.features), Side("n", as_index(0), tile.columns)

        def loaders(name: str, block: str) -> list[Loader]:
            lines = Side(name, counter(block, self.blocks[name]), spans[name])
            return [Loader(self, tile, operand, lines, along) for operand, along in zip(operands[name], depths)]

        self.own_loaders, self.other_loaders = loaders(self.own, "own_block"), loaders(self.other, "other_block")

    def body(self) -> str:
        return render("attention/tensor_gradient", kernel=self, tile=self.tile, index=self.writer.index_type)

    def decode_item(self) -> str:
        """Under a causal mask, the last queries and the first keys have the most work, and so start first."""
        blocks = self.blocks[self.own]
        place = f"{self.writer.size(blocks - 1)} - place" if self.own == "m" else "place"
        counters = declare(self.writer, "item", {"batch": self.lengths["batch"], "place": blocks})
        return f"{counters}\nconst {self.writer.index_type} own_block = {place};"
