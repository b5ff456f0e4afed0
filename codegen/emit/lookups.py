"""A `Lookup` as statements. A position out of range gives zero, and is recorded as a fault."""

from __future__ import annotations

from typing import TYPE_CHECKING

from axfuse.codegen.emit.c_types import Term, literal, vector
from axfuse.graph.index import Var
from axfuse.graph.lengths import typical
from axfuse.passes.lowered.values import Lookup, walk

if TYPE_CHECKING:
    from axfuse.codegen.emit.block import Block


def looked_up(block: Block, value: Lookup) -> Term:
    chosen, writer, rows = value.operands[0], block.writer, value.row.size
    if not any(block.varies(block.place(form)) for each in walk([chosen]) for form in each.forms):
        return _at_one_position(block, value)
    comparable = chosen.dtype.itemsize == 8 or (writer.index_type == "int" and typical(rows) < 2**31)
    pays = chosen.operands and not writer.target.has.predication  # positions that are only read gain nothing
    if pays and rows != 0 and comparable and block.value(chosen).width > 1:
        return _at_a_vector_of_positions(block, value)
    return block.lane_by_lane(value)


def _at_one_position(block: Block, value: Lookup) -> Term:
    chosen, entry = value.operands
    position, rows = block.value(chosen).text, value.row.size
    found, missed = block.branch(), block.branch()
    found.at[value.row] = Var(found.let(block.writer.index_type, position, "row"), rows)
    missed.lines.append(block.fault(value.node, position))
    nothing = Term(literal(0, value.dtype))
    term = found.value(entry) if rows else nothing
    return block.either(value.dtype, f"(ulong){position} < {block.writer.size(rows)}", (found, term), (missed, nothing))


def _at_a_vector_of_positions(block: Block, value: Lookup) -> Term:
    """A CPU computes and checks them together, so that the reads need no branch."""
    (chosen, entry), width = value.operands, block.width
    signed, length = "long" if chosen.dtype.itemsize == 8 else "int", block.writer.size(value.row.size)
    positions = block.let(f"u{signed}{width}", f"as_u{signed}{width}({block.value(chosen).text})")
    outside = block.let(f"{signed}{width}", f"{positions} >= (u{signed})({length})")
    for halved in (n for n in (8, 4, 2, 1) if n < width):  # PoCL's `any` is slow
        outside = block.let(vector(signed, halved), f"{outside}.lo | {outside}.hi")
    found, missed = block.branch(), block.branch()
    found.at[value.row] = Var(f"({block.writer.index_type})(({signed} *)&{positions})[lane]", value.row.size)
    term = found.lane_by_lane(entry)
    return block.either(value.dtype, f"!{outside}", (found, term), (missed, missed.lane_by_lane(value)))
