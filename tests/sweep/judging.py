"""Runs a row of the sweep, and holds each element of its values and derivatives against a judge in float64."""

import contextlib
import warnings
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import torch
from sweep.operands import FAMILIES, SHAPES, Floats, Given

import axfuse as af

_TOLERANCES = {"float32": 2e-5, "float64": 1e-6}  # attributes and fitted constants are float32 in every type
_LEAST = 1e-35  # a device may flush what lies near the subnormal floats
_DIFFERENCE_ERROR = 1e-3
_NUDGES = 4
_ORDERS = ("value", "first derivative", "second derivative")


@dataclass(kw_only=True)
class Row:
    """An op with its operands. A subclass says how axfuse builds it, and how the judge computes it."""

    name: str
    operands: list
    orders: int = 2  # how many derivatives the judge gives
    floor: float = 0  # an error that passes where the judge or the op cancels. It grows with a sum's gradient
    skip: tuple = ()  # shapes, families, types or (family, type) pairs that docs/numerics.md makes no promise for
    differenced: bool = False  # its derivatives are differences, which mean nothing at a kink or far out
    elementwise: bool = field(init=False)

    def __post_init__(self):
        self.operands = [Floats(each) if isinstance(each, str) else each for each in self.operands]
        self.elementwise = all(isinstance(each, Given) for each in self.operands)

    def build(self, arrays, is_open):
        """The placeholders for these arrays, and the outputs."""
        raise NotImplementedError

    def judge(self, *tensors):
        """The outputs for PyTorch's tensors."""
        raise NotImplementedError

    def runner(self, arrays, is_open, orders, compile):
        """A function from arrays to the outputs and each order of derivatives, each as an array and its type."""
        return _Derivatives(self, arrays, is_open, orders, compile)


def as_list(outputs):
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def is_float(x):
    return "float" in str(x.dtype)


@np.errstate(all="ignore")
def faults(row, dtype, compile):
    """A line for each way in which the row differs from its judge. `compile` is `af.executor` or `af.reference`."""
    found, orders = [], row.orders if dtype in _TOLERANCES else 0
    shapes = ["usual"] if row.elementwise or dtype not in _TOLERANCES else SHAPES
    tried = set()
    for shape in (each for each in shapes if each not in row.skip):
        families = FAMILIES if shape == "usual" and not row.elementwise else ["ordinary"]
        kept = (each for each in families if each not in row.skip and (each, dtype) not in row.skip)
        cases = {family: _arrays(row, shape, family, dtype) for family in kept}
        key = (shape == "open", *(array.shape for array in cases["ordinary"]))
        if key in tried or (shape not in ("usual", "open") and not _judge_accepts(row, cases["ordinary"])):
            continue
        tried.add(key)
        try:
            run = row.runner(cases["ordinary"], shape == "open", orders, compile)
            for family, arrays in cases.items():
                found += [f"{shape}, {family}: {fault}" for fault in _compare(row, run, arrays, family, dtype)]
        except af.Error as error:
            found.append(f"{shape}: {error}")
    return found


def _arrays(row, shape, family, dtype):
    random = np.random.default_rng(0)
    filled = [each.fill(random, SHAPES[shape], family, not number) for number, each in enumerate(row.operands)]
    return [np.asarray(array).astype(each.dtype or dtype) for array, each in zip(filled, row.operands)]


def _judge_accepts(row, arrays):
    """Many ops are not defined for an empty or a single element, and the judge says which."""
    with contextlib.suppress(Exception):
        _judged(row, arrays, 0)
        return True
    return False


def weights(shape, number):
    """Fixed factors of either sign, which turn outputs and gradients into one number to differentiate."""
    random = np.random.default_rng(number)
    return np.asarray(random.integers(4, 16, shape) / 8 * random.choice([-1, 1], shape))


class _Derivatives:
    """The outputs, the gradient of their weighted sum, and the gradient of that one's weighted sum."""

    def __init__(self, row, arrays, is_open, orders, compile):
        inputs, outputs = row.build(arrays, is_open)
        shapes = [np.shape(each) for each in _judged(row, arrays, 0)[0]]
        targets = [x for x in inputs if is_float(x)]
        self.levels, self._weights, factors = [outputs], [], []
        for _ in range(orders if targets and any(map(is_float, outputs)) else 0):
            total = 0
            for number, (y, shape) in enumerate(zip(self.levels[-1], shapes)):
                if is_float(y):
                    factors.append(af.placeholder(y.axes, y.dtype))
                    self._weights.append(weights(shape, number).astype(y.dtype))
                    total = total + af.sum(y * factors[-1], y.axes.names)
            self.levels.append(af.grad(total, targets))
            shapes = [array.shape for array in arrays if is_float(array)]
        self._run = compile([y for level in self.levels for y in level], *inputs, *factors)

    def __call__(self, arrays):
        results = iter(self._run(*arrays, *self._weights))
        return [[(next(results), y.dtype) for y in level] for level in self.levels]


