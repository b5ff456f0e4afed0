"""Quantised weights and data for random graphs, in each way in which they can be spelt."""

import math

import numpy as np
from fuzz import steps

import axfuse as af
from axfuse.graph.ops.block_formats import FORMATS


def weight(b, shape, scale):
    """A float32 weight with these lengths by name."""
    return _in_blocks(b, shape, scale) if b.chance(0.55) else _affine(b, shape, scale, ("constant", "variable"))


def _in_blocks(b, shape, scale):
    """Blocks lie along any axis, mostly the longest. Where they do not fit, the weight is a slice of a longer one."""
    over = max(shape, key=shape.get) if b.chance(0.6) else b.one_of(*shape)
    format = b.one_of(*(name for name, row in FORMATS.items() if row.length <= max(2 * shape[over], 32)))
    block, start = FORMATS[format].length, b.one_of(0, 0, 0, 0, 5, 16, 32)
    whole = shape | {over: math.ceil((start + shape[over]) / block) * block}
    w = af.quantize(b.array(tuple(whole.values()), "float32", scale), list(whole), over, format)
    return w[{over: slice(start, start + shape[over])}]


def _affine(b, axes, scale, kinds):
    """`(codes - zero) * scale + shift`, where each part may be missing, or vary along any axes."""
    axes, dtype = af.Axes(axes), b.one_of("int8", "uint8")

    def integers(axes, low, high):
        return b.leaf(axes, dtype, kinds=kinds, values=lambda shape: b.numbers.integers(low, high + 1, shape))

    def few():
        return b.some(axes, 0, b.one_of(1, 1, 2)) if b.chance(0.6) else []

    def factor(size):
        return b.leaf(few(), "float32", kinds=kinds, values=lambda shape: b.numbers.uniform(0.5, 2, shape) * size)

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = integers(axes, *(-64, 64) if low and b.chance(0.3) else (low, high)).astype(b.one_of("int32", "float32"))
    if b.chance(0.8):
        x = x - (integers(few(), low, high).astype(x.dtype) if b.chance(0.6) else b.one_of(128, 3, -7, 200, 300))
    x = x.astype("float32") * factor(scale / 100)
    return x + factor(scale) if b.chance(0.1) else x


def _product(b, x):
    image = "H" in x.axes and "W" in x.axes and b.chance(0.8)
    return (b.one_of(steps.conv, steps.conv, steps.conv_transpose) if image else steps.dot)(b, x)


def of_quantised_data(b, x):
    return _product(b, _affine(b, x.axes, 1, ("placeholder",)))


def of_a_single_row(b, x):
    """Float weights, enough of them to be streamed."""
    if "C" not in x.axes or not 60 < b.shape(x.axes)["C"] < 3000:
        raise steps.Unsuitable
    row = x[{name: b.one_of(0, slice(0, 1)) for name, n in b.shape(x.axes).items() if name != "C" and n}]
    width, (name,) = 2**16 // b.shape(x.axes)["C"] + b.one_of(1, 7, 16, 40), b.new_names(1, x.axes)
    dtype = b.one_of("float32", "float32", "float16", "bfloat16")
    w = b.leaf([x.axes["C"], af.Axis(name, width)], dtype, 0.05, ("variable", "constant"), packs=False)
    b.channel = name
    return af.dot(*b.shuffled([row, w.astype(b.one_of(x.dtype, dtype))]), "C")


def start(b):
    """The shape of a graph's input, and its first step."""
    if b.chance(0.35):
        shape = {"N": b.one_of(1, 2, 3), "C": b.one_of(3, 16, 32, 33, 48, 64), "H": b.one_of(1, 5, 8), "W": 7}
    else:
        shape = {"A": b.one_of(1, 1, 2, 5, 9, 13, 50, 70), "C": b.one_of(17, 32, 64, 96, 130, 256, 512, 1031)}
        shape |= {"B": b.one_of(1, 3)} if b.chance(0.3) else {}
    other = of_quantised_data if "H" in shape else of_a_single_row
    return shape, b.one_of(_product, _product, of_quantised_data, other)
