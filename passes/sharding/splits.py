"""How an axis is cut among ranks, and how a cut passes through an index map."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from axfuse.graph.axes import Axes
from axfuse.graph.errors import AxisError
from axfuse.graph.index import Index, IndexLike, assign, counters, needed
from axfuse.graph.primitives.views import IndexMap
from axfuse.graph.tensor import Tensor

Cuts: TypeAlias = tuple[int, ...]  # rank r holds the positions from cuts[r] up to cuts[r + 1]


class Split(NamedTuple):
    """The axis of a tensor that is cut, by position."""

    axis: int
    cuts: Cuts

    def span(self, rank: int) -> range:
        return range(self.cuts[rank], self.cuts[rank + 1])

    def key(self, rank: int) -> tuple[slice, ...]:
        """The NumPy index of a rank's piece."""
        return (*[slice(None)] * self.axis, slice(self.cuts[rank], self.cuts[rank + 1]))

    def axes(self, whole: Axes, rank: int) -> Axes:
        return whole.resized({whole[self.axis].name: len(self.span(rank))})

    def positions(self, whole: Axes, rank: int) -> list[Index]:
        """Where each element of a rank's piece lies in the whole, as forms over the piece's counters."""
        index = list(counters(self.axes(whole, rank).extents))
        index[self.axis] += self.cuts[rank]
        return index


@dataclass(frozen=True)
class Partition:
    """The axis `name` shared among `ranks`, as `rank` sees it."""

    name: str
    rank: int
    ranks: int
    given: Mapping[int, Cuts] = field(default_factory=dict)  # by whole length, where the callers made the cuts
    state: Mapping[Tensor, Split] = field(default_factory=dict)  # variables that are cut along another axis

    def cuts(self, length: int) -> Cuts:
        """As `numpy.array_split` cuts, unless others were given."""
        share, extra = divmod(length, self.ranks)
        return self.given.get(length) or cuts_between([share + (rank < extra) for rank in range(self.ranks)])

    def by_name(self, axes: Axes) -> Split | None:
        if self.name not in axes:
            return None
        if axes[self.name].length is None:
            raise AxisError(f'cannot shard "{self.name}" while its length is open.')
        return Split(axes.position(self.name), self.cuts(axes[self.name].length))

    def held(self, axes: Axes) -> Split | None:
        """`by_name`, except that an axis of length 1 stays whole: index maps do not mention it."""
        split = self.by_name(axes)
        return split if split and split.cuts[-1] > 1 and 0 not in axes.lengths else None

    def of_variable(self, variable: Tensor) -> Split | None:
        return self.state.get(variable) or self.held(variable.axes)


def cuts_between(lengths: Sequence[int]) -> Cuts:
    return (0, *itertools.accumulate(lengths))


def split_of_view(op: IndexMap, view: Axes, source: Split) -> Split | None:
    """The split of a view with which each rank reads only its own piece of the source."""
    candidates = _rescaled(source.cuts, view)
    return next((split for split in candidates if _stays_local(op, view, split, source)), None)


def split_of_source(op: IndexMap, view: Axes, split: Split, source: Axes) -> Split | None:
    """The converse, for a fold: the split of the source with which each rank reaches only its own piece."""
    candidates = _rescaled(split.cuts, source)
    return next((each for each in candidates if _stays_local(op, view, split, each)), None)


def local_map(op: IndexMap, view: Axes, split: Split, source: Split | None, rank: int) -> IndexMap:
    """`op` from a rank's piece of the view to its piece of the source, or to the whole source."""
    values = _placed(view, split, rank)
    index = [form.substitute(values) for form in op.index]
    if source:
        index[source.axis] -= source.cuts[rank]
    return replace(op, index=tuple(index), guards=needed(guard.substitute(values) for guard in op.guards))


def _placed(whole: Axes, split: Split, rank: int) -> dict[Index, IndexLike]:
    return assign(counters(whole.extents), split.positions(whole, rank))


def _rescaled(cuts: Cuts, axes: Axes) -> Iterator[Split]:
    """The same cuts on each axis that can take them in proportion, as a merged batch does."""
    for position, length in enumerate(axes.lengths):
        if length and length > 1 and all(cut * length % cuts[-1] == 0 for cut in cuts):
            yield Split(position, tuple(cut * length // cuts[-1] for cut in cuts))


def _stays_local(op: IndexMap, view: Axes, split: Split, source: Split) -> bool:
    """Every rank is checked, so that all come to the same answer."""
    form, counter = op.index[source.axis], counters(view.extents)[split.axis]
    if form == counter or counter not in form.variables:
        return form == counter and split.cuts == source.cuts
    for rank in range(len(split.cuts) - 1):
        if own := source.span(rank):
            reached = form.substitute(_placed(view, split, rank))
            if not (reached - own.start).is_below(len(own)):
                return False
    return True