def _judged(row, arrays, orders, nudge=lambda array: array):
    tensors = [
        torch.tensor(nudge(each.astype("float64")), requires_grad=orders > 0) if is_float(each) else torch.tensor(each)
        for each in arrays
    ]
    targets = [x for x in tensors if x.requires_grad]
    with warnings.catch_warnings(action="ignore"):
        levels = [[torch.as_tensor(y) for y in as_list(row.judge(*tensors))]]
    for _ in range(orders):
        terms = [y * torch.as_tensor(nudge(weights(y.shape, number))) for number, y in enumerate(levels[-1])]
        total = sum(each.sum() for each in [*terms, *(x.flatten()[:0] for x in targets)])
        levels.append(torch.autograd.grad(total, targets, create_graph=True))
    return [[y.detach().numpy() for y in level] for level in levels]


def _spreads(row, arrays, wanted):
    """How far each result moves when the operands are off by float32's rounding. Terms that cancel show in this."""
    spreads = [[np.zeros(y.shape) for y in level] for level in wanted]
    for turn in range(0 if row.elementwise else _NUDGES):

        def nudge(array, turn=turn):
            return array * (
                1 + 2.0**-23 * np.sign(np.nan_to_num(np.sin(array * (1000 + turn) + turn)))
            )  # ties stay ties

        orders = 0 if row.differenced else len(wanted) - 1
        for level, moved, still in zip(spreads, _judged(row, arrays, orders, nudge), wanted):
            for spread, a, b in zip(level, moved, still):
                spread += np.nan_to_num(np.abs(a - b), posinf=0) if is_float(b) else 0
    return spreads


def _compare(row, run, arrays, family, dtype):
    found = run(arrays)
    finite = [np.isfinite(array.astype("float64")) for array in arrays]
    if (not row.elementwise and family == "not finite") or (row.differenced and family != "ordinary"):
        found = found[:1]
    wanted = _judged(row, arrays, len(found) - 1)
    for order, spreads in enumerate(_spreads(row, arrays, wanted)):
        results = zip(found[order], wanted[order], spreads, strict=True)
        for number, ((ours, own_type), theirs, spread) in enumerate(results):
            subject = f"{_ORDERS[order]} {number}"
            if ours.shape != theirs.shape or is_float(ours) != is_float(theirs):
                yield f"{subject} is {own_type} {ours.shape}, not {theirs.dtype} {theirs.shape}"
                continue
            largest = 1 if row.elementwise or not order else np.nan_to_num(np.abs(theirs), posinf=0).max(initial=1)
            slack = 8 * spread + row.floor * largest + (_DIFFERENCE_ERROR if order and row.differenced else 0)
            wrong = _differs(ours, theirs, own_type, slack) if is_float(ours) else ours != theirs
            if order:  # a derivative means something only where all that it comes from is finite
                sources = [theirs] + [y for level in wanted[:order] for y in level] * row.elementwise
                wrong &= np.all([np.isfinite(y.astype(dtype)) for y in sources if y.shape == theirs.shape], axis=0)
                wrong &= np.all(finite, axis=0) if row.elementwise and finite[0].shape == theirs.shape else True
            for at in map(tuple, np.argwhere(wrong)[:3]):
                place = [each[at].item() for each in arrays if each.shape == theirs.shape]
                yield f"{subject} at {place or at} is {ours[at]}, not {theirs[at]}"


def _differs(ours, theirs, dtype, slack):
    """A half type may be off by its one rounding, on top of what float32 may."""
    allowed = _TOLERANCES.get(dtype.name, _TOLERANCES["float32"]) * np.abs(theirs) + slack + _LEAST
    if dtype.name not in _TOLERANCES:
        limits = ml_dtypes.finfo(dtype)
        allowed += np.maximum(2.0 ** np.floor(np.log2(np.abs(theirs))), float(limits.tiny)) * float(limits.eps) / 2
    same = (ours.astype(dtype) == theirs.astype(dtype)) | (np.isnan(ours.astype("float64")) & np.isnan(theirs))
    return ~(same | (np.isfinite(theirs) & (np.abs(ours.astype("float64") - theirs) <= allowed)))
