"""The hooks of contraction/gpu.cl.j2 and direct.cl.j2: tiles in plain OpenCL C, for any size of warp.

The first takes its operands through local memory. The second is for GPUs on which that is only ordinary memory.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from axfuse.codegen.contraction.tiled import Side, TiledContraction
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.c_types import component, vector
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.graph.index import Guard, Index, as_index, counter
from axfuse.graph.lengths import ceil_div
from axfuse.passes.fusion.groups import Group
from axfuse.passes.tiling.gpu_tiles import GpuTile


class GpuContraction(TiledContraction):
    def __init__(self, group: Group, writer: Writer, tile: GpuTile) -> None:
        super().__init__(group, writer)
        # Vectors of results run along the columns, so those should be the side that is contiguous in memory.
        swapped = self.contiguous_stores("m", 4) > max(self.contiguous_stores("n", 4), 0)
        if swapped:
            self.left, self.right, self.rows, self.columns = self.right, self.left, self.columns, self.rows
            tile = replace(tile, rows=tile.columns, columns=tile.rows)
            tile = replace(tile, patch_rows=tile.patch_columns, patch_columns=tile.patch_rows)
        self.cut(tile)
        self._staged = writer.target.hardware.local_memory
        self.sides = [(Loader if self._staged else _DirectLoader)(self, name) for name in "ab"]
        self.summed_side = None if self.bias_gradient is None else self.sides[not swapped]
        self.store_width = next((n for n in (4, 2) if self.n % n == 0 and self.contiguous_stores("n", n) >= 0), 1)

    def body(self) -> str:
        template = "contraction/gpu" if self._staged else "contraction/direct"
        return render(template, kernel=self, index=self.writer.index_type)


class _InVectors(Side):
    """An operand that is read in vectors along its memory order."""

    def __init__(self, kernel: TiledContraction, name: str) -> None:
        super().__init__(kernel, name)
        ways = ((width, along_k) for width in (4, 2) for along_k in (False, True))
        self.width, self.along_k = next((way for way in ways if self.has_vectors(*way)), (1, self.nearer_in_k))


class _DirectLoader(_InVectors):
    """Reads the four rows or columns of a work-item's patch into the array `<name>[term][4]`."""

    def __init__(self, kernel: TiledContraction, name: str) -> None:
        super().__init__(kernel, name)
        self.patch, self.other_patch = ("patch_y", "patch_x")[:: 1 if name == "a" else -1]
        self._own_step, self._term_step = (1, self.width) if self.along_k else (self.width, 1)
        self._turns = 4 // self._own_step

    def prepare(self) -> str:
        block, patch = Block(self.kernel.writer), counter(self.patch, self.length // 4)
        for turn in range(self._turns):
            self.declare_position(block, turn, patch * self._turns + turn, self._own_step)
        return str(block)

    def fetch(self) -> str:
        block, width = Block(self.kernel.writer, width=self.width), self.width
        for turn, term in itertools.product(range(self._turns), range(self.kernel.tile.depth // self._term_step)):
            value = self.vector(turn, as_index(term), width, self.along_k).value
            fetched = block.let(vector("float", width), block.widened(value, width))
            for lane in range(width):
                k, own = (term * width + lane, turn) if self.along_k else (term, turn * width + lane)
                block.lines.append(f"{self.name}[{k}][{own}] = {component(fetched, width, lane)};")
        return str(block)


class Loader(_InVectors):
    """Brings one operand's slice through registers into local memory."""

    longest_run = 16  # terms that neighbouring work-items load. They store them transposed, so more would share a bank.

    def __init__(self, kernel: TiledContraction, name: str) -> None:
        super().__init__(kernel, name)
        self.vectors = self.length * kernel.tile.depth // self.width
        self.turns = range(ceil_div(self.vectors, kernel.tile.threads))
        self._run = min(kernel.tile.depth, self.longest_run)

    def _slot(self, turn: int) -> tuple[Index, Index, Guard]:
        """The place in the tile of this work-item's vector: along the side, and along the sum. One counts vectors."""
        tile = self.kernel.tile
        slot = counter("me", tile.threads) + turn * tile.threads
        exists = Guard(slot, self.vectors)
        if self.along_k:
            run, runs = self._run // self.width, tile.depth // self._run
            return slot // run % self.length, slot // (run * self.length) % runs * run + slot % run, exists
        return slot % (self.length // self.width), slot // (self.length // self.width) % tile.depth, exists

    def prepare(self) -> str:
        block = Block(self.kernel.writer)
        for turn in self.turns:
            self.declare_position(block, turn, self._slot(turn)[0], 1 if self.along_k else self.width)
            block.lines.append(f"{vector('float', self.width)} {self.name}_next{turn} = 0;")
        return str(block)

    def fetch(self) -> str:
        block = Block(self.kernel.writer, width=self.width)
        for turn in self.turns:
            _, term, exists = self._slot(turn)
            value = self.vector(turn, term, self.width, self.along_k).at({}, exists).value
            block.lines.append(f"{self.name}_next{turn} = {block.widened(value, self.width)};")
        return str(block)

    def stash(self) -> str:
        block = Block(self.kernel.writer)
        for turn in self.turns:
            (own, term, exists), whole = self._slot(turn), f"{self.name}_next{turn}"
            lines = self.writes(block, own, term, [component(whole, self.width, n) for n in range(self.width)], whole)
            block.lines += lines if exists.always else [f"if ({block.condition([exists])}) {{", *lines, "}"]
        return str(block)

    def writes(self, block: Block, own: Index, term: Index, fetched: list[str], whole: str) -> list[str]:
        """The statements that put one vector, `whole`, or its lanes, `fetched`, into local memory."""

        def place(term: Index, width: int) -> str:
            row = f"{self.name}_tile[stage][{block.index(term)}]"
            return f"((local {vector('float', width)} *){row})[{block.index(own)}]"

        if self.along_k:
            return [f"{place(term * self.width + n, 1)} = {lane};" for n, lane in enumerate(fetched)]
        return [f"{place(term, self.width)} = {whole};"]
