"""What a row of the ONNX sweep is: a few nodes as text, judged by PyTorch, ONNX's evaluator or ONNX Runtime."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator
from sweep.judging import Row, is_float

import axfuse.onnx

_INPUTS = "abcdefgh"
_STEP = 1e-3  # for some ops the evaluator computes in float32


@dataclass(kw_only=True)
class Nodes(Row):
    """The operands are called a, b, c..., and the outputs are the values whose names start with y."""

    text: str
    theirs: Callable | None = None  # without it the evaluator judges, and its differences judge the derivatives
    opset: int = 24
    constants: dict

    @property
    def ops(self):
        return set(re.findall(r"= ([\w.]*[A-Z]\w*) *[<(]", self.text))

    def model(self, arrays, is_open=False):
        names = dict.fromkeys(re.findall(r"\by\d?\b", self.text))
        header = f'<ir_version: 10, opset_import: ["": {self.opset}, "com.microsoft": 1]>'
        proto = onnx.parser.parse_model(f"{header} g () => ({', '.join(names)}) {{ {self.text} }}")
        for name, operand, array in zip(_INPUTS, self.operands, arrays):
            shape = [axis if is_open and axis == "N" else n for axis, n in zip(operand.axes, array.shape)]
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            proto.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
        for name, values in self.constants.items():
            array = np.asarray(values)
            array = array.astype(arrays[0].dtype) if array.dtype == "float64" else array
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return proto

    def build(self, arrays, is_open):
        graph = axfuse.onnx.load(self.model(arrays, is_open))
        return list(graph.inputs.values()), list(graph.outputs.values())

    def judge(self, *tensors):
        if self.theirs:
            return self.theirs(*tensors)
        evaluator = ReferenceEvaluator(self.model([x.detach().numpy() for x in tensors]))

        def evaluate(*arrays):
            return evaluator.run(None, dict(zip(_INPUTS, arrays)))

        return _Differenced.apply(evaluate, *tensors)


class _Differenced(torch.autograd.Function):
    """A function of NumPy's arrays, whose gradient is found by central differences."""

    @staticmethod
    def forward(context, function, *tensors):
        context.function, context.arrays = function, [x.detach().numpy() for x in tensors]
        return tuple(torch.tensor(np.asarray(y)) for y in function(*context.arrays))

    @staticmethod
    def backward(context, *upstreams):
        def total(number, place, step):
            arrays = [each.copy() for each in context.arrays]
            arrays[number][place] += step
            return sum(np.sum(y * g.detach().numpy()) for y, g in zip(context.function(*arrays), upstreams))

        gradients = [np.zeros(each.shape) if is_float(each) else None for each in context.arrays]
        for number, gradient in enumerate(gradients):
            for place in np.ndindex(gradient.shape) if gradient is not None else ():
                gradient[place] = (total(number, place, _STEP) - total(number, place, -_STEP)) / (2 * _STEP)
        return None, *(None if each is None else torch.tensor(each) for each in gradients)


@dataclass(kw_only=True)
class SessionNodes(Nodes):
    """Nodes whose shapes depend on their values, which only a session runs."""

    def runner(self, arrays, is_open, orders, compile):
        session = axfuse.onnx.Session(self.model(arrays, is_open))

        def run(arrays):
            return [[(y, y.dtype) for y in session.run(None, dict(zip(_INPUTS, arrays)))]]

        return run


@dataclass(kw_only=True)
class RuntimeNodes(SessionNodes):
    """Nodes that only ONNX Runtime defines. It judges them, in float32."""

    def judge(self, *tensors):
        arrays = [(x.float() if is_float(x) else x).numpy() for x in tensors]
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(self.model(arrays).SerializeToString(), options)
        return session.run(None, dict(zip(_INPUTS, arrays)))


ROWS = []
HALVES = ("float16", "bfloat16")


def row(text, theirs, *operands, kind=Nodes, opset=24, orders=2, floor=0, skip=(), **constants):
    """A float64 constant takes the type of the first operand."""
    text = text if " = " in text.split("<")[0] else f"y = {text}"
    types = sorted({each.dtype for each in operands if getattr(each, "dtype", None)})
    name = " ".join([" ".join(text.split())[:90], *types])
    options = {"orders": orders if theirs else min(orders, 1), "differenced": not theirs, "floor": floor, "skip": skip}
    ROWS.append(
        kind(name=name, text=text, theirs=theirs, operands=operands, opset=opset, constants=constants, **options)
    )


def evaluated(text, *operands, **options):
    row(text, None, *operands, **options)


def in_session(text, *operands, theirs=None, **options):
    row(text, theirs, *operands, kind=SessionNodes, orders=0, **options)


def float32(values):
    return np.array(values, "float32")


def by_runtime(text, *operands, skip=(), **options):
    """ONNX Runtime's own rounding hides ours for hard values, and it does not check for empty operands."""
    unjudged = ("float64", *HALVES, "tails", "offset", "not finite", "no rows", "no columns")
    row(text, None, *operands, kind=RuntimeNodes, opset=21, orders=0, floor=1e-4, skip=(*unjudged, *skip), **options)
