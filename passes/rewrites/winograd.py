"""3 by 3 and 5 by 5 convolutions, and both of their gradients, by Winograd's method where that is faster.

For a tile of `m` positions, `sum(x[p + r] * w[r] * y[p]) == sum((X @ x) * (W @ w) * (Y @ y))` with `m + taps - 1`
products in place of `m * taps`. Whichever of `w` and `y` is wanted, its matrix is applied transposed to the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Guard, Index, IndexLike, Var, as_index, counter
from axfuse.graph.lengths import ceil_div
from axfuse.graph.primitives.contraction import contract
from axfuse.graph.primitives.leaves import Placeholder
from axfuse.graph.tensor import Tensor, is_open, sizes, typical_count, with_op
from axfuse.graph.walk import in_order
from axfuse.passes.analysis.access import Access, contiguous, permute
from axfuse.passes.analysis.inverse import typical_extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest, share_of_terms
from axfuse.passes.analysis.sliding import Convolution, sliding_convolution
from axfuse.passes.context import Context
from axfuse.passes.lowered.transform import Matrix, transformed
from axfuse.passes.lowered.winograd import Winograd, WinogradTile
from axfuse.passes.rewrites.thin_contractions import rewrite_contractions
from axfuse.passes.tiling.choice import uses_tensor_cores
from axfuse.passes.tiling.winograd_tiles import Layer, blocks_cost, winograd_tile

# Where the polynomials are evaluated, besides infinity. Halves lose less precision than the usual -2 and 2 together.
_POINTS = (0, 1, -1, 0.5, -2)
_TILE_SIZES = {3: (2, 3, 4), 5: (2,)}  # by the window's taps; more points would cost too much precision


class _Way(NamedTuple):
    size: int  # of a tile. 1 is the direct method
    tile: WinogradTile | None = None  # if one kernel does it all


def winograd(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    fixed = context.fixed(in_order(roots))

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        if not (found := _match(LoopNest(node), context)):
            return None
        size, tile = _best_way(found, original.inputs[found.nest.op.weight] in fixed, context)
        return _in_one_kernel(found, size, tile) if tile else _transformed(found, size) if size > 1 else None

    return rewrite_contractions(roots, rule)


def winograd_beats(nest: LoopNest, speed: float, fixed_weights: bool, context: Context) -> bool:
    """Whether it would, if the direct method ran so many times as fast as in float32."""
    return (found := _match(nest, context)) is not None and _best_way(found, fixed_weights, context, speed).size > 1


def _best_way(found: Convolution, prepared: bool, context: Context, direct_speed: float = 1) -> _Way:
    # With a single tile, the product would be too thin for the contraction templates.
    sizes = [n for n in _TILE_SIZES[found.taps] if found.tiles(n) > 1 and context.convolution != "direct"]
    costs = (
        {_Way(1): _cost(found, _Way(1), prepared, context) / direct_speed} if context.convolution != "winograd" else {}
    )
    ways = [_Way(size, tile) for size in sizes for tile in (None, _tile(found, size, context))]
    costs |= {way: _cost(found, way, prepared, context) for way in ways}
    return min(costs, key=costs.__getitem__, default=_Way(1))


def _match(nest: LoopNest, context: Context) -> Convolution | None:
    suits = nest.node.dtype == FLOAT32 and not nest.op.exact and not uses_tensor_cores(nest, context)
    return sliding_convolution(nest, _TILE_SIZES) if suits else None


def _layer(found: Convolution, size: int) -> Layer:
    return Layer(found.tiles(size), (size + found.taps - 1) ** 2, *map(typical_extent, (found.channels, found.filters)))


def _cost(found: Convolution, way: _Way, prepared: bool, context: Context) -> float:
    """The time, counted in multiply-adds."""
    target, size = context.target, way.size
    tiles, points, channels, filters = layer = _layer(found, size)
    # A float's trip to or from memory. On a CPU it is quicker while the transforms fit the last cache, which the
    # weights do not. The figures are fitted to cores with 8- and 16-wide vectors.
    spills = tiles * points * (channels + filters) > 2**21
    per_float = (3.2 if spills else 1.6) * min(target.vector_width, 10) if target.has.caches else 24
    per_weight = max(per_float, 1.6 * target.vector_width) if target.has.caches else per_float
    weights = channels * filters * points
    products: float = weights * (ceil_div(tiles, 32) * 32 if target.has.work_groups else tiles)
    if target.has.caches and filters > target.vector_width:
        products *= ceil_div(filters, target.vector_width) * target.vector_width / filters
    if size == 1:
        products *= 1 if target.has.work_groups else share_of_terms(found.nest, found.data)
        strided = 1.25 if found.nest.op.filter_gradient and target.has.caches else 1  # it reads across channels
        return max(strided * products, weights * per_weight) + (0 if prepared else 2 * weights * per_weight)
    moved = 0 if prepared else 3 * weights * per_weight
    if way.tile:
        base, index = found.data.base, found.data.index
        if isinstance(base.op, Placeholder) and index[-1] not in found.channels:
            # It has to be transposed, and probably the result too.
            moved += (typical_count(base) + typical_count(found.nest.node)) * 1.5 * per_float
        return blocks_cost(layer, way.tile, per_weight, target) + moved + 1e6
    moved += 2 * tiles * points * (channels + filters) * per_float
    own_sum = found.nest.op.sums_right  # the bias's gradient no longer comes for free
    moved += own_sum * tiles * size**2 * filters * per_float
    launches = (2 + 2 * own_sum) * (1.5e6 * target.units if target.has.costly_launches else 1e6)
    return max(1.15 * products, weights * per_weight) + moved + launches


@cache
def _matrices(size: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    """X, W and Y of the module's identity."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: size + taps - 2], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(size + taps - 1)).T
    # Each row of X is scaled to hold a 1, which makes its entries exact in binary. W takes up the scale.
    scales = np.array([[row[np.abs(row) > 1e-9][-1]] for row in interpolation])
    matrices = (np.round(interpolation / scales, 9), evaluation(taps) * scales, evaluation(size))
    return _frozen(matrices[0]), _frozen(matrices[1]), _frozen(matrices[2])


