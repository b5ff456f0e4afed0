"""A graph's way through the compiler as plain records. Every format is written from these."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from axfuse.codegen.emit.kernel import GroupKernel
from axfuse.codegen.memory_plan import byte_size
from axfuse.graph.axes import Axis
from axfuse.graph.lengths import last_round, value_of
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import Fill, Iota, Leaf
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.views import Fold, View
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order
from axfuse.runtime.diagnostics.kernel_summary import KernelSummary
from axfuse.runtime.diagnostics.report_text import printable
from axfuse.runtime.launch.footprint import held_buffers
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.plan import Plan

KERNELS = "kernels"  # the name of the last stage


@dataclass(frozen=True)
class Node:
    """An op. It keeps its `id` through the passes that leave it alone."""

    id: int
    op: str
    kind: str  # leaf, number, view, contraction, reduction or elementwise
    detail: str
    inputs: tuple[int, ...]
    axes: tuple[tuple[str, int | None], ...]
    dtype: str
    file: str
    line: int
    names: tuple[str, ...] = ()  # what a model file calls the results of the node that it comes from


@dataclass(frozen=True)
class Stage:
    name: str
    rewrites: int
    nodes: list[Node]  # each after its inputs
    roots: list[int]  # the outputs, then the updated variables' new values


@dataclass(frozen=True)
class Unfused:
    """Why a kernel is apart from an earlier one that it reads from."""

    kernel: int  # the earlier one
    reader: int  # the node that did not join it
    operand: int  # the node that goes through memory
    reason: str  # a sentence


@dataclass(frozen=True)
class Launch:
    name: str
    setup: bool
    work_items: int
    group_size: int
    inputs: list[int]
    outputs: list[int]
    nodes: list[int]
    ops: list[str]
    refusals: list[str]  # `unfused`, as lines of text
    flops: int
    bytes_moved: int
    source: str
    unfused: list[Unfused]


@dataclass(frozen=True)
class Temporary:
    node: int
    bytes: int
    first: int  # kernels, by number
    last: int
    slot: int
    offset: int  # in the slot


@dataclass(frozen=True)
class Held:
    """A buffer that is there for the whole call."""

    node: int
    bytes: int
    role: str  # input, result, variable, constant or prepared


@dataclass(frozen=True)
class Memory:
    peak_bytes: int
    held_bytes: int  # inputs, outputs, variables, constants and packed weights
    slots: list[int]  # the sizes of the buffers in which temporaries take turns
    temporaries: list[Temporary]
    held: list[Held]


@dataclass(frozen=True)
class Records:
    stages: list[Stage]
    kernels: list[Launch] = field(default_factory=list)
    memory: Memory | None = None


def record_graph(roots: Sequence[Tensor]) -> Records:
    return Records([_Numbering().stage("input", roots, 0)])


def record_plan(plan: Plan) -> Records:
    compilation, numbering, stages = plan.compilation, _Numbering(plan.values), []
    runs: Counter[str] = Counter()
    for stage in compilation.optimised.stages:
        runs[stage.name] += 1
        name = stage.name + f".{runs[stage.name]}" * (runs[stage.name] > 1)
        stages.append(numbering.stage(name, stage.roots, stage.rewrites))
    stages.append(numbering.stage(KERNELS, compilation.roots, plan.rewrites["fuse_kernels"]))
    ids, setup, kernels = numbering.ids, set(compilation.setup_kernels), compilation.launches
    made_by = {x: number for number, kernel in enumerate(kernels) for x in kernel.outputs}
    return Records(
        stages, [_launch(kernel, kernel in setup, ids, made_by, plan.values) for kernel in kernels], _memory(plan, ids)
    )


def _memory(plan: Plan, ids: Mapping[Tensor, int]) -> Memory:
    assembly, lifetimes = plan.compiler.assembly, plan.compilation.lifetimes
    temporaries = [
        Temporary(ids[x], value_of(byte_size(x), plan.values), *lifetimes[x], slot=number, offset=slot.offsets[x])
        for number, slot in enumerate(plan.compilation.slots)
        for x in sorted(slot.tensors, key=lambda x: lifetimes.get(x, ()))
        if x in ids and x in lifetimes
    ]
    slots, kept = (
        [max(value_of(size, plan.values) for size in slot.sizes) for slot in plan.compilation.slots],
        held_buffers(assembly.program),
    )
    held = [
        Held(ids[x], value_of(byte_size(x), plan.values), assembly.program.buffers[number].role)
        for x, number in assembly.numbers.items()
        if x in ids and number in kept
    ]
    return Memory(plan.peak_bytes, plan.peak_bytes - sum(slots), slots, temporaries, held)


def _launch(
    kernel: GroupKernel, setup: bool, ids: Mapping[Tensor, int], made_by: Mapping[Tensor, int], values: Values
) -> Launch:
    parts = KernelSummary(kernel, values)
    unfused: dict[int, Unfused] = {}
    for reader, operand, reason in parts.boundaries:  # the first op that stayed apart is the one that decided it
        if (other := made_by.get(operand)) is None:  # a loop's result, which no one kernel makes
            continue
        sentence = f"{reader.op.label} %{ids[reader]} " + reason.replace("that kernel", f"kernel {other}")
        unfused.setdefault(other, Unfused(other, ids[reader], ids[operand], sentence))
    return Launch(
        name=kernel.name,
        setup=setup,
        work_items=value_of(kernel.work_items, values),
        group_size=kernel.group_size,
        inputs=[ids[x] for x in parts.inputs],
        outputs=[ids[x] for x in parts.outputs],
        nodes=[ids[x] for x in parts.nodes],
        ops=parts.labels,
        refusals=[f"not fused with kernel {each.kernel}: {each.reason}" for each in unfused.values()],
        flops=parts.flops,
        bytes_moved=parts.bytes_moved,
        source=kernel.source,
        unfused=list(unfused.values()),
    )


class _Numbering:
    """Numbers the nodes of one stage after another.

    A pass rebuilds everything above a change, so a node is known again by its looks: it takes the number of a node of
    the stage before that looks the same, and that has the same inputs if there is one.
    """

    def __init__(self, values: Values | None = None) -> None:
        self._values = values
        self.ids: dict[Tensor, int] = {}
        self._nodes: list[Node] = []
        self._fresh = itertools.count()

    def _length(self, axis: Axis) -> int | None:
        """As in the plan's call."""
        known = self._values is not None and not last_round(axis.extent)
        return value_of(axis.extent, self._values or {}) if known else axis.length

    def stage(self, name: str, roots: Sequence[Tensor], rewrites: int) -> Stage:
        tensors = in_order(roots)
        ids = {tensor: self.ids[tensor] for tensor in tensors if tensor in self.ids}
        taken = set(ids.values())
        same: dict[Any, list[int]] = defaultdict(list)
        for node in reversed(self._nodes):
            looks = node.op, node.detail, node.axes, node.dtype, node.file, node.line
            same[looks].append(node.id)
            same[looks, node.inputs].append(node.id)

        def untaken(key: Any) -> Iterator[int]:
            while same.get(key):
                if (number := same[key].pop()) not in taken:
                    yield number

        nodes = []
        for tensor in tensors:
            op, detail, dtype = tensor.op.label, _detail(tensor), tensor.dtype.name
            axes = tuple(zip(tensor.axes.names, map(self._length, tensor.axes)))
            inputs = tuple(ids[source] for source in tensor.inputs)
            if tensor not in ids:
                looks = op, detail, axes, dtype, *tensor.origin
                ids[tensor] = next(itertools.chain(untaken((looks, inputs)), untaken(looks), self._fresh))
                taken.add(ids[tensor])
            nodes.append(Node(ids[tensor], op, _kind(tensor), detail, inputs, axes, dtype, *tensor.origin))
        self.ids, self._nodes = ids, nodes
        return Stage(name, rewrites, nodes, [ids[root] for root in roots])


