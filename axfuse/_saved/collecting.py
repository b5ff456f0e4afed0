"""From a front end's programs to a bundle: one for each size class, over one list of weights."""

from __future__ import annotations

import warnings
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from axfuse._saved.bundle import Binary, Bundle, Condition, Port, SavedVariable, Variant
from axfuse._saved.examples import Places, edges
from axfuse._saved.needs import needs_of
from axfuse._saved.packing import pruned, setup_results, without_setup
from axfuse._saved.programs import values_if_served
from axfuse.codegen.program import CONSTANT, VARIABLE, Program
from axfuse.graph.digest import digest
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.size_classes import Given, class_key, size_limits
from axfuse.graph.trees import Structure
from axfuse.runtime.build import builder
from axfuse.runtime.device.absent import AbsentDevice
from axfuse.runtime.device.devices import Device
from axfuse.runtime.device.memory import Mapped, as_bytes
from axfuse.runtime.launch.quantities import Shapes, values_for
from axfuse.runtime.launch.runnable import Runnable, as_launched

_MOST_IN_A_CLASS = 4  # programs with different assumptions
_MOST_REFUSED = 8  # examples in a class; each may cost the import of a model


class Found(NamedTuple):
    """What a front end compiled for one example."""

    runnable: Runnable
    layout: Sequence[int | bool | str]
    probes: Sequence[tuple[Runnable | int, bytes]] = ()

    @property
    def runnables(self) -> list[Runnable]:
        return [self.runnable, *(source for source, _ in self.probes if isinstance(source, Runnable))]

    def serves(self, shapes: Shapes) -> bool:
        return values_if_served(self.runnable.program, shapes) is not None

    def fixes(self, length: Places) -> bool:
        """At one value other than 1, which is always fixed."""
        program = self.runnable.program
        own = (program.buffers[program.inputs[number]].shape[axis] for number, axis in length)
        return any(isinstance(value, int) and value > 1 for value in own)

    def assumes(self, shapes: Shapes) -> bool:
        return values_for(self.runnable.program, shapes) is not None


Classed = tuple[Sequence[Given], Found]


def for_each_class(
    examples: Sequence[Shapes],
    classed: Callable[[Shapes], Sequence[Given]],
    compiled: Callable[[Shapes], Found],
    free: Sequence[Places],
) -> list[Classed]:
    """If any lengths are `free`, the examples are made up, and one that does not suit the graph is dropped.

    Where a program's assumptions end, as at a model's greatest length, the example just beyond is tried too.
    """
    found: dict[Hashable, list[Classed]] = {}
    refusals: Counter[Hashable] = Counter()
    exact: set[Hashable] = set()  # classes whose programs would serve nothing but a made-up example
    first_refusal, unserved, pending = "", [], deque(examples)
    while pending:
        key, shapes = None, pending.popleft()
        try:
            key = class_key(lengths := classed(shapes))
            known = found.setdefault(key, [])
            if any(each.serves(shapes) for _, each in known):
                continue
            if free and (len(known) == _MOST_IN_A_CLASS or key in exact):
                unserved.append(shapes)
            elif not free or refusals[key] < _MOST_REFUSED:
                each = compiled(shapes)
                if shapes in examples and any(map(each.fixes, free)):
                    exact.add(key)
                    unserved.append(shapes)
                else:
                    known.append((lengths, each))
                    pending.extendleft(edges(shapes, free, each.assumes))
        except Error as error:
            if not (free or len(examples) > 1) or not (isinstance(error, AxisError) or any(found.values())):
                raise
            first_refusal = first_refusal or f"For the shapes {str(shapes)[1:-1].rstrip(',')}: {error}"
            refusals[key] += 1
    if not any(found.values()):
        raise AxisError(
            f"no lengths that suit the graph were found, so give some as lengths= or --shape. {first_refusal}".strip()
        )
    if first_refusal and not free:
        warnings.warn(f"some of the lengths do not suit the graph together. {first_refusal}", stacklevel=2)
    if unserved:
        warnings.warn(
            f"the programs depend on the exact lengths, so the file will refuse some calls, such as those with the "
            f"shapes {unserved[0]}. Name the lengths that you need, with lengths= or --shape.",
            stacklevel=2,
        )
    return [each for known in found.values() for each in known]


def _generality(lengths: Sequence[Given]) -> tuple[int, int]:
    typical = [length.typical for length in lengths if length.typical]
    return len(typical), sum(typical)


