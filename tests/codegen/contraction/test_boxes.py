"""What the copy engine would bring for each tile, worked out in NumPy, is what the contraction means to read."""

import math

import numpy as np
import pytest

import axfuse as af
from axfuse.codegen.compilation import Compilation
from axfuse.codegen.contraction.boxes import Cut, NoBox
from axfuse.codegen.contraction.bulk import BulkContraction
from axfuse.codegen.emit.kernel import Writer
from axfuse.graph.binding import BoundGraph
from axfuse.graph.index import Quotient, Var
from axfuse.graph.tensor import count
from axfuse.passes.context import Context
from axfuse.passes.target import Target
from axfuse.passes.tiling.bulk_tiles import BULK_TILES, BulkTile

HOPPER = Target(gpu=True, units=132, max_group=1024, local_bytes=49152, cuda_capability=90, tensor_cores="bulk")
WINDOW = {"H": "R", "W": "S"}


def data(**lengths):
    return af.placeholder(lengths, "float16")


def kernel_of(y):
    [group] = [x for x in Compilation(BoundGraph([y], []), Context(HOPPER)).optimised.groups if x.anchor is not None]
    return BulkContraction(group, Writer(HOPPER, "int", lambda tensor: False), BulkTile(128, 128, 2, 1))


def evaluated(form, at):
    def atom(x):
        if isinstance(x, Var):
            return at[x]
        return (
            evaluated(x.operand, at) // x.divisor if isinstance(x, Quotient) else evaluated(x.operand, at) % x.divisor
        )

    return form.constant + sum(atom(x) * weight for x, weight in form.terms)


def check_left_operand(kernel, rng):
    """At one tile and slice, as offsets into the buffer, with -1 for a zero."""
    rows, terms, tensor_map = kernel.row_cut, kernel.terms, kernel.a.map
    blocks = {**rows.blocks, **terms.blocks, "batch": kernel.nest.extents[0]}
    chosen = {Var(name, n): rng.choice([0, n - 1, rng.integers(n)]) for name, n in blocks.items()}
    origin = chosen | {loop: evaluated(form, chosen) for loop, form in (rows.origin | terms.origin).items()}

    dimensions = tensor_map.dimensions[::-1]
    steps = np.indices([each.span for each in dimensions])
    places = [evaluated(each.coordinate, origin) + step * each.step for each, step in zip(dimensions, steps)]
    within = np.all([(place >= 0) & (place < each.length) for each, place in zip(dimensions, places)], axis=0)
    copied = np.where(within, tensor_map.start + sum(p * each.stride for each, p in zip(dimensions, places)), -1)
    assert copied.max() < count(kernel.left.tensor)

    loops = [*rows.loops, *terms.loops]
    at = {loop: origin[loop] + step.ravel() for loop, step in zip(loops, np.indices([*rows.spans, *terms.spans]))}
    meant = kernel.left.at(kernel.position(m=rows.flat(), k=terms.flat()))
    real_rows, real_terms = (np.all([at[x] < x.size for x in cut.loops], axis=0) for cut in (rows, terms))
    for position, length in meant.guards:
        real_terms &= (evaluated(position, origin | at) >= 0) & (evaluated(position, origin | at) < length)
    wanted = np.where(real_terms, evaluated(meant.offset, origin | at), -1)
    assert np.array_equal(copied.ravel()[real_rows], wanted[real_rows])


@pytest.mark.parametrize(
    "make",
    [
        lambda: af.dot(data(M=200, K=136), data(N=72, K=136), "K"),
        lambda: af.dot(data(M=50, B=3, K=72), data(B=3, K=72, N=64), "K"),
        lambda: af.dot(af.merge(data(B=3, H=2, T=50, D=40), ("H", "D"), "K"), data(N=64, K=80), "K"),
        lambda: af.conv(data(N=5, H=14, W=11, C=72), data(K=64, R=3, S=3, C=72), "C", WINDOW, pad=1),
        lambda: af.conv(data(N=5, H=14, W=11, C=64), data(K=64, R=3, S=5, C=64), "C", WINDOW, stride=2, pad=2),
        lambda: af.conv(data(N=1, H=30, W=30, C=16), data(K=64, R=3, S=3, C=16), "C", WINDOW),
        lambda: af.conv(
            data(N=2, H=9, W=9, C=128), data(K=32, R=3, S=3, C=64), "C", WINDOW, pad=2, dilation=2, groups=2
        ),
    ],
)
def test_a_box_holds_its_tile(make):
    kernel, rng = kernel_of(make()), np.random.default_rng(0)
    for _ in range(12):
        check_left_operand(kernel, rng)


def test_operands_that_are_not_aligned_have_no_boxes():
    with pytest.raises(NoBox):
        kernel_of(af.dot(data(M=200, K=37), data(N=72, K=37), "K"))


def test_a_box_may_span_several_images():
    cut = Cut.fewest([Var("image", 64), Var("y", 14), Var("x", 14)], 128)
    assert (math.prod(cut.spans), cut.tiles) == (128, 98)


def test_every_tile_fits_a_compute_unit():
    for tile in BULK_TILES:
        assert tile.stages >= 3 and tile.local_bytes <= 227 * 1024
        at_launch = 65536 // tile.threads // 8 * 8  # asking for more than these would wait for ever
        finishing = tile.finishers and tile.finishers * tile.finisher_registers
        assert tile.multipliers * tile.registers + tile.producer_registers + finishing <= at_launch * tile.threads / 128
