"""On a device with tensor cores, contractions read narrower operands: where `precision` allows, or nothing is lost."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from axfuse.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import Placeholder
from axfuse.graph.primitives.scalar import Map, ScalarOp
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, with_inputs
from axfuse.graph.walk import in_order, readers, rewrite
from axfuse.passes.analysis.access import Access, access, own_loops
from axfuse.passes.analysis.widening import before_widening, widens
from axfuse.passes.context import Context


def _to_tf32(x: np.ndarray) -> np.ndarray:
    bits = (x.astype(np.float32).view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(x), x, bits.view(np.float32))


TO_TF32 = ScalarOp("to_tf32", "{0} != {0} ? {0} : as_{T}((as_{U}({0}) + 0x1000u) & 0xffffe000u)", _to_tf32, cost=3)


def round_operands(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    if not context.target.tensor_cores:
        return roots, 0
    nodes = in_order(roots)
    read_by, fixed = readers(nodes), context.fixed(nodes)
    only_multiplied: set[Tensor] = set()
    for node in reversed(nodes):
        if all(
            isinstance(x.op, (Contract, BiasGradient)) or (isinstance(x.op, View) and x in only_multiplied)
            for x in read_by[node]
        ):
            only_multiplied.add(node)

    def rounded(operand: Tensor, original: Tensor) -> Tensor:
        read, base = access(operand), access(original).base
        if context.precision != "tf32":
            narrow = cast(read.base, FLOAT16 if context.precision == "fp16" else BFLOAT16)
        elif base in fixed or (base in only_multiplied and not isinstance(base.op, Placeholder)):
            narrow = Tensor(Map(TO_TF32), [read.base], read.base.axes, FLOAT32)
        else:
            return operand  # the tensor cores will truncate it, which saves a copy
        return Access(narrow, read.index, read.guards).as_node(own_loops(operand), operand.axes)

    def rule(node: Tensor, original: Tensor) -> Tensor | None:
        if isinstance(node.op, BiasGradient):
            return with_inputs(node, [node.inputs[0], node.inputs[0].inputs[1]])
        if not isinstance(node.op, Contract) or node.inputs[0].dtype != FLOAT32:
            return None
        halves = [_before_widening(operand) for operand in node.inputs[:2]]
        if halves[0].dtype == halves[1].dtype != FLOAT32:
            return with_inputs(node, [*halves, *node.inputs[2:]])
        if context.precision not in ("fp32", "int8"):
            return with_inputs(node, [*map(rounded, node.inputs[:2], original.inputs), *node.inputs[2:]])
        return None

    return rewrite(roots, rule, only=(Contract, BiasGradient))


def _before_widening(operand: Tensor) -> Tensor:
    read = access(operand)
    if not widens(read.base):
        return operand
    return replace(read, base=before_widening(read.base)).as_node(own_loops(operand), operand.axes)
