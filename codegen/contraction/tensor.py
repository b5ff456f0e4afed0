"""The hooks of contraction/tensor.cl.j2: the GPU skeleton with NVIDIA's tensor cores doing the multiplying.

In local memory an operand is rows of 128 bytes, each of 8 chunks, and a chunk's place is XORed with its row's,
which is the layout that both `wgmma` and `ldmatrix` read without bank conflicts. A row runs along the sum, or,
for 16-bit operands that lie that way, along the operand's own side.
"""

from __future__ import annotations

from axfuse.codegen.contraction.tiled import Side, TiledContraction
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32
from axfuse.graph.index import Index, counter
from axfuse.graph.lengths import ceil_div
from axfuse.passes.fusion.groups import Group
from axfuse.passes.tiling.gpu_tiles import TensorTile


class TensorContraction(TiledContraction):
    tile: TensorTile

    def __init__(self, group: Group, writer: Writer, tile: TensorTile) -> None:
        super().__init__(group, writer)
        self.cut(tile)
        self.dtype = self.left.tensor.dtype
        self.type = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32"}[self.dtype]
        self.chunk = 16 // self.dtype.itemsize
        self.sides = [_Loader(self, "a", 0), _Loader(self, "b", tile.rows * 128)]
        self.stage_bytes = (tile.rows + tile.columns) * 128

        # An instruction leaves each work-item pairs of columns. Loading the columns in another order makes those
        # pairs neighbours, so that results go out 16 bytes at a time with no trip through local memory.
        widest = 16 // min(store.tensor.dtype.itemsize for store in self.stores) if self.sides[1].along_k else 2
        fits = (n for n in (8, 4, 2) if n <= widest and self.n % n == 0 and self.contiguous_stores("n", n) > 0)
        self.store_width = next(fits, 1)
        self.owned = max(self.store_width, 2)

        longest = ceil_div(self.slices, self.parts)
        self.stages = min(tile.stages, longest) if isinstance(longest, int) else tile.stages
        self.refills = longest != self.stages
        # With enough stages, one product stays in flight while the next slice is awaited.
        self.in_flight = int(tile.instruction == "wgmma" and self.stages >= 4 and self.refills)
        self.ahead = self.stages - (1 + self.in_flight) * self.refills

    def body(self) -> str:
        return render("contraction/tensor", kernel=self, index=self.writer.index_type)

    def column_at(self, row: Index) -> Index:
        """The column of the tile that a row of the right operand holds in local memory."""
        span = 4 * self.owned
        return row // span * span + row % 8 // 2 * self.owned + row % span // 8 * 2 + row % 2

    def column_of_me(self, turn: int) -> str:
        block, row = Block(self.writer), counter("me", self.tile.threads) + turn * self.tile.threads
        column = block.index(self.column_at(row))
        return f"{block}\nconst {self.writer.index_type} n = column_block * {self.tile.columns} + {column};"

    def as_float(self, bits: str) -> str:
        return f"as_float({bits})" if self.dtype == FLOAT32 else Block(self.writer).from_memory(bits, self.dtype, 1)


class _Loader(Side):
    """Copies one operand's slice to local memory in the background, or gathers it if it has no whole chunks."""

    kernel: TensorContraction

    def __init__(self, kernel: TensorContraction, name: str, start: int) -> None:
        super().__init__(kernel, name)
        self.start, chunk = start, kernel.chunk
        sideways = chunk == 8 and self.length % 64 == 0 and self.has_vectors(chunk, along_k=False)
        self.along_k = self.has_vectors(chunk, along_k=True) or not sideways
        # The elements of one copy. Rows whose length is merely even are copied in pieces of a chunk.
        widths = (chunk, chunk // 2, 2) if self.along_k else (chunk,)
        self.copied = next((width for width in widths if self.has_vectors(width, self.along_k)), 0)
        self.turns = range(8 * self.length // kernel.tile.threads)

    def _slot(self, turn: int) -> tuple[Index, Index]:
        """Where this work-item's chunk lies along the side, and along the sum. One of them counts chunks."""
        threads = self.kernel.tile.threads
        slot = counter("me", threads) + turn * threads
        if not self.along_k:
            return slot % (self.length // 8), slot // (self.length // 8)
        if self.copied or self.nearer_in_k:
            return slot // 8, slot % 8
        return slot // 256 * 32 + slot % 32, slot // 32 % 8  # a warp reads along the side

    def prepare(self) -> str:
        block = Block(self.kernel.writer)
        for turn in self.turns:
            own = self._slot(turn)[0]
            own = self.kernel.column_at(own) if self.name == "b" and self.along_k else own
            self.declare_position(block, turn, own, 1 if self.along_k else 8)
        return str(block)

    def load(self) -> str:
        kernel = self.kernel
        block = Block(kernel.writer, width=self.copied or kernel.chunk)
        for turn in self.turns:
            own, term = self._slot(turn)
            row, chunk = (own, term) if self.along_k else (own // 8 * 64 + term, own % 8)
            swizzled = block.let("int", f"(({block.index(chunk)}) ^ ({block.index(row % 8)})) * 16", "j")
            place = f"destination + {block.index(row * 128 + self.start)} + {swizzled}"
            (self._copy if self.copied else self._gather)(block, place, turn, term)
        return str(block)

    def _copy(self, block: Block, place: str, turn: int, term: Index) -> None:
        pieces = self.kernel.chunk // self.copied
        for piece in range(pieces):
            operand, size = self.vector(turn, term * pieces + piece, self.copied, self.along_k), 16 // pieces
            source = block.address(operand.tensor, block.at_lane(operand.offset, 0))
            read = f"{block.condition(block.guards(operand.guards))} ? {size} : 0"
            if pieces == 1:
                block.lines.append(f"COPY_CHUNK({place}, {source}, {read});")
            else:
                block.lines.append(f"COPY_PIECE({place} + {piece * size}, {source}, {size}, {read});")

    def _gather(self, block: Block, place: str, turn: int, term: Index) -> None:
        kernel = self.kernel
        operand = self.vector(turn, term, kernel.chunk, self.along_k)
        bits = block.to_memory(block.widened(operand.value, kernel.chunk), kernel.dtype, kernel.chunk)
        bits = f"{kernel.writer.helper('to_tf32_x', 4)}({bits})" if kernel.dtype == FLOAT32 else bits
        block.lines.append(f"STORE_CHUNK({place}, {block.let('uint4', f'as_uint4({bits})')});")
