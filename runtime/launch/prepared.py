"""Packed and folded weights. Plans that make one in the same way share it, so a new input shape packs nothing again."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import pyopencl as cl

from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.tensor import Tensor
from axfuse.runtime.device import memory
from axfuse.runtime.device.devices import Device
from axfuse.runtime.plan import Plan


@dataclass(eq=False)
class _Shared:
    buffer: cl.Buffer
    holds: str | None = None  # the recipe of its values, with the versions of the variables


class Prepared:
    """The results of one plan's setup kernels."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self._kernels = plan.setup_kernels
        recipes = self._recipes(lambda leaf: id(leaf.op))  # whoever shares a buffer keeps those leaves alive
        self.shared: dict[Tensor, _Shared] = {}
        for tensor in plan.prepared:
            shared = device.prepared.get(recipes[tensor]) or _Shared(memory.allocate(device, memory.byte_size(tensor)))
            self.shared[tensor] = device.prepared[recipes[tensor]] = shared

    def refresh(self, launch: Callable[[int], object]) -> None:
        """Launch, by their numbers, the setup kernels that lead to a buffer whose values are out of date."""
        recipes = self._recipes(lambda x: (id(x.op), x.op.contents.version if isinstance(x, Variable) else 0))
        current = {tensor for tensor, shared in self.shared.items() if shared.holds == recipes[tensor]}
        wanted, numbers = set(self.shared) - current, []
        for number, kernel in reversed(list(enumerate(self._kernels))):
            if not wanted.isdisjoint(kernel.outputs):
                numbers.append(number)
                wanted.update(tensor for tensor in kernel.arguments if tensor not in current)
        for number in reversed(numbers):
            launch(number)
        for tensor, shared in self.shared.items():
            shared.holds = recipes[tensor]

    def forget(self) -> None:
        for shared in self.shared.values():
            shared.holds = None

    def _recipes(self, identify: Callable[[Tensor], object]) -> dict[Tensor, str]:
        """For each result, a digest of the kernels and the leaves behind it."""
        recipes: dict[Tensor, str] = {}
        for kernel in self._kernels:
            inputs = [recipes.get(x) or identify(x) for x in kernel.arguments if x not in kernel.outputs]
            own = uuid.uuid4() if kernel.lookups else None  # each plan has to report its own bad indices
            digest = hashlib.sha256(repr([kernel.name, kernel.work_items, inputs, own]).encode()).hexdigest()
            recipes |= {x: f"{digest} {n}" for n, x in enumerate(kernel.arguments) if x in kernel.outputs}
        return recipes
