"""The windows that convolution and pooling read, as a tensor of their own."""

from __future__ import annotations

from collections.abc import Mapping

from axfuse.graph.axes import AxisNames, as_names
from axfuse.graph.errors import AxisError
from axfuse.graph.ops.pooling import pool_windows
from axfuse.graph.ops.windows import Padding, PerAxis, per_axis, windowed
from axfuse.graph.tensor import Tensor


def sliding_windows(
    x: Tensor, window: Mapping[str, int], into: AxisNames, stride: PerAxis = 1, pad: Padding = 0, dilation: PerAxis = 1
) -> Tensor:
    """A view of every window of `x`: `sliding_windows(x, {"T": 400}, "tap", stride=160)`.

    Each axis of `window` then counts windows. `into` names a new last axis for each, which runs within a window.
    """
    strides = per_axis(stride, window, "stride", 1) if isinstance(window, Mapping) else stride
    windows, names = pool_windows(x, window, strides, pad, dilation), as_names(into)
    if len(names) != len(windows) or any(name in x.axes for name in names):
        raise AxisError(f"into needs one name that {x.axes} lacks for each of {tuple(window)}, but got {into!r}.")
    patches, taps = windowed(x, windows)
    return patches.rename(dict(zip(taps, names)))
