"""Variables under sharding: every rank starts from the first rank's values, and holds a copy or a piece of them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from axfuse.graph.errors import Error
from axfuse.graph.primitives.leaves import Contents, State, Variable
from axfuse.graph.tensor import fixed_shape
from axfuse.passes.sharding.splits import Partition, Split
from axfuse.runtime.distributed.ranks import World


@dataclass(eq=False)
class _Piece:
    """One rank's part of a variable. After an update, the pieces are the only place where its values are."""

    variable: Variable
    split: Split
    world: World
    version: int | None = None  # of the whole variable, when this was its piece

    def read(self) -> np.ndarray:
        world, (axis, cuts) = self.world, self.split
        world.meet(f"is reading the sharded {self.variable.op.label} {self.variable.axes.names}")
        with world.in_step():
            own = np.moveaxis(self.variable.numpy(), axis, 0)
            whole = np.empty((cuts[-1], *own.shape[1:]), own.dtype)
            whole[cuts[world.rank] : cuts[world.rank + 1]] = own
            world.wait(world.start_gather(whole, cuts, lane=0))
        return np.ascontiguousarray(np.moveaxis(whole, 0, axis))


@dataclass(eq=False)
class _Record:
    agreed: int | None = None  # the version at which the ranks last had the same values
    pieces: dict[Split, _Piece] = field(default_factory=dict)


# Executors share variables, and so they share the pieces.
_records: weakref.WeakKeyDictionary[Contents, _Record] = weakref.WeakKeyDictionary()


def blank_piece(variable: Variable, split: Split, rank: int) -> Variable:
    axes = split.axes(variable.axes, rank)
    zeros = np.broadcast_to(np.zeros((), variable.dtype), [axis.length or 0 for axis in axes])
    return Variable(State(variable.name, Contents(zeros)), (), axes, variable.dtype, variable.origin)


class SharedVariables:
    """The variables of one sharded executor."""

    def __init__(self, variables: Sequence[Variable], partition: Partition, world: World) -> None:
        self._variables, self._world = list(variables), world
        self._records = [_records.setdefault(variable.op.contents, _Record()) for variable in variables]
        self._pieces: dict[Variable, _Piece] = {}
        for variable, record in zip(variables, self._records):
            if split := partition.of_variable(variable):
                piece = _Piece(blank_piece(variable, split, world.rank), split, world)
                self._pieces[variable] = record.pieces.setdefault(split, piece)

    def local(self, variable: Variable) -> Variable:
        """What this rank's kernels use for `variable`."""
        return self._pieces[variable].variable if variable in self._pieces else variable

    def changed(self) -> list[int]:
        """The numbers of those that are new, or that something other than a sharded executor has changed."""
        pairs = enumerate(zip(self._variables, self._records))
        return [number for number, (variable, record) in pairs if record.agreed != variable.op.contents.version]

    def equalise(self, changed: Sequence[Sequence[int]]) -> None:
        """Make ready for a call, given each rank's `changed`."""
        for rank, numbers in enumerate(changed):
            if stray := set(numbers).difference(changed[0]):
                variable = self._variables[min(stray)]
                raise Error(
                    f"{variable.op.label} {variable.axes}, made at {variable.origin}, was changed on rank {rank} but "
                    "not on rank 0. Assign it on every rank, or on rank 0 alone."
                )
        with self._world.in_step():
            for number in changed[0] if self._world.size > 1 else ():
                self._take_from_first_rank(self._variables[number])
            for variable, record in zip(self._variables, self._records):
                contents, piece = variable.op.contents, self._pieces.get(variable)
                record.agreed = contents.version
                if piece is None and isinstance(contents.values, _Piece):
                    contents.values = contents.values.read()
                elif piece and piece.version != contents.version:
                    piece.variable.assign(variable.numpy()[piece.split.key(self._world.rank)])
                    piece.version = contents.version

    def _take_from_first_rank(self, variable: Variable) -> None:
        values = np.empty(fixed_shape(variable), variable.dtype) if self._world.rank else variable.numpy()
        self._world.broadcast(values)
        variable.assign(values)

    def note_updates(self, updated: Sequence[Variable]) -> None:
        """A call has given new values to `local` of each of these."""
        for variable in updated:
            contents = variable.op.contents
            if piece := self._pieces.get(variable):
                contents.version += 1
                contents.values, piece.version = piece, contents.version
            _records[contents].agreed = contents.version
