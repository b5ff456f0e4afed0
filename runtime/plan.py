"""A plan: what users may know of a program at the shapes of one call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from axfuse.codegen.compilation import Compilation
from axfuse.codegen.program import Kernel, Launch
from axfuse.graph.tensor import METHODS
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.launch.runnable import Runnable


class Plan:
    """What the compiler made of a graph. Making one builds no kernel and allocates nothing.

    Public: `kernels` are the launches of each call, in order. `setup_kernels` pack and fold weights, and run at the
    first call and after a variable that they read has changed. `rewrites` maps each pass to how often it fired,
    `op_count` counts the ops as built, and `peak_bytes` is the device memory that the plan uses.
    """

    def __init__(self, compiler: Compiler, runnable: Runnable, values: Values) -> None:
        self.compiler, self.runnable, self.values = compiler, runnable, values
        self.program = runnable.program
        self.rewrites, self.op_count = self.program.rewrites, self.program.op_count

    @property
    def kernels(self) -> list[Kernel]:
        return self._kernels(self.program.launches())

    @property
    def setup_kernels(self) -> list[Kernel]:
        return self._kernels(self.program.setup)

    @property
    def peak_bytes(self) -> int:
        return self.runnable.footprint.peak_bytes(self.values)

    @property
    def compilation(self) -> Compilation:
        """The stages and groups behind the program. The passes run again for them, once."""
        return self.compiler.compilation

    def _kernels(self, launches: Iterable[Launch]) -> list[Kernel]:
        kernels, values = self.program.kernels, Values(self.values)
        values.compute(self.program.scalars)
        return [kernels[launch.kernel] for launch in launches if values.get(launch.work_items, launch.work_items)]

    def _repr_svg_(self) -> Any:
        """Notebooks draw the graph."""
        return METHODS["picture"](self) if "picture" in METHODS else None

    def __repr__(self) -> str:
        return f"<plan: {self.op_count} ops in {len(self.kernels)} kernels, {self.peak_bytes:,} bytes>"
