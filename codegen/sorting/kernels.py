"""The hooks of this folder's templates. A block is sorted or merged by a work-group together, or by one alone."""

from __future__ import annotations

from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.c_types import Term
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import flat_stores, spread, with_offsets
from axfuse.codegen.emit.products import store_product
from axfuse.graph.index import counter
from axfuse.graph.lengths import Size, ceil_div, doublings, least, product, typical
from axfuse.graph.primitives.sorting import BLOCK, MergeRuns
from axfuse.graph.tensor import count, sizes
from axfuse.passes.fusion.groups import Group
from axfuse.passes.powers import power_below
from axfuse.passes.rewrites.lengthen_runs import MOST_KEYS_EACH, sorts_together

_LONE_SHARE = 4096  # of a merge. Each work-item searches for its start, which a CPU's few cores should do seldom.


class SortingKernel:
    def __init__(self, group: Group, writer: Writer, op: MergeRuns) -> None:
        assert group.anchor is not None
        keys, target = group.anchor.inputs[0], writer.target
        self.writer, self.level, self.total, self.block = writer, op.level, count(keys), 2**op.block_levels
        self.rows, self.length = product(sizes(keys)[:-1]), sizes(keys)[-1]
        self._keys, (self._key,), self._stores = keys, with_offsets(group.operands), flat_stores(group.stores)
        self._position = spread(counter("at", self.total), group.outer)
        self.levels = least(doublings(self.length), op.block_levels)
        self.blocks_in_row, self._sorts = ceil_div(self.length, self.block), op.level == 0
        # A short row is padded to a power of two, and shares a block with others.
        padded = least(2 * self.length, self.blocks_in_row * self.block)
        blocks = ceil_div(self.rows * padded, self.block) if self._sorts else self.rows * self.blocks_in_row
        self._together = sorts_together(target)
        self.group_size, self.share = 1, _LONE_SHARE
        if self._together:
            has_idle_units = typical(blocks) <= target.units and self.block == BLOCK
            wanted = self.block // (MOST_KEYS_EACH // 2 if has_idle_units else MOST_KEYS_EACH)
            self.group_size = min(wanted, power_below(target.max_group))
            self.share = self.block // self.group_size
        lone_merge = not (self._together or self._sorts)
        self.work_items: Size = ceil_div(self.total, self.share) if lone_merge else blocks * self.group_size
        writer.reaches(4 * (self.total + self.block))
        writer.reaches(2 * blocks * self.block)

    def body(self) -> str:
        name = f"{'sort' if self._sorts else 'merge'}_{'together' if self._together else 'alone'}"
        return render(f"sorting/{name}", kernel=self, index=self.writer.index_type)

    @property
    def source(self) -> str:
        """The buffer of the runs that are merged."""
        return self.writer.buffer(self._keys)

    def compute_key(self, destination: str) -> str:
        """The one at the flat position `at`."""
        block = Block(self.writer, self._position)
        key = block.value(self._key).text
        return f"{block}\n{destination} = {key};"

    def store(self, key: str) -> str:
        """The epilogue for the key that belongs at the flat position `at`."""
        stores = store_product(self.writer, self._stores, self._position, Term("sorted"))
        return f"const ulong sorted = {key};\n{stores}"
