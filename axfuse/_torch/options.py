"""What a user may choose: the executor's options, and what happens at an op that axfuse lacks."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import axfuse as af
from axfuse._torch import residence
from axfuse._torch.tensors import Unsupported
from axfuse.graph.axes import suggestion

_NOT_FOR_PYTORCH = ("outputs", "inputs", "updates", "shard", "local_slices", "shard_state")
_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """An op runs in PyTorch, because axfuse lacks it."""


@dataclass(frozen=True, eq=False)
class Options:
    """What a program does about ops that it lacks, and what it tells its executors."""

    fallback: bool = True
    executor: Mapping[str, Any] = field(default_factory=dict)

    def make_executor(self, outputs: Sequence[af.Tensor], inputs: Sequence[af.Tensor], resident: bool) -> Any:
        options = {**self.executor, "device": residence.device()} if resident else self.executor
        return af.executor(outputs, *inputs, **options)

    def leaves_complex_to_pytorch(self) -> bool:
        """On a CPU, its transforms stay in the cache, where ours make several passes over memory."""
        return self.fallback and af.device(self.executor.get("device")).is_cpu

    def fall_back(self, op: Any, reason: object) -> None:
        if not self.fallback:
            raise af.Error(f"{op} cannot run on the device, and falling back to PyTorch is turned off: {reason}")
        if str(op) not in _warned:
            warnings.warn(f"{op} runs in PyTorch, and not on the device: {reason}", FallbackWarning, stacklevel=2)
            _warned.add(str(op))


class Strict(Options):
    """For a first try, after which the caller decides what to do."""

    def fall_back(self, op: Any, reason: object) -> None:
        raise Unsupported(str(reason))


def checked_options(given: Mapping[str, Any]) -> Options:
    known = ["fallback", *(name for name in inspect.signature(af.executor).parameters if name not in _NOT_FOR_PYTORCH)]
    if unknown := [name for name in given if name not in known]:
        raise af.Error(f'there is no option "{unknown[0]}".{suggestion(unknown, known)} There are {", ".join(known)}.')
    rest = dict(given)
    fallback = rest.pop("fallback", True)
    if not isinstance(fallback, bool):
        raise af.Error(f"fallback is True or False, but got {fallback!r}.")
    return Options(fallback, rest)
