"""The mark on what a quantised weight is decoded from."""

from __future__ import annotations

from dataclasses import dataclass

from axfuse.graph.tensor import Op, Tensor


@dataclass(frozen=True)
class Field(Op):
    """Codes or scales of a matrix whose last axis has the blocks. The compiler stores these, and nothing that is
    made from them, so the weight takes no more memory than its file.
    """

    bits: int = 0  # of each code, which is an int32 from 0 up; 0 keeps the input's own type
    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor:
        return upstream


def field(x: Tensor, bits: int = 0) -> Tensor:
    return Tensor(Field(bits), [x], x.axes, x.dtype)
