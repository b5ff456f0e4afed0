"""One step of a recurrent layer, with PyTorch's formulas and order of gates.

Each takes the input's and the hidden state's shares of the gates, along the axis "gate", and gives the next state.
"""

from __future__ import annotations

from collections.abc import Sequence

from axfuse.graph.primitives.elementwise import sigmoid, tanh
from axfuse.graph.tensor import Tensor


def lstm_cell(driven: Tensor, recalled: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    write, keep, candidate, read = _gates(driven + recalled, 4)
    cell = sigmoid(keep) * state[1] + sigmoid(write) * tanh(candidate)
    return sigmoid(read) * tanh(cell), cell


def gru_cell(driven: Tensor, recalled: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    reset, keep = _gates(sigmoid(driven + recalled), 2)
    candidate = tanh(driven[{"gate": 2}] + reset * recalled[{"gate": 2}])
    return (candidate + keep * (state[0] - candidate),)


def _gates(x: Tensor, count: int) -> list[Tensor]:
    return [x[{"gate": number}] for number in range(count)]
