"""Random graphs. Every choice comes from a `random.Random`, which is either seeded or driven by Hypothesis."""

import math
from dataclasses import dataclass

import numpy as np
from fuzz import quantised, steps

import axfuse as af
from axfuse.graph.computation import Computation
from axfuse.graph.dtypes import is_float
from axfuse.graph.lengths import Unknown, bind
from axfuse.graph.tensor import count
from axfuse.graph.walk import in_order
from axfuse.runtime.reference import evaluate

NAMES = "ABCDEFGHIJKL"
LENGTHS = (2, 1, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 13, 16, 16, 17, 31, 32, 33, 65, 129)
EDGES = (0, 1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 257, 289, 1023, 4097)
LONG = (257, 300, 513, 1031, 2048, 4099, 9001, 70001)
KINDS = ("placeholder", "variable", "variable", "constant")
FLOAT_TYPES = ("float32",) * 12 + ("float16", "float16", "bfloat16", "float64")
INTEGER_TYPES = ("int32", "int32", "int64", "int8", "uint8", "int16", "uint16", "uint32", "uint64")


@dataclass
class Graph:
    outputs: list
    feeds: dict  # placeholder: array
    updates: dict
    variables: list
    recipe: list  # a line for each step, for people

    @property
    def computation(self):
        return Computation(self.outputs, list(self.feeds), self.updates)

    def bound(self):
        """The roots with every length known, and the values of the leaves as they are now."""
        roots, inputs = self.computation.bind([array.shape for array in self.feeds.values()])
        return roots, dict(zip(inputs, self.feeds.values())) | {each: each.numpy() for each in self.variables}

    def stretch(self, choices):
        """Feed other lengths from now on, mostly around the edges of vectors and tiles, if the graph takes them."""
        before = dict(self.feeds)
        now = {
            a.extent: n
            for x, array in before.items()
            for a, n in zip(x.axes, array.shape)
            if isinstance(a.extent, Unknown)
        }
        for _ in range(6):
            lengths = {
                unknown: choices.choice([n, n + 1, max(n - 1, 0), *(x for x in EDGES if x <= 2 * n + 9)])
                for unknown, n in now.items()
            }
            try:
                for node, array in before.items():
                    self.feeds[node] = np.resize(array, [bind(extent, lengths) for extent in node.axes.extents])
                roots, given = self.bound()
                if max(map(count, in_order(roots))) < 4_000_000:
                    evaluate(roots, given)  # an index may now be out of range
                    return
            except (af.Error, ValueError):
                continue
        self.feeds.update(before)


