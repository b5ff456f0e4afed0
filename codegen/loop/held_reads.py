"""A small reduction on a GPU spends its time waiting for memory. So it makes all its reads before its sweeps."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.c_types import Term, register_type
from axfuse.graph.index import Var
from axfuse.passes.lowered.values import Read, Value, plain_reads

_MOST_REGISTERS = 80


class HeldRead(NamedTuple):
    """The array `name` has a value for each of a work-item's turns."""

    name: str
    width: int
    reads: list[Read]  # all of the same elements

    @property
    def terms(self) -> dict[Value, Term]:
        return dict.fromkeys(self.reads, Term(f"{self.name}[turn]", self.width))


def held_reads(values: Iterable[Value], inner: Collection[Var], turns: int, block: Block) -> list[HeldRead]:
    """Those that fit in registers. `block` is at a position in the sweeps."""
    alike: dict[object, list[Read]] = {}
    for read in plain_reads(values):
        if register_type(read.dtype) == "float" and not read.index[0].variables.isdisjoint(inner):
            alike.setdefault((read.tensor, read.index), []).append(read)
    held, left = [], _MOST_REGISTERS
    for reads in alike.values():
        width = block.width if block.varies(block.place(reads[0].index[0])) else 1
        if width * turns <= left:
            held.append(HeldRead(block.writer.fresh("held"), width, reads))
            left -= width * turns
    return held
