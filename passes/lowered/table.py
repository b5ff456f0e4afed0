"""A function of one byte, as a table."""

from __future__ import annotations

from dataclasses import dataclass

from axfuse.graph.tensor import Op

ENTRIES = 256
TABLE_COST = 12  # of finding entries in registers, as the cost of a scalar op is counted


@dataclass(frozen=True)
class FromTable(Op):
    """For each byte of the first input, the entry of the second that its bits number. The entries are bytes too."""

    @property
    def label(self) -> str:
        return "table"
