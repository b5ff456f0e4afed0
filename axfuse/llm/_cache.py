"""The keys and values of earlier tokens, and the programs that attend to them and add to them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

import axfuse as af
from axfuse.llm._network import Network, attention, visible

FEWEST_TOKENS = 16  # a shorter run is padded, since one program serves all lengths from here up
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

    def read(self, ids: Sequence[int], start: int, wanted: Wanted) -> np.ndarray:
        """Put `ids` at the positions from `start` on."""
        is_single = len(ids) == 1
        kind = is_single, "all" if is_single and wanted == "last" else wanted
        if kind not in self._programs:
            self._programs[kind] = self._program(*kind)
        padded = np.zeros(1 if is_single else max(len(ids), FEWEST_TOKENS), np.int32)
        padded[: len(ids)] = ids
        last = [] if is_single or wanted == "all" else [np.array([len(ids) - 1], np.int32)]
        return self._programs[kind](padded, np.int32(start), *last)[: len(ids)]

    def _program(self, is_single: bool, wanted: Wanted) -> af.Executor:
        ids, start = af.placeholder({"T": 1 if is_single else None}, "int32"), af.placeholder({}, "int32")
        last = [] if is_single or wanted == "all" else [af.placeholder({"place": 1}, "int32")]
        positions = af.iota(ids.axes, "T") + start
        windows = [each if each and each < self.capacity else None for each in self._network.weights.design.windows]
        every = af.iota({"P": self.capacity}, "P")

        def as_length(position: af.Tensor) -> object:
            """Slices that end at one length share it, so the host reads it back once and not for each layer."""
            return every[{"P": slice(position)}].axes["P"].extent

        end = as_length(start)
        firsts = {window: as_length(af.maximum(start - window + 1, 0)) if window else 0 for window in set(windows)}
        updates = {}

        def attend(layer: int, queries: af.Tensor, pairs: af.Tensor) -> af.Tensor:
            kept, window = self._layers[layer], windows[layer]
            earlier, narrow = kept[{"P": slice(firsts[window], end)}], pairs.astype(kept.dtype)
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
