"""A `Blend` as one expression with no branch, so that equal ones are written once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from axfuse.codegen.emit.c_types import component, register_type
from axfuse.graph.dtypes import BOOL, FLOAT32, HALVES
from axfuse.graph.index import Guard, Index, as_index, needed
from axfuse.graph.tensor import count
from axfuse.passes.lowered.values import Blend, Literal, Read, Value

if TYPE_CHECKING:
    from axfuse.codegen.emit.block import Block

_NEAR = 2048  # elements


def blended(block: Block, value: Blend, guards: Sequence[Guard]) -> tuple[str, int]:
    """The expression, and its width. `guards` are placed."""
    mixed = any(block.varies(guard.position) for guard in guards)
    width = block.width if mixed else max(block.value(operand).width for operand in value.operands)
    inside, outside = (block.widened(operand, width) for operand in value.operands)
    if mixed:
        tests = (f"-({block.condition(_in_lane(block, guards, lane))})" for lane in range(width))
        test = f"({'long' if value.dtype.itemsize == 8 else 'int'}{width})({', '.join(tests)})"
    else:
        test = block.condition(guards)
    return f"{test} ? {inside} : {outside}", width


def padded_read(block: Block, read: Read, fill: Value, guards: Sequence[Guard]) -> tuple[str, int]:
    """Lanes that stride, or that meet an edge, are picked from aligned pieces, which neighbouring reads share."""
    offset, dtype = block.place(read.index[0]), read.dtype

    def piece(start: Index, size: int, guards: Sequence[Guard]) -> str:
        padding = block.widened(fill, size)
        if any(guard.never for guard in guards):
            return padding
        text = block.from_memory(block.load(read.tensor, start, size), dtype, size)
        predicated = block.writer.target.cuda_capability and dtype in HALVES and size in (2, 4, 8)
        if guards and predicated and isinstance(fill, Literal) and start.is_multiple_of(size):
            word = int(np.full(2, fill.number, dtype).view(np.uint32)[0])
            load, address = block.writer.helper("load_if_x", size // 2), block.address(read.tensor, start)
            loaded = f"{load}({block.condition(guards)}, {address}, {word}u)"
            return block.from_words(loaded, dtype, size)
        if size >= 4 and _can_point_at_zeros(block, read, fill):
            return f"{block.writer.unaligned('load', dtype, size)}(0, {_element_or_zeros(block, read, start, guards)})"
        return f"{block.condition(guards)} ? {text} : {padding}" if guards else text

    if not any(block.varies(guard.position) for guard in guards):
        if not block.varies(offset):
            return piece(offset, 1, guards), 1
        if block.is_run(offset):
            return piece(block.at_lane(offset, 0), block.width, guards), block.width

    offsets = [block.at_lane(offset, lane) for lane in range(block.width)]
    edges = [guard for guard in guards if block.varies(guard.position)]
    size = _piece_size(block, read, offsets, edges)
    lanes = []
    for lane, element in enumerate(offsets):
        place = _place(element, size)
        at_edges = [Guard(g.position - _place(g.position, size), g.length) for g in _in_lane(block, edges, lane)]
        own = needed([*(guard for guard in guards if guard not in edges), *at_edges])
        lanes.append(component(block.let(register_type(dtype, size), piece(element - place, size, own)), size, place))
    sign = "-" * (dtype == BOOL and size == 1)
    return f"({register_type(dtype, block.width)})({', '.join(sign + lane for lane in lanes)})", block.width


def _element_or_zeros(block: Block, read: Read, offset: Index, guards: Sequence[Guard]) -> str:
    """Choosing a pointer takes no branch, which would keep a CPU's compiler from holding sums in registers.

    Neighbouring reads with the same guards share that choice.
    """
    step = (fixed_part(offset) + _NEAR) % (2 * _NEAR) - _NEAR
    pointer = f"{block.writer.buffer(read.tensor)} + ({block.wide_index(offset - step)})"
    if guards:
        zeros = block.writer.zeros(2 * _NEAR + 16, read.dtype)
        pointer = f"{block.condition(guards)} ? {pointer} : {zeros} + {_NEAR}"
    return f"{block.let('global float *', pointer, 'p')} + {step}"


def fixed_part(form: Index) -> int:
    return form.constant if isinstance(form.constant, int) else form.constant.constant


def _place(form: Index, size: int) -> int:
    return fixed_part(form) % size


def _can_point_at_zeros(block: Block, read: Read, fill: Value) -> bool:
    is_zero = isinstance(fill, Literal) and str(fill.number) == "0.0"  # and not -0.0
    return is_zero and read.dtype == FLOAT32 and not block.writer.target.has.predication


def _in_lane(block: Block, guards: Sequence[Guard], lane: int) -> list[Guard]:
    return [Guard(block.at_lane(guard.position, lane), guard.length) for guard in guards]


def _piece_size(block: Block, read: Read, offsets: Sequence[Index], edges: Sequence[Guard]) -> int:
    """The most elements that are aligned, lie inside the buffer together, and pass or fail each guard together."""
    apart = [offset - offsets[0] for offset in offsets]
    if any(x.terms or not isinstance(x.constant, int) or abs(x.constant) > 4 * block.width for x in apart):
        return 1
    guards = [guard for lane in range(block.width) for guard in _in_lane(block, edges, lane)]
    forms = [offsets[0], *(guard.position for guard in guards)]
    lengths = [count(read.tensor), *(guard.length for guard in edges)]
    whole = [*map(as_index, lengths), *(form - fixed_part(form) for form in forms)]
    return next(n for n in (16, 8, 4, 2, 1) if n <= block.width and all(form.is_multiple_of(n) for form in whole))
