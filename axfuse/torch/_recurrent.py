"""nn.LSTM, nn.GRU and nn.RNN on the device. A layer is one program for all lengths, and so is its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import axfuse as af
from axfuse._torch import residence
from axfuse._torch.ops.recurrent import CELLS, layer
from axfuse._torch.options import Options
from axfuse._torch.results import Results
from axfuse._torch.tensors import DEVICE_TYPE, DTYPES
from axfuse.torch import _eager

_MOST_PROGRAMS = 256
Shapes = tuple[tuple[int | None, ...], ...]


@functools.lru_cache(_MOST_PROGRAMS)
def _program(
    kind: str, states: int, shapes: Shapes, dtype: torch.dtype, wanted: tuple[bool, ...] | None, options: Options
) -> Results:
    """Of the input, the states and the weights. With `wanted`, it takes the results' gradients too, and gives those."""
    inputs = [af.placeholder(dict(zip("ABC", shape)), DTYPES[dtype]) for shape in shapes]
    roots = layer(kind, inputs[0], inputs[1 : 1 + states], inputs[1 + states :])
    if wanted is not None:
        upstreams = [af.placeholder(y.axes, y.dtype) for y in roots]
        total = sum((af.sum(y * up, y.axes.names) for y, up in zip(roots, upstreams)), af.full({}, 0, DTYPES[dtype]))
        roots, inputs = af.grad(total, [x for x, own in zip(inputs, wanted) if own]), inputs + upstreams
    return Results(options.make_executor(roots, inputs, resident=True), [(dtype, None)] * len(roots))


def _run(
    kind: str, states: int, tensors: Sequence[torch.Tensor], upstreams: Sequence[torch.Tensor] = (), wanted: Any = None
) -> list[torch.Tensor]:
    x, first, weights, given = tensors[0], tensors[1 : 1 + states], tensors[1 + states :], [*tensors, *upstreams]
    shapes = (None, None, x.shape[2]), *((len(h), None, h.shape[2]) for h in first), *(tuple(w.shape) for w in weights)
    program = _program(kind, states, shapes, x.dtype, wanted, _eager.options())
    return program(tuple(tuple(each.shape) for each in given), residence.leases_of(given))


class _Layer(torch.autograd.Function):
    """The backward pass runs the layer again, so nothing is saved but its inputs."""

    @staticmethod
    def forward(context: Any, kind: str, states: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.kind, context.states = kind, states
        context.save_for_backward(*tensors)
        return tuple(_run(kind, states, tensors))

    @staticmethod
    def backward(context: Any, *upstreams: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors, wanted = context.saved_tensors, context.needs_input_grad[2:]
        if torch.is_grad_enabled():  # a second derivative has to see the steps
            apart = [x.view_as(x) for x in tensors]
            targets = [x for x, own in zip(apart, wanted) if own]
            results = _step_by_step(context.kind, context.states, *apart)
            found = iter(torch.autograd.grad(results, targets, upstreams, create_graph=True))
        else:
            found = iter(_run(context.kind, context.states, tensors, upstreams, wanted))
        return None, None, *(next(found) if own else None for own in wanted)


def _step_by_step(kind: str, states: int, x: torch.Tensor, *others: torch.Tensor) -> Any:
    first, weights, directions = others[:states], others[states:], len(others[0])
    given = x, first if states > 1 else first[0], weights, len(weights) // directions > 3
    return _in_pytorch(kind, *given, 1, 0.0, False, directions > 1, False)


def _layers(kind: str, x: torch.Tensor, first: Any, weights: Sequence[torch.Tensor], *settings: Any) -> Any:
    _, layers, dropout, training, bidirectional, batch_first = settings
    states = list(first) if isinstance(first, list | tuple) else [first]
    if not _is_plain([x, *states, *weights]):
        return _in_pytorch(kind, x, first, weights, *settings)
    x, each, directions, lasts = x.transpose(0, 1) if batch_first else x, len(weights) // layers, 1 + bidirectional, []
    for number in range(layers):
        x = torch.dropout(x, dropout, training) if number else x
        own = [state[number * directions :][:directions] if layers > 1 else state for state in states]
        x, *last = _Layer.apply(kind, len(states), x, *own, *weights[number * each :][:each])
        lasts.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*lasts))


def _is_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """Not while PyTorch traces or transforms the layer, or has to choose a type for each of its ops."""
    watched = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    if watched or torch.autograd.forward_ad._current_level >= 0 or torch.is_autocast_enabled(DEVICE_TYPE):
        return False
    real = all(type(x) in (torch.Tensor, torch.nn.Parameter) and residence.is_resident(x) for x in tensors)
    return real and all(x.numel() and x.dtype == tensors[0].dtype for x in tensors)


def _in_pytorch(kind: str, *arguments: Any) -> Any:
    """Its own kernel. `decompose` prefers a rule in Python, which in 2.11 gives an LSTM's states one axis too many."""
    return _op(kind)._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments)


def _op(kind: str) -> Any:
    return getattr(torch.ops.aten, kind).input


def kernels() -> dict[Any, Callable[..., Any]]:
    return {_op(kind): functools.partial(_layers, kind) for kind in CELLS}
