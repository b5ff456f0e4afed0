"""Brief launches that follow each other become one launch of a relay, and so do a loop's trips."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from axfuse.codegen.program import (
    LONG,
    START,
    UNUSED,
    ZEROS,
    Buffer,
    Kernel,
    Launch,
    Loop,
    Program,
    Quantity,
    Scalar,
    Step,
)
from axfuse.passes.target import Target
from axfuse.runtime.build.cpu_relay import CpuRelay
from axfuse.runtime.build.gpu_relay import GpuRelay
from axfuse.runtime.build.relay_kernel import MOST_WORDS, RelayKind
from axfuse.runtime.launch.relay_script import DEEPEST_FORMULA, Script

_MOST_TRIPS = 1024  # in one launch, of a loop that may be long, which bounds the wait after Ctrl-C
_ALL_TRIPS = 2**60
_FEW_USES = 8
_LINE_WORDS = 6  # a script has at most about one line of its own for each place in its table


def with_relays(program: Program, target: Target) -> Program:
    if target.has_gpu_relays:
        return _Relayer(program, GpuRelay(target)).relayed()
    return _Relayer(program, CpuRelay(target)).relayed() if "slow_launches" in target.quirks else program


def _shallow(scalars: Sequence[Scalar]) -> dict[Quantity, Scalar]:
    """A sum of very many lengths is better left to the host."""
    depths: Counter[Quantity] = Counter()
    for name, _, left, right in scalars:
        depths[name] = 1 + max(depths[left], depths[right])
    return {scalar.name: scalar for scalar in scalars if depths[scalar.name] <= DEEPEST_FORMULA}


@dataclass(eq=False)
class _Relay:
    kernels: list[int] = field(default_factory=list)
    runs: list[_Run] = field(default_factory=list)

    @property
    def words(self) -> int:
        return sum(run.script.most_words for run in self.runs)


@dataclass(eq=False)
class _Run:
    """Launches that become one."""

    relay: _Relay
    script: Script
    launches: list[Launch]
    repeats: bool = False


class _Relayer:
    def __init__(self, program: Program, kind: RelayKind) -> None:
        self._program, self._kind = program, kind
        self._callable = list(map(kind.can_call, program.kernels))
        self._uses = Counter(launch.kernel for launch in program.launches())
        self._buffers = list(program.buffers)
        given = (
            x for launch in filter(self._is_brief, program.launches()) for x in (launch.work_items, *launch.arguments)
        )
        many = len({x for x in given if isinstance(x, str)}) > kind.worth_deriving
        self._formulas = _shallow(program.scalars) if many else {}
        self._relays: list[_Relay] = []
        self._kernels: dict[Kernel, int] = {}
        self._launches: dict[_Run, Launch] = {}

    def relayed(self) -> Program:
        program, size = self._program, self._kind.counter_bytes
        steps, commit = self._in_runs(program.steps), self._in_runs(program.commit)
        for relay in self._relays:
            if any(map(self._is_worth, relay.runs)):
                self._write(relay, null=len(self._buffers), counters=len(self._buffers) + 1)
        if not self._launches:
            return program
        own = Buffer(ZEROS, "uint8", [size], size, "counters", ["byte"], 0)
        buffers = [*self._buffers, own._replace(role=UNUSED, shape=[0], size=0), own]
        setup, steps, commit = map(self._final, (program.setup, steps, commit))
        return program._replace(buffers=buffers, kernels=list(self._kernels), setup=setup, steps=steps, commit=commit)

    def _is_worth(self, run: _Run) -> bool:
        return run.repeats or self._kind.is_worth([self._program.kernels[each.kernel] for each in run.launches])

    def _is_brief(self, step: Step) -> TypeGuard[Launch]:
        return isinstance(step, Launch) and step.brief and self._callable[step.kernel]

    def _in_runs(self, steps: Sequence[Step]) -> list[Any]:
        found: list[Any] = []
        for step in steps:
            if isinstance(step, Loop):
                found.append(self._in_batches(step) or step._replace(steps=self._in_runs(step.steps)))
            elif not self._is_brief(step):
                found.append(step)
            else:
                latest = found[-1] if found and isinstance(found[-1], _Run) else None
                run = self._run([step], latest.relay if latest else None)
                if latest and latest.relay is run.relay and latest.script.took(step):
                    latest.launches.append(step)
                elif run.script.took(step):
                    run.relay.runs.append(run)
                    found.append(run)
                else:
                    found.append(step)
        return found

    def _in_batches(self, loop: Loop) -> Loop | None:
        """A loop over batches of trips, if a relay can run those. The host can count only batches of a fixed limit."""
        launches = list(filter(self._is_brief, loop.steps))
        if not launches or len(launches) < len(loop.steps) or (loop.guarded and isinstance(loop.limit, str)):
            return None
        limit = min(loop.limit, _ALL_TRIPS) if isinstance(loop.limit, int) else loop.limit
        run, loop = self._run(launches, None, repeats=True), loop._replace(limit=limit)
        if not run.script.took_loop(loop, launches, _ALL_TRIPS if isinstance(limit, str) else _MOST_TRIPS):
            return None
        run.relay.runs.append(run)
        carries = []
        for carry in loop.carries:  # halves of no size, so that the host always finds a carry in the first
            carries.append(carry._replace(halves=len(self._buffers)))
            self._buffers.append(self._buffers[carry.halves]._replace(shape=[0], size=0))
        batches = None if limit is None else 1 if isinstance(limit, str) else -(-limit // _MOST_TRIPS)
        steps: list[Any] = [run]
        return Loop(loop.trip, batches, False, loop.guarded and batches != 1, [], carries, [], steps)

    def _run(self, launches: list[Launch], preferred: _Relay | None, repeats: bool = False) -> _Run:
        """With an empty script, in a relay that has their kernels. A loop's would work out its scalars in each trip."""
        formulas = {} if repeats else self._formulas
        needed = dict.fromkeys(launch.kernel for launch in launches)
        words = sum(len(each.arguments) + 3 + 2 * repeats for each in launches)
        room = MOST_WORDS - words - _LINE_WORDS * self._kind.table_length * bool(repeats or formulas)
        candidates = [each for each in (preferred, *self._relays) if each and each.words <= room]
        newest = self._relays[-1] if self._relays and self._relays[-1] in candidates else None
        if newest and self._source_length({*newest.kernels, *needed}) > self._kind.most_source:
            newest = None
        # The newest takes a kernel that another has too, or else a run would end at each kernel that layers share.
        holders = (each for each in candidates if needed.keys() <= set(each.kernels) or each is newest is preferred)
        if (relay := next(holders, newest)) is None:
            self._relays.append(relay := _Relay())
        relay.kernels += [each for each in needed if each not in relay.kernels]
        return _Run(relay, Script(self._program, self._kind, relay.kernels.index, formulas), launches, repeats)

    def _source_length(self, kernels: Iterable[int]) -> int:
        """Those that many layers share count for less, since a cut between them costs launches in each layer."""
        return sum(len(self._program.kernels[x].source) * _FEW_USES // max(self._uses[x], _FEW_USES) for x in kernels)

    def _write(self, relay: _Relay, null: int, counters: int) -> None:
        """Parameters that a run leaves over are null, since a driver spends time on each buffer of a launch."""
        counts = {kind: max(len(run.script.given[kind]) for run in relay.runs) for kind in self._kind.most}
        functions = [self._program.kernels[number] for number in relay.kernels]
        script = [word for run in relay.runs for word in run.script.words]
        kernel, end = self._kind.kernel(functions, script, counts), 0
        for run in relay.runs:
            arguments: list[Any] = []
            for kind, own in run.script.given.items():
                unused = [{LONG: 0, START: counters}.get(kind, null)] * (counts[kind] - len(own))
                arguments += [*(argument for _, argument in own.values()), *unused]
            members, start, end = self._members(run), end, end + len(run.script.words)
            arguments += [counters, start, end, members]
            self._launches[run] = Launch(self._number(kernel), members * kernel.group_size, arguments)

    def _members(self, run: _Run) -> int:
        units = self._kind.target.units
        if any(isinstance(each.work_items, str) for each in run.launches):
            return units
        groups = [int(each.work_items) // self._program.kernels[each.kernel].group_size for each in run.launches]
        return min(max(1, *groups) * self._kind.stages_at_once * run.script.widest, units)

    def _number(self, kernel: Kernel) -> int:
        return self._kernels.setdefault(kernel, len(self._kernels))

    def _final(self, steps: Sequence[Any]) -> list[Any]:
        """With the kernels that are still launched numbered afresh."""
        found: list[Any] = []
        for step in steps:
            if isinstance(step, _Run):
                found += [self._launches[step]] if step in self._launches else self._final(step.launches)
            elif isinstance(step, Launch):
                found.append(step._replace(kernel=self._number(self._program.kernels[step.kernel])))
            else:
                found.append(step._replace(steps=self._final(step.steps)) if isinstance(step, Loop) else step)
        return found
