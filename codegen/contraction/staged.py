"""The hooks of contraction/staged.cl.j2: an epilogue for sums that lie as `wgmma` leaves them.

A work-item has pairs of columns, which would go to memory in small pieces. So each warp passes 8 rows of 64 columns at
a time through local memory, and takes them back as vectors that together fill whole cache lines.
"""

from __future__ import annotations

from axfuse.codegen.contraction.epilogue import EarlyRead, Epilogue


class StagedEpilogue(Epilogue):
    def read_early(self, row_blocks: int, registers: int) -> None:
        """Choose the reads that fit in so many registers, for a work-item with `row_blocks` of 64 rows."""
        chunks, values = self.columns.spans[-1] // 64, [store.value for store in self.stores if not store.guards]
        for read, words, each_row in self._vector_reads(values, self.width):
            needed = words * chunks * (row_blocks * 32 // self.width if each_row else 1)
            if needed <= registers:
                self.early.append(EarlyRead(f"early{len(self.early)}", read, words, each_row))
                registers -= needed
            elif each_row:
                self.ahead.append(EarlyRead(f"ahead{len(self.ahead)}", read, words, each_row))
