"""Reshaping a kernel's loops so that its indices become plain."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.kernel import Writer
from axfuse.graph.index import Index, IndexLike, Var, as_index, assign, counter, flatten, unflatten
from axfuse.graph.lengths import Size
from axfuse.graph.tensor import sizes
from axfuse.passes.analysis.inverse import divisions, extent
from axfuse.passes.lowered.values import Read, Store, Value, transform, walk


def with_offsets(values: Iterable[Value]) -> list[Value]:
    """`values` with each read's index flattened to one offset."""

    def flat(value: Value) -> Value:
        return replace(value, index=(flatten(value.index, sizes(value.tensor)),)) if isinstance(value, Read) else value

    return transform(values, flat)


def flat_stores(stores: Sequence[Store]) -> list[Store]:
    values = with_offsets(store.value for store in stores)
    return [replace(s, index=(flatten(s.index, sizes(s.tensor)),), value=value) for s, value in zip(stores, values)]


def all_forms(values: Iterable[Value], stores: Iterable[Store] = ()) -> list[Index]:
    stores = list(stores)
    inside = (form for value in walk([*values, *(store.value for store in stores)]) for form in value.forms)
    return list(dict.fromkeys([*(form for store in stores for form in store.forms), *inside]))


def spread(flat: Index, loops: Sequence[Var]) -> dict[Index, IndexLike]:
    """The loops' values at the position `flat` of their joint range."""
    return assign(loops, unflatten(flat, [loop.size for loop in loops]))


def declare(writer: Writer, flat: str, counts: Mapping[str, Size]) -> str:
    """C declarations of the named counters, the last one fastest, from the C variable `flat`."""
    block, loops = Block(writer), [Var(name, size) for name, size in counts.items()]
    writer.reaches(extent(loops))
    for loop, value in spread(counter(flat, extent(loops)), loops).items():
        block.lines.append(f"const {writer.index_type} {loop!r} = {block.index(value)};")
    return str(block)


class Reshaper:
    """Splits and merges loops. `changes`, one after another, take the original loops to the present ones.

    They hold only for `forms`, and must not be composed: a merge holds only once the splits have removed the
    divisions. `exact_changes` hold for any index, and take longer.
    """

    def __init__(self, forms: Iterable[Index]) -> None:
        self.forms = list(forms)
        self.changes: list[dict[Index, Index]] = []
        self.exact_changes: list[Mapping[Index, IndexLike]] = []
        self._made = 0

    def _loop(self, size: Size) -> Var:
        self._made += 1
        return Var(f"l{self._made}", size)

    def _apply(self, change: dict[Index, Index], exact: Mapping[Index, IndexLike] | None = None) -> None:
        self.forms = [form.substitute(change) for form in self.forms]
        self.changes.append(change)
        self.exact_changes.append(exact or change)

    def split(self, loops: Sequence[Var]) -> list[Var]:
        """Split each loop that an index divides by a factor of its length."""
        loops = list(loops)
        while found := next(((x, d) for x, d in divisions(self.forms) if _divides(x, d, loops)), None):
            place = loops.index(found[0])  # type: ignore[arg-type]
            coarse, fine = self._loop(loops[place].size // found[1]), self._loop(found[1])
            self._apply({loops[place]: coarse * fine.size + fine})
            loops[place : place + 1] = [coarse, fine]
        return loops

    def merge(self, loops: Sequence[Var]) -> list[Var]:
        """Merge neighbours that every index steps through as one."""
        merged = list(loops[:1])
        for inner in loops[1:]:
            outer = merged[-1]
            strides = [(form.stride(outer), form.stride(inner)) for form in self.forms]
            if all(fine is not None and coarse == fine * inner.size for coarse, fine in strides):
                merged[-1] = self._loop(outer.size * inner.size)
                self._apply({outer: as_index(0), inner: merged[-1]}, spread(merged[-1], [outer, inner]))
            else:
                merged.append(inner)
        return merged


def _divides(operand: Index, divisor: Size, loops: Sequence[Var]) -> bool:
    return isinstance(operand, Var) and operand in loops and operand.size % divisor == 0 and operand.size != divisor
