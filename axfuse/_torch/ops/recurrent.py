"""Converters for whole recurrent layers, as scans. PyTorch would write them out step by step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import axfuse as af
from axfuse._positional import named
from axfuse._torch.registry import Call, converts
from axfuse.graph.ops.cells import gru_cell, lstm_cell
from axfuse.graph.tensor import Tensor


def _plain_cell(activation: Callable[[Tensor], Tensor], driven: Tensor, recalled: Tensor, _: object) -> list[Tensor]:
    return [activation((driven + recalled)[{"gate": 0}])]


# The step and the number of gates, by the op's name
CELLS: dict[str, tuple[Callable[..., Sequence[Tensor]], int]] = {
    "lstm": (lstm_cell, 4),
    "gru": (gru_cell, 3),
    "rnn_tanh": (partial(_plain_cell, af.tanh), 1),
    "rnn_relu": (partial(_plain_cell, af.relu), 1),
}


def layer(kind: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """The outputs and the last states. `x` has time first, and the states have one row for each direction."""
    x, directions = named(x, "TNC"), states[0].shape[0] or 1
    runs, each = [], len(weights) // directions
    for number in range(directions):
        first = [named(state, "DNH")[{"D": number}] for state in states]
        runs.append(_direction(kind, x, first, weights[number * each :][:each], reverse=bool(number)))
    outputs, *lasts = zip(*runs)
    return [af.concat(outputs, "H"), *(af.stack(last, "D") for last in lasts)]


def _direction(kind: str, x: Tensor, first: list[Tensor], weights: Sequence[Tensor], reverse: bool) -> list[Tensor]:
    """The weights are those for the input and for the state, then perhaps their biases, then perhaps a projection."""
    cell, gates = CELLS[kind]

    def share(source: Tensor, number: int) -> Tensor:
        weight, *bias = (
            af.split(named(w, "GC"[: len(w.axes)]), "G", {"gate": gates, "H": None})
            for w in weights[number : len(weights) // 2 * 2 : 2]
        )
        return sum(bias, af.dot(source, weight, "C"))

    def step(state: list[Tensor], driven: Tensor) -> tuple[list[Tensor], Tensor]:
        hidden, *others = cell(driven, share(state[0].rename(H="C"), 1), state)
        if len(weights) % 2:
            hidden = af.dot(hidden.rename(H="C"), named(weights[-1], "HC"), "C")
        return [hidden, *others], hidden

    last, outputs = af.scan(step, first, share(x, 0), "T", reverse)
    return [outputs, *last]


def _layers(
    kind: str,
    call: Call,
    x: Tensor,
    first: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    x = named(x, "NTC" if batch_first else "TNC").order(*"TNC")
    each, directions = len(weights) // layers, 1 + bidirectional
    states, lasts = [named(state, "DNH") for state in (first if isinstance(first, list) else [first])], []
    for number in range(layers):
        x = af.dropout(x, dropout, call.random()) if number and training and dropout else x
        own = [state[{"D": slice(number * directions, (number + 1) * directions)}] for state in states]
        x, *last = layer(kind, x, own, weights[number * each :][:each])
        lasts.append(last)
    finals = [af.concat(parts, "D") for parts in zip(*lasts)]
    if call.results[1].dim() == 4:  # PyTorch 2.11 traces an LSTM's last states with one more axis
        finals = [af.stack([each], "S").order(*"DSNH") for each in finals]
    return [x.order(*("NTH" if batch_first else "TNH")), *finals]


for _kind in CELLS:
    converts(f"{_kind}.input")(partial(_layers, _kind))
