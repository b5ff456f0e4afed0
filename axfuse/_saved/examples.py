"""Made-up calls that lead to a program for each size class, since a saved file cannot compile one later."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from numbers import Integral

from axfuse._saved.bundle import Port
from axfuse.graph.axes import suggestion
from axfuse.graph.errors import Error
from axfuse.runtime.launch.quantities import Shapes

# Together they reach every class. The first have many divisors, since a graph may split or halve a length.
_LENGTHS = (96, 12, 384, 3072, 60, 840, 8, 7, 101)
_MOST_ELEMENTS = 2**28
_LONGEST_TRIED = 2**17  # in the search for the end of what a program assumes

Places = frozenset[tuple[int, int]]  # where one named length stands, as inputs and their axes


def length_names(ports: Sequence[Port]) -> list[list[int | str]]:
    """The inputs' shapes with a name for each open length. One that has none goes by its turn among its input's."""
    named = []
    for port in ports:
        turns = itertools.count()
        named.append([f"open length {next(turns)}" if length is None else length for length in port.shape or ()])
    return named


def open_names(ports: Sequence[Port]) -> list[str]:
    return list(dict.fromkeys(x for shape in length_names(ports) for x in shape if isinstance(x, str)))


def free_lengths(ports: Sequence[Port], chosen: Collection[str]) -> list[Places]:
    """The open ones that were not chosen."""
    named = [(x, (number, axis)) for number, shape in enumerate(length_names(ports)) for axis, x in enumerate(shape)]
    return [frozenset(place for x, place in named if x == name) for name in open_names(ports) if name not in chosen]


def checked_lengths(lengths: Mapping[str, int | Sequence[int]] | None, ports: Sequence[Port]) -> dict[str, list[int]]:
    if not isinstance(lengths, Mapping | None):
        raise Error(f'lengths maps the names of open lengths to their values, as in {{"N": [1, 8]}}, not {lengths!r}.')
    names, checked = open_names(ports), {}
    for name, given in (lengths or {}).items():
        if name not in names:
            listed = ", ".join(f'"{each}"' for each in names) or "none"
            raise Error(f'no open length is named "{name}". The inputs have {listed}.{suggestion([str(name)], names)}')
        values = list(given) if isinstance(given, Sequence) else [given]
        if not values or not all(isinstance(value, Integral) and int(value) >= 0 for value in values):
            raise Error(f'the length "{name}" takes one or more integers from 0 up, but got {given!r}.')
        checked[name] = list(map(int, values))
    return checked


def example_shapes(ports: Sequence[Port], chosen: Mapping[str, Sequence[int]]) -> list[Shapes]:
    """The likeliest to be valid come first. Of three or more free lengths, all but the first move together."""
    free = [name for name in open_names(ports) if name not in chosen]
    groups = [[name] for name in free] if len(free) <= 2 else [free[:1], free[1:]]
    options: list[Sequence[int]] = [(*_LENGTHS, *[1] * (len(group) == 1)) for group in groups]
    groups += [[name] for name in chosen]
    options += chosen.values()
    named, examples = length_names(ports), []
    for picks in sorted(itertools.product(*map(enumerate, options)), key=lambda picks: sum(n for n, _ in picks)):
        values = {name: value for group, (_, value) in zip(groups, picks) for name in group}
        examples.append(tuple(tuple(values[x] if isinstance(x, str) else x for x in shape) for shape in named))
    sizes = [sum(map(math.prod, shapes)) for shapes in examples]
    most = max(_MOST_ELEMENTS, 16 * min(sizes)) if free else math.inf
    return [shapes for shapes, size in zip(examples, sizes) if size <= most]


def edges(shapes: Shapes, free: Sequence[Places], holds: Callable[[Shapes], bool]) -> Iterator[Shapes]:
    """For each free length other than 1, a greater and a smaller value at which `holds` turns false, if it does."""
    for places in free:
        number, axis = min(places)
        start = shapes[number][axis]
        for outside in (2, max(_LONGEST_TRIED, start)) if start > 1 else ():
            inside = start
            if holds(_with_length(shapes, places, outside)):
                continue
            while abs(outside - inside) > 1:
                middle = (inside + outside) // 2
                inside, outside = (middle, outside) if holds(_with_length(shapes, places, middle)) else (inside, middle)
            if sum(map(math.prod, edge := _with_length(shapes, places, outside))) <= _MOST_ELEMENTS:
                yield edge


def _with_length(shapes: Shapes, places: Places, value: int) -> Shapes:
    return tuple(
        tuple(value if (number, axis) in places else length for axis, length in enumerate(shape))
        for number, shape in enumerate(shapes)
    )
