"""Seeded random ONNX graphs, with ONNX Runtime's results.

A graph grows a node at a time, and ONNX Runtime runs each node as it is added. That gives the shapes, and drops what is
not valid. Each node is also run on operands that carry rounding noise, which says how far two right results may differ.
"""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper

OPSET = 21
CALLS = 5  # sets of inputs for each graph, which differ in their open lengths

_MOST_ELEMENTS = 6000
_NOISE = {"float16": 2.0**-10, "float32": 2.0**-21, "float64": 2.0**-24}  # ONNX Runtime's float64 has float32 constants
_MOST_NOISE = 0.02  # of a value's size. Beyond it a comparison would say little
_LARGEST = {"float16": 2e4, "int8": 100, "uint8": 200}  # and otherwise _LARGEST_WIDE: nothing comes near overflowing
_LARGEST_WIDE = 1e6

_OPTIONS = onnxruntime.SessionOptions()
_OPTIONS.log_severity_level, _OPTIONS.intra_op_num_threads = 4, 1
_OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL


class Unfit(Exception):
    """The node is not valid here, or its result cannot be compared."""


@dataclass(eq=False)
class Value:
    name: str
    arrays: list  # one for each call
    noisy: list
    exact: bool = True  # every right implementation gives the same bits
    rounding: float = 0  # the noise that its last rounding added, which a slice's few elements may not show

    @property
    def shape(self):
        return self.arrays[0].shape

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def is_float(self):
        return self.dtype.kind == "f"

    def allowed(self, call):
        """The error that passes."""
        spread = np.abs(self.noisy[call].astype("float64") - self.arrays[call]).max(initial=0)
        return 0 if self.exact else 8 * spread + self.rounding + _noise(self.dtype, [self.arrays[call]])


def _noise(dtype, arrays):
    size = max(np.abs(each.astype("float64")).max(initial=0) for each in arrays if each.dtype.kind == "f")
    return max(size, 1e-3) * _NOISE[dtype.name]


def make_model(nodes, inputs, outputs, initializers=()):
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "random", inputs, results, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)


def _declared(value, shape=None):
    return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


class Graph:
    def __init__(self, seed):
        self.seed, self.random = seed, np.random.default_rng(seed)
        self.nodes, self.declared, self.initializers, self.inputs, self.values = [], [], [], [], []
        self.outputs = []
        self._names = (f"g{seed}_{number}" for number in range(10**6))

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def draw(self, shape, dtype):
        """Floats are often multiples of a quarter, so that there are ties and zeros."""
        if np.dtype(dtype).kind != "f":
            low, high = {"b": (0, 2), "u": (0, 10), "i": (-9, 10)}[np.dtype(dtype).kind]
            return np.asarray(self.random.integers(low, high, shape), dtype)
        values = self.random.standard_normal(shape)
        return np.asarray(self.pick(values, np.round(values * 4) / 4), dtype)

    def input(self, shapes, dtype):
        """An input with a shape for each call. A length that differs among them is open."""
        arrays = [self.draw(shape, dtype) for shape in shapes]
        value = Value(next(self._names), arrays, arrays)
        lengths = [
            each[0] if len(set(each)) == 1 else "_".join(map(str, (f"g{self.seed}", *each))) for each in zip(*shapes)
        ]
        self.declared.append(_declared(value, lengths))
        self.inputs.append(value)
        return value

    def constant(self, array, dtype=None):
        array = np.asarray(array, dtype)
        value = Value(next(self._names), [array] * CALLS, [array] * CALLS)
        self.initializers.append(onnx.numpy_helper.from_array(array, value.name))
        return value

    def add(self, op, *operands, rounds=False, jumps=False, outputs=1, **attributes):
        """A node's first output. An op that `rounds` may do so in several ways. One that `jumps`, as a comparison
        does, turns the least rounding into any error, so it needs exact operands.
        """
        given = {each.name: each for each in operands if each is not None}
        exact = all(each.exact for each in given.values())
        if jumps and not exact:
            raise Unfit
        names = [next(self._names) for _ in range(outputs)]
        node = helper.make_node(op, [each.name if each else "" for each in operands], names, **attributes)
        model = make_model([node], [_declared(each) for each in given.values()], names)
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), _OPTIONS)
            clean = [session.run(None, {n: x.arrays[call] for n, x in given.items()}) for call in range(CALLS)]
            noisy = [session.run(None, {n: x.noisy[call] for n, x in given.items()}) for call in range(CALLS)]
        except Exception as error:  # its errors share no class
            raise Unfit from error
        made = [Value(name, *columns) for name, *columns in zip(names, zip(*clean), zip(*noisy))]
        for value in made:
            value.exact = not value.is_float or (exact and not rounds)
            value.rounding = max(each.rounding for each in given.values())
            if value.is_float and rounds:
                size = _noise(value.dtype, [array for each in (value, *given.values()) for array in each.arrays])
                value.noisy, value.rounding = [self._shaken(each, size) for each in value.noisy], 2 * size
            _check(value)
        self.nodes.append(node)
        self.values += made
        return made[0]

    @np.errstate(all="ignore")
    def _shaken(self, array, size):
        return np.asarray(array + self.random.choice([-size, size], array.shape), array.dtype)

    def finish(self):
        """The outputs are the values that nothing reads, and a few others."""
        read = {name for node in self.nodes for name in node.input}
        self.outputs = [each for each in self.values if each.name not in read or self.random.random() < 0.05]
        self.inputs = [each for each in self.inputs if each.name in read]
        self.declared = [each for each in self.declared if each.name in read]
        self.initializers = [each for each in self.initializers if each.name in read]


@np.errstate(all="ignore")
def _check(value):
    for clean, noisy in zip(value.arrays, value.noisy):
        size = np.abs(clean.astype("float64")).max(initial=0)
        if clean.size > _MOST_ELEMENTS or clean.ndim > 5 or not size < _LARGEST.get(clean.dtype.name, _LARGEST_WIDE):
            raise Unfit
        if not np.abs(noisy.astype("float64") - clean).max(initial=0) <= _MOST_NOISE * max(size, 0.1):
            raise Unfit
