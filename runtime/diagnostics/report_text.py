"""Figures, names and tables as people read them, and the files that reports go to."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from axfuse.graph.errors import Error


def printable(text: str) -> str:
    """`text` with line breaks and other control characters spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tallied(labels: Iterable[str]) -> str:
    """As in "sum, multiply x3"."""
    return ", ".join(label + f" x{times}" * (times > 1) for label, times in Counter(labels).items())


def byte_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def time_text(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Lines with the cells in columns. The columns numbered in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    aligns = [str.rjust if number in right else str.ljust for number in range(len(widths))]
    return ["  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths)).rstrip() for row in rows]


def write_text(path: str | os.PathLike[str], text: str) -> None:
    try:
        Path(path).write_text(text, "utf-8")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}.") from None
