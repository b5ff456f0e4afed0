"""The ops that PyTorch takes apart for us while it traces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from axfuse._torch import ops  # noqa: F401  (it fills the table of converters)
from axfuse._torch.registry import converter_for
from axfuse._torch.rules import RULES

# Beyond PyTorch's own list for core ATen. Each of these ends in ops that have converters.
_FURTHER = (
    "_addmm_activation addmv as_strided_copy dist lcm linalg_vector_norm narrow_copy "
    "new_empty_strided permute_copy tril_indices triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d upsample_trilinear3d view_copy rrelu_with_noise_backward "
    "_fused_rms_norm batch_norm_backward"
)
_RAMPS = ("aten::linspace", "aten::logspace")  # in an integer type, their decompositions round as their kernels do not


def _floats_only(rule: Callable[..., Any]) -> Callable[..., Any]:
    def limited(*positional: Any, dtype: torch.dtype | None = None, **named: Any) -> Any:
        return rule(*positional, dtype=dtype, **named) if dtype is None or dtype.is_floating_point else NotImplemented

    return limited


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """An op that has a converter stays whole."""
    further = get_decompositions([getattr(torch.ops.aten, name) for name in _FURTHER.split()])
    table = {**core_aten_decompositions(), **further, **RULES}
    table |= {op: _floats_only(rule) for op, rule in table.items() if op.name().startswith(_RAMPS)}
    return {op: rule for op, rule in table.items() if converter_for(op) is None}
