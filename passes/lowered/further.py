"""For kernels that compute several values at once."""

from __future__ import annotations

from dataclasses import dataclass

from axfuse.graph.tensor import Op


@dataclass(frozen=True)
class FurtherResult(Op):
    """Another result of the kernel that computes its input. That input's op says what each `name` means."""

    name: str

    @property
    def label(self) -> str:
        return self.name