def _kind(tensor: Tensor) -> str:
    kinds: dict[Any, str] = {
        Leaf: "leaf",
        Fill: "number",
        View: "view",
        Contract: "contraction",
        Reduce | BiasGradient: "reduction",
    }
    other = "view" if tensor.op.transparent else "elementwise"
    return next((kind for op, kind in kinds.items() if isinstance(tensor.op, op)), other)


def _detail(tensor: Tensor) -> str:
    """The op's attributes, in terms of axis names."""
    op = tensor.op
    if isinstance(op, View):
        return f"at {_named(list(op.index), tensor)}" + (f" else {op.fill.label}" if op.fill else "")
    if isinstance(op, Fold):
        return f"into {_named(list(op.index), tensor.inputs[0])}"
    if isinstance(op, Iota):
        return _named(op.formula, tensor)
    if isinstance(op, Concat | Accumulate):
        return f"along {tensor.axes.names[op.axis]}"
    if isinstance(op, Reduce):
        return _over([tensor.inputs[0].axes.names[axis] for axis in op.over])
    if isinstance(op, Contract):
        rank = len(tensor.axes) - (op.parts > 1)
        summed = [name for name, loop in zip(tensor.inputs[0].axes.names, op.left) if loop >= rank]
        return _over(summed) + f" in {op.parts} parts" * (op.parts > 1)
    return ""


def _over(names: Sequence[str]) -> str:
    return f"over {', '.join(names) or 'nothing'}"


def _named(forms: object, tensor: Tensor) -> str:
    """Index forms call the position on the third axis i2."""
    names = {f"i{position}": name for position, name in enumerate(tensor.axes.names)}
    text = re.sub(r"\((\w+)\)", r"\1", repr(forms))
    return re.sub(r"\bi\d+\b", lambda found: names.get(found[0], found[0]), text)


def type_text(node: Node) -> str:
    return printable(f"{node.dtype} ({', '.join(f'{name}={length}' for name, length in node.axes)})")


def operand_texts(ids: Sequence[int], by_id: Mapping[int, Node]) -> list[str]:
    return [by_id[n].op if by_id[n].kind == "number" else f"%{n}" for n in ids]
