"""Whether a result is right.

No fixed tolerance suits a random graph: it may cancel, or branch on a rounded value. So a result that is not plainly
close to the reference is judged by how far the reference itself moves when each op is given a rounding error.
"""

from unittest import mock

import ml_dtypes
import numpy as np

from axfuse.graph.dtypes import is_float
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.indexing import Scatter
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import Fold
from axfuse.graph.tensor import count, sizes
from axfuse.runtime import reference
from axfuse.runtime.reference import RULES

_OPERAND_ERROR = {"fp32": 0.0, "tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7}
_MOST_TRIALS = 24
_MARGIN = 4


class WrongAnswer(AssertionError):
    pass


class Oracle:
    def __init__(self, roots, given, precision="fp32"):
        self.roots, self.given, self.precision = roots, given, precision
        self.expected = reference.evaluate(roots, given)
        self.spreads = [0.0] * len(roots)
        self.trials = 0
        self.excused = 0  # results so sensitive to rounding that they say little

    def check(self, results, what):
        for number, (node, actual, expected) in enumerate(zip(self.roots, results, self.expected, strict=True)):
            if actual.shape != expected.shape:
                raise WrongAnswer(f"{what}: result {number} has the shape {actual.shape}, not {expected.shape}")
            errors, scale = _distances(actual, expected), _scale(expected)
            worst, plain = (
                errors.max(initial=0),
                16 * _epsilon(node.dtype) * scale / (8 if node.dtype.itemsize < 4 else 1),
            )
            while worst > plain + _MARGIN * self.spreads[number] and self.trials < _MOST_TRIALS:
                self._disturb()
            if worst > (allowed := plain + _MARGIN * self.spreads[number]):
                at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
                raise WrongAnswer(
                    f"{what}: result {number} {node!r} is off by more than {allowed:.3g} in "
                    f"{np.count_nonzero(errors > allowed)} of {errors.size}; at {at}, {actual[at]} for {expected[at]}"
                )
            self.excused += bool(worst > 0.1 * scale)

    def _disturb(self):
        """Trials come in pairs of opposite errors, so that one of the two crosses a threshold that is near."""
        numbers, sign = np.random.default_rng(self.trials // 2), (-1) ** self.trials
        self.trials += 1

        def disturbed(op, node, *inputs):
            if op in (Map(scalar.EQUAL), Map(scalar.NOT_EQUAL)):  # near values can round to the same one
                inputs = [x.astype(source.dtype) for x, source in zip(inputs, node.inputs)]
            value = RULES[type(op)](op, node, *inputs)
            if not is_float(node.dtype) or not count(node):
                return value
            value = np.broadcast_to(np.asarray(value, np.float64), sizes(node))
            if (error := self._rounding(op, node, inputs, value)) is None:
                return value
            value = value + np.nan_to_num(error, posinf=0) * sign * numbers.uniform(-1, 1, value.shape)
            info = ml_dtypes.finfo(node.dtype)
            value = np.where(abs(value) > float(info.max), value * np.inf, value)
            return np.where(abs(value) < float(info.smallest_normal) * (sign < 0), 0, value)

        with mock.patch.object(reference, "RULES", dict.fromkeys(RULES, disturbed)):
            values = reference.evaluate(self.roots, self.given)
        for number, (value, expected) in enumerate(zip(values, self.expected)):
            self.spreads[number] = max(self.spreads[number], _distances(value, expected).max(initial=0))

    def _rounding(self, op, node, inputs, value):
        """A generous size for the error of each element, or None if the op is exact."""
        least = float(ml_dtypes.finfo(node.dtype).smallest_subnormal)
        stored = _epsilon(node.dtype) * abs(value) + least * (value != 0)
        carried = min(_epsilon(node.dtype), 2.0**-23)
        if isinstance(op, Map):
            if op.scalar.exact:
                return None
            absolute = op.scalar in (scalar.GELU, scalar.SIN, scalar.COS)
            return stored + 4 * carried * (abs(value) + abs(inputs[0]) * absolute)
        if isinstance(op, Reduce) and op.combine is scalar.MULTIPLY:
            return stored * count(node.inputs[0]) / count(node)
        adds = op.combine is scalar.ADD if isinstance(op, Reduce) else isinstance(op, Contract | Fold | Scatter)
        if not adds:
            return None

        def on(function):
            return RULES[type(op)](op, node, *(function(x) if x.dtype.kind == "f" else x for x in inputs))

        narrow = max(_OPERAND_ERROR[self.precision], _epsilon(node.dtype))  # a bias gradient sums a rounded delta too
        error = stored + 4 * carried * on(np.abs) + 2 * narrow * on(np.square) ** 0.5
        if isinstance(op, Contract):
            error = error + 16 * carried * np.mean(on(np.abs))  # Winograd spreads an error over the neighbours
        if self.precision == "fp16":  # small operands are subnormal
            error = error + 2.0**-24 * on(lambda x: x * x + 1) ** 0.5
        return error


def _epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps) if is_float(dtype) else 0.0


def _scale(expected):
    return float(np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0))


def _distances(actual, expected):
    if not is_float(expected.dtype):
        return np.where(actual == expected, 0.0, np.inf)
    actual = actual.astype(np.float64)
    with np.errstate(all="ignore"):
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        return np.where(same, 0.0, np.nan_to_num(abs(actual - expected), nan=np.inf, posinf=np.inf))