class Builder:
    """The tensors so far, and the kinds of choice that steps make."""

    def __init__(self, random, large, fp64, stretches=False, packs=False):
        self.random, self.large, self.fp64, self.stretches, self.packs = random, large, fp64, stretches, packs
        self.seed = random.randrange(2**16)
        self.numbers = np.random.default_rng(self.seed)
        self.most_elements = 300_000 if large else 4000
        self.float_type = self.any_float_type()
        self.special_values = not large and self.chance(0.1)
        self.channel = ""  # the output axis of the latest layer
        self.pool, self.feeds, self.variables, self.lengths, self.recipe = [], {}, [], {}, []

    def chance(self, probability):
        return self.random.randrange(100) >= 100 * (1 - probability)

    def one_of(self, *options):
        return options[self.random.randrange(len(options))]

    def shuffled(self, items):
        items = list(items)
        return [items.pop(self.random.randrange(len(items))) for _ in range(len(items))]

    def some(self, items, least=1, most=3):
        items = self.shuffled(items)
        return items[: self.random.randint(least, max(min(most, len(items)), least))]

    def any_float_type(self):
        return self.one_of(*(name for name in FLOAT_TYPES if self.fp64 or name != "float64"))

    def any_integer_type(self):
        return self.one_of(*INTEGER_TYPES)

    def any_length(self, most=129):
        return 0 if self.chance(0.01) else self.one_of(*(n for n in LENGTHS if n <= max(most, 2)))

    def new_names(self, number, *taken):
        return [name for name in self.shuffled(NAMES) if not any(name in axes for axes in taken)][:number]

    def shape(self, axes):
        """Lengths by name, as the call will bind them."""
        return {axis.name: bind(axis.extent, self.lengths) for axis in af.Axes(axes)}

    def size(self, x):
        return math.prod(self.shape(x.axes).values())

    def array(self, shape, dtype, scale=1.0):
        if not is_float(np.dtype(dtype)):
            return self.numbers.integers(0 if dtype in ("bool", "uint64") else -9, 2 if dtype == "bool" else 10, shape)
        values = self.numbers.standard_normal(shape)
        values = np.array((np.round(values * 2) / 2 if self.chance(0.15) else values) * scale)  # ties and zeros
        if self.special_values and values.size:
            values.flat[self.numbers.integers(values.size)] = self.one_of(np.nan, np.inf, -np.inf, -0.0)
        return values

    def leaf(self, axes, dtype=None, scale=1.0, kinds=KINDS, values=None, packs=True):
        """A new leaf that has `axes`, in any order, or a quantised weight in its place."""
        axes, dtype, kind = af.Axes(self.shuffled(af.Axes(axes))), dtype or self.float_type, self.one_of(*kinds)
        if self.stretches and None in axes.lengths and "placeholder" in kinds:  # any other kind would fix the length
            kind = "placeholder"
        shape = tuple(self.shape(axes).values())
        if math.prod(shape) > 4 * self.most_elements:
            raise steps.Unsuitable
        may_pack = self.packs and packs and len(shape) > 1 and "constant" in kinds and not values
        if may_pack and is_float(np.dtype(dtype)) and None not in axes.lengths and self.chance(0.85):
            return quantised.weight(self, self.shape(axes), scale).astype(dtype)
        array = np.asarray(values(shape) if values else self.array(shape, dtype, scale)).astype(dtype)
        if kind == "constant":
            return af.constant(array, axes.names, dtype=dtype)
        if kind == "variable":
            self.variables.append(af.variable(array, axes.names, dtype=dtype))
            return self.variables[-1]
        node = af.placeholder(axes, dtype)
        self.feeds[node] = array
        return node

    def indices(self, axes, rows):
        if not rows:
            raise steps.Unsuitable
        dtype = self.one_of("int32", "int64", *["uint8"] * (rows < 256))
        return self.leaf(
            axes, dtype, kinds=("placeholder", "constant"), values=lambda s: self.numbers.integers(0, rows, s)
        )

    def start(self, shape):
        """A placeholder, some of whose lengths may be left to the call."""
        axes = dict(shape)
        opened = self.some(axes, 1, 3) if self.stretches else [self.one_of(*axes)] if axes and self.chance(0.15) else []
        for name in opened:
            axes[name] = Unknown()
            self.lengths[axes[name]] = shape[name]
        dtype = self.any_integer_type() if not self.large and self.chance(0.08) else self.float_type
        self.pool.append(self.leaf(axes, dtype, kinds=("placeholder",)))
        self.recipe.append(f"t{len(self.pool) - 1} = {self.pool[-1]!r} {self.shape(self.pool[-1].axes)}")

    def partner(self, x, numbers=True):
        """Something that broadcasts against `x`: an earlier tensor if there is one, so that values are shared."""
        shape = self.shape(x.axes)
        earlier = [y for y in self.pool if self.shape(y.axes).items() <= shape.items()]
        if earlier and self.chance(0.55):
            return self.one_of(*earlier)
        if numbers and self.chance(0.25):
            return self.one_of(2, 1, 0, 3, *(0.5, -1.5, 0.1) * is_float(x.dtype))
        return self.leaf(x.axes if self.chance(0.4) else self.some(x.axes, 0, 2), x.dtype.name)

    def grow(self, step):
        """Apply `step` to a tensor, mostly the latest. A step that does not fit is left out."""
        number = self.random.randrange(len(self.pool)) if self.chance(0.2) else len(self.pool) - 1
        try:
            result = step(self, self.pool[number])
            results = list(result) if isinstance(result, list | tuple) else [result]
            roots, _ = Graph(results, self.feeds, {}, [], []).bound()
        except (af.AxisError, steps.Unsuitable):
            return False
        if max(map(count, roots)) > self.most_elements or max(map(count, in_order(roots))) > 12 * self.most_elements:
            return False
        for result in results:
            self.recipe.append(f"t{len(self.pool)} = {step.__name__}(t{number}): {result!r}")
            self.pool.append(result)
        return True

    def finish(self):
        outputs = [self.pool[-1], *self.some(self.pool, 0, 2)]
        updates = {}
        floats = [x for x in self.pool[1:] if is_float(x.dtype)]
        if floats and self.chance(0.5):
            y = floats[-1]
            reached = set(in_order([y]))
            sources = [x for x in dict.fromkeys([*self.feeds, *self.variables, *floats[:2]]) if x in reached]
            targets = self.some([x for x in sources if is_float(x.dtype)], 1, 9)
            targets = sources[:6] if self.chance(0.6) and all(is_float(x.dtype) for x in sources) else targets
            gradients = af.grad(y, targets, self.leaf(y.axes, y.dtype.name, kinds=("placeholder",)))
            self.recipe.append(f"gradients of {y!r} to {targets}")
            for target, gradient in zip(targets, gradients):
                if isinstance(target, af.Variable) and self.chance(0.5):
                    updates[target] = target - gradient * 2.0**-10
                else:
                    outputs.append(gradient)
            outputs = outputs[self.chance(0.5) :]
        elif self.variables and self.chance(0.3):
            variable = self.one_of(*self.variables)
            updates[variable] = af.flip(variable, variable.axes.names[:1])
        graph = Graph(outputs, self.feeds, updates, self.variables, self.recipe)
        graph.variables = list(dict.fromkeys([*self.variables, *graph.computation.updates]))
        return graph


