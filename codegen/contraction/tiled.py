"""What the GPU skeletons share: a work-group for each tile, which walks the sum a slice at a time."""

from __future__ import annotations

from axfuse.codegen.contraction.description import Contraction, Operand
from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.loops import declare
from axfuse.graph.index import Guard, Index, counter
from axfuse.graph.lengths import ceil_div, product
from axfuse.graph.tensor import sizes
from axfuse.passes.analysis.inverse import extent
from axfuse.passes.layout.layouts import spacing
from axfuse.passes.tiling.gpu_tiles import GpuTile, TensorTile


class TiledContraction(Contraction):
    """Its C code also has `me`, `row_block`, `column_block`, and `slice`, which runs up to `end`."""

    def cut(self, tile: GpuTile | TensorTile) -> None:
        self.tile, self.slices = tile, ceil_div(self.k, tile.depth)
        self.blocks = {"row_block": ceil_div(self.m, tile.rows), "column_block": ceil_div(self.n, tile.columns)}
        self.group_size = tile.threads
        self.work_items = extent(self.batch_loops) * self.parts * product(self.blocks.values()) * tile.threads
        self.first_term = counter("slice", self.slices) * tile.depth
        in_slice = self.position(k=self.first_term + counter("term", tile.depth))
        self.live = self.skippable(in_slice, {"batch", "slice"})

    def decode_item(self) -> str:
        """The batch goes fastest when it holds phases, which read the same data."""
        batch, tiles = {"batch": extent(self.batch_loops)}, {"part": self.parts, **self.blocks}
        return declare(self.writer, "item", tiles | batch if self.live else batch | tiles)

    def skip_masked_slices(self) -> str:
        if not self.live:
            return ""
        block = Block(self.writer)
        test = block.condition(self.live)
        scalar = "#pragma clang loop vectorize(disable)\n" * ("unsafe_loop_vectoriser" in self.writer.target.quirks)
        return f"{scalar}for (; slice < end; slice++) {{\n{block}\nif ({test}) break;\n}}"


class Side:
    """One operand, as the tile sees it. `letter` is "m" or "n"."""

    def __init__(self, kernel: TiledContraction, name: str) -> None:
        self.kernel, self.name = kernel, name
        tile, is_left = kernel.tile, name == "a"
        self.operand, loops = (kernel.left, kernel.rows) if is_left else (kernel.right, kernel.columns)
        self.letter, self.extent, self.length = ("m", kernel.m, tile.rows) if is_left else ("n", kernel.n, tile.columns)
        self.block, self.other_block = ("row_block", "column_block")[:: 1 if is_left else -1]
        offset, innermost = self.operand.offset, kernel.summed[-1]
        self.nearer_in_k = spacing(offset, innermost) < spacing(offset, loops[-1]) and innermost.typical >= 8
        # A pack for tensor cores holds zeros up to a whole vector, so that its end needs no mask of its own.
        padded = kernel.packed and not is_left and isinstance(tile, TensorTile)
        self.terms = sizes(self.operand.tensor)[-1] if padded else kernel.k

    def element(self, own: Index, term: Index) -> Operand:
        """The operand at a position along this side, and one within the slice."""
        kernel, k = self.kernel, self.kernel.first_term + term
        operand = self.operand.at(kernel.position(k=k, **{self.letter: own}), Guard(k, self.terms))
        return operand.given(kernel.live)

    def has_vectors(self, width: int, along_k: bool) -> bool:
        """Whether `width` elements in that direction are always adjacent, aligned, and masked as one."""
        depth, lane = self.kernel.tile.depth, lane_of(width)
        if (self.terms if along_k else self.extent) % width:
            return False
        if along_k:
            operand = self.element(counter("own", self.extent), counter("term", depth // width) * width + lane)
        else:
            operand = self.element(counter("own", self.extent // width) * width + lane, counter("term", depth))
        block = Block(self.kernel.writer, width=width)
        aligned = block.is_run(operand.offset) and (operand.offset - lane).is_multiple_of(width)
        return aligned and not any(block.varies(guard.position) for guard in block.guards(operand.guards))

    def declare_position(self, block: Block, turn: int, within_tile: Index, step: int) -> None:
        """Declare `m<turn>` or `n<turn>`, in units of `step`. Past the end it repeats the last, and is never stored."""
        kind = block.writer.index_type
        own = f"{self.block} * {self.length // step} + {block.index(within_tile)}"
        own = f"min({own}, ({kind}){block.index(self.extent // step - 1)})" if self.extent % self.length else own
        block.lines.append(f"const {kind} {self.letter}{turn} = {own};")

    def vector(self, turn: int, term: Index, width: int, along_k: bool) -> Operand:
        """The vector at a declared position. Along the sum, `term` counts vectors."""
        name, lane = f"{self.letter}{turn}", lane_of(width)
        if along_k:
            return self.element(counter(name, self.extent), term * width + lane)
        return self.element(counter(name, self.extent // width) * width + lane, term)
