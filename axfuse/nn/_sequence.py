"""Layers that mix the positions of a sequence: attention and recurrence."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import axfuse as af
from axfuse.graph.axes import Axes
from axfuse.graph.ops.cells import gru_cell, lstm_cell
from axfuse.graph.ops.windows import positive
from axfuse.graph.tensor import Tensor
from axfuse.nn._initializers import Initializer, Seed, fan_in_uniform, generator
from axfuse.nn._layers import Linear, check_input
from axfuse.nn._module import Module
from axfuse.nn._state import Arrays, renamed

State = tuple[Tensor, ...]


class MultiHeadAttention(Module):
    """Each position on the axis `time` attends to those of `context`, which is the input itself by default.

    A mask calls the context's positions `time + "k"`, as in "Tk". `causal` hides the positions after one's own.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        causal: bool = False,
        bias: bool = True,
        channels: str = "C",
        time: str = "T",
        init: Initializer = fan_in_uniform,
        rng: Seed = None,
    ) -> None:
        if positive(width, "width") % positive(heads, "heads"):
            raise af.AxisError(f"{heads} heads must divide the width, {width}.")
        self._time, self._causal, self._features = time, causal, Axes({channels: width})
        whole, parts, rng = {channels: width}, {"head": heads, "depth": width // heads}, generator(rng)
        self.query, self.key, self.value = (Linear(whole, parts, bias, init, rng) for _ in range(3))
        self.output = Linear(parts, whole, bias, init, rng)

    def forward(self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        time, keys = self._time, self._time + "k"
        context = x if context is None else context
        for sequence in (x, context):
            check_input(self, sequence, self._features)
            sequence.axes.position(time, "attend along")
        context = context.rename({time: keys})
        if self._causal:
            pairs = Axes([x.axes[time], context.axes[keys]])
            visible = af.iota(pairs, keys) <= af.iota(pairs, time)
            mask = visible if mask is None else _hide(mask, visible)
        mixed = af.attention(self.query(x), self.key(context), self.value(context), "depth", keys, mask)
        return self.output(mixed).order(x.axes.names)

    def _from_pytorch(self, arrays: Arrays) -> Arrays:
        arrays = renamed(arrays, {"out_proj.weight": "output.weight", "out_proj.bias": "output.bias"})
        for kind in ("weight", "bias"):
            if (joined := arrays.pop(f"in_proj_{kind}", None)) is not None:
                parts = np.array_split(np.atleast_1d(joined), 3)
                arrays |= {f"{name}.{kind}": part for name, part in zip(("query", "key", "value"), parts)}
        return arrays


def _hide(mask: Tensor, visible: Tensor) -> Tensor:
    return af.where(visible, af.broadcast(mask, visible.axes), False if mask.dtype == bool else -float("inf"))


class _Recurrent(Module):
    """A scan along `time`. The inputs' share of every gate is one product."""

    _gates: int
    _carried: int
    _advance: Callable[[Tensor, Tensor, State], State]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        bias: bool = True,
        channels: str = "C",
        time: str = "T",
        init: Initializer = fan_in_uniform,
        rng: Seed = None,
    ) -> None:
        self._time, self._features = time, Axes({channels: in_channels})
        gates, rng = {"gate": self._gates, channels: out_channels}, generator(rng)
        self.input = Linear({channels: in_channels}, gates, bias, init, rng)
        self.hidden = Linear({channels: out_channels}, gates, bias, init, rng)

    def forward(self, x: Tensor, state: State | None = None, lengths: Tensor | None = None) -> tuple[Tensor, State]:
        """The output at every position, and the last state. `state` starts as zeros.

        `lengths` says how long each sequence is. After its end the output is zero, and the state stays.
        """
        check_input(self, x, self._features)
        time = x.axes[x.axes.position(self._time, "recur along")]
        driven = self.input(x)
        if state is None:
            state = (af.full(driven.axes.without([self._time, "gate"]), 0, driven.dtype),) * self._carried
        elif not isinstance(state, tuple | list) or len(state) != self._carried:
            raise af.Error(f"the state of {type(self).__name__} is a tuple of {self._carried}, but got {state!r}.")

        def step(before: State, given: tuple[Tensor, Tensor]) -> tuple[State, Tensor]:
            after = self._advance(given[0], self.hidden(before[0]), before)
            if lengths is None:
                return after, after[0]
            going = given[1] < lengths
            return tuple(af.where(going, new, old) for new, old in zip(after, before)), af.where(going, after[0], 0)

        # A given state may lack some axes, or have another type, than those that a step makes.
        made = self._advance(af.full(driven.axes.without(self._time), 0, driven.dtype), self.hidden(state[0]), state)
        first = tuple(af.broadcast(old.astype(new.dtype), new.axes) for old, new in zip(state, made))
        last, outputs = af.scan(step, first, (driven, af.iota([time], time.name)), time.name)
        return outputs.order(x.axes.names), last

    def _from_pytorch(self, arrays: Arrays) -> Arrays:
        names = {
            f"{kind}_{theirs}{layer}": f"{ours}.{kind}"
            for kind in ("weight", "bias")
            for theirs, ours in (("ih", "input"), ("hh", "hidden"))
            for layer in ("_l0", "")  # a cell's names have no layer
        }
        return renamed(arrays, names)


class LSTM(_Recurrent):
    """Long short-term memory, with PyTorch's formulas and order of gates. The state is `(hidden, cell)`."""

    _gates, _carried, _advance = 4, 2, staticmethod(lstm_cell)


class GRU(_Recurrent):
    """Gated recurrent units, with PyTorch's formulas and order of gates. The state is `(hidden,)`."""

    _gates, _carried, _advance = 3, 1, staticmethod(gru_cell)
