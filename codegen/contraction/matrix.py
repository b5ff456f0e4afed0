"""The hooks of contraction/matrix.cl.j2: products in float16 through AMD's and Intel's matrix instructions."""

from __future__ import annotations

from axfuse.codegen.contraction.gpu import GpuContraction, Loader
from axfuse.codegen.contraction.tiled import TiledContraction
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.graph.dtypes import FLOAT16
from axfuse.graph.index import Index
from axfuse.graph.lengths import typical
from axfuse.passes.fusion.groups import Group
from axfuse.passes.tiling.gpu_tiles import GpuTile
from axfuse.passes.tiling.matrix_instructions import MATRIX_INSTRUCTIONS

_SIDE = 64  # of a work-group's tile


def gpu_contraction(group: Group, writer: Writer, tile: GpuTile) -> GpuContraction | MatrixContraction:
    if writer.target.matrix_instruction and (kernel := MatrixContraction(group, writer, tile.parts)).suits:
        return kernel
    return GpuContraction(group, writer, tile)


class MatrixContraction(TiledContraction):
    def __init__(self, group: Group, writer: Writer, parts: int) -> None:
        super().__init__(group, writer)
        self.instruction = unit = MATRIX_INSTRUCTIONS[writer.target.matrix_instruction]
        if self.contiguous_stores("m", 4) > max(self.contiguous_stores("n", 4), 0):  # lanes run along the columns
            self.left, self.right, self.rows, self.columns = self.right, self.left, self.columns, self.rows
        self.cut(GpuTile(_SIDE, _SIDE, unit.depth, unit.wave_side**2 // unit.lanes, 1, parts))

    @property
    def suits(self) -> bool:
        halves = all(x.tensor.dtype == FLOAT16 and x.decoded is None for x in (self.left, self.right))
        filled = min(typical(self.m), typical(self.n)) >= _SIDE // 2
        fits = self.group_size <= self.writer.target.max_group
        return halves and filled and fits and self.bias_gradient is None

    def body(self) -> str:
        self.sides = [_HalfLoader(self, name) for name in "ab"]
        self.writer.attributes += filter(None, [self.instruction.attribute])
        self.writer.helper("matrix_x", 1)
        return render("contraction/matrix", kernel=self, index=self.writer.index_type)


class _HalfLoader(Loader):
    """Its slice lies in local memory with the terms innermost."""

    longest_run = 64

    def writes(self, block: Block, own: Index, term: Index, fetched: list[str], whole: str) -> list[str]:
        def line(position: Index) -> str:
            return f"(local half *){self.name}_tile[stage][{block.index(position)}]"

        if self.along_k:
            return [f"vstore_half{self.width if self.width > 1 else ''}({whole}, {block.index(term)}, {line(own)});"]
        return [f"vstore_half({x}, {block.index(term)}, {line(own * self.width + n)});" for n, x in enumerate(fetched)]
