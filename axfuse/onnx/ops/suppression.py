"""NonMaxSuppression. The boxes of each class are sorted by score, and decided a window at a time."""

from __future__ import annotations

from typing import NamedTuple

import axfuse as af
from axfuse._positional import named, scalar, transpose
from axfuse.graph.axes import Requirement
from axfuse.graph.dtypes import INT32, INT64
from axfuse.graph.lengths import Size, least
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.views import view_by_name
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.selection import flattened, kept_places
from axfuse.onnx.registry import Call, converts

_WINDOW = 48
_State = tuple[Tensor, Tensor, Tensor]  # for each class: how many boxes are decided, how many are kept, and those


class _Boxes(NamedTuple):
    top: Tensor
    left: Tensor
    bottom: Tensor
    right: Tensor

    @classmethod
    def at(cls, given: Tensor, places: Tensor, centred: bool) -> _Boxes:
        sides = [af.take(given[{"C": side}], places, "T") for side in range(4)]
        if centred:
            y, x, height, width = sides
            return cls(y - height / 2, x - width / 2, y + height / 2, x + width / 2)
        return cls(*(extreme(*sides[start::2]) for extreme in (af.minimum, af.maximum) for start in (0, 1)))

    @property
    def area(self) -> Tensor:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlap(self, other: _Boxes) -> Tensor:
        """The intersection over the union, of every pair."""
        top, left, bottom, right, area = (_paired(a, b) for a, b in zip((*self, self.area), (*other, other.area)))
        shared = af.relu(af.minimum(*bottom) - af.maximum(*top)) * af.relu(af.minimum(*right) - af.maximum(*left))
        return shared / (area[0] + area[1] - shared)


def _paired(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    axes = [*a.axes, b.axes[-1]]
    return af.broadcast(a, axes), af.broadcast(b, axes)


@converts("NonMaxSuppression")
def _non_max_suppression(
    call: Call,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap_limit: Tensor | None = None,
    score_limit: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    scores, boxes = named(scores, "NKT"), named(boxes, "NTC")
    if most is None or 0 in scores.shape:
        return af.full({"T": 0, "C": 3}, 0, INT64)
    classes, count = scores.axes[:2], scores.axes["T"].extent
    scores = view_by_name(scores, scores.axes, {}, requirements=[Requirement(count, 1, "no boxes.", True)])
    qualifies = ~af.isnan(scores) if score_limit is None else scores > scalar(score_limit)
    # NaN sorts last, and so after a score of minus infinity.
    by_score, candidates = af.argsort(af.where(qualifies, -scores, float("nan")), "T"), af.sum(qualifies, "T")
    known = call.folder.literal(most)
    room: Size = count if known is None else least(count, max(int(known.item()), 1))
    wanted = af.clip(scalar(most), 0, formula(count, (), INT64)).astype(INT32)
    limit = 0 if overlap_limit is None else scalar(overlap_limit)
    step, slot = af.iota([*classes, af.Axis("W", _WINDOW)], "W"), af.iota([*classes, af.Axis("S", room)], "S")

    def goes_on(state: _State) -> Tensor:
        return af.sum((state[0] < candidates) & (state[1] < wanted), ("N", "K")) > 0

    def decide(state: _State) -> _State:
        """A box is sure to stay if no earlier one that may stay overlaps it, and sure to go if such a sure one does."""
        decided, taken, chosen = state
        places = af.take(by_score, af.minimum(step + decided, af.maximum(candidates - 1, 0)), "T")
        window, kept = (_Boxes.at(boxes, each, bool(center_point_box)) for each in (places, chosen))
        by_kept = (kept.overlap(window) > limit).order("N", "K", "S", "W") & (slot < taken)
        alive = (step + decided < candidates) & ~_any(by_kept, "S")
        plane = [*classes, af.Axis("E", _WINDOW), step.axes["W"]]
        earlier = af.iota(plane, "E") < af.iota(plane, "W")
        hits = (_Boxes(*(side.rename(W="E") for side in window)).overlap(window) > limit) & earlier
        stays = alive & ~_any(hits & alive.rename(W="E"), "E")
        doubtful = alive & ~stays & ~_any(hits & stays.rename(W="E"), "E")
        passed = af.min(af.where(doubtful, step, _WINDOW), "W")
        new_slot = af.where(stays, af.sum(earlier & stays.rename(W="E"), "E") + taken, -1)
        new_slot, slots = _paired(new_slot, slot)
        added = af.max(af.where(new_slot == slots, af.broadcast(places, slots.axes), 0), "W")
        now_taken = af.minimum(taken + af.sum(stays & (step < passed), "W"), wanted)
        return af.minimum(decided + passed, candidates), now_taken, af.where(slot < taken, chosen, added)

    nothing = af.full(classes, 0, INT32)
    _, taken, chosen = af.while_loop(goes_on, decide, (nothing, nothing, af.full(slot.axes, 0, INT32)))
    places = kept_places(call, flattened(slot < taken))
    columns = (af.iota(slot.axes, "N"), af.iota(slot.axes, "K"), chosen)
    return transpose(af.stack([af.take(flattened(each), places, "T") for each in columns], "C"), [1, 0]).astype(INT64)


def _any(mask: Tensor, over: str) -> Tensor:
    return af.max(mask.astype(INT32), over) > 0
