"""Maps and reductions: outer loops shared out among work-items, and sweeps over the inner loops within them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from axfuse.codegen.emit.block import Across, Block, Term, lane_of, scalar_expression
from axfuse.codegen.emit.c_types import literal, register_type
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.lookahead import next_blocks, next_rows, prefetch
from axfuse.codegen.emit.loops import declare, extent
from axfuse.codegen.loop.arrangement import arrange
from axfuse.codegen.loop.stencil import arrange_stencil, is_wide, running_results
from axfuse.graph.index import Index, IndexLike, Var, assign, ceil_div, counter, flatten
from axfuse.passes.analysis.inverse import variables
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.values import (
    Blend,
    Cases,
    Read,
    Store,
    Total,
    Value,
    is_conditional,
    walk,
)


@dataclass
class Sweep:
    """One pass over the inner loops."""

    totals: list[Total] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    prefetches: list[Read | Store] = field(default_factory=list)


class LoopKernel:
    """The schedule of one group, and the hooks that loop/map.cl.j2 and loop/reduce.cl.j2 call."""

    def __init__(self, group: Group, writer: Writer, first_group: int | None = None) -> None:
        """`first_group` is this kernel's first work-group, if it shares a launch."""
        self.writer, self.target = writer, writer.target
        self.first_group, self._wide = first_group, group.stencil and is_wide(group)
        arranged = (arrange_stencil if group.stencil else arrange)(group, self.target)
        outer, inner, self._unrolled, stores, self.lanes = arranged
        self._cases = [value for value in walk(store.value for store in stores) if isinstance(value, Cases)]
        self.sweeps, self.stores = _sweeps(stores, inner)
        self.width, self.lanes_inner = self.lanes.width, self.lanes.loop in inner
        self.positions: dict[Index, IndexLike] = {}  # of the loops that vectors run along
        self.last_start: int | None = None  # of an outer vector that overlaps the one before, in place of a tail
        self.tail = self.lanes.loop.size % self.width if self.lanes.loop and self.lanes_inner else 0
        self.outer, self.inner = self._outer_steps(outer), self._inner_steps(inner)
        self.totals: dict[Value, Term] = {}
        self._names = {total: writer.fresh("total") for sweep in self.sweeps for total in sweep.totals}
        self.items, self.steps = extent(self.outer), extent(self.inner)
        if self.target.has.work_groups:
            self._share_among_work_groups()
        else:
            self._share_among_cores()
            self._look_ahead(stores, inner)

    def body(self) -> str:
        return f"{self.declare_shared()}\n{self.statements()}"

    def statements(self) -> str:
        return render("loop/reduce" if self.sweeps else "loop/map", kernel=self, index=self.writer.index_type)

    # The schedule

    def _outer_steps(self, loops: list[Var]) -> list[Var]:
        lane_loop, across, width, lane = self.lanes.loop, self.lanes.across, self.width, lane_of(self.width)
        if lane_loop is None or self.lanes_inner:
            return loops
        steps = ceil_div(lane_loop.size, width)
        others = [loop for loop in loops if loop not in (lane_loop, across)]
        # A transposition goes in patches, so that it uses up each cache line that it touches.
        near = counter("near", math.gcd(steps, 8) if across else steps)
        far = counter("far", steps // int(near.high + 1))
        self.vector_step = far * int(near.high + 1) + near
        self.positions[lane_loop] = self.vector_step * width + lane
        if lane_loop.size % width:
            self.last_start = lane_loop.size - width
            self._aligned = math.gcd(lane_loop.size, width)  # what every start is a multiple of
            self.positions[lane_loop] = counter("start", self.last_start // self._aligned + 1) * self._aligned + lane
        if across is None:
            return [*others, *variables([near])]
        if not self.lanes.transposes:
            return [*others, *variables([far, across, near])]
        patch = counter("patch", across.size // width)
        self.positions[across] = patch * width + Var("across", width)
        if lane_loop.size < 16 and self.target.has.caches:  # the next loop continues its cache line
            return [*variables([patch if x == across else x for x in loops if x != lane_loop]), *variables([far, near])]
        return [*others, *variables([far, patch, near])]

    def _inner_steps(self, loops: list[Var]) -> list[Var]:
        if self.lanes.loop is None or not self.lanes_inner:
            return loops
        step = counter("step", self.lanes.loop.size // self.width)
        self.positions[self.lanes.loop] = step * self.width + lane_of(self.width)
        return [*(loop for loop in loops if loop != self.lanes.loop), *variables([step])]

    def _share_among_cores(self) -> None:
        """A work-item takes `chunk` rows, and a row is a run of one outer loop.

        Finding a row takes divisions, so loops too short to repay them lie inside the run.
        """
        self.group_size = self.team = 1
        wanted = min(
            max(self.items * self.steps * extent(self._unrolled) * self.width // 8192, 1), 16 * self.target.units
        )
        self.row_loops = list(self.outer)
        self.short_loops: list[Var] = []
        while not self.sweeps and len(self.row_loops) > 1 and extent([self.row_loops[-1], *self.short_loops]) <= 4:
            self.short_loops.insert(0, self.row_loops.pop())
        self.run_loop = self.row_loops.pop() if self.outer else None
        run_size = self.run_loop.size if self.run_loop else 1
        self.run = ceil_div(run_size, ceil_div(wanted, extent(self.row_loops)))
        self.runs = ceil_div(run_size, self.run)
        self.rows = extent(self.row_loops) * self.runs
        self.chunk = ceil_div(self.rows, wanted)
        self.work_items = ceil_div(self.rows, self.chunk)

    def _look_ahead(self, stores: list[Store], inner: list[Var]) -> None:
        along, later = self.lanes.loop, self.sweeps[1:]
        if along is None or not self.sweeps or self.run_loop is None:
            return
        if self.lanes_inner:
            for sweep, row in zip(itertools.cycle(later), next_rows(stores, inner, along, self.run_loop)):
                sweep.prefetches.append(row)
        elif along.size > self.width:
            done = self.vector_step * self.steps + flatten(inner, [loop.size for loop in inner])
            self.sweeps[0].prefetches += next_blocks(stores, inner, along, done * self.width)

    def _share_among_work_groups(self) -> None:
        """A team of work-items shares each outer position. They are neighbours if the inner loops are contiguous."""
        shared_bytes = sum(max(t.dtype.itemsize, 4) for sweep in self.sweeps for t in sweep.totals) * self.total_width
        size = _power_below(min(self.target.max_group, 128 if self._unrolled else 256))
        if self.first_group is None:
            size = min(size, _power_below(self.target.local_bytes // max(shared_bytes, 1)))
        filling = _power_below(max(2048 * self.target.units // self.items, 1))
        if self.lanes_inner:
            # A member takes few enough steps to keep them in registers from one sweep to the next.
            wanted = max(min(filling, self.steps // 2), 2 * self.steps // 5, min(self.steps, 32))
            self.team = min(size, _power_below(wanted))
        elif self.steps > 16:
            self.team = max(min(filling, size // min(_power_below(self.items), 8), _power_below(self.steps // 4)), 1)
        else:
            self.team = 1
        smallest = max(64, self.team * (1 if self.lanes_inner else 8)) if self.first_group is None else size
        while size > smallest and self.items * self.team < size * self.target.units:
            size //= 2
        self.group_size, self.teams = size, size // self.team
        self.local_bytes = shared_bytes * size if self.team > 1 else 0
        self.work_items = ceil_div(self.items, self.teams) * size

    @property
    def total_width(self) -> int:
        return 1 if self.lanes_inner else self.width

    @property
    def tail_loops(self) -> list[Var]:
        return [*(loop for loop in self.inner if loop.name != "step"), *variables([counter("extra", self.tail)])]

    @property
    def rounds(self) -> list[tuple[int, int]]:
        """How a team adds up: in each round, members `spacing` apart are taken `count` at a time."""
        rounds, left = [], self.team
        while left > 1:
            count = left if left <= 16 else 8
            left //= count
            rounds.append((left, count))
        return rounds

    # Hooks

    def decode(self, name: str, loops: Sequence[Var]) -> str:
        """Declare `loops` from the flat position `name`."""
        return declare(self.writer, name, {loop.name: loop.size for loop in loops})

    def declare_shared(self) -> str:
        totals = self._names if self.team > 1 else {}
        return "\n".join(
            f"local {self.type(total)} {name}_shared[{self.group_size}];" for total, name in totals.items()
        )

    def decode_row(self) -> str:
        return self.decode("row", [*self.row_loops, *variables([counter("stretch", self.runs)])])

    def vector_start(self) -> str:
        if self.last_start is None:
            return ""
        kind, start = self.writer.index_type, Block(self.writer).index(self.vector_step * (self.width // self._aligned))
        return f"const {kind} start = min(({kind})({start}), ({kind}){self.last_start // self._aligned});"

    def store(self) -> str:
        """Everything that is stored once for each outer position."""
        block = Block(self.writer, self.positions, self.total_width, self.totals)
        across = Var("across", self.width if self.lanes.transposes else 1)
        copies = []
        for step, *unrolled in itertools.product(*(range(loop.size) for loop in (across, *self._unrolled))):
            copies.append(block.moved(self.positions | assign(self._unrolled, unrolled), self.totals))
            copies[-1].across = Across(across, step) if self.lanes.transposes else None
        if self._wide:  # its terms do not fit the registers, unless all the results of a strip advance together
            for value, copy in itertools.product(running_results(self.stores), copies):
                copy.value(value)
        elif self.target.has.predication:  # it waits once for loads that go together
            for copy, value in itertools.product(copies, _padded_reads(self.stores)):
                copy.value(value)
        for copy in copies:
            for value in self._cases[-1:]:
                copy.value(value)  # outside any store's guard, so that the copies share their work
            for store in self.stores:
                copy.store(store)
        return str(block)

    def name(self, total: Total) -> str:
        return self._names[total]

    def type(self, total: Total, width: int | None = None) -> str:
        return register_type(total.dtype, width or self.total_width)

    def identity(self, total: Total) -> str:
        return literal(total.op.identity(total.dtype), total.dtype)

    def combine(self, total: Total, left: str, right: str, width: int | None = None) -> str:
        return scalar_expression(total.op.combine, [left, right], total.dtype, width or self.total_width)

    def accumulate(self, sweep: Sweep, in_tail: bool = False) -> str:
        """One inner position: a vector of them into `<total>_lanes` if vectors run that way, or one of the tail."""
        at: Mapping[Index, IndexLike] = self.positions
        if in_tail and self.lanes.loop:
            at = {self.lanes.loop: counter("extra", self.tail) + (self.lanes.loop.size - self.tail)}
        width = 1 if in_tail else self.width
        block = Block(self.writer, at, width, self.totals)
        for row in [] if in_tail else sweep.prefetches:
            prefetch(block, row)
        for total in sweep.totals:
            name = self.name(total) + "_lanes" * (self.lanes_inner and not in_tail)
            (term,) = total.operands
            if total.sums_products:
                left, right = (block.widened(factor, width) for factor in term.operands)
                block.lines.append(f"{name} = fma({left}, {right}, {name});")
            else:
                block.lines.append(f"{name} = {self.combine(total, name, block.widened(term, width), width)};")
        for store in sweep.stores:
            block.store(store)
        return str(block)

    def fold_lanes(self, total: Total) -> str:
        block, text, width = Block(self.writer), self.name(total) + "_lanes", self.width
        while width > 1:
            width //= 2
            text = block.let(self.type(total, width), self.combine(total, f"{text}.lo", f"{text}.hi", width))
        return f"{block}\n{self.type(total)} {self.name(total)} = {text};"

    def finish(self, sweep: Sweep) -> str:
        """From here on the sweep's totals are known."""
        block = Block(self.writer)
        for total in sweep.totals:
            name = self.name(total)
            if total.dtype.itemsize < 4:
                wrapped = block.to_memory(name, total.dtype, self.total_width)
                block.lines.append(f"{name} = {block.from_memory(wrapped, total.dtype, self.total_width)};")
            self.totals[total] = Term(name, self.total_width)
        return str(block)


def _padded_reads(stores: Sequence[Store]) -> list[Value]:
    """Those that lie outside every branch."""
    values = walk(
        (store.value for store in stores), lambda value: isinstance(value, Blend) or not is_conditional(value)
    )
    return [value for value in values if isinstance(value, Blend) and isinstance(value.operands[0], Read)]


def _power_below(number: int) -> int:
    return 1 << number.bit_length() >> 1


def _sweeps(stores: Sequence[Store], inner: Sequence[Var]) -> tuple[list[Sweep], list[Store]]:
    """Each total and inner store in the earliest sweep that has the totals it needs, and the outer stores."""
    sweeps: dict[int, Sweep] = {}
    after: dict[Value, int] = {}
    for value in walk(store.value for store in stores):
        after[value] = max((after[operand] for operand in value.operands), default=0)
        if isinstance(value, Total):
            sweeps.setdefault(after[value], Sweep()).totals.append(value)
            after[value] += 1
    outer = []
    for store in stores:
        if store.index[0].variables.intersection(inner):
            sweeps.setdefault(after[store.value], Sweep()).stores.append(store)
        else:
            outer.append(store)
    return [sweeps[turn] for turn in sorted(sweeps)], outer
