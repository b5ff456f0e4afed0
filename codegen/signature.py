"""A description of groups that is equal only when their kernels are, so that equal layers are written once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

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

    def of_tensor(part: Tensor) -> str:
        if part not in tensors:
            tensors[part] = f"t{len(tensors)}{sizes(part)}{_name(part.dtype)}{has_offset(part)}"
        return tensors[part]

    def of_sequence(part: Sequence[Any]) -> str:
        return f"({','.join([ways[_way(each.__class__)](each) for each in part])})"

    def by_fields(part: object) -> str:
        kind: type = type(part)
        return kind.__name__ + of_sequence([getattr(part, name) for name in _field_names(kind)])

    ways: dict[object, Callable[[Any], str]] = {
        Index: attrgetter("key"),
        Value: values.__getitem__,
        Tensor: of_tensor,
        ScalarOp: _name,
        np.dtype: _name,
        tuple: of_sequence,
        list: of_sequence,
        dataclass: by_fields,
        object: repr,
    }
    lines = []
    for group in groups:
        for value in walk(group.values):
            lines.append(by_fields(value))
            values[value] = f"v{len(lines)}"
        labels = [node.op.label for node in operations(group.nodes)]
        lines.append(of_sequence([group.outer, group.inner, group.stores, group.operands, group.bias_gradient, labels]))
        lines.append(of_sequence([group.stencil, group.run, [(x.op, x) for x in group.results]]))
        lines.append(of_sequence([group.late, *group.overwrites.items(), *group.reuses.items()]))
        if (anchor := group.anchor) is not None:
            op = replace(anchor.op, signature="") if isinstance(anchor.op, Contract) else anchor.op
            lines.append(of_sequence([op, anchor, *((sizes(x), x.dtype) for x in anchor.inputs)]))
    return "\n".join(lines), list(tensors)


@cache
def _field_names(kind: type) -> list[str]:
    return [each.name for each in fields(kind)]


@cache
def _way(kind: type) -> object:
    bases = (base for base in (Index, Value, Tensor, ScalarOp, np.dtype, tuple, list) if issubclass(kind, base))
    return next(bases, dataclass if is_dataclass(kind) else object)


_name = lru_cache(maxsize=1024)(repr)
