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

_SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **more: Any) -> tuple[GraphModule, GraphModule]:
    """PyTorch picks what to save. Saved images keep their channels innermost, as convolutions make and read them."""
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **more)
    convolutions = forward.graph.find_nodes(op="call_function", target=aten.convolution.default)
    images = {_shape(node) for each in convolutions for node in (each, each.args[0])}
    output, received = forward.graph.output_node(), {x.name: x for x in backward.graph.find_nodes(op="placeholder")}
    results = list(output.args[0])
    for place, node in enumerate(results[num_fwd_outputs:], num_fwd_outputs):
        if node.name in received and (steps := _better_taken_again(node)):
            results[place] = _save_source(steps, received[node.name])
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


def _better_taken_again(node: Node) -> list[Node]:
    """The last steps to a saved value, if the backward pass should take them itself.

    PyTorch would take a view in each call, and a part, as queries are of a joint projection, would need a copy.
    A softmax in a wider type than its scores would take twice their memory.
    """
    steps, base = _views_to(node), base_of(node)
    if base.target in _SOFTMAXES and _widens(cast := base_of(base.args[0])):
        steps = [*_views_to(cast.args[0]), cast, *_views_to(base.args[0]), base, *steps]
    if not steps or not isinstance(example(node), torch.Tensor) or not is_dense(example(steps[0].args[0])):
        return []
    return steps if all(len(step.all_input_nodes) == 1 for step in steps) else []


def _widens(node: Node) -> bool:
    if node.target is not aten._to_copy.default:
        return False
    before, after = example(node.args[0]), example(node)
    return bool(before.itemsize < after.itemsize and before.device == after.device)


def _save_source(steps: list[Node], received: Node) -> Node:
    graph, source, users = received.graph, steps[0].args[0], list(received.users)
    taken = received
    with graph.inserting_before(graph.find_nodes(op="placeholder")[-1].next):
        for step in steps:
            taken = graph.node_copy(step, {step.args[0]: taken}.__getitem__)
    for user in users:
        user.replace_input_with(received, taken)
    received.meta["val"] = example(source)
    return source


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