def random_graph(random, large=False, fp64=True, stretches=False, closing=0.0, packs=False):
    """`large` graphs reach what small ones do not: layout copies, packing, split sums and several blocks of terms.

    One that `stretches` has several open lengths, which no weight fixes. `closing` is the chance that it ends in
    a loop, a branch, a sort, a transform or a long chain of views. One that `packs` has quantised weights, or a
    single row for float ones.
    """
    b = Builder(random, large, fp64, stretches, packs)
    if packs:
        b.large, b.most_elements, b.special_values = True, 300_000, False
        shape, first = quantised.start(b)
    elif large:
        shape, first = b.one_of(_image, _image, _matrix, _long)(b)
    elif b.chance(0.15):
        shape, first = {name: b.one_of(2, 3, 4, 5, 7, 8) for name in "NCHW"}, steps.conv
    else:
        shape, first = _small(b), b.one_of(None, None, steps.dot, steps.conv)
    b.start(shape)
    if first and not b.special_values:
        if b.chance(0.3):
            b.grow(steps.unary)
        any(b.grow(first) for _ in range(4))
        for _ in range(random.randint(0, 3)):
            b.grow(b.one_of(*steps.AFTER_A_LAYER))
    # Where padding meets an infinite weight, a product of zero and infinity may or may not be formed.
    choices = steps.WITHOUT_PRODUCTS if b.special_values else steps.ALL
    for _ in range(random.randint(1, 3 if large else 7)):
        any(b.grow(b.one_of(*choices)) for _ in range(3))
    # This choice takes nothing from `random`, so that the seeds that tests replay keep their graphs.
    if not b.special_values and np.random.default_rng([b.seed, 1]).random() < 0.04:
        b.grow(steps.recur)
    if not large and np.random.default_rng([b.seed, 2]).random() < closing:
        for step in (b.one_of(*steps.CLOSING), b.one_of(*steps.CLOSING, *choices)):
            b.grow(step)
    return b.finish()


def _small(b):
    shape = {}
    for name in b.new_names(b.one_of(2, 1, 2, 3, 3, 3, 4, 4, 5, 0)):
        shape[name] = b.any_length(1500 // max(math.prod(shape.values()), 1))
    return shape


def _image(b):
    side = b.one_of(7, 14, 15, 16, 28, 33)
    shape = {"N": b.one_of(1, 2, 3, 8), "C": b.one_of(3, 16, 24, 32, 33, 64), "H": side, "W": side + b.one_of(0, 0, 3)}
    shape["N"] *= 4 if math.prod(shape.values()) < 20_000 else 1
    return shape, b.one_of(steps.conv, steps.conv, steps.conv, steps.conv_transpose)


def _matrix(b):
    shape = {"A": b.one_of(5, 33, 64, 130, 257, 600), "C": b.one_of(64, 130, *LONG[:-1])}
    shape["A"] = min(shape["A"], 280_000 // shape["C"])
    return shape | ({"B": 3} if math.prod(shape.values()) < 90_000 and b.chance(0.3) else {}), steps.dot


def _long(b):
    shape = {"A": b.one_of(*LONG)}
    for name in "BC"[: b.random.randint(0, 2)]:
        shape[name] = b.any_length(280_000 // max(math.prod(shape.values()), 1))
    return shape, b.one_of(steps.reduce, steps.reduce, steps.softmax, steps.normalize)
