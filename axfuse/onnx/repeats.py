"""A call that is like the last one goes straight to its program. Finding that can take longer than running it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from axfuse.runtime.launch.early_upload import with_early_upload
from axfuse.runtime.launch.quantities import Shapes
from axfuse.runtime.launch.runnable import Runnable


def kind_of(names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any] | None:
    """All that is checked of a call, if it has only plain lists, dicts and arrays."""
    if type(feeds) is not dict or not (names is None or type(names) is list):
        return None
    kind: list[Any] = [names and [*names]]
    for name, array in feeds.items():
        if type(array) is not np.ndarray:
            return None
        kind += name, array.dtype, array.shape, array.strides
    return kind


class Repeat(NamedTuple):
    kind: list[Any]
    inputs: Sequence[str]  # in the program's order
    shapes: Shapes
    runnable: Runnable

    def outputs(self, feeds: Mapping[str, np.ndarray]) -> list[Any]:
        arrays = with_early_upload(list(map(feeds.__getitem__, self.inputs)), self.runnable.device)
        values = self.runnable.values_for(self.shapes)
        assert values is not None
        return self.runnable.call(arrays, values)
