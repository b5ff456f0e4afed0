"""A description of groups that is equal only when their kernels are, so that equal layers are written once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache, lru_cache

import numpy as np

from axfuse.graph.index import Index
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.scalar import ScalarOp
from axfuse.graph.tensor import Tensor, sizes
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.values import Value, walk
from axfuse.passes.pipeline import operations


def signature(groups: Sequence[Group], has_offset: Callable[[Tensor], bool]) -> tuple[str, list[Tensor]]:
    """The description, and the tensors in the order in which it numbers them."""
    tensors: dict[Tensor, str] = {}
    values: dict[Value, str] = {}

    def described(part: object) -> str:
        if isinstance(part, Index):
            return part.key
        if isinstance(part, Value):
            return values[part]
        if isinstance(part, Tensor):
            if part not in tensors:
                tensors[part] = f"t{len(tensors)}{sizes(part)}{part.dtype.type}{has_offset(part)}"
            return tensors[part]
        if isinstance(part, ScalarOp):
            return _scalar_op(part)
        if isinstance(part, tuple | list):
            return f"({','.join(map(described, part))})"
        if isinstance(part, np.dtype):
            return repr(part.type)  # its own name is slow to find
        return by_fields(part) if is_dataclass(part) else repr(part)

    def by_fields(part: object) -> str:
        kind: type = type(part)
        return kind.__name__ + described([getattr(part, name) for name in _field_names(kind)])

    lines = []
    for group in groups:
        for value in walk(group.values):
            lines.append(by_fields(value))
            values[value] = f"v{len(lines)}"
        labels = [node.op.label for node in operations(group.nodes)]
        lines.append(described([group.outer, group.inner, group.stores, group.operands, group.bias_gradient, labels]))
        lines.append(described([group.stencil, [(x.op, x) for x in group.results]]))
        lines.append(described([group.late, *group.overwrites.items()]))
        if (anchor := group.anchor) is not None:
            op = replace(anchor.op, signature="") if isinstance(anchor.op, Contract) else anchor.op
            lines.append(described([op, anchor, *((sizes(x), x.dtype) for x in anchor.inputs)]))
    return "\n".join(lines), list(tensors)


@cache
def _field_names(kind: type) -> list[str]:
    return [each.name for each in fields(kind)]


_scalar_op = lru_cache(maxsize=1024)(repr)
