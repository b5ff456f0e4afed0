"""The hooks of attention/gpu.cl.j2 and attention/tensor.cl.j2, which have `me`, `row_block` and `column_block`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from axfuse.codegen.attention.description import AttentionKernel, ScoresKernel
from axfuse.codegen.attention.survey import Survey
from axfuse.codegen.contraction.description import Operand
from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.graph.dtypes import FLOAT16
from axfuse.graph.index import Guard, Index, Var, counter
from axfuse.graph.lengths import ceil_div
from axfuse.passes.fusion.groups import Group
from axfuse.passes.layout.layouts import spacing
from axfuse.passes.lowered.attention import AttentionTile


class GpuAttention(AttentionKernel):
    def __init__(self, group: Group, writer: Writer, tile: AttentionTile) -> None:
        super().__init__(group, writer)
        self.tile, self.survey = tile, Survey(self._score)
        spans = {"m": tile.rows, "n": tile.columns, "key": tile.keys, "feature": tile.features}
        self.blocks = {name: ceil_div(self.lengths[name], span) for name, span in spans.items()}
        self.ragged = {name for name, span in spans.items() if self.lengths[name] % span}
        self._items = {"batch": self.lengths["batch"], "row_block": self.blocks["m"], "column_block": self.blocks["n"]}
        self.group_size = tile.threads
        self.work_items = self.lengths["batch"] * self.blocks["m"] * self.blocks["n"] * tile.threads

        q, k, v = self._operands
        self.type = "f16" if v.tensor.dtype == FLOAT16 else "bf16"
        self.pair = writer.helper(f"to_{v.tensor.dtype}_x", 2) if tile.tensor_cores else ""
        names = {"m": "row_block", "n": "column_block", "key": "key_block", "feature": "feature_block"}
        sides = {name: Side(name, counter(names[name], self.blocks[name]), span) for name, span in spans.items()}
        self.queries = Loader(self, tile, q, sides["m"], sides["feature"])
        self.keys = Loader(self, tile, k, sides["key"], sides["feature"])
        self.values = Loader(self, tile, v, sides["key"], sides["n"])

        self.store_width = self._widest_store(2 if tile.tensor_cores else 4)
        self.score_width = 2 if tile.tensor_cores and self.lengths["key"] % 2 == 0 else 1

    def body(self) -> str:
        template = "attention/tensor" if self.tile.tensor_cores else "attention/gpu"
        return render(template, kernel=self, tile=self.tile, index=self.writer.index_type)

    def decode_item(self) -> str:
        return declare(self.writer, "item", self._items)

    def inside(self, name: str) -> str:
        """The test that a C variable has not run past its end."""
        return f"{name} < {self.writer.size(self.lengths[name])}" if name in self.ragged else "1"

    def is_plain(self) -> str:
        """The test that this turn's keys all exist, and that the surveyed mask leaves their scores alone."""
        is_whole = f"(turn + 1) * {self.tile.keys} <= {self.writer.size(self.lengths['key'])}"
        return f"plain && {is_whole}" if "key" in self.ragged else "plain"

    def score(self, plain: bool = False) -> str:
        """Sets `score`."""
        return self._set_score(self.survey.plain_score if plain else self._score, self.score_width)


class Side(NamedTuple):
    """One direction of a tile."""

    name: str
    block: Index
    span: int


class Loader:
    """Brings a tile of one operand to local memory, as lines of 16-byte chunks. Past the operand's end are zeros."""

    def __init__(self, kernel: ScoresKernel, tile: AttentionTile, operand: Operand, lines: Side, along: Side) -> None:
        self.kernel, self.tile, self.operand, self.lines, self.along = kernel, tile, operand, lines, along
        self.width = 8 if tile.tensor_cores else 4
        self.chunks = along.span // self.width
        self.pitch = self.chunks + 1

        block, lane = Block(kernel.writer, width=self.width), lane_of(self.width)
        line = Var("line", lines.span)
        chunk = self._chunk(line, counter("chunk", self.chunks))
        aligned = block.is_run(chunk.offset) and (chunk.offset - lane).is_multiple_of(self.width)
        self.whole = aligned and not any(block.varies(guard.position) for guard in block.guards(chunk.guards))
        self.lines_first = not self.whole and spacing(chunk.offset, line) < spacing(chunk.offset, lane)

    def _chunk(self, line: Index, chunk: Index) -> Operand:
        within = ((self.lines, line), (self.along, chunk * self.width + lane_of(self.width)))
        at = {side.name: side.block * side.span + place for side, place in within}
        ends = [Guard(form, self.kernel.lengths[name]) for name, form in at.items()]
        return self.operand.at(self.kernel.position(**at), *ends)

    def _turns(self, block: Block) -> Iterator[tuple[str, Operand, str]]:
        """Each chunk of this work-item: its place in the tile, its source, and the test that there is one."""
        threads, lines = self.tile.threads, self.lines.span
        for first in range(0, lines * self.chunks, threads):
            slot = counter("me", threads) + first
            if self.lines_first:
                line, chunk = slot % lines, slot // lines
            else:
                line, chunk = slot // self.chunks, slot % self.chunks
            exists = Guard(slot, lines * self.chunks)
            source = self._chunk(line, chunk).at({}, exists)
            yield (
                block.index(line * self.pitch + chunk),
                source,
                "" if exists.always else f"if ({block.condition([exists])}) ",
            )

    def load(self, destination: str) -> str:
        """As floats, into an array of float4."""
        block, puts = Block(self.kernel.writer, width=4), []
        for place, source, test in self._turns(block):
            puts.append(f"{test}{destination}[{place}] = {block.widened(source.value, 4)};")
        return "\n".join([*block.lines, *puts])

    def copy(self, destination: str) -> str:
        """As halves, to an address, and in the background if the chunks are whole."""
        block, dtype = Block(self.kernel.writer, width=8), self.operand.tensor.dtype
        for place, source, test in self._turns(block):
            address = f"{destination} + ({place}) * 16"
            if self.whole:
                start = block.address(source.tensor, block.at_lane(source.offset, 0))
                size = f"{block.condition(block.guards(source.guards))} ? 16 : 0"
                block.lines.append(f"{test}COPY_CHUNK({address}, {start}, {size});")
            else:
                bits = block.let("uint4", f"as_uint4({block.to_memory(block.widened(source.value, 8), dtype, 8)})")
                block.lines.append(f"{test}STORE_CHUNK({address}, {bits});")
        return str(block)
