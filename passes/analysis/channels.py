"""Matching an elementwise op between a contraction's result and a per-channel value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from axfuse.graph.index import Index
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.leaves import Fill
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, with_inputs
from axfuse.passes.analysis.access import Access, access, own_loops
from axfuse.passes.analysis.inverse import invert


class PerChannel(NamedTuple):
    side: int  # which operand of the map is the contraction
    operand: Tensor  # the contraction, or a view that rearranges or crops it
    contraction: Tensor
    value: Access  # the other operand, over the contraction's own loops

    def replaced_by(self, contraction: Tensor) -> Tensor:
        return contraction if self.operand is self.contraction else with_inputs(self.operand, [contraction])


def per_channel_operands(
    node: Tensor, original: Tensor, readers: Mapping[Tensor, Sequence[Tensor]], roots: set[Tensor]
) -> Iterator[PerChannel]:
    """The ways in which the binary map `node` is the only reader of a contraction, and meets a per-channel value.

    `readers` and `roots` describe the graph that `original` is in.
    """
    for side, (operand, other) in enumerate([node.inputs, node.inputs[::-1]]):
        contraction = operand.inputs[0] if isinstance(operand.op, View) else operand
        op = contraction.op
        if not isinstance(op, Contract) or op.filter_gradient or isinstance(other.op, Fill) or operand is other:
            continue
        before = original.inputs[side]
        chain = [before, before.inputs[0]] if isinstance(before.op, View) else [before]
        if any(link in roots or len(readers[link]) > 1 for link in chain):
            continue
        channels = {own_loops(contraction)[channel] for channel in op.channels}
        at = _place_in(operand, contraction, channels)
        if at is not None and (value := access(other, at)).variables <= channels:
            yield PerChannel(side, operand, contraction, value)


def _place_in(operand: Tensor, contraction: Tensor, channels: set[Index]) -> tuple[Index, ...] | None:
    """Where `operand` shows each element of the contraction, if it neither pads, repeats nor drops a channel.

    It may crop, as it does when a stride does not divide the length of a transposed convolution.
    """
    if not isinstance(operand.op, View):
        return own_loops(operand)
    inverse = invert(own_loops(operand), operand.op.index, own_loops(contraction))
    drops_channels = any(guard.position.variables & channels for guard in inverse.guards)
    if operand.op.conditions(contraction.axes) or inverse.free or drops_channels:
        return None
    return inverse.of(own_loops(operand))
