"""One kernel's text and launch, and the bookkeeping behind them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from axfuse.codegen import program
from axfuse.codegen.emit.c_types import memory_type
from axfuse.codegen.program import Kernel
from axfuse.graph.digest import digest
from axfuse.graph.dtypes import FLOAT32, FLOAT64, DType
from axfuse.graph.errors import DeviceError
from axfuse.graph.lengths import Size
from axfuse.graph.tensor import Op, Tensor, sizes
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
    scalars: tuple[Size, ...]
    lookups: tuple[Tensor, ...]  # the nodes whose indices it checks; the last arguments say where faults go
    outputs: frozenset[Tensor]
    groups: tuple[Group, ...]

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

    def __init__(self, target: Target, index_type: str, has_offset: Callable[[Tensor], bool]) -> None:
        self.target, self.index_type, self._has_offset = target, index_type, has_offset
        self.largest_index = 0
        self.buffers: dict[Tensor, str] = {}
        self.outputs: set[Tensor] = set()
        self.lookups: dict[Tensor, int] = {}
        self.helpers: dict[tuple[str, int], None] = {}
        self.uses_double = False
        self._names = 0
        self._zeros: dict[tuple[int, DType], Tensor] = {}

    def fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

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
        """The name of a function from emit/helpers.cl.j2, which the kernel will now include."""
        self.helpers[name, width] = None
        return f"{name}{width}"

    def unaligned(self, verb: str, dtype: DType, width: int) -> str:
        """The function to "load" or "store" a vector anywhere in a buffer."""
        by_pointer = dtype == FLOAT32 and "slow_vector_loads" in self.target.quirks
        return self.helper(f"{verb}_x", width) if by_pointer else f"v{verb}{width}"

    def fault_slot(self, node: Tensor) -> str:
        return f"faults + 2 * (first_fault + {self.lookups.setdefault(node, len(self.lookups))})"

    def kernel(self, groups: Iterable[Group], body: str, work_items: int, group_size: int) -> GroupKernel:
        groups = tuple(groups)
        if self.uses_double and not self.target.fp64:
            origin = groups[0].nodes[-1].origin
            raise DeviceError(f"this device has no float64, which the op made at {origin} needs. Use float32.")
        arguments = sorted(self.buffers, key=self.outputs.__contains__)
        parameters = [
            f"global {'const ' * (x not in self.outputs)}{memory_type(x.dtype)} *restrict {self.buffers[x]}"
            f" /* {x.dtype}{list(sizes(x))} */"
            for x in arguments
        ]
        placed = tuple(x for x in arguments if self._has_offset(x))
        starts = [self.buffers[x] for x in placed]
        parameters += [f"const long {name}_start" for name in starts]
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
        kinds += program.START * len(placed) + (program.READ + program.INT) * bool(self.lookups)
        source = _indented(text.replace("KERNEL_NAME", name))
        code = Kernel(name, source, kinds, group_size, lone_items=not self.target.has.work_groups)
        lookups, outputs = tuple(self.lookups), frozenset(self.outputs)
        return GroupKernel(code, work_items, tuple(arguments), placed, (), lookups, outputs, groups)


@cache
def _environment() -> jinja2.Environment:
    import jinja2  # a warm start does without it

    return jinja2.Environment(
        loader=jinja2.PackageLoader("axfuse.codegen", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )


def render(template: str, **names: Any) -> str:
    return _environment().get_template(f"{template}.cl.j2").render(names)


def _indented(text: str) -> str:
    """Hooks return bare statements, so indentation is worked out here, from the brackets."""
    lines, depth = [], 0
    for line in filter(None, map(str.strip, text.splitlines())):
        depth -= line.startswith(("}", ")"))
        lines.append("    " * depth + line)
        depth += line.endswith(("{", "("))
    return "\n".join(lines) + "\n"
