"""The steps of which a random ONNX graph is made. Each adds nodes that read `x`, or raises Unfit."""

import contextlib
import math

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper
from onnx_fuzz.graphs import CALLS, Graph, Unfit

_TYPES = ["float32"] * 7 + ["float16"] * 4 + ["int32", "int32", "int64", "int64", "float64", "uint8", "int8", "bool"]
_LENGTHS = (1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 33)
_SMOOTH = "Celu Cos Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Mish Reciprocal Selu Sigmoid Sin Softplus"
_MORE_SMOOTH = "Softsign Sqrt Tanh Atan Asinh"

STEPS = []


def step(weight):
    def enter(function):
        STEPS.extend([function] * weight)
        return function

    return enter


def random_graph(seed, open_share=0.5):
    g = Graph(seed)
    shapes = [[int(g.pick(*_LENGTHS)) for _ in range(g.pick(1, 2, 2, 3, 3, 4, 4, 4))]] * CALLS
    while math.prod(shapes[0]) > 1500:
        shapes[0][np.argmax(shapes[0])] //= 2
    if g.random.random() < open_share:
        opened = {g.pick(0, 0, len(shapes[0]) - 1), g.pick(0, 0, len(shapes[0]) // 2)}
        least = g.pick(0, 1, 1, 2)  # many ops take no empty operand, so not every graph gets one
        for call in range(1, CALLS):
            lengths = (least, least, 3) if call == 2 else (2, 3, 4, 5, 7, 10)
            shapes[call] = [int(g.pick(*lengths)) if axis in opened else n for axis, n in enumerate(shapes[0])]
    first, wanted = g.input(shapes, g.pick(*_TYPES)), g.random.integers(3, 12)
    for _ in range(100):
        values = [first, *g.values]
        with contextlib.suppress(Unfit):
            g.pick(*STEPS)(g, g.pick(values[-1], values[-1], g.pick(*values)))
        if len(g.nodes) >= wanted:
            break
    g.finish()
    return g


def require(condition):
    if not condition:
        raise Unfit


def axis_of(g, x):
    require(x.shape)
    return int(g.random.integers(-len(x.shape), len(x.shape)))


def integers(g, values):
    return g.constant(values, "int64")


def partner(g, x, dtype=None):
    """A value, an input or a constant that broadcasts with `x`."""
    dtype = dtype or x.dtype
    earlier = [each for each in (*g.inputs, *g.values) if each.dtype == dtype]
    if earlier and g.random.random() < 0.5:
        return g.pick(*earlier)
    kept = [g.random.random() < 0.7 for _ in x.shape[g.random.integers(len(x.shape) + 1) :]]
    shapes = [[n if keep else 1 for n, keep in zip(a.shape[a.ndim - len(kept) :], kept)] for a in x.arrays]
    is_fixed = all(shape == shapes[0] for shape in shapes)
    return g.constant(g.draw(shapes[0], dtype)) if is_fixed and g.pick(0, 1) else g.input(shapes, dtype)


def weights(g, x, *shape):
    return g.constant(g.draw(shape, x.dtype))


@step(4)
def unary(g, x):
    op = g.pick("smooth", "smooth", "smooth", "Abs", "Neg", "Relu", "Floor", "Ceil", "Round", "Sign", "Not", "Clip")
    if op == "smooth":
        require(x.is_float)
        return g.add(g.pick(*_SMOOTH.split(), *_MORE_SMOOTH.split()), x, rounds=True)
    bounds = [g.constant(bound, x.dtype) for bound in (0, 2)] if op == "Clip" else []
    return g.add(op, x, *bounds, jumps=op in ("Floor", "Ceil", "Round", "Sign"))


@step(5)
def binary(g, x):
    op = g.pick("Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min", "Mod", "Less", "Equal", "Xor", "BitwiseAnd")
    a, b = g.pick(list, reversed)([x, partner(g, x)])
    require(op not in ("Div", "Mod") or all(np.all(each != 0) for each in b.arrays))
    options = {"fmod": int(x.is_float or g.pick(0, 1))} if op == "Mod" else {}
    rounds = op == "Div" or (op in ("Add", "Sub", "Mul") and x.dtype == "float16")
    g.add(op, a, b, rounds=rounds, jumps=op in ("Mod", "Less", "Equal"), **options)


@step(1)
def choose(g, x):
    g.add("Where", partner(g, x, np.dtype("bool")), x, partner(g, x))


@step(2)
def cast(g, x):
    dtype = np.dtype(g.pick(*_TYPES))
    require(dtype.kind != "u" or all(each.min(initial=0) >= 0 for each in x.arrays))
    require(dtype.itemsize > 1 or all(np.abs(each).max(initial=0) < 100 for each in x.arrays))
    rounds = dtype.kind == "f" and x.is_float and (not x.exact or x.dtype == "float64")
    g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype), jumps=dtype.kind != "f", rounds=rounds)


