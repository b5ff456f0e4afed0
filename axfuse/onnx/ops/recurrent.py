"""Converters for recurrent layers. The inputs of all steps are projected in one product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import axfuse as af
from axfuse._positional import named
from axfuse.graph.ops.activations import softsign
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.gathering import reverse_sequences
from axfuse.onnx.ops.quantization import dequantized, quantized_dynamically
from axfuse.onnx.registry import Call, choose, converts

Activation = Callable[[Tensor], Tensor]


# Each has the defaults of its alpha and beta, as far as it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "elu": (af.elu, (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: af.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": (af.leaky_relu, (0.01,)),
    "relu": (af.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: af.tanh(x * beta) * alpha, (1.0, 1.0)),
    "sigmoid": (af.sigmoid, ()),
    "softplus": (af.softplus, ()),
    "softsign": (softsign, ()),
    "tanh": (af.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: af.where(x > alpha, x, 0), (1.0,)),
}


@dataclass
class _Cell:
    """One direction of a layer. Its steps take the projected input (N, G, H) and the states (N, H)."""

    recurrence: Tensor  # (G, H, J), with a G for each gate
    bias: Tensor  # (G, H), of the recurrence
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clip: float | None
    input_forget: bool
    linear_before_reset: bool
    rounded: Activation  # what becomes of the operand of a product

    def _recur(self, hidden: Tensor, gates: slice | int = slice(None)) -> Tensor:
        return af.dot(self.rounded(hidden).rename(H="J"), self.recurrence[{"G": gates}], "J") + self.bias[{"G": gates}]

    def _activate(self, number: int, x: Tensor) -> Tensor:
        return self.activations[number](x if self.clip is None else af.clip(x, -self.clip, self.clip))

    def rnn(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self._activate(0, x[{"G": 0}] + self._recur(hidden, 0))]

    def gru(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        recurred = self._recur(hidden, slice(None if self.linear_before_reset else 2))
        update, reset = (self._activate(0, x[{"G": gate}] + recurred[{"G": gate}]) for gate in (0, 1))
        memory = reset * recurred[{"G": 2}] if self.linear_before_reset else self._recur(reset * hidden, 2)
        return [(1 - update) * self._activate(1, x[{"G": 2}] + memory) + update * hidden]

    def lstm(self, x: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        sums = x + self._recur(hidden)

        def gate(number: int, seen: Tensor) -> Tensor:
            total = sums[{"G": number}]
            return self._activate(0, total if self.peepholes is None else total + seen * self.peepholes[{"G": number}])

        admit = gate(0, cell)
        cell = (1 - admit if self.input_forget else gate(2, cell)) * cell + admit * self._activate(1, sums[{"G": 3}])
        return [gate(1, cell) * self.activations[2](cell), cell]


# The step, the number of gates, the number of states and the default activations.
_LAYERS: dict[str, tuple[Callable[..., list[Tensor]], int, int, list[str]]] = {
    "RNN": (_Cell.rnn, 1, 1, ["Tanh"]),
    "GRU": (_Cell.gru, 3, 1, ["Sigmoid", "Tanh"]),
    "LSTM": (_Cell.lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"]),
}


@converts(*_LAYERS)
def _recurrent(
    call: Call,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    first_hidden: Tensor | None = None,
    first_cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str,
    hidden_size: int | None = None,
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    is_quantized = call.node.op not in _LAYERS
    step, gates, state_count, usual = _LAYERS["LSTM" if is_quantized else call.node.op]
    rounded = _rounded_to_bytes if is_quantized else widen
    reversals = choose({"forward": [False], "reverse": [True], "bidirectional": [False, True]}, direction, "direction")
    functions = named_activations(activations or usual * len(reversals), activation_alpha, activation_beta)
    data, state_names = widen(named(x, "NTC" if layout else "TNC")), "NDH" if layout else "DNH"
    lengths = None if lengths is None else named(lengths, "N")
    runs = []
    for number, reverse in enumerate(reversals):

        def part(weights: Tensor, names: str, count: int, number: int = number) -> Tensor:
            return af.split(widen(named(weights, names))[{"D": number}], "G", {"G": count, "H": None})

        recurrence = part(r, "DGJ", gates)
        biases = (
            af.full({"G": 2 * gates, "H": recurrence.axes["H"].extent}, 0) if b is None else part(b, "DG", 2 * gates)
        )
        cell = _Cell(
            recurrence,
            biases[{"G": slice(gates, None)}],
            None if peepholes is None else part(peepholes, "DG", 3),
            functions[number * len(usual) :],
            clip,
            bool(input_forget),
            bool(linear_before_reset),
            rounded,
        )
        zeros = af.full([data.axes["N"], recurrence.axes["H"]], 0, data.dtype)
        states = [
            zeros if first is None else widen(named(first, state_names))[{"D": number}]
            for first in (first_hidden, first_cell)[:state_count]
        ]
        projected = af.dot(rounded(_reversed(data, lengths) if reverse else data), part(w, "DGC", gates), "C")
        history, states = _recurred(step, cell, projected + biases[{"G": slice(gates)}], states, lengths)
        runs.append([_reversed(history, lengths) if reverse else history, *states])
    history, *states = (af.stack(each, "D").astype(x.dtype) for each in zip(*runs))
    return history.order(*("NTDH" if layout else "TDNH")), *(state.order(*state_names) for state in states)


@converts(
    "com.microsoft.DynamicQuantizeLSTM",
    also=("hidden_size", "activations", "activation_alpha", "activation_beta", "clip", "input_forget"),
)
def _quantized_lstm(
    call: Call, x: Tensor, *inputs: Any, direction: str = "forward", **options: Any
) -> tuple[Tensor, ...]:
    """Its weights come transposed, with a scale and a zero for each direction, or for each direction and column."""

    def weights(codes: Tensor, *parameters: Tensor) -> Tensor:
        scale, zero = (widen(named(each, "DG"[: len(each.axes)])) for each in parameters)
        return ((widen(named(codes, "DCG")) - zero) * scale).order("D", "G", "C")

    w, r = weights(inputs[0], *inputs[7:9]), weights(inputs[1], *inputs[9:])
    return _recurrent(call, x, w, r, *inputs[2:7], direction=direction, **options)


def _rounded_to_bytes(x: Tensor) -> Tensor:
    return dequantized(*quantized_dynamically(x))


def _recurred(
    step: Callable[..., list[Tensor]], cell: _Cell, inputs: Tensor, states: list[Tensor], lengths: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """The hidden state at every step, and the last states. A sequence that has ended gives zeros and keeps them."""

    def advance(before: list[Tensor], given: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
        after = step(cell, given[0], *before)
        if lengths is None:
            return after, after[0]
        going = lengths > given[1]
        return [af.where(going, *pair) for pair in zip(after, before)], af.where(going, after[0], 0)

    states, history = af.scan(advance, states, (inputs, af.iota([inputs.axes["T"]], "T")), "T")
    return history, states if lengths is None else [af.where(lengths > 0, state, 0) for state in states]


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return af.flip(x, "T") if lengths is None else reverse_sequences(x, lengths, "T")


def named_activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    supplies = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        function, defaults = choose(_ACTIVATIONS, name.lower(), "the activation")
        parameters: list[Any] = [next(supply, default) for supply, default in zip(supplies, defaults)]
        return lambda x: function(x, *parameters)

    return [bound(name) for name in names]
