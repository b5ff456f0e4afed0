"""One kernel's text and launch, and the bookkeeping behind them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from axfuse.codegen import program
from axfuse.codegen.emit.c_types import memory_type
from axfuse.codegen.emit.reach import envelope, magnitude
from axfuse.codegen.program import Kernel
from axfuse.graph.digest import digest
from axfuse.graph.dtypes import FLOAT32, FLOAT64, DType
from axfuse.graph.errors import DeviceError
from axfuse.graph.lengths import Atom, Formula, Length, Size, product, surely_at_least, typical
from axfuse.graph.tensor import Op, Tensor
from axfuse.passes.fusion.groups import Group
from axfuse.passes.pipeline import operations
from axfuse.passes.target import Target

if TYPE_CHECKING:
    import jinja2


@dataclass(frozen=True, eq=False)
class GroupKernel:
    """A kernel with what it is launched on, as tensors. Its parameters take these in the order of the fields."""

    code: Kernel
    work_items: Size
    arguments: tuple[Tensor, ...]  # buffers
    placed: tuple[Tensor, ...]  # those of them whose first element's position in the buffer is a further argument
    scalars: tuple[Size, ...]  # the `numbers` of its group follow
    lookups: tuple[Tensor, ...]  # the nodes whose indices it checks; the last arguments say where faults go
    outputs: frozenset[Tensor]
    groups: tuple[Group, ...]
    reach: Size  # of its indices, if they are 32 bits wide
    streams_weights: bool

    @property
    def name(self) -> str:
        return self.code.name

    @property
    def source(self) -> str:
        return self.code.source

    @property
    def group_size(self) -> int:
        return self.code.group_size

    def __repr__(self) -> str:
        return repr(self.code)


@dataclass(frozen=True)
class Zeros(Op):
    """The only buffers that a template may add to those of its groups."""


class Writer:
    """Collects what the statements of one kernel turn out to need."""

    def __init__(
        self, target: Target, index_type: str, has_offset: Callable[[Tensor], bool], prepared: Collection[Tensor] = ()
    ) -> None:
        self.target, self.index_type, self._has_offset = target, index_type, has_offset
        self.prepared = prepared  # by the setup, so that no launch of a call writes them
        self.reach: Size = 0  # no index is greater
        self.may_assume = not target.has.work_groups
        self.assumed: dict[Size, None] = {}  # none of these is negative
        self._scalars: dict[tuple[Size, bool], str] = {}
        self.buffers: dict[Tensor, str] = {}
        self.outputs: set[Tensor] = set()
        self.lookups: dict[Tensor, int] = {}
        self.attributes: list[str] = []
        self.helpers: dict[tuple[str, int], None] = {}
        self.uses_double = self.streams_weights = False
        self._names = 0
        self._zeros: dict[tuple[int, DType], Tensor] = {}

    def fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def reaches(self, size: Size) -> None:
        self.reach = envelope(self.reach, magnitude(size))

    def size(self, size: Size) -> str:
        """A number, or an expression of parameters.

        A GPU reads a parameter for nothing. A CPU has few registers for them, so it gets one for each product of
        unknowns, and its compiler sees which sizes differ by a constant.
        """
        if isinstance(size, int):
            return str(size)
        self.reaches(size)
        if self.target.has.work_groups or isinstance(size, Atom):
            return self._parameter(size)
        terms = [self._parameter(product(atoms)) + f" * {c}" * (c != 1) for atoms, c in size.terms]
        text = " + ".join(terms + [str(size.constant)] * bool(size.constant)).replace("+ -", "- ")
        return f"({text})" if " " in text else text

    def _parameter(self, size: Size) -> str:
        return self._scalars.setdefault((size, False), f"size{len(self._scalars)}")

    def quotient(self, numerator: str, divisor: Size) -> str:
        """Of an unsigned index. The host works out a multiplier for an open divisor, as compilers do for a number."""
        if isinstance(divisor, int):
            return f"{numerator} / {divisor}"
        if self.index_type == "long":
            return f"{numerator} / max({self.size(divisor)}, 1L)"
        factor, shift = (Formula(name, divisor, 31) for name in ("reciprocal", "shift"))
        names = [self._scalars.setdefault((x, True), f"by{len(self._scalars)}") for x in (factor, shift)]
        return f"(uint)((ulong){numerator} * {names[0]} >> {names[1]})"

    def assume(self, size: Size, least: int, even_if_unusual: bool = False) -> bool:
        """Whether the code may count on `size >= least`. For other calls the kernel then gets a second body.

        By default it may not if the typical call is one of those.
        """
        if surely_at_least(size, least):
            return True
        if granted := self.may_assume and (even_if_unusual or typical(size) >= least):
            self.assumed[size - least] = None
        return granted

    def buffer(self, tensor: Tensor, written: bool = False) -> str:
        if tensor not in self.buffers:
            inputs = len(self.buffers) - len(self.outputs)
            self.buffers[tensor] = f"out{len(self.outputs)}" if written else f"in{inputs}"
            self.outputs.update([tensor] * written)
            self.uses_double |= tensor.dtype == FLOAT64
        return self.buffers[tensor]

    def zeros(self, length: int, dtype: DType) -> str:
        """A buffer for a pointer that has to read zeros."""
        if (length, dtype) not in self._zeros:
            self._zeros[length, dtype] = Tensor(Zeros(), (), {"zeros": length}, dtype)
        return self.buffer(self._zeros[length, dtype])

    def helper(self, name: str, width: int) -> str:
        """The name of a function from helpers.cl.j2, functions.cl.j2 or dots.cl.j2, which the kernel now includes."""
        self.helpers[name, width] = None
        return f"{name}{width}"

    def unaligned(self, verb: str, dtype: DType, width: int) -> str:
        """The function to "load" or "store" a vector anywhere in a buffer."""
        by_pointer = dtype == FLOAT32 and "slow_vector_loads" in self.target.quirks
        return self.helper(f"{verb}_x", width) if by_pointer else f"v{verb}{width}"

    def fault_slot(self, node: Tensor) -> str:
        return f"faults + 2 * (first_fault + {self.lookups.setdefault(node, len(self.lookups))})"

    def kernel(self, groups: Iterable[Group], body: str, work_items: Size, group_size: int) -> GroupKernel:
        groups = tuple(groups)
        if self.uses_double and not self.target.fp64:
            origin = groups[0].nodes[-1].origin
            raise DeviceError(f"this device has no float64, which the op made at {origin} needs. Use float32.")
        arguments = sorted(self.buffers, key=self.outputs.__contains__)
        parameters = [
            f"global {'const ' * (x not in self.outputs)}{memory_type(x.dtype)} *restrict {self.buffers[x]}"
            f" /* {x.dtype}{list(x.shape)} */"
            for x in arguments
        ]
        placed = tuple(x for x in arguments if self._has_offset(x))
        starts = [self.buffers[x] for x in placed]
        parameters += [f"const long {name}_start" for name in starts]
        parameters += [f"const {'uint' if raw else self.index_type} {name}" for (_, raw), name in self._scalars.items()]
        parameters += [f"const int number{place}" for place in range(len(groups[0].numbers))]
        parameters += ["global long *faults", "const int first_fault"] * bool(self.lookups)
        labels = [node.op.label for group in groups for node in operations(group.nodes)] or ["copy"]
        text = render(
            "emit/kernel",
            writer=self,
            labels=labels,
            parameters=parameters,
            starts=starts,
            body=body,
            group_size=group_size,
        )
        stem = "_".join(list(dict.fromkeys(re.findall(r"[a-z0-9_]+", " ".join(labels))))[:5])
        name = f"{stem}_{digest(text)[:12]}"
        kinds = "".join(program.WRITTEN if x in self.outputs else program.READ for x in arguments)
        index_kind = program.INT if self.index_type == "int" else program.LONG
        kinds += program.START * len(placed) + "".join(
            program.UNSIGNED if raw else index_kind for _, raw in self._scalars
        )
        kinds += program.INT * len(groups[0].numbers) + (program.READ + program.INT) * bool(self.lookups)
        source = _indented(text.replace("KERNEL_NAME", name))
        code = Kernel(name, source, kinds, group_size, lone_items=not self.target.has.work_groups)
        lookups, outputs = tuple(self.lookups), frozenset(self.outputs)
        scalars, reach = tuple(size for size, _ in self._scalars), self.reach if self.index_type == "int" else 0
        launched_on = tuple(arguments), placed, scalars, lookups, outputs
        return GroupKernel(code, work_items, *launched_on, groups, reach, self.streams_weights)


_WRITER: ContextVar[Writer] = ContextVar("writer")


@cache
def _environment() -> jinja2.Environment:
    import jinja2  # a warm start does without it

    return jinja2.Environment(
        loader=jinja2.PackageLoader("axfuse.codegen", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=lambda value: _WRITER.get().size(value) if isinstance(value, Length) else value,
    )


def render(template: str, **names: Any) -> str:
    """An open length is printed as a parameter of the kernel that `names["kernel"]` writes."""
    token = _WRITER.set(getattr(names.get("kernel"), "writer", None))  # type: ignore[arg-type]
    try:
        return _environment().get_template(f"{template}.cl.j2").render(names)
    finally:
        _WRITER.reset(token)


def _indented(text: str) -> str:
    """Hooks return bare statements, so indentation is worked out here, from the brackets."""
    lines, depth = [], 0
    for line in filter(None, map(str.strip, text.splitlines())):
        depth -= line.startswith(("}", ")"))
        lines.append("    " * depth + line)
        depth += line.endswith(("{", "("))
    return "\n".join(lines) + "\n"
