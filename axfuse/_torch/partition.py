"""The cut between the forward and the backward pass, and the layout of what crosses it."""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node

from axfuse._torch.aliasing import base_of, is_view
from axfuse._torch.conversion import example
from axfuse._torch.symbols import expression, is_dense
from axfuse._torch.tensors import inverse, memory_order

aten = torch.ops.aten

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **more: Any) -> tuple[GraphModule, GraphModule]:
    """PyTorch picks what to save. Saved images keep their channels innermost, as convolutions make and read them."""
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **more)
    convolutions = forward.graph.find_nodes(op="call_function", target=aten.convolution.default)
    images = {_shape(node) for each in convolutions for node in (each, each.args[0])}
    output, received = forward.graph.output_node(), {x.name: x for x in backward.graph.find_nodes(op="placeholder")}
    results = list(output.args[0])
    for place, node in enumerate(results[num_fwd_outputs:], num_fwd_outputs):
        if node.name in received and _is_simple_view(node):
            results[place] = _save_whole(node, received[node.name])
    bases = [base_of(node) for node in results if isinstance(node, Node)]
    for place, node in enumerate(results[num_fwd_outputs:], num_fwd_outputs):
        only_saved = node.op == "call_function" and bases.count(node) == 1 and base_of(node) is node
        if only_saved and node.name in received and _shape(node) in images and len(_shape(node)) in _CHANNELS_LAST:
            results[place] = _save_channels_last(node, output, received[node.name])
    output.args = (tuple(results),)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _shape(node: Node) -> tuple[Any, ...]:
    like = example(node)
    return tuple(map(expression, like.shape)) if isinstance(like, torch.Tensor) else ()


def _views_to(node: Node) -> list[Node]:
    return [*_views_to(node.args[0]), node] if is_view(node) else []


def _is_simple_view(node: Node) -> bool:
    """PyTorch would take it in each call, and a part, as queries are of a joint projection, would need a copy."""
    base = base_of(node)
    if base is node or not isinstance(example(node), torch.Tensor):
        return False
    return is_dense(example(base)) and all(len(view.all_input_nodes) == 1 for view in _views_to(node))


def _save_whole(node: Node, received: Node) -> Node:
    """The backward pass takes the views again."""
    graph, base, users = received.graph, base_of(node), list(received.users)
    taken = received
    with graph.inserting_before(graph.find_nodes(op="placeholder")[-1].next):
        for view in _views_to(node):
            taken = graph.node_copy(view, {view.args[0]: taken}.__getitem__)
    for user in users:
        user.replace_input_with(received, taken)
    received.meta["val"] = example(base)
    return base


def _save_channels_last(node: Node, output: Node, received: Node) -> Node:
    """A copy on each side of the cut. Both vanish into the kernels, unless an op that falls back reads the image."""
    like = example(node)
    if not is_dense(like) or memory_order(like) != list(range(like.dim())):
        return node
    layout = _CHANNELS_LAST[like.dim()]
    with node.graph.inserting_before(output):
        saved = node.graph.call_function(aten.clone.default, (node,), {"memory_format": layout})
    with received.graph.inserting_after(received.graph.find_nodes(op="placeholder")[-1]):
        restored = received.graph.call_function(
            aten.clone.default, (received,), {"memory_format": torch.contiguous_format}
        )
    received.replace_all_uses_with(restored, lambda user: user is not restored)
    restored.meta["val"] = like
    order = [0, *range(2, like.dim()), 1]
    with like.fake_mode:
        stored = like.new_empty([like.shape[dim] for dim in order]).permute(inverse(order))
    saved.meta["val"] = received.meta["val"] = stored
    return saved
