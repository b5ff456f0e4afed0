"""What `torch.compile(model, backend="axfuse")` calls."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node

import axfuse as af
from axfuse._positional import make_axes, usual_names
from axfuse._torch.conversion import example
from axfuse._torch.decompositions import decompositions
from axfuse._torch.flex import spell_out_flex_attention
from axfuse._torch.options import Options, Strict, checked_options
from axfuse._torch.partition import partition
from axfuse._torch.program import Program
from axfuse._torch.tensors import DTYPES, memory_order
from axfuse._torch.weights import Weight, stamp
from axfuse.graph.collector import collector_paused


def backend(
    module: GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """Compile one of Dynamo's graphs. `options` takes the executor's, and also "fallback" and "pack_weights"."""
    if mode is not None:
        raise af.Error(f"the mode {mode!r} belongs to Inductor. Give axfuse options= instead.")
    given = dict(options or {})
    pack_weights = given.pop("pack_weights", True)
    if not isinstance(pack_weights, bool):
        raise af.Error(f"pack_weights is True or False, but got {pack_weights!r}.")
    spell_out_flex_attention(module)
    # The backward pass is planned now, while the driver builds the forward one.
    with collector_paused(), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        return aot_autograd(**compilers(checked_options(given), pack_weights))(module, examples)


def compilers(options: Options, pack_weights: bool = False) -> dict[str, Any]:
    """The arguments for PyTorch's tracer, which makes graphs of ATen ops with no mutation, forward and backward."""

    def forward(graph: GraphModule, _: object) -> Callable[[list[Any]], Any]:
        return _boxed(Program(graph, options).building())

    def backward(graph: GraphModule, _: object) -> Callable[[list[Any]], Any]:
        """It may never run, so what it lacks is reported only if it does."""
        try:
            return _boxed(Program(graph, Strict(options.fallback, options.executor)).building())
        except af.Error:
            later = functools.cache(lambda: Program(graph, options))
            return _boxed(lambda arguments: later()(arguments))

    def for_inference(graph: GraphModule, _: object) -> Callable[[list[Any]], Any]:
        weights = _weights_of(graph) if pack_weights else {}
        return _boxed(_Inference(graph, options, weights) if weights else Program(graph, options))

    return {
        "fw_compiler": forward,
        "bw_compiler": backward,
        "inference_compiler": for_inference,
        "decompositions": decompositions(),
        "partition_fn": partition,
    }


class _Inference:
    """A graph whose weights are packed once, and again after each write to one.

    Dynamo runs one graph for all modules that look alike, so a call may bring other weights. That call, or one
    with a weight that cannot be watched, goes to a second program, which takes them as it takes any input.
    """

    def __init__(self, graph: GraphModule, options: Options, candidates: Mapping[int, Node]) -> None:
        self._graph, self._options, self._candidates = graph, options, candidates
        self._weights: dict[int, Weight] = {}
        self._packing: Program | None = None
        self._lock = threading.RLock()

    @functools.cached_property
    def _plain(self) -> Program:
        return Program(self._graph, self._options)

    def __call__(self, arguments: list[Any]) -> Any:
        with self._lock, torch.no_grad():
            if self._packing is None:
                self._weights = {
                    place: _weight(arguments[place], node)
                    for place, node in self._candidates.items()
                    if stamp(arguments[place]) is not None
                }
                by_node = {self._candidates[place]: weight for place, weight in self._weights.items()}
                self._packing = Program(self._graph, self._options, by_node)
            current = all(weight.follow(arguments[place]) for place, weight in self._weights.items())
            return (self._packing if current else self._plain)(arguments)


def _weight(tensor: torch.Tensor, node: Node) -> Weight:
    order, names = memory_order(example(node)), make_axes(usual_names(tensor.dim()), tensor.shape).names
    return Weight(tensor, order, [names[dim] for dim in order], node.name)


def _weights_of(graph: GraphModule) -> dict[int, Node]:
    """The parameters and buffers on the CPU that the graph reads and does not change, by their places."""
    facts = torch._guards.TracingContext.get().fw_metadata
    inputs = graph.graph.find_nodes(op="placeholder")
    changed = {place for place, info in enumerate(facts.input_info) if info.mutates_data or info.mutates_metadata}
    found = {}
    for place in sorted(set(facts.static_input_indices) - changed):
        like: Any = example(inputs[place]) if place < len(inputs) else None
        plain = isinstance(like, torch.Tensor) and like.dtype in DTYPES and like.layout == torch.strided
        if plain and like.is_cpu and like.is_floating_point() and all(type(n) is int and n for n in like.shape):
            found[place] = inputs[place]
    return found


def _boxed(program: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """PyTorch passes the inputs as one list to a function that has this mark."""
    function: Any = functools.partial(program)
    function._boxed_call = True
    return function  # type: ignore[no-any-return]
