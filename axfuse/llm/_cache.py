"""The keys and values of earlier tokens, and the two programs that attend to them and add to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

import axfuse as af
from axfuse.llm._network import Network, attention, visible

FEWEST_TOKENS = 16  # a shorter run is padded, since one program serves all lengths from here up
_MOST_VALUES = 2**26  # in a variable that several layers share, so that any device can allocate it


class Cache:
    """Room for `capacity` positions, of which the first are those of `smaller`.

    Layers lie along "L" in a few variables, since each variable takes a launch of its own to be written.
    """

    def __init__(
        self, network: Network, compile: Callable[..., af.Executor], capacity: int, dtype: str, smaller: Cache | None
    ) -> None:
        self.capacity, self._network, self._compile = capacity, network, compile
        design = network.weights.design
        layers, shape = len(design.windows), (2, design.key_heads, capacity, design.head_width)
        self._together = max(_MOST_VALUES // int(np.prod(shape)), 1)
        earlier = (layer for variable in (smaller._variables if smaller else ()) for layer in variable.numpy())
        self._variables: list[af.Variable] = []
        for first in range(0, layers, self._together):
            values = np.zeros((min(self._together, layers - first), *shape), dtype)
            for layer, kept in zip(values, earlier):
                layer[:, :, : kept.shape[2]] = kept
            self._variables.append(af.variable(values, ("L", "kv", "H", "P", "D")))
        self._programs: dict[bool, af.Executor] = {}

    def read(self, ids: Sequence[int], start: int) -> np.ndarray:
        """Put `ids` at the positions from `start` on, and give what the last layer makes of each."""
        is_single = len(ids) == 1
        if is_single not in self._programs:
            self._programs[is_single] = self._program(is_single)
        padded = np.zeros(1 if is_single else max(len(ids), FEWEST_TOKENS), np.int32)
        padded[: len(ids)] = ids
        return self._programs[is_single](padded, np.int32(start))[: len(ids)]

    def _program(self, is_single: bool) -> af.Executor:
        ids, start = af.placeholder({"T": 1 if is_single else None}, "int32"), af.placeholder({}, "int32")
        positions = af.iota(ids.axes, "T") + start
        windows = [each if each and each < self.capacity else None for each in self._network.weights.design.windows]
        every = af.iota({"P": self.capacity}, "P")

        def as_length(position: af.Tensor) -> object:
            """Slices that end at one length share it, so the host reads it back once and not for each layer."""
            return every[{"P": slice(position)}].axes["P"].extent

        end = as_length(start)
        firsts = {window: as_length(af.maximum(start - window + 1, 0)) if window else 0 for window in set(windows)}
        added: dict[af.Variable, list[af.Tensor]] = {variable: [] for variable in self._variables}

        def attend(layer: int, queries: af.Tensor, pairs: af.Tensor) -> af.Tensor:
            kept, window = self._variables[layer // self._together], windows[layer]
            earlier = kept[{"L": layer % self._together, "P": slice(firsts[window], end)}]
            added[kept].append(narrow := pairs.astype(kept.dtype))
            if is_single:
                return _attend_once(queries, earlier.astype("float32"), pairs)
            seen = af.concat([earlier, narrow.rename(T="P")], "P").astype("float32")
            own_places = af.iota(ids.axes, "T") + af.size(earlier, "P", "int32")
            return attention(queries, seen, visible(own_places, af.iota([seen.axes["P"]], "P"), window))

        hidden = self._network.hidden(ids, positions, attend)
        updates = {  # with rows for each of the leading axes, the scatter is of the variable as it lies
            kept: af.scatter(kept, af.broadcast(positions, [*kept.axes[:3], *ids.axes]), af.stack(pairs, "L"), "P")
            for kept, pairs in added.items()
        }
        return self._compile(hidden.order("T", "C"), ids, start, updates=updates)


def _attend_once(queries: af.Tensor, earlier: af.Tensor, own: af.Tensor) -> af.Tensor:
    """Attention for one token, as plain sums. They read the cache where it lies, and a product would copy it."""
    heads, features = queries.axes.without("D"), queries.axes["D"]
    keys = af.concat([own[{"kv": 0}].rename(T="P"), earlier[{"kv": 0}]], "P")
    scores = af.sum(af.broadcast(keys, [*heads, keys.axes["P"], features]) * queries, "D")
    shares = af.softmax(scores * af.rsqrt(af.size(queries, "D")), "P")
    values = af.broadcast(earlier[{"kv": 1}], [*heads, earlier.axes["P"], features])
    mixed = af.sum(values * shares[{"P": slice(1, None)}], "P")
    return mixed + af.broadcast(own[{"kv": 1}], queries.axes) * shares[{"P": 0}]
