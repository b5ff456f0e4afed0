"""How the outer positions of a map or a reduction are shared out: in rows on a CPU, and among teams on a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from axfuse.graph.index import Var
from axfuse.graph.lengths import Size, ceil_div, typical
from axfuse.passes.analysis.inverse import extent, typical_extent
from axfuse.passes.powers import power_below
from axfuse.passes.target import Target

_LEAST_WORK = 8192  # elements that repay a work-item of a CPU
_BRIEF = 2**15  # steps of all the teams together
_OWN_GROUP = 64  # work-items that keep a GPU busy as a work-group


class Rows:
    """A work-item takes `chunk` rows, and a row is a run of one outer loop.

    Finding a row takes divisions, so loops too short to repay them lie inside the run.
    """

    group_size = team = 1
    local_bytes = 0

    def __init__(self, outer: Sequence[Var], work_each: int, reduces: bool, target: Target) -> None:
        # Where the lengths are open, a small call should still have enough work-items.
        few = 16 * target.units
        most = few if isinstance(extent(outer), int) else 8 * few
        wanted = min(max(typical_extent(outer) * work_each // _LEAST_WORK, 1), most)
        self.loops = list(outer)
        self.short_loops: list[Var] = []
        while not reduces and len(self.loops) > 1 and extent([self.loops[-1], *self.short_loops]) in (2, 3, 4):
            self.short_loops.insert(0, self.loops.pop())
        self.run_loop = self.loops.pop() if outer else None
        length = self.run_loop.size if self.run_loop else 1
        pieces = ceil_div(min(wanted, few) if isinstance(length, int) else wanted, typical_extent(self.loops))
        whole = pieces == 1 and (isinstance(length, int) or bool(self.loops))
        self.run: Size = length if whole else ceil_div(typical(length), pieces)
        if not isinstance(length, int) and not whole:
            self.run = max(typical(self.run), _LEAST_WORK // work_each)
        self.runs = ceil_div(length, self.run)
        self.count = extent(self.loops) * self.runs
        self.chunk = ceil_div(typical(self.count), wanted) if whole or isinstance(length, int) else 1
        self.work_items = ceil_div(self.count, self.chunk)


class Teams:
    """A team of work-items shares each outer position. They are neighbours if the inner loops are contiguous."""

    def __init__(
        self, positions: Size, steps: int, lanes_inner: bool, most: int, shared_bytes: int, alone: bool, target: Target
    ) -> None:
        """A work-group has `most` work-items, or fewer if the kernel has its launch `alone`."""
        items, size = typical(positions), power_below(min(target.max_group, most))
        if alone:
            size = min(size, power_below(target.local_bytes // max(shared_bytes, 1)))
        filling = power_below(max(2048 * target.units // items, 1))
        if lanes_inner:
            # A member takes few enough steps to keep them in registers from one sweep to the next.
            self.team = min(size, power_below(max(min(filling, steps // 2), 2 * steps // 5, min(steps, 32))))
        elif steps > 16:
            # Where few work-groups would each walk far, waiting costs more than narrow accesses do.
            neighbours = 2 if items <= target.units and items * steps <= _BRIEF else 8
            self.team = max(min(filling, size // min(power_below(items), neighbours), power_below(steps // 4)), 1)
        else:
            self.team = 1
        smallest = max(64, self.team * (1 if lanes_inner else 8)) if alone else size
        while size > smallest and items * self.team < size * target.units:
            size //= 2
        if target.subgroups and alone and lanes_inner and self.team >= _OWN_GROUP:
            size = self.team  # OpenCL does not say which work-items form a subgroup, so a team needs the whole group
        self.group_size, self.teams = size, size // self.team
        self.local_bytes = shared_bytes * size if self.team > 1 else 0
        self.work_items = ceil_div(positions, self.teams) * size

    @property
    def rounds(self) -> list[tuple[int, int]]:
        """How a team adds up: in each round, members `spacing` apart are taken `count` at a time."""
        rounds, left = [], self.team
        while left > 1:
            count = left if left <= 16 else 8
            left //= count
            rounds.append((left, count))
        return rounds
