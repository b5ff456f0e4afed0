"""Launches and loops as the lines of a relay's script: see build/relay_kernel.py."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from axfuse.codegen.program import (
    LONG,
    PREPARED,
    READ,
    START,
    TEMPORARY,
    WRITTEN,
    Launch,
    Loop,
    Program,
    Quantity,
    Scalar,
)
from axfuse.runtime.build.relay_kernel import BUILT_IN, OWN, RelayKind
from axfuse.runtime.launch.overlap import phases

DEEPEST_FORMULA = 32
_BEYOND_A_WORD = 2**62  # so such a number, as ONNX's for no limit, is a parameter


def _fixed(number: int) -> int:
    return 2 * number


def _at(place: int) -> int:
    return 2 * place + 1


_ZERO, _ONE, _TWO = map(_fixed, range(3))


class _Carry(NamedTuple):
    current: int
    next: int
    halves: int
    size: int


class Script:
    """What one launch of a relay does. `function` gives the number of a kernel among the relay's.

    The script works out those scalars that have `formulas`, and is given the others.

    The methods take and give operands as the script spells them.
    """

    def __init__(
        self, program: Program, kind: RelayKind, function: Callable[[int], int], formulas: Mapping[Quantity, Scalar]
    ) -> None:
        self._program, self._kind, self._function, self._formulas = program, kind, function, formulas
        self._words: list[int] = []
        self._derived: list[tuple[int, ...]] = []  # the lines for formulas
        self.given: dict[str, dict[Hashable, tuple[int, Any]]] = {x: {} for x in kind.most}  # places and arguments
        self._own_numbers: dict[Quantity, int] = {}
        self._aliases: dict[int, int] = {}
        self._next_places = dict(kind.first_own)
        self.widest = 1  # the most stages that run together

    @property
    def most_words(self) -> int:
        return len(self._words) + 5 * len(self._derived) + 3 * min(len(self._derived), DEEPEST_FORMULA)

    @property
    def words(self) -> list[int]:
        """The formulas come first, in rounds of those that do not need each other."""
        depths: Counter[int] = Counter()
        rounds: dict[int, list[int]] = defaultdict(list)
        for line in self._derived:
            *_, result, left, right = line
            depths[result] = 1 + max(depths[left], depths[right])
            rounds[depths[result]] += line
        return [*(word for x in rounds.values() for word in (3, OWN["round"], len(x), *x)), *self._words]

    def took(self, launch: Launch) -> bool:
        """Adds it, if there are parameters and places enough."""
        length, derived = len(self._words), len(self._derived)
        given = {kind: dict(own) for kind, own in self.given.items()}
        own = dict(self._own_numbers), dict(self._next_places)
        self._launch(launch)
        if not (fits := self._fits()):
            self._words[length:], self.given, (self._own_numbers, self._next_places) = [], given, own
            del self._derived[derived:]
        return fits

    def took_loop(self, loop: Loop, launches: Sequence[Launch], trips: int) -> bool:
        """So many `trips` at most, an even number, of which the scalar `loop.trip` counts the earlier batches.

        The carries end in the first of their halves.
        """
        buffers, batch = self._program.buffers, self._number(loop.trip)
        turn = self._compute("multiply", batch, _fixed(trips))
        end = self._compute("add", turn, _fixed(trips))
        limit = end if loop.limit is None else self._number(loop.limit)
        end, is_first = self._compute("least", end, limit), self._minus(_ONE, self._compute("differ", batch, _ZERO))
        moving = self._place_carries(loop, is_first)
        position = self._minus(self._minus(limit, _ONE), turn) if loop.reverse else turn
        rows = []
        for whole, row in loop.stacks:
            size = self._number(buffers[row].size)
            place = self._point([row], self._pointer(whole), self._compute("multiply", position, size))
            rows += [place, self._compute("multiply", size, _fixed(-1)) if loop.reverse else size]
        exits = [self._line(OWN["jump_if_equal"], 0, turn, end)]

        # Every member reads every line of every trip, and on a GPU a dozen take as long as a stage.
        top = len(self._words)
        if loop.guarded:
            self._line(BUILT_IN["stop_unless"], _ONE, moving[0].current)
            exits.append(self._line(OWN["jump_if_stopped"], 0))
        self._trip(loop, launches, position)
        self._line(OWN["move_on"], 2 * len(moving), *(place for own in moving for place in own[:2]), *rows)
        if loop.reverse:
            self._line(OWN["add"], position, position, _fixed(-1))
        self._line(OWN["count_and_repeat"], top - len(self._words), turn, end)

        for place in exits:
            self._words[place + 2] = len(self._words) - place
        odd = self._minus(turn, self._compute("multiply", self._compute("divide", turn, _TWO), _TWO))
        for current, _, halves, size in moving:
            self._line(BUILT_IN["copy"], odd, halves, current, size)
        return self._fits()

    def _place_carries(self, loop: Loop, is_first: int) -> list[_Carry]:
        """Those that take turns in two halves."""
        buffers, moving = self._program.buffers, []
        for carry in loop.carries:
            halves, size = self._pointer(carry.halves), self._number(buffers[carry.first].size)
            half = self._compute("divide", self._number(buffers[carry.halves].size), _TWO)
            places = self._point(carry.current, halves, _ZERO), self._point([carry.next], halves, half)
            if buffers[carry.halves].size:
                self._line(BUILT_IN["copy"], is_first, halves, self._pointer(carry.first), size)
                moving.append(_Carry(*places, halves, size))
        return moving

    def _trip(self, loop: Loop, launches: Sequence[Launch], position: int) -> None:
        self._own_numbers[loop.trip] = position
        for name, operation, left, right in loop.scalars:
            self._own_numbers[name] = self._compute(operation, self._number(left), self._number(right))
        for stages in phases(self._program, loop, launches, self._kind.gains_beside):
            self.widest = max(self.widest, len(stages))
            for number, launch in enumerate(stages):
                if number:
                    self._line(OWN["beside"])
                self._launch(launch)

    def _fits(self) -> bool:
        has_parameters = all(len(self.given[kind]) <= most for kind, most in self._kind.most.items())
        return has_parameters and max(self._next_places.values()) <= self._kind.table_length

    def _new_place(self, kind: str) -> int:
        self._next_places[kind] += 1
        return self._next_places[kind] - 1

    def _line(self, *words: int) -> int:
        self._words += [len(words) + 1, *words]
        return len(self._words) - len(words) - 1

    def _launch(self, launch: Launch) -> None:
        operand = {READ: self._pointer, WRITTEN: self._pointer, START: self._start}
        given = zip(self._program.kernels[launch.kernel].parameters, launch.arguments)
        arguments = [operand.get(kind, self._number)(argument) for kind, argument in given]
        self._line(len(BUILT_IN) + self._function(launch.kernel), self._number(launch.work_items), *arguments)

    def _compute(self, operation: str, left: int, right: int) -> int:
        result = _at(self._new_place(LONG))
        self._line(OWN[operation], result, left, right)
        return result

    def _minus(self, left: int, right: int) -> int:
        return self._compute("add", left, self._compute("multiply", right, _fixed(-1)))

    def _point(self, aliases: Sequence[int], base: int, offset: int) -> int:
        self._aliases |= dict.fromkeys(aliases, place := self._new_place(WRITTEN))
        self._line(OWN["point"], place, base, offset)
        return place

    def _parameter(self, kind: str, meaning: Hashable, argument: Any) -> int:
        return self.given[kind].setdefault(meaning, (self._kind.first[kind] + len(self.given[kind]), argument))[0]

    def _pointer(self, number: int) -> int:
        """The temporaries of one slot share theirs."""
        if number in self._aliases:
            return self._aliases[number]
        buffer = self._program.buffers[number]
        return self._parameter(WRITTEN, (TEMPORARY, buffer.place) if buffer.role == TEMPORARY else number, number)

    def _start(self, number: int) -> int:
        buffer = self._program.buffers[number]
        if number in self._aliases or buffer.role in (TEMPORARY, PREPARED):
            return _fixed(buffer.offset // np.dtype(buffer.dtype).itemsize)
        return _at(self._parameter(START, number, number))

    def _number(self, quantity: Quantity) -> int:
        if isinstance(quantity, int) and abs(quantity) < _BEYOND_A_WORD:
            return _fixed(quantity)
        if quantity not in self._own_numbers and (formula := self._formulas.get(quantity)):
            left, right = map(self._number, formula[2:])
            self._own_numbers[quantity] = result = _at(self._new_place(LONG))
            self._derived.append((5, OWN[formula.operation], result, left, right))
        return self._own_numbers.get(quantity) or _at(self._parameter(LONG, quantity, quantity))
