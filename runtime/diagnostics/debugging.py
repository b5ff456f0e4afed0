"""The `debug` option of an executor: kernels run one at a time, and each is checked on the host."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from axfuse.codegen.assembly import Assembly
from axfuse.codegen.emit.kernel import GroupKernel
from axfuse.graph.binding import bind_graph
from axfuse.graph.dtypes import is_float
from axfuse.graph.errors import Error
from axfuse.graph.lengths import value_of
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.leaves import Leaf
from axfuse.graph.primitives.scalar import Map, ScalarOp
from axfuse.graph.size_classes import Given
from axfuse.graph.tensor import Tensor, fixed_shape, sizes
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes.fusion.tallies import wants_a_host
from axfuse.passes.pipeline import Stage
from axfuse.runtime.diagnostics.kernel_summary import KernelSummary
from axfuse.runtime.diagnostics.nan_search import NanSearch, Values, cut_out, described, position
from axfuse.runtime.diagnostics.report_text import tallied
from axfuse.runtime.launch.arguments import BoundLaunch
from axfuse.runtime.launch.replay import Replay
from axfuse.runtime.reference import evaluate

_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_ROUNDS_AS = {"tf32": "float16", "fp16": "float16", "bf16": "bfloat16", "int8": "bfloat16"}
_NUDGES = 3


class _Stepping(Replay):
    """Runs every kernel, the setup too, and shows `inspect` what each read and wrote."""

    def __init__(self, assembly: Assembly, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.compilation, self._numbers = assembly.compilation, assembly.numbers
        launches = [*self.program.setup, *self.program.launches()]
        self._kernels = dict(zip(map(id, launches), enumerate(self.compilation.launches)))

    def enqueue(self) -> None:
        self.forget_prepared()
        super().enqueue()

    def launch(self, step: BoundLaunch) -> None:
        number, kernel = self._kernels[id(step.launch)]
        parts = KernelSummary(kernel)
        inputs = self.read_tensors(parts.inputs)
        inputs |= {x: np.zeros([value_of(n, self.known) for n in sizes(x)], x.dtype) for x in parts.unread}
        super().launch(step)
        if kernel.lookups:
            self.check_indices()
        self.inspect(f"kernel {number}, {kernel.name}", kernel, inputs, self.read_tensors(parts.outputs))

    def inspect(self, title: str, kernel: GroupKernel, inputs: Values, outputs: Values) -> None:
        raise NotImplementedError

    def read_tensors(self, tensors: Sequence[Tensor]) -> dict[Tensor, np.ndarray]:
        return {tensor: self.read(self._numbers[tensor]) for tensor in tensors}


class _FindingNans(_Stepping):
    def enqueue(self) -> None:
        self._search = NanSearch()
        super().enqueue()

    def inspect(self, title: str, kernel: GroupKernel, inputs: Values, outputs: Values) -> None:
        if report := self._search.report(inputs, outputs, self.known):
            raise Error(f"{report} The NaN was found in {title}.")


class _Comparing(_Stepping):
    """Each kernel is held to the reference on the inputs that it really had, so errors do not add up."""

    def enqueue(self) -> None:
        leaves = self.read_tensors([x for x in self.compilation.inputs if self.arguments.uses(self._numbers[x])])
        super().enqueue()
        self._check_passes(leaves)

    def inspect(self, title: str, kernel: GroupKernel, inputs: Values, outputs: Values) -> None:
        roots, given = cut_out(list(outputs), inputs, self.known)
        if found := _difference(roots, given, list(outputs.values()), self._tolerance(roots)):
            parts = KernelSummary(kernel)
            raise Error(
                f"{title} ({tallied(parts.labels)}; from {', '.join(parts.lines)}) differs from the reference "
                f"on {self.device.name}: {found}"
            )

    def _check_passes(self, leaves: Values) -> None:
        first, *later = self.compilation.optimised.stages
        unread = {x: np.zeros(fixed_shape(x), x.dtype) for x in self.compilation.inputs if x not in leaves}
        measured = {length: Given(self.known[length.name], 0, 0) for length in self.compilation.measures}

        def bound(stage: Stage) -> Sequence[Tensor]:
            return bind_graph(stage.roots, (), measured).roots if measured else stage.roots

        roots, given = bound(first), {**unread, **leaves}
        tolerance = self._tolerance(roots)
        if not later or not _difference(roots, given, evaluate(bound(later[-1]), given), tolerance):
            return
        for stage in later:
            if found := _difference(roots, given, evaluate(bound(stage), given), tolerance):
                raise Error(f"the pass {stage.name} changed the result: {found}")

    def _tolerance(self, roots: Sequence[Tensor]) -> float:
        nodes = in_order(roots)
        types = {node.dtype.name for node in nodes}
        if any(isinstance(node.op, Contract) for node in nodes):
            types.add(_ROUNDS_AS.get(self.compilation.context.precision, ""))
        return max(_TOLERANCES.get(name, 0.0) for name in types)


def _difference(roots: Sequence[Tensor], given: Values, results: Sequence[np.ndarray], tolerance: float) -> str | None:
    """How the first of `results` that is wrong differs from the reference, in words."""

    def reference(graph: Sequence[Tensor]) -> list[np.ndarray]:
        return [_comparable(root, array) for root, array in zip(roots, evaluate(graph, given))]

    expected = reference(roots)
    actual = [_comparable(root, array) for root, array in zip(roots, results)]
    excess = [
        _distance(found, wanted) - tolerance * is_float(root.dtype) * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        for root, found, wanted in zip(roots, actual, expected)
    ]
    # Rounding alone can spoil a sum that cancels, or tip a comparison. Such an element also moves in the reference
    # when the values on its way are nudged, and may be off by that much.
    for seed, sign in itertools.product(range(_NUDGES), (1, -1)):
        if not any((each > 0).any() for each in excess):
            return None
        moved = reference(_nudged(roots, sign * tolerance, seed))
        excess = [np.where(each <= _distance(new, old), 0, each) for each, new, old in zip(excess, moved, expected)]
    for root, each, found, wanted in zip(roots, excess, actual, expected):
        if wrong := np.count_nonzero(each > 0):
            worst = np.unravel_index(np.argmax(each), np.shape(each))
            return (
                f"{described(root)} is off in {wrong} of {found.size} elements. "
                f"At {position(root, worst)} it is {found[worst]:.7g}, and should be {wanted[worst]:.7g}."
            )
    return None


def _nudged(roots: Sequence[Tensor], most: float, seed: int) -> list[Tensor]:
    """The graph with a random relative error on each element of its leaves and elementwise ops."""
    random = np.random.default_rng(seed)
    nudge = Map(ScalarOp("nudge", "", lambda x: x * (1 + most * random.uniform(-1, 1, x.shape))))

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        rounds = is_float(node.dtype) and isinstance(node.op, Leaf | Map)
        return Tensor(nudge, [node], node.axes, node.dtype) if rounds else None

    return rewrite(roots, rule)[0]


def _comparable(node: Tensor, array: np.ndarray) -> np.ndarray:
    """Rounded to the node's type. The parts of a split contraction or a tally mean something only in their sum."""
    if not is_float(node.dtype):
        wide = np.asarray(array)
    else:
        with np.errstate(over="ignore"):
            wide = np.asarray(array).astype(node.dtype).astype(np.float64)
    op = node.inputs[0].op if isinstance(node.op, BiasGradient) else node.op
    in_parts = (isinstance(op, Contract) and op.parts > 1) or wants_a_host(node)
    return wide.sum(0, keepdims=True) if in_parts else wide


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if not is_float(a.dtype):
        return np.asarray(a != b, np.float64)
    with np.errstate(all="ignore"):
        apart = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, apart)


def replay_type(debug: str | None) -> type[_Stepping] | None:
    """The replay that an executor with this `debug` option uses in place of the plain one."""
    if debug not in (None, "nan", "compare"):
        raise Error(f'debug must be "nan", "compare" or None, but got {debug!r}.')
    return None if debug is None else _FindingNans if debug == "nan" else _Comparing
