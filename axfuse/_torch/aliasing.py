"""Which values of PyTorch's graph share memory. A view costs PyTorch nothing, so only its base is ever stored."""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

_UNMARKED_VIEWS = (torch.ops.aten._unsafe_view.default,)


def is_view(node: Node) -> bool:
    """Whether the node only shows the memory of its first argument in another way."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and (node.target.is_view or node.target in _UNMARKED_VIEWS)


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node
