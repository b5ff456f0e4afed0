"""The table of block formats, as GGUF files hold them, and how floats are rounded to one. A new format is a row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Piece(NamedTuple):
    """Some bits of each number. `place` gives the byte and the shift of number `i`, for an index or an array."""

    bits: int
    place: Callable[[Any], tuple[Any, Any]]


class Numbers(NamedTuple):
    """Small integers in a block, one for each `span` weights."""

    pieces: tuple[Piece, ...]  # the lowest bits first
    span: int = 1
    signed: bool = False

    @property
    def bits(self) -> int:
        return sum(piece.bits for piece in self.pieces)


class Format(NamedTuple):
    """A weight is `(code - zero) * scale * sub_scale + minimum`, or with sub-minima `... - minimum * sub_minimum`."""

    length: int  # weights in a block
    size: int  # its bytes
    codes: Numbers
    zero: int  # a signed code counts from its least value
    scale: int = 0  # the byte at which this float16 lies
    minimum: int | None = None
    sub_scales: Numbers | None = None
    sub_minima: Numbers | None = None


def _nibbles(start: int, run: int) -> Piece:
    """`run` bytes hold that many numbers in their lower halves, and the next as many in their upper halves."""
    return Piece(4, lambda i: (start + i // (2 * run) * run + i % run, i // run % 2 * 4))


def _bytes(start: int) -> Piece:
    return Piece(8, lambda i: (start + i, i * 0))


def _bit_string(start: int) -> Piece:
    return Piece(1, lambda i: (start + i // 8, i % 8))


def _six_bits(low: Callable[[Any], tuple[Any, Any]], high_start: int) -> Numbers:
    return Numbers((Piece(4, low), Piece(2, lambda i: (high_start + i % 4, 4 + i // 4 * 2))), span=32)


_K_SCALES = _six_bits(lambda i: (4 + i % 4 + i // 4 * 8, i * 0), 4)
_K_MINIMA = _six_bits(lambda i: (8 + i, i // 4 * 4), 8)
_FIFTH_BITS = Piece(1, lambda i: (16 + i % 32, i // 32))
_TOP_TWO_BITS = Piece(2, lambda i: (128 + i // 128 * 32 + i % 32, i // 32 % 4 * 2))

FORMATS = {
    "q4_0": Format(32, 18, Numbers((_nibbles(2, 16),)), 8),
    "q4_1": Format(32, 20, Numbers((_nibbles(4, 16),)), 0, minimum=2),
    "q5_0": Format(32, 22, Numbers((_nibbles(6, 16), _bit_string(2))), 16),
    "q5_1": Format(32, 24, Numbers((_nibbles(8, 16), _bit_string(4))), 0, minimum=2),
    "q8_0": Format(32, 34, Numbers((_bytes(2),), signed=True), 128),
    "q4_k": Format(256, 144, Numbers((_nibbles(16, 32),)), 0, 0, 2, _K_SCALES, _K_MINIMA),
    "q5_k": Format(256, 176, Numbers((_nibbles(48, 32), _FIFTH_BITS)), 0, 0, 2, _K_SCALES, _K_MINIMA),
    "q6_k": Format(
        256, 210, Numbers((_nibbles(0, 64), _TOP_TWO_BITS)), 32, 208, None, Numbers((_bytes(192),), 16, signed=True)
    ),
}


def encode(values: np.ndarray, format: Format) -> np.ndarray:
    """The bytes of each row of `values`, which is one block of float32."""
    blocks = np.zeros((len(values), format.size), np.uint8)
    runs = values.reshape(len(values), -1, format.sub_scales.span if format.sub_scales else format.length)
    step, least = _grid(runs, format)
    if format.sub_scales is None:
        _put_half(blocks, format.scale, step)
        if format.minimum is not None:
            _put_half(blocks, format.minimum, least)
    else:
        step = _put_factors(blocks, format.scale, format.sub_scales, step)
        if format.minimum is not None and format.sub_minima is not None:
            least = -_put_factors(blocks, format.minimum, format.sub_minima, -least)
    steps = (runs - least[..., None]) * _inverse(step)[..., None]
    if format.codes.signed:
        codes = np.copysign(np.floor(np.abs(steps) + 0.5), steps)
    else:
        codes = np.clip(np.floor(steps + np.float32(format.zero + 0.5)), 0, 2**format.codes.bits - 1)
    _put(blocks, format.codes, codes.reshape(values.shape))
    return blocks


def _grid(runs: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray]:
    """For each run, the distance between its levels, and the value of the code `zero`."""
    if format.minimum is not None:
        least = runs.min(-1) if format.sub_minima is None else np.minimum(runs.min(-1), 0)
        return (runs.max(-1) - least) / (2**format.codes.bits - 1), least
    # There is one more level below zero than above it, and the largest weight gets that.
    step = np.abs(runs).max(-1) / (format.zero - 1) if format.codes.signed else _largest(runs)[..., 0] / -format.zero
    return step, np.zeros_like(step)


def _largest(values: np.ndarray) -> np.ndarray:
    """Along the last axis, by magnitude, with its sign."""
    return np.take_along_axis(values, np.abs(values).argmax(-1)[..., None], -1)


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) >= np.finfo(np.float32).tiny)


def _put_factors(blocks: np.ndarray, start: int, numbers: Numbers, values: np.ndarray) -> np.ndarray:
    """Store `values` as small integers times one float16. Gives what they have become."""
    low, high = (
        (-(2 ** (numbers.bits - 1)), 2 ** (numbers.bits - 1) - 1) if numbers.signed else (0, 2**numbers.bits - 1)
    )
    common = _put_half(blocks, start, _largest(values) / (low or high))
    factors = np.clip(np.rint(values * _inverse(common)), low, high)
    _put(blocks, numbers, factors)
    return factors * common


def _put_half(blocks: np.ndarray, start: int, values: np.ndarray) -> np.ndarray:
    halves = values.astype("<f2")
    blocks[:, start : start + 2] = halves.view(np.uint8)
    return halves.astype(np.float32)


def _put(blocks: np.ndarray, numbers: Numbers, values: np.ndarray) -> None:
    rest: np.ndarray = values.astype(np.int16).astype(np.uint8)
    for piece in numbers.pieces:
        places, shifts = piece.place(np.arange(values.shape[1]))
        for shift in np.unique(shifts).tolist():  # the numbers with one shift lie in different bytes
            chosen = shifts == shift
            blocks[:, places[chosen]] |= (rest[:, chosen] & (2**piece.bits - 1)) << shift
        rest = rest >> piece.bits