def bundled(
    found: Sequence[Classed],
    ports: tuple[Sequence[Port], Sequence[Port]],
    structure: Structure,
    variables: Mapping[Any, str],
    device: Device,
    binaries: bool,
) -> Bundle:
    """`variables` names the leaves that stay such. The others become constants, with the values that they have now."""
    runnables: list[Runnable] = []

    def number_of(runnable: Runnable) -> int:
        runnables.append(runnable)
        return len(runnables) - 1

    def condition(source: Runnable | int, value: bytes) -> Condition:
        if isinstance(source, int):
            return Condition(source, None, value.hex())
        return Condition(None, number_of(source), value.hex())

    variants = [
        Variant(number_of(each.runnable), size_limits(lengths), [condition(*x) for x in each.probes], each.layout)
        for lengths, each in sorted(found, key=lambda each: _generality(each[0]))
    ]
    leaves, here = _Leaves(variables), not isinstance(device, AbsentDevice)
    with device.lock:
        programs = [leaves.adopt(runnable) for runnable in runnables]
    if here:
        programs = _packed(programs, leaves, device)
    programs, kept = _without_spare_leaves(programs, leaves.all)
    kernels = [kernel for program in programs for kernel in program.kernels]
    built = list(_binaries(programs, device)) if binaries and here else []
    described = {"name": device.name, "platform": device.platform, "identity": device.identity if here else ""}
    return Bundle(*ports, structure, programs, variants, kept, needs_of(kernels, device.target), described, built)


class _Leaves:
    """The weights of all programs. Equal constants are kept once."""

    def __init__(self, variables: Mapping[Any, str]) -> None:
        self.all: list[Any] = [SavedVariable(name, _values_of(leaf)) for leaf, name in variables.items()]
        self._places = {leaf: place for place, leaf in enumerate(variables)}
        self._by_contents: dict[Hashable, int] = {}

    def constant(self, array: np.ndarray) -> int:
        key = array.dtype, array.shape, digest(as_bytes(array).data)
        if key not in self._by_contents:
            self._by_contents[key] = len(self.all)
            self.all.append(Mapped(array))
        return self._by_contents[key]

    def adopt(self, runnable: Runnable) -> Program:
        """Its program, with its leaves numbered as they are here."""
        for leaf in runnable.leaves:
            if leaf not in self._places:
                self._places[leaf] = self.constant(_values_of(leaf))
        places = {own: self._places[leaf] for own, leaf in enumerate(runnable.leaves)}
        return pruned(_renumbered(runnable.program, places, self.all))


def _values_of(leaf: Any) -> np.ndarray:
    values = leaf.array if hasattr(leaf, "array") else leaf.values
    return values if isinstance(values, np.ndarray) else values.read()


def _renumbered(program: Program, places: Mapping[int, int], leaves: Sequence[Any]) -> Program:
    buffers = list(program.buffers)
    for number, buffer in enumerate(buffers):
        if buffer.role in (CONSTANT, VARIABLE):
            place = places[buffer.place]
            role = VARIABLE if isinstance(leaves[place], SavedVariable) else CONSTANT
            buffers[number] = buffer._replace(role=role, place=place)
    return program._replace(buffers=buffers, updates=[x._replace(leaf=places[x.leaf]) for x in program.updates])


def _places_in(programs: Iterable[Program], roles: Collection[str] = (CONSTANT, VARIABLE)) -> set[int]:
    return {buffer.place for program in programs for buffer in program.buffers if buffer.role in roles}


def _packed(programs: Sequence[Program], leaves: _Leaves, device: Device) -> list[Program]:
    """With every setup run, or with only the first if that makes a smaller file."""

    def packed(program: Program) -> Program:
        read = {program.buffers[n].role for launch in program.setup for n in program.buffers_of(launch)}
        if VARIABLE in read:  # a model's random draws
            return program
        results = setup_results(program, leaves.all, device)
        return without_setup(program, {number: leaves.constant(array) for number, array in results.items()})

    def size(chosen: Iterable[Program]) -> int:
        return sum(leaves.all[place].array.nbytes for place in _places_in(chosen, [CONSTANT]))

    done = [packed(programs[0])]
    sparing = [*done, *programs[1:]]
    for program in programs[1:]:
        done.append(packed(program))
        if size(done) > size(sparing):
            return sparing
    return done


def _without_spare_leaves(programs: Sequence[Program], leaves: Sequence[Any]) -> tuple[list[Program], list[Any]]:
    variables = {place for place, leaf in enumerate(leaves) if isinstance(leaf, SavedVariable)}
    places = {old: new for new, old in enumerate(sorted(_places_in(programs) | variables))}
    kept = [leaves[old] for old in places]
    return [_renumbered(program, places, kept) for program in programs], kept


def _binaries(programs: Sequence[Program], device: Device) -> Iterator[Binary]:
    """They are built anew, since one from the cache may hold other kernels too, which would all have to be loaded."""
    for program in programs:
        kernels = as_launched(program, device.target).kernels
        for share, binary in builder.build(kernels, device) if kernels else ():
            data = np.frombuffer(bytes(binary.binaries[0]), np.uint8)
            yield Binary([kernels[position].name for position in share], data)
