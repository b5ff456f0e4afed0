"""The keys and values of earlier tokens, and the programs that attend to them and add to them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
from pyopencl.array import Array

import axfuse as af
from axfuse.llm._network import Network, attention, visible
from axfuse.llm._upload import uploaded

FEWEST_TOKENS = 16  # a shorter run is padded, since one program serves all lengths from here up
# For a single token, the position is the length of an empty input, which the host knows without asking the device.
# That input is so much longer that all positions share the size class of 8,192, whose kernels then suit a past of 256.
_HEAD_START = 8192 - 256
# What the last layer makes of each id or of the last one, or the likeliest token to follow that.
Wanted = Literal["all", "last", "likeliest"]


class Cache:
    """Room for `capacity` positions, of which the first are those of `smaller`."""

    def __init__(
        self, network: Network, device: af.Device, precision: str, capacity: int, smaller: Cache | None
    ) -> None:
        self.capacity, self._network, self._device, self._precision = capacity, network, device, precision
        design, dtype = network.weights.design, "float32" if precision == "fp32" else "float16"
        self._layers: list[af.Variable] = []  # with one variable each, all layers have the same kernels
        for number in range(len(design.windows)):
            pairs = np.zeros((2, design.key_heads, capacity, design.head_width), dtype)
            if smaller:
                pairs[:, :, : smaller.capacity] = smaller._layers[number].numpy()
            self._layers.append(af.variable(pairs, ("kv", "H", "P", "D")))
        self._programs: dict[tuple[bool, Wanted], af.Executor] = {}

    def read(self, ids: Sequence[int], start: int, wanted: Wanted) -> Array:
        """Put `ids` at the positions from `start` on. Rows of the result beyond theirs are padding."""
        upload = partial(uploaded, self._device, np.int32)
        if len(ids) == 1:
            return self.step(upload(ids), start, wanted)
        last = [] if wanted == "all" else [upload([len(ids) - 1])]
        padded = [*ids, *[0] * (FEWEST_TOKENS - len(ids))]
        return self._program(False, wanted).enqueue(upload(padded), upload(start), *last)

    def step(self, token: Array, position: int, wanted: Wanted) -> Array:
        """`read` for one id, which the device may still be computing. This does not wait for it."""
        before = Array(self._device.queue, (_HEAD_START + position, 0), np.int32)
        return self._program(True, "all" if wanted == "last" else wanted).enqueue(token, before)

    def _program(self, is_single: bool, wanted: Wanted) -> af.Executor:
        if (is_single, wanted) not in self._programs:
            self._programs[is_single, wanted] = self._compile(is_single, wanted)
        return self._programs[is_single, wanted]

    def _compile(self, is_single: bool, wanted: Wanted) -> af.Executor:
        ids = af.placeholder({"T": 1 if is_single else None}, "int32")
        start = af.placeholder({"P": None, "none": 0} if is_single else {}, "int32")
        last = [] if is_single or wanted == "all" else [af.placeholder({"place": 1}, "int32")]
        position = start[{"P": slice(_HEAD_START, None)}].axes["P"].extent if is_single else start
        # Slices that end at one length share it, so the host reads a start back once and not for each layer.
        past = af.iota({"P": self.capacity}, "P")[{"P": slice(position)}]
        end = past.axes["P"].extent
        positions = af.iota(ids.axes, "T") + af.size(past, "P", "int32")
        windows = [each if each and each < self.capacity else None for each in self._network.weights.design.windows]
        updates = {}

        def attend(layer: int, queries: af.Tensor, pairs: af.Tensor) -> af.Tensor:
            kept, window = self._layers[layer], windows[layer]
            earlier, narrow = kept[{"P": slice(end)}], pairs.astype(kept.dtype)
            if window:
                earlier = earlier[{"P": slice(1 - window, None) if window > 1 else slice(0)}]
            rows = af.broadcast(positions, [*kept.axes[:2], *ids.axes])  # so that the scatter is of `kept` as it lies
            updates[kept] = af.scatter(kept, rows, narrow, "P")
            if is_single and self._device.target.gpu:  # there, this is one launch
                return attention(queries, af.concat([pairs.rename(T="P"), earlier.astype("float32")], "P"))
            if is_single:
                return _attend_once(queries, earlier.astype("float32"), pairs)
            seen = af.concat([earlier, narrow.rename(T="P")], "P").astype("float32")
            own_places = af.iota(ids.axes, "T") + af.size(earlier, "P", "int32")
            return attention(queries, seen, visible(own_places, af.iota([seen.axes["P"]], "P"), window))

        hidden = self._network.hidden(ids, positions, attend, *last)
        result = af.argmax(self._network.logits(hidden), "V") if wanted == "likeliest" else hidden.order("T", "C")
        return af.executor(result, ids, start, *last, updates=updates, device=self._device, precision=self._precision)


def _attend_once(queries: af.Tensor, earlier: af.Tensor, own: af.Tensor) -> af.Tensor:
    """Attention for one token, as plain sums. They read the cache where it lies, and a product would copy it."""
    heads, features = queries.axes.without("D"), queries.axes["D"]
    keys = af.concat([own[{"kv": 0}].rename(T="P"), earlier[{"kv": 0}]], "P")
    scores = af.sum(af.broadcast(keys, [*heads, keys.axes["P"], features]) * queries, "D")
    shares = af.softmax(scores * af.rsqrt(af.size(queries, "D")), "P")
    values = af.broadcast(earlier[{"kv": 1}], [*heads.without("G"), earlier.axes["P"], features])
    # A sum for each head of a group, so that one sweep over the values serves them all.
    sums = [af.sum(values * shares[{"G": g, "P": slice(1, None)}], "P") for g in range(queries.axes["G"].length or 0)]
    mixed = af.stack(sums, "G")
    return mixed + af.broadcast(own[{"kv": 1}], queries.axes) * shares[{"P": 0}]
