"""PyTorch's own samples for its ops, through the tracer and the converters that `torch.compile` uses.

An entry passes if every sample agrees with eager PyTorch and nothing falls back. Each one that is not named in
not_passing.txt must pass. To judge all of them and print that list anew, run this file: see its `--help`.
"""

import argparse
import contextlib
import dataclasses
import itertools
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._functorch.aot_autograd import aot_function
from torch.utils import _pytree as trees

import axfuse as af
from axfuse._torch.backend import compilers
from axfuse._torch.options import Options

NOT_PASSING = Path(__file__).with_name("not_passing.txt")
KINDS = ("values", "gradients")
SAMPLES_IN_A_GRAPH = 24
GRAVEST_FIRST = ("dif", "fai", "fal", "PyT", "arb")


@dataclasses.dataclass(frozen=True)
class Watching(Options):
    """Notes each fallback, and may evaluate the converted graph with NumPy and not on the device."""

    fallback: bool = False  # so that all that has a converter goes through it
    reference: bool = False
    missing: list = dataclasses.field(default_factory=list)

    def fall_back(self, op, reason):
        self.missing.append(f"{op} ({reason})")

    def make_executor(self, outputs, inputs, resident):
        if not self.reference:
            return super().make_executor(outputs, inputs, resident)
        evaluate = af.reference(outputs, *inputs)
        return lambda *arrays: [np.array(a, x.dtype, order="C") for a, x in zip(evaluate(*arrays), outputs)]


def entries(dtype=torch.float32):
    from torch.testing._internal import common_methods_invocations as table  # it takes seconds

    table.wrapper_set_seed = lambda op, *positional, **named: op(*positional, **named)  # it would hide the draws
    return {entry.full_name: entry for entry in table.op_db if dtype in entry.supported_dtypes("cpu")}


def has_gradients(entry, dtype=torch.float32):
    return entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")


def as_function(calls):
    """Pairs of an entry and a sample, as one function of their tensors."""
    leaves, structure = trees.tree_flatten([(sample.input, sample.args, sample.kwargs) for _, sample in calls])
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors))
        filled = trees.tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], structure)
        results = [entry.op(first, *rest, **named) for (entry, _), (first, rest, named) in zip(calls, filled)]
        return [torch.as_tensor(x).clone() for x in trees.tree_leaves(results)]  # a bare view would reach no kernel

    return function, [leaves[place] for place in places]


def outcome(function, tensors, kind):
    def copy(x):
        plain = x.layout == torch.strided and not x.requires_grad and not x._is_view()
        return x.clone() if plain else x  # running statistics are changed in place

    tensors = [copy(x) for x in tensors]
    results = function(*tensors)
    if kind == "values":
        return results
    results, wanted = [y for y in results if y.requires_grad], [x for x in tensors if x.requires_grad]
    source = torch.Generator().manual_seed(0)
    upstream = [torch.randn(y.shape, generator=source).to(y.dtype) for y in results]
    return torch.autograd.grad(results, wanted, upstream, materialize_grads=True) if results else []


def on_the_device(function, options):
    from axfuse.torch import _eager  # importing it registers the device

    def run(*tensors):
        _eager._options = options
        return [y.cpu() for y in function(*(x.to("axfuse") for x in tensors))]

    return run


def difference(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        rtol = 1e-4 if theirs.itemsize >= 4 else 3e-2
        inexact = theirs.is_floating_point() or theirs.is_complex()
        finite = theirs.to_dense().abs().nan_to_num(0, 0, 0) if inexact and theirs.numel() else torch.zeros(1)
        tolerances = {"rtol": rtol, "atol": rtol / 10 * max(1, finite.max().item())} if inexact else {}
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)
        except AssertionError as error:
            return " ".join(str(error).split())
    return None


def is_nearer_the_truth(actual, expected, function, tensors, kind):
    """Where a result cancels, PyTorch's own rounding may be the greater part of it. Its float64 result decides."""
    doubles = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in tensors]
    with contextlib.suppress(RuntimeError):
        exact = [truth.to(like.dtype) for truth, like in zip(outcome(function, doubles, kind), expected)]
        return not any(difference([a], [b]) and difference([a], [c]) for a, b, c in zip(actual, expected, exact))
    return False


