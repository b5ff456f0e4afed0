"""AMD's and Intel's instructions for a product of small matrices in float16, with sums in float32.

Each multiplies over 16 terms, and the work-items of one wave hold its operands between them, as words of two terms.
"""

from __future__ import annotations

from typing import NamedTuple


class MatrixInstruction(NamedTuple):
    """The strings are C. In them `lane` is a work-item's place in its wave, and `{i}` that of a word or a sum."""

    lanes: int
    side: int  # of the square of results. A lane's sums are all in the column `lane % side`.
    words: int  # of each operand, in a lane
    left: tuple[str, str]  # a word's row, and its place along the terms
    right: tuple[str, str]  # its column, and the same
    result_row: str
    call: str
    wave_side: int  # of the square that a wave covers with several instructions
    depth: int  # of a slice
    attribute: str = ""  # that the kernel needs

    @property
    def sums(self) -> int:
        return self.side**2 // self.lanes


MATRIX_INSTRUCTIONS = {
    # RDNA 3. Both halves of a wave hold all of each operand.
    "wmma": MatrixInstruction(
        lanes=32,
        side=16,
        words=8,
        left=("lane % 16", "{i}"),
        right=("lane % 16", "{i}"),
        result_row="2 * {i} + lane / 16",
        call="__builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_half16({a}), as_half16({b}), {c})",
        wave_side=32,
        depth=16,
    ),
    # CDNA
    "mfma": MatrixInstruction(
        lanes=64,
        side=16,
        words=2,
        left=("lane % 16", "lane / 16 * 2 + {i}"),
        right=("lane % 16", "lane / 16 * 2 + {i}"),
        result_row="lane / 16 * 4 + {i}",
        call="__builtin_amdgcn_mfma_f32_16x16x16f16(as_half4({a}), as_half4({b}), {c}, 0, 0, 0)",
        wave_side=32,
        depth=32,
    ),
    # Arc's A series. Later GPUs have no subgroups of 8.
    "dpas": MatrixInstruction(
        lanes=8,
        side=8,
        words=8,
        left=("{i}", "lane"),
        right=("lane", "{i}"),
        result_row="{i}",
        call="intel_sub_group_f16_f16_matrix_mad_k16(as_int8({a}), as_int8({b}), {c})",
        wave_side=16,
        depth=16,
        attribute="intel_reqd_sub_group_size(8)",
    ),
}
