"""Choosing how a contraction is cut into tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from axfuse.graph.dtypes import HALVES
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.context import Context
from axfuse.passes.tiling.cpu_tiles import CpuTile, cpu_tiles
from axfuse.passes.tiling.gpu_tiles import GpuTile, TensorTile, filter_gradient_tiles, gpu_tiles, tensor_tiles

__all__ = ["CpuTile", "GpuTile", "TensorTile", "Tile", "candidates", "choose_tile", "uses_tensor_cores"]

Tile: TypeAlias = CpuTile | GpuTile | TensorTile


def choose_tile(nest: LoopNest, context: Context) -> Tile:
    tuned: Tile | None = context.tiles.get(nest.signature) if context.tiles else None
    return tuned or candidates(nest, context)[0]


def candidates(nest: LoopNest, context: Context) -> Sequence[Tile]:
    """The tiles that fit the device, the most promising first."""
    if uses_tensor_cores(nest, context):
        may_be_boxes = not nest.op.filter_gradient and isinstance(nest.extent(nest.summed), int)
        usual = tensor_tiles(nest.extents, nest.node.inputs[0].dtype.itemsize, context.target, may_be_boxes)
        return [*filter_gradient_tiles(nest.extents, context.target), *usual] if _in_lines(nest, context) else usual
    if context.target.has.work_groups:
        return gpu_tiles(nest.extents, context.target)
    return cpu_tiles(nest.extents, context.target, open_rows=not isinstance(nest.extent(nest.rows), int))


def _in_lines(nest: LoopNest, context: Context) -> bool:
    """Whether this is a filter's gradient whose channels and terms fill the lines and slices of bulk copies."""
    if not nest.op.filter_gradient or context.target.tensor_cores != "bulk" or nest.node.inputs[0].dtype not in HALVES:
        return False
    sides = all(any(nest.size([loop]) % 64 == 0 for loop in side) for side in (nest.rows, nest.columns))
    return sides and nest.size(nest.summed) % 64 == 0 and all(isinstance(length, int) for length in nest.lengths)


def uses_tensor_cores(nest: LoopNest, context: Context) -> bool:
    narrow = nest.node.inputs[0].dtype in HALVES or context.precision == "tf32"
    target = context.target
    return narrow and bool(target.tensor_cores) and target.max_group >= 256 and target.local_bytes >= 48 * 1024
