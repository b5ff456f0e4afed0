"""The hooks of loop/scatter.cl.j2."""

from __future__ import annotations

from dataclasses import replace

from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare, flat_stores, spread, with_offsets
from axfuse.graph.index import counter
from axfuse.graph.lengths import Size, ceil_div, product, typical
from axfuse.graph.primitives.indexing import Scatter
from axfuse.graph.tensor import count, sizes
from axfuse.passes.analysis.access import own_loops
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.values import Apply, Read, Value
from axfuse.passes.rewrites.sparse_updates import ScatterInPlace


class ScatterLoops:
    """A scatter's values, over the counters `batch`, `row`, `pick` and `feature`. That one counts vectors."""

    def __init__(self, group: Group, writer: Writer, op: Scatter) -> None:
        assert group.anchor is not None
        self.writer, self.node, self.op = writer, group.anchor, op
        (self._store,) = flat_stores(group.stores)
        self._where, self._update = with_offsets(group.operands)
        self._old = Read(self.node.dtype, (), self.node, self._store.index)
        self.in_place = isinstance(op, ScatterInPlace) or group.overwrites_carry
        loops = own_loops(self.node)
        batch, features = variables(loops[: op.batch]), variables(loops[op.batch + 1 :])
        self.rows, self.picks = sizes(self.node)[op.batch], extent(group.inner) if count(self.node.inputs[1]) else 0
        widths = (4, 2) if writer.target.has.work_groups else (16, 8, 4, 2)
        self._width = next((width for width in widths if features and features[-1].size % width == 0), 1)
        self._batch, self._vectors = extent(batch), extent(features) // self._width
        self._at = spread(counter("batch", self._batch), batch) | spread(counter("pick", self.picks), group.inner)
        self._at |= spread(counter("feature", self._vectors) * self._width + lane_of(self._width), features)
        self._at |= dict.fromkeys(variables([loops[op.batch]]), counter("row", self.rows))
        writer.buffer(self.node, written=True)

    def _combined(self, old: Value, update: Value) -> Value:
        return Apply(self.node.dtype, (old, update), self.op.combine) if self.op.combine else update


class ScatterKernel(ScatterLoops):
    def __init__(self, group: Group, writer: Writer, op: Scatter, first_group: Size = 0) -> None:
        """`first_group` is this kernel's first work-group, if it shares a launch."""
        super().__init__(group, writer, op)
        self.first_group, target, vectors = first_group, writer.target, self._vectors
        self.run = 1 if target.has.work_groups else vectors

        # Every band scans all the picks, so there are only as many as it takes to fill the device.
        self.group_size = min(target.max_group, 64) if target.has.work_groups else 1
        self.stretches, self.scans_together = vectors // self.run, target.has.work_groups and typical(vectors) >= 4
        padded = ceil_div(vectors, self.group_size) * self.group_size if self.scans_together else self.stretches
        wanted = (1024 if target.has.work_groups else 4) * target.units
        bands = min(ceil_div(wanted, typical(self._batch * padded)), typical(self.rows))
        if self.in_place and target.has.work_groups:  # only the rows that are picked have work
            bands = min(bands, max(typical(self.picks), 1))
        if not target.has.work_groups and vectors * self._width == 1 and typical(self.rows) <= 4 * typical(self.picks):
            bands = 1  # telling whether a pick is in a band would cost more than applying it
        # Where a GPU's rows are narrow the bands take turns, so that neighbouring work-items write neighbours.
        take_turns = target.has.work_groups and not self.scans_together
        self.band = 0 if take_turns else ceil_div(self.rows, bands)
        if isinstance(self.rows, int) and not take_turns:
            bands = ceil_div(self.rows, typical(self.band))
        self.bands = 1 << (bands - 1).bit_length() if take_turns else bands
        self._counts = {"batch": self._batch, "band": self.bands, "stretch": padded}
        self.items = product(self._counts.values())
        self.work_items = ceil_div(self.items, self.group_size) * self.group_size

    def body(self) -> str:
        return f"{self.declare_shared()}\n{self.statements()}"

    def declare_shared(self) -> str:
        return f"local uint hits[{self.group_size}];" * self.scans_together

    def statements(self) -> str:
        return render("loop/scatter", kernel=self, index=self.writer.index_type)

    def decode_item(self) -> str:
        return declare(self.writer, "item", self._counts)

    def initialise(self) -> str:
        block = Block(self.writer, self._at, self._width)
        block.store(self._store)
        return str(block)

    def load_row(self, name: str) -> str:
        block = Block(self.writer, self._at)
        block.lines.append(f"const long {name} = {block.value(self._where).text};")
        return str(block)

    def update(self) -> str:
        block = Block(self.writer, self._at, self._width)
        block.store(replace(self._store, value=self._combined(self._old, self._update)))
        return str(block)

    def fault(self, position: str) -> str:
        return Block(self.writer).fault(self.node, position)
