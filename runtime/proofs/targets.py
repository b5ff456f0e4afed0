"""Which proofs a graph needs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from axfuse.graph.dtypes import BFLOAT16, FLOAT16, HALVES
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.tensor import Tensor
from axfuse.graph.walk import in_order
from axfuse.passes.analysis.affine import holds_codes
from axfuse.passes.target import Target
from axfuse.runtime.device.devices import Device
from axfuse.runtime.proofs.cpu_dots import prove_dots
from axfuse.runtime.proofs.gpu_dots import prove_byte_dots
from axfuse.runtime.proofs.half_arithmetic import prove_half_arithmetic
from axfuse.runtime.proofs.matrix_instructions import prove_matrix_instruction
from axfuse.runtime.proofs.relays import prove_relays
from axfuse.runtime.proofs.subgroups import prove_subgroups
from axfuse.runtime.proofs.tensor_cores import prove_tensor_cores

_FOR_FLOAT16: dict[str, Any] = {"matrix_instruction": "", "half_arithmetic": False}


def proven_target(device: Device, roots: Iterable[Tensor], precision: str) -> Target:
    """The device's description, with only instructions that work. A graph that cannot use them needs no proof."""
    nodes = in_order(roots)
    products = [node for node in nodes if isinstance(node.op, Contract)]
    if device.target.tensor_cores and (precision not in ("fp32", "int8") or any(x.dtype in HALVES for x in products)):
        prove_tensor_cores(device)
    if any(map(holds_codes, nodes)) and any(map(holds_codes, in_order(products))):
        prove_dots(device, "integer_dots")
        prove_byte_dots(device)
    if products and (precision == "bf16" or any(node.dtype == BFLOAT16 for node in nodes)):
        prove_dots(device, "bfloat16_dots")
    has_float16 = any(node.dtype == FLOAT16 for node in nodes)
    if device.target.half_arithmetic and has_float16:
        prove_half_arithmetic(device)
    if device.target.matrix_instruction and products and has_float16:
        prove_matrix_instruction(device)
    prove_relays(device)
    if device.target.subgroups:  # many ops become reductions only in a pass
        prove_subgroups(device)
    # A pass may yet make values in float16.
    return replace(device.target, **{field: off for field, off in _FOR_FLOAT16.items() if field not in device.proven})
