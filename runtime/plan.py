"""A plan: the kernels and the memory layout of one computation at one set of input shapes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from axfuse.codegen.emit.kernel import Kernel
from axfuse.codegen.generate import Generator
from axfuse.graph.primitives.leaves import Constant, Variable
from axfuse.graph.tensor import METHODS, Tensor
from axfuse.graph.walk import in_order
from axfuse.passes.context import Context
from axfuse.passes.fusion.bundles import bundle
from axfuse.passes.fusion.groups import Group
from axfuse.passes.pipeline import operations, optimise
from axfuse.passes.rewrites.sparse_updates import ScatterInPlace
from axfuse.runtime.build import cache
from axfuse.runtime.collector import collector_paused
from axfuse.runtime.device.memory import byte_size, lifetimes, share_slots


class Plan:
    """What the compiler made of a graph. Making one needs no device and allocates nothing.

    Public: `kernels` are the launches of each call, in order. `setup_kernels` pack and fold weights, and run at the
    first call and after a variable that they read has changed. `rewrites` maps each pass to how often it fired,
    `op_count` counts the ops as built, and `peak_bytes` is the device memory that the plan uses.
    """

    @collector_paused()
    def __init__(
        self, roots: Sequence[Tensor], inputs: Sequence[Tensor], context: Context, disabled: Collection[str] = ()
    ) -> None:
        self.context, self.inputs = context, list(inputs)
        self.optimised = optimise(roots, context, disabled)
        self.roots, self.rewrites = self.optimised.roots, self.optimised.rewrites
        self.op_count = len(operations(in_order(roots)))
        groups, generator = self.optimised.groups, Generator(context.target, self.roots, cache)
        each_call = [group for group in groups if not group.hoisted]
        bundles = self._bundles(each_call, "fuse_kernels" not in disabled)
        self.setup_kernels: list[Kernel] = [k for group in groups if group.hoisted for k in generator.kernels([group])]
        kernels = [kernel for launch in bundles for kernel in generator.kernels(launch)]
        self.in_place = {root for root in self.roots if isinstance(root.op, ScatterInPlace)}
        self.kernels: list[Kernel] = sorted(kernels, key=lambda kernel: not kernel.outputs.isdisjoint(self.in_place))

        self.launches = [*self.setup_kernels, *self.kernels]
        used = dict.fromkeys(tensor for kernel in self.launches for tensor in kernel.arguments)
        self.variables = [tensor for tensor in used if isinstance(tensor, Variable)]
        self.constants = [tensor for tensor in used if isinstance(tensor.op, Constant)]
        read_each_call = {tensor for kernel in self.kernels for tensor in kernel.arguments}
        self.prepared = [x for kernel in self.setup_kernels for x in kernel.outputs if x in read_each_call]
        written = {tensor for kernel in self.launches for tensor in kernel.outputs}
        self.lifetimes = lifetimes(self.launches, written - {*self.roots, *self.prepared})
        self.slots = share_slots(self.lifetimes)

        self.held = [
            *(x for x in self.inputs if x in used),
            *(root for root in self.roots if root not in self.in_place),
            *self.variables,
            *self.constants,
            *self.prepared,
        ]
        self.peak_bytes = sum(map(byte_size, self.held)) + sum(slot.size for slot in self.slots)

    def _bundles(self, groups: Sequence[Group], share: bool) -> list[list[Group]]:
        """The groups of each launch."""
        return bundle(groups, self.context.target) if share else [[group] for group in groups]

    def _repr_svg_(self) -> Any:
        """Notebooks draw the graph."""
        return METHODS["picture"](self) if "picture" in METHODS else None

    def __repr__(self) -> str:
        return f"<plan: {self.op_count} ops in {len(self.kernels)} kernels, {self.peak_bytes:,} bytes>"
