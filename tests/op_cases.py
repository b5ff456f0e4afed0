"""Seeded random cases, judged by PyTorch in float64.

A case writes one computation twice. Its axfuse inputs have their axes in a random order, and some lengths unknown.
Values and gradients from the reference are checked for many cases, and those from one executor for the first few.
"""

import numpy as np
import pytest
import torch

import axfuse as af
from axfuse.testing import assert_close

torch.set_num_threads(1)  # the tensors are tiny, and idle threads spin

TOLERANCE = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}

engines = pytest.mark.parametrize("engine", [af.reference, af.executor], ids=["reference", "executor"])


class Case:
    def __init__(self, number, dtype):
        self.number, self.dtype = number, dtype
        self.random = np.random.default_rng(number)
        self.feeds = {}
        self.checks = []  # (label, tensor, expected array)
        self._floats = []  # (placeholder, its torch twin, the twin's axis names)
        self._hides_lengths = number % 3 == 2

    def integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def choice(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def flag(self):
        return self.choice(False, True)

    def cycle(self, *options):
        """Like `choice`, but the first cases, which are the compiled ones, try every option."""
        return options[self.number % len(options)]

    def shuffled(self, items):
        items = list(items)
        return [items[position] for position in self.random.permutation(len(items))]

    def subset(self, names, least=0):
        return self.shuffled(names)[: self.integer(least, len(names))]

    def lengths(self, names, low=1, high=7):
        return {name: self.integer(low, high) for name in names}

    def input(self, axes, values=None, dtype=None, known=()):
        """A placeholder, and a torch tensor with the same values in the order of `axes`."""
        if values is None:
            values = self.random.standard_normal(tuple(axes.values()))
        values = np.asarray(values).astype(dtype or self.dtype)
        names = self.shuffled(axes)
        hidden = [name for name in names if self._hides_lengths and name not in known and self.flag()]
        node = af.placeholder({name: None if name in hidden else axes[name] for name in names}, values.dtype)
        self.feeds[node] = reorder(values, axes, names)
        if values.dtype.name not in TOLERANCE:
            return node, torch.from_numpy(values if values.dtype == bool else values.astype(np.int64))
        twin = torch.from_numpy(values.astype(np.float64)).requires_grad_()
        self._floats.append((node, twin, list(axes)))
        return node, twin

    def distinct(self, axes):
        """An input without ties, in any float type."""
        shape = tuple(axes.values())
        count = int(np.prod(shape))
        return self.input(axes, (self.random.permutation(count).reshape(shape) - count // 2) / 64)

    def labels(self, axes, count, dtype="int32"):
        return self.input(axes, self.random.integers(0, count, tuple(axes.values())), dtype)

    def expect(self, y, expected, names, gradients=1):
        """`y` equals `expected`, whose axes are `names`, and so do its gradients up to the order `gradients`."""
        assert sorted(y.axes.names) == sorted(names)
        if expected.is_floating_point():
            assert y.dtype == self.dtype
        label = f"case {self.number}, check {len(self.checks)}, {y!r}"
        self.checks.append((label, y, reorder(expected.detach().numpy(), names, y.axes.names)))
        if not gradients or not expected.requires_grad:
            return
        weights = self.random.standard_normal(tuple(expected.shape)).astype(self.dtype)
        upstream = af.placeholder(y.axes, y.dtype)
        self.feeds[upstream] = reorder(weights, names, y.axes.names)
        twins = [twin for _, twin, _ in self._floats]
        seed = torch.from_numpy(weights.astype(np.float64))
        wanted = torch.autograd.grad(expected, twins, seed, retain_graph=True, create_graph=True, allow_unused=True)
        for (node, _, order), slope in zip(self._floats, wanted):
            if slope is not None:
                found = af.grad(y, node, upstream)
                assert found.axes == node.axes
                self.expect(found, slope, order, gradients - 1)


def reorder(array, names, wanted):
    return np.transpose(array, [list(names).index(name) for name in wanted])


def run(engine, build, numbers, dtype):
    cases = [Case(number, dtype) for number in numbers]
    for case in cases:
        build(case)
    feeds = {node: array for case in cases for node, array in case.feeds.items()}
    checks = [check for case in cases for check in case.checks]
    assert checks
    with engine([node for _, node, _ in checks], *feeds) as function:
        results = function(*feeds.values())
    tolerance = 2e-6 if engine is af.reference and dtype == "float32" else TOLERANCE[dtype]
    for (label, node, expected), result in zip(checks, results):
        assert engine is af.reference or result.dtype == node.dtype
        assert_close(result, expected, rtol=tolerance, atol=tolerance, what=label)


def against_torch(cases=40, compiled=6, others=()):
    """Make a test of a function that fills in a Case. It also runs some cases in each of the types `others`."""
    runs = [("reference", "float32", range(cases)), ("executor", "float32", range(compiled))]
    for turn, dtype in enumerate(others):
        runs += [("reference", dtype, range(cases // 6)), ("executor", dtype, [compiled + turn])]

    def decorate(build):
        @pytest.mark.parametrize(("engine", "dtype", "numbers"), runs, ids=[f"{e}-{t}" for e, t, _ in runs])
        def test(engine, dtype, numbers):
            if engine == "executor" and dtype == "float64":
                skip_without_float64()
            run(getattr(af, engine), build, numbers, dtype)

        test.build = build  # for `run`, to try more cases or another device
        return test

    return decorate


def skip_without_float64():
    if "cl_khr_fp64" not in af.device().queue.device.extensions:
        pytest.skip("the device has no float64")


def values(engine, *outputs):
    """The values of tensors that need no inputs, as lists."""
    return [result.tolist() for result in engine(list(outputs))()]


def vector(items, dtype="float32", name="L"):
    """A variable, so that the compiler cannot work the result out on the host."""
    return af.variable(np.array(items, dtype), name, dtype=dtype)
