"""Kernels that were written before, in this plan or in another process. Writing them is most of a warm start."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from axfuse import codegen, graph, passes
from axfuse.codegen.emit.kernel import Kernel, zeros
from axfuse.graph.tensor import Tensor, count
from axfuse.passes.context import Target
from axfuse.passes.fusion.groups import Group

_TENSOR_LISTS = ("arguments", "placed", "outputs", "lookups")


class Storage(Protocol):
    """An entry comes back whole, or not at all."""

    def load(self, name: str) -> bytes | None: ...
    def save(self, name: str, contents: bytes) -> None: ...


class Library:
    """An entry has numbers for its tensors: those of the signature, and then the zeros that its template added."""

    def __init__(self, target: Target, storage: Storage) -> None:
        self._storage, self._context = storage, f"{_compiler_digest()} {target!r}"
        self._entries: dict[str, dict[str, Any]] = {}
        self._zeros: dict[str, list[Tensor]] = {}

    def find(self, signature: str, tensors: Sequence[Tensor], groups: Sequence[Group]) -> Kernel | None:
        if signature not in self._entries:
            if (stored := self._storage.load(self._name(signature))) is None:
                return None
            self._entries[signature] = json.loads(stored)
            self._zeros[signature] = [zeros(*each) for each in self._entries[signature]["zeros"]]
        entry, numbered = self._entries[signature], [*tensors, *self._zeros[signature]]
        arguments, placed, outputs, lookups = (tuple(numbered[n] for n in entry[kind]) for kind in _TENSOR_LISTS)
        launch = entry["name"], entry["source"], entry["work_items"], entry["group_size"]
        return Kernel(*launch, arguments, placed, frozenset(outputs), lookups, tuple(groups))

    def add(self, signature: str, tensors: Sequence[Tensor], kernel: Kernel) -> None:
        numbers = {tensor: number for number, tensor in enumerate(dict.fromkeys([*tensors, *kernel.arguments]))}
        self._zeros[signature] = added = list(numbers)[len(tensors) :]
        self._entries[signature] = entry = {
            **{name: getattr(kernel, name) for name in ("name", "source", "work_items", "group_size")},
            **{kind: [numbers[tensor] for tensor in getattr(kernel, kind)] for kind in _TENSOR_LISTS},
            "zeros": [(count(tensor), tensor.dtype.name) for tensor in added],
        }
        self._storage.save(self._name(signature), json.dumps(entry).encode())

    def _name(self, signature: str) -> str:
        return hashlib.sha256(f"{self._context} {signature}".encode()).hexdigest()[:40] + ".json"


@cache
def _compiler_digest() -> str:
    """Any edit to the compiler outdates what it wrote. Without its source, nothing from another process is trusted."""
    digest = hashlib.sha256()
    for package in (graph, passes, codegen):
        folder = Path(package.__path__[0])
        if not (sources := sorted(folder.rglob("*.py"))):
            return uuid.uuid4().hex
        for path in (*sources, *sorted(folder.rglob("*.j2"))):
            digest.update(path.read_bytes())
    return digest.hexdigest()