def _frozen(matrix: np.ndarray) -> Matrix:
    return tuple(tuple(map(float, row)) for row in matrix)


def _transformed(found: Convolution, size: int) -> Tensor:
    nest, windows, last = found.nest, found.windows, found.taps - 1
    to_filter, (for_data, for_filter, for_delta) = nest.op.filter_gradient, _matrices(size, found.taps)
    purpose = "filter gradient" if to_filter else "convolution"
    tiles = [counter(f"tile{n}", each.tiles(size)) for n, each in enumerate(windows)]
    phases = [counter(f"phase{n}", each.phases) for n, each in enumerate(windows)]
    down, across = ([tile, *variables([phase])] for tile, phase in zip(tiles, phases))
    points = [Var(f"point{n}", size + last) for n in (0, 1)]

    def tiled(read: Access, span: int, inside: Sequence[Var], matrix: Matrix) -> tuple[Tensor, list[Index]]:
        """Tiles `span` wide, mixed. A row of tiles stays together at each point, so that both sides stream."""
        offsets = [Var(f"offset{n}", span) for n in (0, 1)]
        loops: list[Index] = [*found.images, *down, *offsets, *across, *inside]
        patches = _patches(found, read, inside, size, tiles, offsets, phases).as_node(loops)
        first = len(found.images) + len(down)
        return transformed(patches, matrix, (first, first + 1), purpose), [*loops[:first], *points, *loops[first + 2 :]]

    # A row of one tile has no loop, and needs a label of its own.
    def labelled(loops: Sequence[Index]) -> list[object]:
        return [loop if loop.terms else place for place, loop in enumerate(loops)]

    left, left_loops = tiled(found.data, size + last, found.channels, for_data)
    loops: list[Index]
    right_loops: list[Index]
    if to_filter:
        right, right_loops = tiled(found.other, size, found.filters, for_delta)
        # Vectors run along whichever of the two lies further inside the filter.
        outside, inside = sorted(
            (found.channels, found.filters), key=lambda own: max(map(nest.loops.index, own), default=0)
        )
        if inside is found.channels:
            left, left_loops, right, right_loops = right, right_loops, left, left_loops
        loops, first, back = [*points, *outside, *inside], 0, for_filter
        index = [*(each.upright_tap for each in windows), *outside, *inside]
    else:
        upright = found.upright_filter.as_node([*(w.tap for w in windows), *found.channels, *found.filters])
        right = transformed(upright, for_filter, (0, 1), purpose)
        right_loops = [*points, *found.channels, *found.filters]
        loops = [*found.images, *down, *points, *across, *found.filters]
        first, back = len(found.images) + len(down), for_delta
        row, column = ([w.position // (size * w.phases), *[w.position % w.phases] * (w.phases > 1)] for w in windows)
        index = [*found.images, *row, *(w.position // w.phases % size for w in windows), *column, *found.filters]
    axes = numbered(loop.size if isinstance(loop, Var) else 1 for loop in loops)
    product = contract(left, labelled(left_loops), right, labelled(right_loops), axes, labelled(loops))
    mixed = transformed(
        with_op(product, filter_gradient=to_filter), _frozen(np.array(back).T), (first, first + 1), purpose
    )
    return nest.with_bias(Access(mixed, tuple(index)).as_node(nest.loops[: nest.rank], nest.node.axes))


def _tile(found: Convolution, size: int, context: Context) -> WinogradTile | None:
    plain = len(found.channels) == len(found.filters) == 1 and all(each.phases == 1 for each in found.windows)
    fixed = all(isinstance(loop.size, int) for loop in (*found.channels, *found.filters))
    if not (plain and fixed) or found.nest.op.filter_gradient or found.other.base.dtype != FLOAT32:
        return None
    return winograd_tile(_layer(found, size), context.target, is_open(found.nest.node))


def _in_one_kernel(found: Convolution, size: int, tile: WinogradTile) -> Tensor:
    nest, windows, (filters,) = found.nest, found.windows, found.filters
    for_data, for_filter, for_delta = _matrices(size, found.taps)
    tiles = [counter(f"tile{n}", each.tiles(size)) for n, each in enumerate(windows)]
    offsets = [Var(f"offset{n}", size + found.taps - 1) for n in (0, 1)]
    read = _patches(found, found.data, found.channels, size, tiles, offsets, [as_index(0)] * 2)
    patches = read.as_node([*found.images, *tiles, *offsets, *found.channels])

    panel, lane = counter("panel", ceil_div(filters.size, tile.columns)), Var("lane", tile.columns)
    read = found.upright_filter.substitute({filters: panel * tile.columns + lane})
    read = replace(read, guards=(*read.guards, Guard(panel * tile.columns + lane, filters.size)))
    panels = read.as_node([*(w.tap for w in windows), panel, *found.channels, lane])
    if filters.size % tile.columns:  # with the padding inside it, the transform can take a driver minutes to build
        panels = contiguous(panels)
    weights = transformed(panels, for_filter, (0, 1), "convolution")

    *images, down, across = sizes(patches)[:-3]
    axes = numbered([*images, down, size, across, size, filters.size])
    results = Tensor(Winograd(for_data, _frozen(np.array(for_delta).T), tile), [patches, weights], axes, FLOAT32)
    index = (*found.images, *(part for w in windows for part in (w.position // size, w.position % size)), filters)
    return nest.with_bias(Access(results, index).as_node(nest.loops[: nest.rank], nest.node.axes))


def _patches(
    found: Convolution,
    read: Access,
    channels: Sequence[Var],
    size: int,
    tiles: Sequence[Index],
    offsets: Sequence[Var],
    phases: Sequence[Index],
) -> Access:
    """`read` at an offset from the start of each tile, and zeros beyond what the last position needs."""
    windows, beyond = found.windows, offsets[0].typical - size
    at: dict[Index, IndexLike] = {
        w.position: (t * size + o) * w.phases + p for w, t, o, p in zip(windows, tiles, offsets, phases)
    }
    ends = [Guard(as_index(at[w.position]), w.position.size + beyond * w.phases) for w in windows]
    read = _channels_last(read, channels).substitute(at | {w.tap: (found.taps - 1) * w.flipped for w in windows})
    return replace(read, guards=(*read.guards, *ends))


def _channels_last(read: Access, channels: Sequence[Var]) -> Access:
    """`read` from a copy with the channels innermost. The copy goes again if the value can simply lie that way."""
    axes = range(len(sizes(read.base)))
    order = sorted(axes, key=lambda axis: not read.index[axis].variables.isdisjoint(channels))
    moved = permute(read.base, order)
    return Access(contiguous(moved), tuple(read.index[axis] for axis in order), read.guards)
