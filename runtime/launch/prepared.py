"""Packed and folded weights. Programs that make one in the same way share it, so another size packs little again."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from axfuse.codegen.program import CONSTANT, FAULTS, INT, PREPARED, READ, VARIABLE, WRITTEN, Program
from axfuse.graph.digest import digest
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device
from axfuse.runtime.device.huge_pages import allocate_together
from axfuse.runtime.launch.arguments import Arguments

_MOST_SPARE = 2
_serial = itertools.count()


@dataclass(eq=False)
class _Shared:
    buffer: cl.Buffer
    holds: str | None = None  # the recipe of its values, with the versions of the variables


class Prepared:
    """The results of one program's setup."""

    def __init__(self, program: Program, leaves: Sequence[Any], arguments: Arguments, device: Device) -> None:
        self._program, self._leaves, self._arguments, self._device = program, leaves, arguments, device
        self._reads = [program.buffers_of(launch, READ) for launch in program.setup]
        self._writes = [program.buffers_of(launch, WRITTEN) for launch in program.setup]
        read = {number for numbers in self._reads for number in numbers}
        self._variables = {n: leaves[program.buffers[n].place] for n in read if program.buffers[n].role == VARIABLE}
        each_call = {number for launch in program.launches() for number in program.buffers_of(launch)}
        # Constants and borrowed values among these are on the device only while they are being packed.
        self.passing = {number for number in read - each_call if program.buffers[number].role in (CONSTANT, VARIABLE)}
        self._versions: list[int] | None = None
        self._own = next(_serial)

        recipes = self._recipes(with_versions=False)
        own = {number: recipes[number] for number, buffer in enumerate(program.buffers) if buffer.role == PREPARED}
        found = {recipe: shared for recipe in own.values() if (shared := device.prepared.get(recipe))}
        sizes = {recipe: int(program.buffers[number].size) for number, recipe in own.items() if recipe not in found}
        found |= zip(sizes, map(_Shared, allocate_together(device, [*sizes.values()])))
        device.prepared.update(found)
        self._shared = {number: found[recipe] for number, recipe in own.items()}
        for number, shared in self._shared.items():
            arguments.bind(number, shared.buffer)

    def refresh(self, launch: Callable[[int], object]) -> None:
        """Launch, by their numbers, the setup kernels that lead to a buffer whose values are out of date."""
        versions = [variable.version for variable in self._variables.values()]
        if versions == self._versions:
            return
        for number, variable in self._variables.items():
            if number not in self.passing:
                self._arguments.bind(number, memory.on_device(variable, self._device).buffer)
        recipes = self._recipes(with_versions=True)
        self._run(self._stale(recipes), launch)
        for number, shared in self._shared.items():
            shared.holds = recipes[number]
        self._versions = versions

    def forget(self) -> None:
        self._versions = None
        for shared in self._shared.values():
            shared.holds = None

    def _stale(self, recipes: dict[int, str]) -> list[int]:
        current = {number for number, shared in self._shared.items() if shared.holds == recipes[number]}
        wanted, turns = set(self._shared) - current, []
        for turn in reversed(range(len(self._writes))):
            if not wanted.isdisjoint(self._writes[turn]):
                turns.append(turn)
                wanted.update(number for number in self._reads[turn] if number not in current)
        return turns[::-1]

    def _run(self, turns: Sequence[int], launch: Callable[[int], object]) -> None:
        unread = Counter(number for turn in turns for number in self.passing.intersection(self._reads[turn]))
        uploaded: set[int] = set()
        staged: dict[int, cl.Buffer] = {}
        spare: list[cl.Buffer] = []  # writing to new memory takes several times as long
        for turn in turns:
            leaves = self.passing.intersection(self._reads[turn])
            for number in leaves - uploaded:
                if isinstance(found := self._buffer_or_values(number), np.ndarray):
                    fitting = [each for each in spare if each.size >= found.nbytes]
                    reused = spare.pop(spare.index(fitting[0])) if fitting else None
                    found = staged[number] = memory.upload_once(self._device, found, reused)
                self._arguments.bind(number, found)
            uploaded |= leaves
            launch(turn)
            unread.subtract(leaves)
            for number in leaves:
                if not unread[number]:
                    self._arguments.release(number)
                    spare += [staged.pop(number)] if number in staged else []
            spare = sorted(spare, key=lambda each: each.size)[-_MOST_SPARE:]

    def _buffer_or_values(self, number: int) -> cl.Buffer | np.ndarray:
        leaf = self._leaves[self._program.buffers[number].place]
        if number not in self._variables:
            return self._device.constants.get(leaf) or leaf.array
        borrowed = isinstance(leaf.values, memory.Borrowed)
        return leaf.values.read() if borrowed else memory.on_device(leaf, self._device).buffer

    def _recipes(self, with_versions: bool) -> dict[int, str]:
        """For each result, a digest of the kernels and the leaves behind it."""
        program = self._program
        recipes: dict[int, str] = {}

        def source(number: int) -> object:
            buffer = program.buffers[number]
            if buffer.role in (VARIABLE, CONSTANT):  # whoever shares a buffer keeps those leaves alive
                leaf = self._leaves[buffer.place]
                return id(leaf), with_versions and buffer.role == VARIABLE and leaf.version
            return self._own if buffer.role == FAULTS else recipes.get(number)  # each reports its own bad indices

        for launch, reads, writes in zip(program.setup, self._reads, self._writes):
            kernel = program.kernels[launch.kernel]
            numbers = [argument for kind, argument in zip(kernel.parameters, launch.arguments) if kind == INT]
            recipe = digest(repr([kernel.name, launch.work_items, numbers, *map(source, reads)]))
            recipes |= {number: f"{recipe} {position}" for position, number in enumerate(writes)}
        return recipes
