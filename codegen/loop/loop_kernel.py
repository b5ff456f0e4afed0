"""Maps and reductions: outer loops shared out among work-items, and sweeps over the inner loops within them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from axfuse.codegen.emit.block import Across, Block, lane_of
from axfuse.codegen.emit.c_types import Term, literal, register_type
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.lookahead import next_blocks, next_rows, next_strips, next_trips, prefetch
from axfuse.codegen.emit.loops import declare
from axfuse.codegen.loop.arrangement import Overlap, arrange
from axfuse.codegen.loop.held_reads import HeldRead, held_reads
from axfuse.codegen.loop.interleaving import are_interleaved, store_interleaved
from axfuse.codegen.loop.lanes import Lanes
from axfuse.codegen.loop.sharing import Rows, Teams
from axfuse.codegen.loop.stencil import arrange_stencil, is_wide, running_results
from axfuse.codegen.program import RELAY_GROUP
from axfuse.graph.dtypes import is_float
from axfuse.graph.index import Index, IndexLike, Var, assign, counter, flatten
from axfuse.graph.lengths import Size, ceil_div, fixed_factor, surely_at_least, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.tensor import Tensor
from axfuse.passes.analysis.inverse import extent, typical_extent, variables
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.values import (
    Apply,
    Blend,
    Cases,
    Read,
    Store,
    Tally,
    Total,
    Value,
    is_conditional,
    transform,
    walk,
)

_LONG_ROW = 2048  # vectors
_SUBGROUP_OPS = {scalar.ADD: "add", scalar.MAXIMUM: "max", scalar.MINIMUM: "min"}


@dataclass
class Sweep:
    """One pass over the inner loops."""

    totals: list[Total] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    tallies: list[Store] = field(default_factory=list)
    prefetches: list[Read | Store] = field(default_factory=list)


class LoopKernel:
    """The schedule of one group, and the hooks that loop/map.cl.j2 and loop/reduce.cl.j2 call."""

    def __init__(self, group: Group, writer: Writer, first_group: Size | None = None) -> None:
        """`first_group` is this kernel's first work-group, if it shares a launch."""
        self.writer, self.target = writer, writer.target
        self.first_group, self._wide, self._late = first_group, group.stencil and is_wide(group), group.late
        arranged = arrange_stencil(group, writer) if group.stencil else arrange(group, self.target)
        outer, inner, self._unrolled, stores, self.lanes, strip = arranged
        self._old_values: list[Read] = []
        if group.overwrites or group.reuses:
            stores = self._in_place(stores, group.overwrites | group.reuses, self.lanes.loop in outer)
        self._overwrites_in_sweep = bool(group.reuses and inner)
        for temporary in (x for x in group.reuses if x.inputs):
            writer.buffer(temporary)  # it lives until here
        if self.lanes.loop in outer and self.lanes.loop and self.lanes.loop.size % self.lanes.width:
            self.lanes = self.lanes if writer.assume(self.lanes.loop.size, self.lanes.width) else Lanes()
        in_strips = group.stencil and self._unrolled and self.target.has.caches
        self._ahead = next_strips(stores, self._unrolled[0], outer[:-1]) if in_strips else []
        if group.scope and self.target.has.caches and self.lanes.loop and not inner:
            self._ahead += next_trips(stores, self.lanes.loop)
        values = walk(store.value for store in stores)
        self._cases = [value for value in values if isinstance(value, Cases)]
        self.sweeps, self.stores = _sweeps(stores, inner, set(group.reuses.values()))
        self.width, self.lanes_inner = self.lanes.width, self.lanes.loop in inner
        self._inner_loops = frozenset(inner)
        self.positions: dict[Index, IndexLike] = {}  # of the loops that vectors run along
        self._overlaps = [strip] if strip else []
        self.tail = self.lanes.loop.size % self.width if self.lanes.loop and self.lanes_inner else 0
        self.outer, self.inner = self._outer_steps(outer), self._inner_steps(inner)
        self.totals: dict[Value, Term] = {}
        self._names = {total: writer.fresh("total") for sweep in self.sweeps for total in sweep.totals}
        self.tallies = {store: writer.fresh("tally") for sweep in self.sweeps for store in sweep.tallies}
        self.items, self.steps = extent(self.outer), extent(self.inner)
        self.share = self._share(sum(value.op.cost for value in values if isinstance(value, Apply)))
        self.work_items, self.group_size = self.share.work_items, self.share.group_size
        self.run, self.turns = group.run, ceil_div(self.steps, self.share.team)
        self.held = self._held_reads(stores)
        if self.tallies:
            self.work_items = ceil_div(self.items, self.run) * self.group_size
        if isinstance(self.share, Rows) and self.share.run_loop:
            self._look_ahead(stores, inner, self.share.run_loop)

    def body(self) -> str:
        return f"{self.declare_shared()}\n{self.statements()}"

    def statements(self) -> str:
        return render("loop/reduce" if self.sweeps else "loop/map", kernel=self, index=self.writer.index_type)

    # The schedule

    def _in_place(self, stores: list[Store], overwrites: Mapping[Tensor, Tensor], may_overlap: bool) -> list[Store]:
        """The old values are read through the pointers of the new ones, and no element is visited twice."""
        loop = self.lanes.loop if may_overlap else None
        if loop and (width := fixed_factor(loop.size, self.lanes.width)) < self.lanes.width:
            self.lanes = Lanes(loop, width) if width > 1 else Lanes()
        for new in overwrites.values():
            self.writer.buffer(new, written=True)

        def redirected(value: Value) -> Value:
            if not isinstance(value, Read) or value.tensor not in overwrites:
                return value
            self._old_values.append(replace(value, tensor=overwrites[value.tensor]))
            return self._old_values[-1]

        values = transform([store.value for store in stores], redirected)
        return [replace(store, value=value) for store, value in zip(stores, values)]

    def _outer_steps(self, loops: list[Var]) -> list[Var]:
        lane_loop, across, width, lane = self.lanes.loop, self.lanes.across, self.width, lane_of(self.width)
        if lane_loop is None or self.lanes_inner:
            return loops
        steps = ceil_div(lane_loop.size, width)
        others = [loop for loop in loops if loop not in (lane_loop, across)]
        # A transposition goes in patches, so that it uses up each cache line that it touches.
        patch_steps = fixed_factor(steps, 8) if across else steps
        near, far = counter("near", patch_steps), counter("far", steps // patch_steps)
        self.vector_step = far * patch_steps + near
        self.positions[lane_loop] = self.vector_step * width + lane
        if lane_loop.size % width:
            aligned = fixed_factor(lane_loop.size, width)  # what every start is a multiple of
            last = (lane_loop.size - width) // aligned
            self._overlaps.append(Overlap("start", self.vector_step * (width // aligned), last))
            self.positions[lane_loop] = counter("start", last + 1) * aligned + lane
        if across is None:
            return [*others, *variables([near])]
        if not self.lanes.transposes:
            return [*others, *variables([far, across, near])]
        patch = counter("patch", across.size // width)
        self.positions[across] = patch * width + Var("across", width)
        if lane_loop.typical < 16 and self.target.has.caches:  # the next loop continues its cache line
            return [*variables([patch if x == across else x for x in loops if x != lane_loop]), *variables([far, near])]
        if self.target.has.work_groups and len(self.stores) > 1:  # most bytes lie along the lanes, so go on that way
            close = fixed_factor(across.size // width, 8)
            strip, patch = counter("patches", across.size // width // close), counter("patch", close)
            self.positions[across] = (strip * close + patch) * width + Var("across", width)
            return [*others, *variables([strip, far, patch, near])]
        return [*others, *variables([far, patch, near])]

    def _inner_steps(self, loops: list[Var]) -> list[Var]:
        if self.lanes.loop is None or not self.lanes_inner:
            return loops
        step = counter("step", self.lanes.loop.size // self.width)
        self.positions[self.lanes.loop] = step * self.width + lane_of(self.width)
        return [*(loop for loop in loops if loop != self.lanes.loop), *variables([step])]

    def _share(self, cost: int) -> Rows | Teams:
        steps = typical(self.steps)
        if not self.target.has.work_groups:
            work = steps * typical_extent(self._unrolled) * self.width * max(cost // 8, 1)
            return Rows(self.outer, work, bool(self.sweeps), self.target)
        shared_bytes = sum(max(total.dtype.itemsize, 4) for total in self._names) * self.total_width
        shared_bytes += 4 * self.width * len(self.tallies)
        # A launch that follows others into the variables must not be refused for its size.
        alone = self.first_group is None
        most = 64 if self._late else 128 if self._unrolled and alone else 256
        if self.lanes_inner and alone and steps > _LONG_ROW and self.sweeps[1:] and not (self.tallies or self._late):
            most = 512  # so few rows are under way that they stay in the cache between sweeps
        return Teams(self.items, steps, self.lanes_inner, most, shared_bytes, alone, self.target)

    def _held_reads(self, stores: list[Store]) -> list[HeldRead]:
        is_small = typical(self.work_items) <= RELAY_GROUP * self.target.units and self.first_group is None
        if not (self.target.cuda_capability and is_small and self.share.team > 1) or self.tallies or self.tail:
            return []
        if not isinstance(self.turns, int) or not isinstance(self.steps, int) or not 0 < self.turns <= 16:
            return []
        block = Block(self.writer, self.positions, self.width)
        return held_reads((store.value for store in stores), self._inner_loops, self.turns, block)

    def _look_ahead(self, stores: list[Store], inner: list[Var], rows: Var) -> None:
        along, later = self.lanes.loop, self.sweeps[1:]
        if along is None or not self.sweeps:
            return
        if self.lanes_inner:
            for sweep, row in zip(itertools.cycle(later), next_rows(stores, inner, along, rows)):
                sweep.prefetches.append(row)
        elif along.typical > self.width:
            done = self.vector_step * self.steps + flatten(inner, [loop.size for loop in inner])
            self.sweeps[0].prefetches += next_blocks(stores, inner, along, done * self.width)

    @property
    def total_width(self) -> int:
        return 1 if self.lanes_inner else self.width

    @property
    def tail_loops(self) -> list[Var]:
        return [*(loop for loop in self.inner if loop.name != "step"), *variables([counter("extra", self.tail)])]

    def has_at_most(self, steps: int) -> bool:
        return surely_at_least(steps, self.steps)

    def long_sums(self, sweep: Sweep, steps: Size) -> list[Total]:
        """Those that are added up in laps over a loop of `steps`, since no pass could cut an open sum short enough."""
        sums = [total for total in sweep.totals if total.op.combine is scalar.ADD and is_float(total.dtype)]
        return [] if isinstance(steps, int) else sums

    # Hooks

    def decode(self, name: str, loops: Sequence[Var]) -> str:
        """Declare `loops` from the flat position `name`."""
        return declare(self.writer, name, {loop.name: loop.size for loop in loops})

    def declare_shared(self) -> str:
        totals = self._names if self.share.team > 1 else {}
        kinds = {name: self.type(total) for total, name in totals.items()}
        if isinstance(self.share, Teams) and self.share.teams > 1:
            kinds |= {name: self.type(tally.value, self.width) for tally, name in self.tallies.items()}
        return "\n".join(f"local {kind} {name}_shared[{self.group_size}];" for name, kind in kinds.items())

    def decode_row(self) -> str:
        assert isinstance(self.share, Rows)
        return self.decode("row", [*self.share.loops, *variables([counter("stretch", self.share.runs)])])

    def overlapping_starts(self) -> str:
        block, kind = Block(self.writer), self.writer.index_type
        for name, wanted, last in self._overlaps:
            block.lines.append(
                f"const {kind} {name} = min(({kind})({block.index(wanted)}), ({kind}){block.index(last)});"
            )
        return str(block)

    def store(self) -> str:
        """Everything that is stored once for each outer position."""
        block = Block(self.writer, self.positions, self.total_width, self.totals)
        for read in self._ahead:
            prefetch(block, read)
        across = Var("across", self.width if self.lanes.transposes else 1)
        copies = []
        for step, *unrolled in itertools.product(*(range(loop.typical) for loop in (across, *self._unrolled))):
            copies.append(block.moved(self.positions | assign(self._unrolled, unrolled), self.totals))
            copies[-1].across = Across(across, step) if self.lanes.transposes else None
        for copy, old in itertools.product(copies, () if self._overwrites_in_sweep else self._old_values):
            copy.value(old)  # before anything is stored
        if self._wide:  # its terms do not fit the registers, unless all the results of a strip advance together
            for value, copy in itertools.product(running_results(self.stores), copies):
                copy.value(value)
        elif self.target.has.predication:  # it waits once for loads that go together
            for copy, value in itertools.product(copies, _padded_reads(self.stores)):
                copy.value(value)
        interleaved = [store for store in self.stores if are_interleaved(copies, store)]
        for copy in copies:
            for value in self._cases[-1:]:
                copy.value(value)  # outside any store's guard, so that the copies share their work
            for store in (store for store in self.stores if store not in interleaved):
                copy.store(store)
        for store in interleaved:
            store_interleaved(copies, store)
        return str(block)

    def name(self, total: Total) -> str:
        return self._names[total]

    def type(self, total: Value, width: int | None = None) -> str:
        return register_type(total.dtype, width or self.total_width)

    def identity(self, total: Total) -> str:
        return literal(total.op.identity(total.dtype), total.dtype)

    def combine(self, total: Total, left: str, right: str, width: int | None = None) -> str:
        return Block(self.writer).expression(total.op.combine, [left, right], total.dtype, width or self.total_width)

    def in_subgroups(self, totals: Sequence[Total]) -> list[str]:
        """For each total, its combination over a subgroup. Nothing, unless that can serve them all."""
        usable = self.target.subgroups and isinstance(self.share, Teams) and self.share.teams == 1
        if not usable or any(x.op.combine not in _SUBGROUP_OPS or self.type(x) not in ("float", "int") for x in totals):
            return []
        self.writer.helper("subgroups_x", 1)
        return [f"subgroup_{_SUBGROUP_OPS[x.op.combine]}_{self.type(x)}({self.name(x)})" for x in totals]

    def in_warps(self, totals: Iterable[Total]) -> bool:
        """Whether a team's members lie side by side in NVIDIA's warps, and can exchange these totals there."""
        whole_warps = bool(self.target.cuda_capability) and self.lanes_inner and self.group_size % 32 == 0
        return whole_warps and all(self.type(total) in ("float", "int", "uint") for total in totals)

    @property
    def within_warps(self) -> bool:
        return self.share.team <= 32 and self.in_warps(self._names)

    def store_tallies(self) -> str:
        known = {tally.value: Term(f"{name}[turn]", self.width) for tally, name in self.tallies.items()}
        block = Block(self.writer, self.positions, self.width, known)
        for tally in self.tallies:
            block.store(tally)
        return str(block)

    def prepare(self, sweep: Sweep) -> str:
        """Computes what is the same all along a row. A driver's compiler would not move a lookup out of the loop."""
        terms = [*(x.operands[0] for x in sweep.totals), *(x.value for x in (*sweep.tallies, *sweep.stores))]
        varying: set[Value] = set()
        for value in walk(terms, lambda x: x not in self.totals):
            moves = any(not form.variables.isdisjoint(self._inner_loops) for form in value.forms)
            if value not in self.totals and (moves or not varying.isdisjoint(value.operands)):
                varying.add(value)
        outside_branches = walk(terms, lambda x: x in varying and not is_conditional(x))
        block = Block(self.writer, {}, 1, self.totals)
        for value in outside_branches if self.lanes_inner and surely_at_least(self.steps, 1) else ():
            if value not in varying and value.operands and not isinstance(value, Tally):
                self.totals[value] = block.value(value)
        return str(block)

    def read_held(self) -> str:
        block = Block(self.writer, self.positions, self.width)
        for name, _, reads in self.held:
            block.lines.append(f"{name}[turn] = {block.value(reads[0]).text};")
        return str(block)

    def accumulate(self, sweep: Sweep, in_tail: bool = False) -> str:
        """One inner position: a vector of them into `<total>_lanes` if vectors run that way, or one of the tail."""
        at: Mapping[Index, IndexLike] = self.positions
        if in_tail and self.lanes.loop:
            at = {self.lanes.loop: counter("extra", self.tail) + (self.lanes.loop.size - self.tail)}
        width = 1 if in_tail else self.width
        held = {read: term for each in self.held for read, term in each.terms.items()}
        block = Block(self.writer, at, width, self.totals | held)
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
        for tally in sweep.tallies:
            added, teams = block.widened(tally.value.operands[0], width), isinstance(self.share, Teams)
            turn = "turn" if teams else block.index(flatten(self.inner, [loop.size for loop in self.inner]))
            block.lines.append(f"{'if (item == wanted) ' * teams}{self.tallies[tally]}[{turn}] += {added};")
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
    """Those that lie outside every branch and sweep."""
    values = walk(
        (store.value for store in stores),
        lambda value: isinstance(value, Blend) or not (is_conditional(value) or isinstance(value, Total)),
    )
    return [value for value in values if isinstance(value, Blend) and isinstance(value.operands[0], Read)]


def _sweeps(
    stores: Sequence[Store], inner: Sequence[Var], in_place: Collection[Tensor]
) -> tuple[list[Sweep], list[Store]]:
    """Each total and inner store in the earliest sweep that has the totals it needs, and the outer stores.

    A store `in_place` comes after all else.
    """
    sweeps: dict[int, Sweep] = {}
    after: dict[Value, int] = {}
    for value in walk(store.value for store in stores):
        after[value] = max((after[operand] for operand in value.operands), default=0)
        if isinstance(value, Total):
            sweeps.setdefault(after[value], Sweep()).totals.append(value)
            after[value] += 1
    outer = []
    for store in sorted(stores, key=lambda store: store.tensor in in_place):
        if isinstance(store.value, Tally):
            sweeps.setdefault(after[store.value], Sweep()).tallies.append(store)
        elif store.index[0].variables.intersection(inner):
            turn = max([after[store.value], *sweeps]) if store.tensor in in_place else after[store.value]
            sweeps.setdefault(turn, Sweep()).stores.append(store)
        else:
            outer.append(store)
    return [sweeps[turn] for turn in sorted(sweeps)], outer