def judge(calls, kind, arbitrary=False, reference=False, dynamic=False, eager=False):
    """None if all of `calls` pass, or else the reason."""
    function, tensors = as_function(calls)
    options = Watching(reference=reference)
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = outcome(function, tensors, kind)
        except (RuntimeError, AssertionError) as error:
            return f"PyTorch cannot run it here: {type(error).__name__}"
        try:
            if eager:
                ours = on_the_device(function, options)
            else:
                ours = aot_function(function, **compilers(options), dynamic=dynamic)
            actual = outcome(ours, tensors, kind)
        except Exception as error:
            return _explained(error, function, tensors, kind, dynamic)
    if arbitrary:
        actual, expected = ([torch.zeros_like(x) for x in each] for each in (actual, expected))
    if (found := difference(actual, expected)) and not is_nearer_the_truth(actual, expected, function, tensors, kind):
        return f"differs{' with a fallback' * bool(options.missing)}: {found}"
    if options.missing:
        return f"falls back: {options.missing[0]}"
    return "arbitrary: it runs, but has random or uninitialised values" if arbitrary else None


def is_arbitrary(call):
    """Whether the sample's results are random or uninitialised, so that only their shapes and types can agree."""
    function, tensors = as_function([call])
    before = torch.get_rng_state()
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        outcome(function, tensors, "values")
    return call[0].has_nondeterministic_output or "empty" in call[0].name or not before.equal(torch.get_rng_state())


def _explained(error, function, tensors, kind, dynamic):
    """Whether PyTorch fails by itself too, with no part of axfuse."""
    try:
        with warnings.catch_warnings(action="ignore"):
            outcome(aot_function(function, lambda graph, _: graph, dynamic=dynamic), tensors, kind)
    except Exception as own:
        return f"PyTorch cannot trace it: {type(own).__name__}"
    return f"fails: {type(error).__name__}: {' '.join(str(error).split())[:200]}"


def samples(entry, kind, dtype=torch.float32):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return [(entry, sample) for sample in entry.sample_inputs("cpu", dtype, requires_grad=kind == "gradients")]


def judge_entry(entry, kind, most=None, dtype=torch.float32, **how):
    calls = samples(entry, kind, dtype)
    calls = random.Random(0).sample(calls, most) if most and most < len(calls) else calls
    reasons = []
    for arbitrary, alike in itertools.groupby(sorted(calls, key=is_arbitrary), is_arbitrary):
        while batch := list(itertools.islice(alike, SAMPLES_IN_A_GRAPH)):
            reasons.append(judge(batch, kind, arbitrary, **how))
    return min(filter(None, reasons), key=lambda reason: GRAVEST_FIRST.index(reason[:3]), default=None)


def pinned(kind):
    lines = [line.split(maxsplit=2) for line in NOT_PASSING.read_text().splitlines() if not line.startswith("#")]
    listed = {name for listed_kind, name, _ in lines if listed_kind in (kind, "both")}
    return [e for name, e in entries().items() if name not in listed and (kind == "values" or has_gradients(e))]


@pytest.mark.parametrize("kind", KINDS)
def test_a_few_samples_on_the_device(kind):
    choose = random.Random(kind)
    calls = [choose.choice(samples(entry, kind)) for entry in choose.sample(pinned(kind), 10)]
    reason = judge(calls, kind)
    if reason and reason.startswith("PyTorch cannot trace it") and not torch.__version__.startswith("2.13"):
        pytest.skip("the pinned entries are those that PyTorch 2.13 can trace")
    assert reason is None


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_samples_of_every_pinned_entry_in_the_reference(kind):
    reasons = {entry.full_name: judge_entry(entry, kind, most=2, reference=True) for entry in pinned(kind)}
    assert {name: reason for name, reason in reasons.items() if reason} == {}


def main():
    parser = argparse.ArgumentParser(description="Judge OpInfo entries, and print those that do not pass.")
    parser.add_argument("names", nargs="*", help="the entries; by default all")
    parser.add_argument("--reference", action="store_true", help="evaluate with NumPy, which builds no kernels")
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic shapes")
    parser.add_argument("--eager", action="store_true", help='run on the device "axfuse", op by op')
    parser.add_argument("--most", type=int, help="samples for each entry; by default all")
    parser.add_argument("--dtype", default="float32", type=lambda name: getattr(torch, name))
    how = vars(parser.parse_args())
    if how["eager"]:
        import axfuse.torch  # noqa: F401  (before any backward pass)
    names, table, passed = how.pop("names"), entries(how["dtype"]), {kind: [] for kind in KINDS}
    for name, kind in itertools.product(names or sorted(table), KINDS):
        if kind == "values" or has_gradients(table[name], how["dtype"]):
            reason = judge_entry(table[name], kind, **how)
            passed[kind].append(reason is None)
            if reason:
                print(kind, name, reason, flush=True)
    print("# Passing:", "; ".join(f"{kind} {sum(each)} of {len(each)}" for kind, each in passed.items()))


if __name__ == "__main__":
    main()
