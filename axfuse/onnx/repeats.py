"""A call that is like the last one goes straight to its program. Finding that can take longer than running it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from axfuse.graph.size_classes import Given, SizeClass
from axfuse.runtime.launch.early_upload import with_early_upload
from axfuse.runtime.launch.quantities import Shapes
from axfuse.runtime.launch.runnable import Runnable


def kind_of(names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any] | None:
    """All that is checked of a call, beside its shapes, if it has only plain lists, dicts and arrays."""
    if type(feeds) is not dict or not (names is None or type(names) is list):
        return None
    kind: list[Any] = [names and [*names]]
    for name, array in feeds.items():
        if type(array) is not np.ndarray or not array.flags.c_contiguous:
            return None
        kind += name, array.dtype
    return kind


@dataclass
class Repeat:
    kind: list[Any]
    inputs: Sequence[str]  # in the program's order
    shapes: Shapes  # of the last call
    lengths: Sequence[Given]  # that the program was made for, if other shapes may share it
    runnable: Runnable

    @cached_property
    def _class(self) -> SizeClass:
        return SizeClass(self.lengths, self.shapes, self.runnable.device.target.is_wide)

    def outputs(self, feeds: Mapping[str, np.ndarray]) -> list[Any] | None:
        """None if their shapes need another program."""
        arrays, runnable = list(map(feeds.__getitem__, self.inputs)), self.runnable
        shapes = tuple([array.shape for array in arrays])
        if shapes != self.shapes and not (self.lengths and self._class.has(shapes)):
            return None
        given, values = with_early_upload(arrays, runnable.device), runnable.values_for(shapes)
        if values is None or not values.fit_indices(runnable.program):
            return None
        self.shapes = shapes
        return runnable.call(given, values)
