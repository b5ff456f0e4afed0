"""Checks for your own graphs: the compiled result against the reference, and a gradient against differences.

Both leave every variable as they found it, and raise `Mismatch`, an AssertionError, when a check fails.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from axfuse.graph.computation import Computation
from axfuse.graph.dtypes import HALVES, convert, is_float
from axfuse.graph.errors import Error
from axfuse.graph.primitives.gradient import grad
from axfuse.graph.primitives.leaves import Variable, placeholder
from axfuse.graph.tensor import Tensor, fixed_shape
from axfuse.graph.walk import in_order
from axfuse.runtime.factory import executor
from axfuse.runtime.reference import evaluate, reference

__all__ = ["Mismatch", "assert_close", "check_gradient", "compare"]

_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_ROUNDS_AS = {"tf32": "float16", "fp16": "float16", "bf16": "bfloat16", "int8": "bfloat16"}
_STEP = 1e-6
_DIFFERENCE_ERROR = 1e-6  # what a central difference with that step can be trusted to


class Mismatch(Error, AssertionError):
    """Two results differ by more than the tolerance."""


def assert_close(actual: Any, expected: Any, rtol: float = 1e-4, atol: float = 0.0, what: str = "the result") -> None:
    """Check that each element is within `atol` plus `rtol` times the greatest finite magnitude in `expected`.

    The rounding error of a sum goes with its terms and not with its result, so one bound serves the whole array.
    Shapes, integers, NaNs and infinities must match exactly.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        raise Mismatch(f"{what} has the shape {actual.shape}, but {expected.shape} was expected.")
    if is_float(actual.dtype) or is_float(expected.dtype):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        allowed = atol + rtol * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.where(same, 0, np.nan_to_num(np.abs(actual - expected), nan=np.inf, posinf=np.inf))
    else:
        allowed, errors = 0, actual != expected
    if wrong := np.count_nonzero(errors > allowed):
        worst = tuple(int(position) for position in np.unravel_index(np.argmax(errors), errors.shape))
        raise Mismatch(
            f"{what} is off by more than {allowed:.3g} in {wrong} of {errors.size} elements. "
            f"The worst is at {worst}: {actual[worst]}, but {expected[worst]} was expected."
        )


def compare(
    outputs: Tensor | Sequence[Tensor],
    feeds: Mapping[Tensor, Any] | None = None,
    updates: Mapping[Variable, Tensor] | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    **options: Any,
) -> Any:
    """Run `outputs` once in an executor, check them and the updated variables against the reference, and return them.

    `feeds` maps each placeholder to its array, and `options` go to `af.executor`. The tolerances are those of
    `assert_close`. `rtol` defaults to what the narrowest float type in the graph, or the precision, allows.
    """
    arrays = _rounded(feeds)
    computation = Computation(outputs, list(arrays), updates)
    rtol = _tolerance(computation.roots, options) if rtol is None else rtol
    expected = reference(computation.roots, *arrays)(*arrays.values())
    with _restoring(computation), executor(computation.outputs, *arrays, updates=updates, **options) as run:
        results = run(*arrays.values())
        updated = [variable.numpy() for variable in computation.updates]
    labels = [f"output {number}, {node!r} made at {node.origin}," for number, node in enumerate(computation.outputs)]
    labels += [f"the update of {variable!r}" for variable in computation.updates]
    for actual, wanted, node, label in zip([*results, *updated], expected, computation.roots, labels):
        if actual.dtype != node.dtype:
            raise Mismatch(f"{label} came back as {actual.dtype}.")
        with np.errstate(over="ignore"):
            assert_close(actual, wanted.astype(node.dtype), rtol, atol, label)
    return computation.packed(results)


def check_gradient(
    y: Tensor,
    targets: Tensor | Sequence[Tensor],
    feeds: Mapping[Tensor, Any] | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    samples: int = 8,
    seed: int = 0,
    **options: Any,
) -> None:
    """Check the compiled gradients of `y` against central differences of the reference.

    Each target is a placeholder or a variable. It is moved at `samples` random elements in turn, and then at all of
    them at once. Keep the inputs away from kinks and ties, where a difference is not the gradient.
    """
    targets = [targets] if isinstance(targets, Tensor) else list(targets)
    arrays, random = _rounded(feeds), np.random.default_rng([seed, 1])
    (bound,), inputs = Computation(y, list(arrays), None).bind([array.shape for array in arrays.values()])
    if any(node.dtype in HALVES for node in in_order([y])):
        raise Error("differences vanish in half precision. Check the gradient in float32, and use compare for halves.")
    for target in targets:
        if not isinstance(target, Variable) and target not in arrays:
            raise Error(f"a gradient is checked for a variable or a placeholder in feeds, but got {target!r}.")

    upstream = placeholder(y.axes, y.dtype)
    weights = random.standard_normal(fixed_shape(bound)).astype(y.dtype)
    computation = Computation(grad(y, targets, upstream), [*arrays, upstream], None)
    with _restoring(computation), executor(computation.outputs, *computation.inputs, **options) as run:
        gradients = run(*arrays.values(), weights)
    rtol = max(_tolerance([y], options), _DIFFERENCE_ERROR) if rtol is None else rtol

    leaves, values = dict(zip(arrays, inputs)), dict(zip(inputs, arrays.values()))
    for target, gradient in zip(targets, gradients):
        leaf = leaves.get(target, target)
        start = (target.numpy() if isinstance(target, Variable) else arrays[target]).astype(np.float64)
        for where, direction in _directions(start.shape, samples, random):
            ahead, behind = (evaluate([bound], {**values, leaf: start + h * direction})[0] for h in (_STEP, -_STEP))
            slope = np.sum((ahead - behind) * weights) / (2 * _STEP)
            claimed = np.sum(gradient * direction)
            if not abs(claimed - slope) <= atol + rtol * max(np.abs(gradient).max(), abs(slope)):
                raise Mismatch(f"the gradient to {target!r} {where} is {claimed}, but differences give {slope}.")


def _directions(shape: tuple[int, ...], samples: int, random: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Vectors of length 1 to move along, each with words for a message."""
    size = int(np.prod(shape))
    for element in random.choice(size, min(samples, size), replace=False):
        direction = np.zeros(shape)
        direction.flat[element] = 1
        yield f"at {tuple(int(position) for position in np.unravel_index(element, shape))}", direction
    if size > samples:
        yield "along a random direction", random.choice([-1, 1], shape) / np.sqrt(size)


def _rounded(feeds: Mapping[Tensor, Any] | None) -> dict[Tensor, np.ndarray]:
    """The arrays in their placeholders' types, so that both sides start from the same values."""
    if feeds is not None and not (isinstance(feeds, Mapping) and all(isinstance(key, Tensor) for key in feeds)):
        raise Error("feeds maps each placeholder to its array, as in {x: images}.")
    return {node: convert(data, node.dtype, node.op.label) for node, data in (feeds or {}).items()}


def _tolerance(roots: Sequence[Tensor], options: Mapping[str, Any]) -> float:
    types = {node.dtype.name for node in in_order(roots)} | {_ROUNDS_AS.get(options.get("precision", "fp32"), "")}
    return max(_TOLERANCES.get(name, 0.0) for name in types)


@contextmanager
def _restoring(computation: Computation) -> Iterator[None]:
    saved = {variable: variable.numpy() for variable in computation.updates}
    try:
        yield
    finally:
        for variable, values in saved.items():
            variable.assign(values)
