"""The converter for NonMaxSuppression."""

from __future__ import annotations

import axfuse as af
from axfuse._positional import named, reshape, scalar, transpose
from axfuse.graph.axes import Requirement
from axfuse.graph.dtypes import FLOAT32, INT32, INT64
from axfuse.graph.lengths import Size, least, product
from axfuse.graph.ops.ordering import ranks_of
from axfuse.graph.primitives.leaves import formula
from axfuse.graph.primitives.suppression import NO_RANK, suppress
from axfuse.graph.primitives.views import view_by_name
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.selection import flattened
from axfuse.onnx.registry import Call, converts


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
    scores, boxes = named(scores, "NKT").astype(FLOAT32), named(boxes, "NTC").astype(FLOAT32)
    if most is None or 0 in scores.shape:
        return af.full({"T": 0, "C": 3}, 0, INT64)
    count = scores.axes["T"].extent
    scores = view_by_name(scores, scores.axes, {}, requirements=[Requirement(count, 1, "no boxes.", True)])
    qualifies = ~af.isnan(scores) if score_limit is None else scores > scalar(score_limit)
    ranks = af.where(qualifies, ranks_of(scores, descending=True), NO_RANK)
    sides = [af.broadcast(x, scores.axes.without("K")) for x in _sides(boxes, bool(center_point_box))]
    limit = af.full({}, 0, FLOAT32) if overlap_limit is None else scalar(overlap_limit).astype(FLOAT32)
    wanted = af.clip(scalar(most), 0, formula(count, (), INT64)).astype(INT32)
    known = call.folder.literal(most)
    room: Size = count if known is None else least(count, max(int(known.item()), 1))
    return _listed(call, suppress(ranks, sides, limit, wanted, af.Axis("S", room)))


def _sides(boxes: Tensor, centred: bool) -> list[Tensor]:
    """The top, the left, the bottom and the right."""
    given = [boxes[{"C": side}] for side in range(4)]
    if centred:
        y, x, height, width = given
        return [y - height / 2, x - width / 2, y + height / 2, x + width / 2]
    return [extreme(*given[start::2]) for extreme in (af.minimum, af.maximum) for start in (0, 1)]


def _listed(call: Call, kept: Tensor) -> Tensor:
    """The image, the class and the position of each box that is kept."""
    *rows, room = kept.axes.extents
    counts = af.sum(reshape(kept, [product(rows), room], "RS") >= 0, "S")
    turn = af.iota([af.Axis("T", call.folder.length(af.sum(counts, "R")))], "T")
    ends = af.cumsum(counts, "R")
    row = af.searchsorted(ends, turn, "R", side="right")
    places = af.take(flattened(kept), row * formula(room, (), INT32) + turn - af.take(ends - counts, row, "R"), "T")
    classes = formula(rows[1], (), INT32)
    return transpose(af.stack([row // classes, row % classes, places], "C"), [1, 0]).astype(INT64)