@step(3)
def reduce(g, x):
    op = g.pick("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "Prod", "LogSumExp")
    require(all(each.size for each in x.arrays) or op in ("Sum", "L1"))
    require(x.is_float or op != "LogSumExp")  # ONNX Runtime truncates each exponential
    axes = sorted({axis_of(g, x) % len(x.shape) for _ in range(g.pick(1, 1, 2, 3))})
    g.add(f"Reduce{op}", x, integers(g, axes), keepdims=g.pick(0, 1), rounds=op not in ("Max", "Min"))


@step(2)
def along_an_axis(g, x):
    op, axis = g.pick("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "CumSum", "TopK"), axis_of(g, x)
    if op == "CumSum":
        g.add(op, x, integers(g, axis), exclusive=g.pick(0, 1), reverse=g.pick(0, 1), rounds=True)
    elif op == "TopK":
        g.add(op, x, integers(g, [g.pick(1, 2, 3)]), axis=axis, largest=g.pick(0, 1), outputs=2, jumps=True)
    elif op.startswith("Arg"):
        require(all(each.size for each in x.arrays))
        g.add(op, x, axis=axis, keepdims=g.pick(0, 1), select_last_index=g.pick(0, 1), jumps=True)
    else:
        g.add(op, x, axis=axis, rounds=True)


@step(2)
def transpose(g, x):
    require(len(x.shape) > 1)
    return g.add("Transpose", x, perm=g.random.permutation(len(x.shape)).tolist())


def factors(g, number):
    found = []
    for _ in range(g.pick(0, 1, 2, 3)):
        found.append(g.pick(*(each for each in range(1, number + 1) if number % each == 0)))
        number //= found[-1]
    return [int(each) for each in g.random.permutation([*found, number])]


@step(2)
def reshape(g, x):
    require(all(each.size for each in x.arrays))
    kept = g.pick(0, 0, 1) if x.shape else 0
    lengths = factors(g, math.gcd(*(math.prod(each.shape[kept:]) for each in x.arrays)))
    lengths[g.random.integers(len(lengths))] = -1
    return g.add("Reshape", x, integers(g, [0] * kept + lengths))


@step(1)
def chain_of_views(g, x):
    """Twenty views or more of a new input. Lengths that do not divide each other make the deepest indices."""
    require(g.random.random() < 0.25)
    primes = [2, 2, 3, 3, 5, g.pick(2, 3, 5), g.pick(1, 2, 3, 5)]

    def shape():
        return [int(part.prod()) for part in np.array_split(g.random.permutation(primes), 4)]

    first, other, order = shape(), shape(), g.random.permutation(4).tolist()
    x = g.input([first] * CALLS, x.dtype)
    for _ in range(g.random.integers(7, 13)):
        turned = g.add("Transpose", g.add("Reshape", x, integers(g, other)), perm=order)
        x = g.add("Reshape", turned, integers(g, first))


@step(1)
def shape_arithmetic(g, x):
    lengths = g.add("Gather", g.add("Shape", x), integers(g, g.random.permutation(len(x.shape))))
    if g.pick(0, 1):
        g.add("Reshape", x, lengths, allowzero=1)
    else:
        g.add("Expand", weights(g, x, 1), lengths)


@step(3)
def rearrange(g, x):
    op, axis = g.pick("Flatten", "Unsqueeze", "Squeeze", "Expand", "Tile", "Concat", "Split", "Trilu"), axis_of(g, x)
    if op in ("Unsqueeze", "Squeeze"):
        g.add(op, x, integers(g, [axis]))
    elif op in ("Expand", "Tile"):
        g.add(op, x, integers(g, [g.pick(1, 2, 3) if op == "Tile" or n == 1 else 1 for n in x.shape]))
    elif op == "Trilu":
        g.add(op, x, integers(g, g.pick(-1, 0, 2)), upper=g.pick(0, 1))
    elif op == "Split":
        g.add(op, x, axis=axis, num_outputs=2, outputs=2)
    elif op == "Concat":
        other = g.pick(x, partner(g, x))
        # ONNX Runtime does not check the other lengths of an empty part.
        require(all(a.shape == b.shape or (a.size and b.size) for a, b in zip(x.arrays, other.arrays)))
        g.add(op, x, other, x, axis=axis)
    else:
        g.add(op, x, axis=axis)


@step(2)
def cut(g, x):
    ends = [g.pick(0, 1, 2, -1, -3, 5, 2**62, -(2**62)) for _ in range(2)]
    g.add("Slice", x, *(integers(g, [each]) for each in (*ends, axis_of(g, x), g.pick(1, 1, 2, 3, -1, -2))))


@step(1)
def pad(g, x):
    require(x.shape and all(each.size for each in x.arrays))
    mode = g.pick("constant", "constant", "edge", "reflect", "wrap")
    amounts = integers(g, [g.pick(0, 0, 1, 2) for _ in range(2 * len(x.shape))])
    g.add("Pad", x, amounts, weights(g, x) if mode == "constant" else None, mode=mode)


@step(2)
def gather(g, x):
    op, axis = g.pick("Gather", "Gather", "GatherElements", "ScatterElements"), axis_of(g, x)
    shortest = np.min([each.shape for each in x.arrays], axis=0)
    require(shortest.all())
    shape = g.pick((), (3,), (2, 2)) if op == "Gather" else [g.random.integers(n) + 1 for n in shortest]
    indices = integers(g, g.random.integers(-shortest[axis], shortest[axis], shape))
    if op == "ScatterElements":
        g.add(op, x, indices, weights(g, x, *shape), axis=axis, reduction=g.pick("add", "max"), rounds=True)
    else:
        g.add(op, x, indices, axis=axis)


@step(3)
def product(g, x):
    require(x.shape)
    columns = g.pick(*_LENGTHS)
    if len(x.shape) == 2 and g.pick(0, 1):
        operands = weights(g, x, columns, x.shape[1]), weights(g, x, columns)
        g.add("Gemm", x, *operands, transB=1, alpha=g.pick(1.0, 0.5), beta=g.pick(1.0, 2.0), rounds=True)
    elif len(x.shape) > 1 and g.pick(0, 1):
        last_two_swapped = [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
        scores = g.add("MatMul", x, g.add("Transpose", x, perm=last_two_swapped), rounds=True)
        g.add("MatMul", g.add("Softmax", scores, rounds=True), x, rounds=True)
    else:
        g.add("MatMul", x, weights(g, x, x.shape[-1], columns), rounds=True)


@step(4)
def window(g, x):
    require(len(x.shape) > 2 and all(each.size for each in x.arrays))
    op, channels = g.pick("Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"), x.shape[1]
    taps = [g.pick(1, 2, 3, 3) for _ in x.shape[2:]]
    options = {"strides": [g.pick(1, 1, 2) for _ in taps], "pads": [int(g.random.integers(n)) for n in taps * 2]}
    padded = np.min([each.shape[2:] for each in x.arrays], axis=0) + np.reshape(options["pads"], (2, -1)).sum(0)
    require(all(padded >= taps))
    if op.endswith("Pool"):
        options |= {"count_include_pad": g.pick(0, 1)} if op == "AveragePool" else {}
        return g.add(op, x, kernel_shape=taps, ceil_mode=g.pick(0, 1), rounds=op == "AveragePool", **options)
    groups, each = g.pick(1, 1, channels), g.pick(1, 2, 3, 8)
    shape = (groups * each, channels // groups) if op == "Conv" else (channels, each)
    bias = g.pick(None, weights(g, x, groups * each))
    return g.add(op, x, weights(g, x, *shape, *taps), bias, group=groups, rounds=True, **options)


@step(2)
def normalise(g, x):
    require(len(x.shape) > 1 and x.is_float and all(each.size for each in x.arrays))
    op = g.pick("Layer", "Batch", "Instance")
    parameters = [weights(g, x, x.shape[-1 if op == "Layer" else 1]) for _ in range(3 if op == "Batch" else 2)]
    if op == "Batch":
        parameters.append(g.constant(g.random.uniform(0.5, 2, x.shape[1]), x.dtype))
    g.add(f"{op}Normalization", x, *parameters, epsilon=0.01, rounds=True)


@step(1)
def resize(g, x):
    require(len(x.shape) == 4 and x.is_float and all(each.size for each in x.arrays))
    scales = g.constant([1, 1, g.pick(1, 2, 1.5), g.pick(2, 3, 0.5)], "float32")
    mode, where = g.pick("nearest", "linear"), g.pick("half_pixel", "asymmetric", "pytorch_half_pixel")
    g.add("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=where, rounds=mode == "linear")


@step(4)
def select(g, x):
    """The data decides a length."""
    op, axis = g.pick("Compress", "Compress", "NonZero", "Unique", "Slice", "Slice"), axis_of(g, x)
    require(all(each.size for each in x.arrays) or op == "Slice")
    if op == "Compress":
        g.add(op, x, g.input([[each.shape[axis]] for each in x.arrays], "bool"), axis=axis)
    elif op == "Slice":
        first, last = (g.add("Neg", g.input([[1]] * CALLS, "int64")) for _ in range(2))
        bounds = g.pick((first, last), (first, integers(g, [2**62])), (integers(g, [0]), last))
        g.add(op, x, *bounds, integers(g, [axis]), integers(g, [g.pick(1, 1, 2, -1)]))
    else:
        g.add(op, x, jumps=True, **({"sorted": g.pick(0, 1), "outputs": g.pick(1, 4)} if op == "Unique" else {}))


@step(2)
def loop(g, x):
    """The inputs give the number of trips. Each takes the greater of two carried values, and negates one."""
    code, name = helper.np_dtype_to_tensor_dtype(x.dtype), f"g{g.seed}_body{len(g.nodes)}_"
    trip, going, a, b, greater, negated, row, still = (name + each for each in "tgabcdrs")
    nodes = [("Max", [a, b], greater), ("Neg", [a], negated), ("Abs", [b], row), ("Identity", [going], still)]
    kinds = [(trip, TensorProto.INT64, []), (going, TensorProto.BOOL, []), (a, code, None), (b, code, None)]
    body = helper.make_graph(
        [helper.make_node(op, operands, [result]) for op, operands, result in nodes],
        "body",
        [helper.make_tensor_value_info(*each) for each in kinds],
        [ValueInfoProto(name=each) for each in (still, negated, greater, row)],
    )
    trips = g.add("Add", g.add("Abs", g.input([[]] * CALLS, "int64")), integers(g, 1))
    g.add("Loop", trips, g.constant(True), x, x, body=body, outputs=3)
