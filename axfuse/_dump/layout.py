"""Where the boxes and arrows of a stage go.

Graphviz sees only numbers and sizes. Its time grows steeply with the length of edges, and a training graph has hundreds
that span all of it, so a large graph is cut into panels, laid out one by one.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from axfuse._dump.records import KERNELS, Node, Records, Stage, operand_texts, type_text
from axfuse.graph.errors import Error
from axfuse.runtime.diagnostics.report_text import printable, shortened

_WHOLE = 160  # boxes, up to which a graph stays in one panel
_PANEL = 64
_GAP = 120
_BOX_HEIGHT = 38
_LETTER_WIDTHS = 7.3, 6.1  # of monospaced letters 12 and 10 pixels high

Rectangle = tuple[int, int, int, int]  # left, top, width, height


@dataclass(eq=False)
class Box:
    """A node as it is drawn. One that several kernels compute has a box in each."""

    node: Node
    title: str
    subtitle: str
    kernel: int | None
    sources: list[int]  # boxes, by number
    operands: list[str]  # in order, as a listing writes them
    place: Rectangle = (0, 0, 0, 0)

    @cached_property
    def width(self) -> int:
        lengths = [(len(text) + len(text.encode())) / 2 for text in (self.title, self.subtitle)]  # CJK is twice as wide
        return round(max(length * each for length, each in zip(lengths, _LETTER_WIDTHS))) + 18


@dataclass
class Layout:
    boxes: list[Box]
    panels: list[Rectangle] = field(default_factory=list)
    frames: dict[int, Rectangle] = field(default_factory=dict)  # by kernel
    curves: dict[tuple[int, int], list[int]] = field(default_factory=dict)  # Bezier points; edges in one panel only
    width: int = 0
    height: int = 0


def boxes_of(records: Records, stage: Stage) -> list[Box]:
    """Each box comes after its sources. Plain numbers have no box: they are written into their readers' titles."""
    by_id = {node.id: node for node in stage.nodes}
    boxes: list[Box] = []
    stored: dict[int, int] = {}

    def add(node: Node, kernel: int | None, here: dict[int, int]) -> None:
        operands = operand_texts(node.inputs, by_id)
        arrow_says_all = len(operands) == 1 and by_id[node.inputs[0]].kind != "number"
        call = " ".join(filter(None, [node.op, "" if arrow_says_all else ", ".join(operands), node.detail]))
        title, subtitle = shortened(printable(call), 52), shortened(f"%{node.id} {type_text(node)}", 60)
        found = (here.get(n, stored.get(n)) for n in dict.fromkeys(node.inputs))
        sources = [box for box in found if box is not None]
        here[node.id] = len(boxes)
        boxes.append(Box(node, title, subtitle, kernel, sources, operands))

    if stage.name != KERNELS:
        for node in stage.nodes:
            if node.kind != "number" or node.id in stage.roots:
                add(node, None, stored)
        return boxes
    for number, kernel in enumerate(records.kernels):
        for n in kernel.inputs:
            if n not in stored and by_id[n].kind != "number":
                add(by_id[n], None, stored)
        inside: dict[int, int] = {}
        for n in kernel.nodes:
            if by_id[n].kind != "number" or n in kernel.outputs:
                add(by_id[n], number, inside)
        stored |= {n: inside[n] for n in kernel.outputs}
    return boxes


def lay_out(boxes: list[Box]) -> Layout:
    """Panels follow one another as words do on a page."""
    layout, panels = Layout(boxes), list(_panels(boxes))
    drawings = [_run_dot(_skeleton(boxes[panel.start : panel.stop], panel.start)) for panel in panels]
    sizes = [_numbers(drawn["bb"])[2:] for drawn in drawings]
    page_width = math.sqrt(2 * sum((width + _GAP) * (height + _GAP) for width, height in sizes))
    left = top = 0
    for panel, drawn, (width, height) in zip(panels, drawings, sizes):
        if left and left + width > page_width:
            left, top = 0, layout.height + _GAP
        _place(layout, panel, drawn, left, top + height)
        layout.panels.append((left, top, width, height))
        layout.width, layout.height = max(layout.width, left + width), max(layout.height, top + height)
        left += width + _GAP
    return layout


def _panels(boxes: Sequence[Box]) -> Iterator[range]:
    """Cuts fall after an op, so that leaves stay with their readers, and never inside a kernel.

    They prefer nodes with round numbers, so that a pass which changes one panel does not shift all the later ones.
    """
    start = 0
    for number in range(1, len(boxes) if len(boxes) > _WHOLE else 0):
        last, box, size = boxes[number - 1], boxes[number], number - start
        if last.kernel is None:
            fitting = last.node.kind not in ("leaf", "view") and (last.node.id % 12 == 0 or size >= 2 * _PANEL)
            ends = box.kernel is None and (fitting or size >= _WHOLE)
        else:
            ends = last.kernel != box.kernel
        if ends and size >= _PANEL:
            yield range(start, number)
            start = number
    if boxes:
        yield range(start, len(boxes))


def _place(layout: Layout, panel: range, drawn: Any, left: int, bottom: int) -> None:
    """Graphviz measures upwards."""
    kernels = _kernels(layout.boxes[panel.start : panel.stop])
    numbers = {}
    for item in drawn["objects"]:
        if item["name"].startswith("cluster"):
            x0, y0, x1, y1 = _numbers(item["bb"])
            layout.frames[kernels[int(item["name"].removeprefix("cluster"))]] = left + x0, bottom - y1, x1 - x0, y1 - y0
        else:
            number = numbers[item["_gvid"]] = panel[int(item["name"])]
            box, (x, y) = layout.boxes[number], _numbers(item["pos"])
            box.place = left + x - box.width // 2, bottom - y - _BOX_HEIGHT // 2, box.width, _BOX_HEIGHT
    for edge in drawn.get("edges", []):
        if "pos" in edge:
            points = map(_numbers, edge["pos"].replace(";", " ").split())
            curve = [value for x, y in points for value in (left + x, bottom - y)]
            layout.curves[numbers[edge["tail"]], numbers[edge["head"]]] = curve


def _kernels(boxes: Sequence[Box]) -> list[int]:
    return list(dict.fromkeys(box.kernel for box in boxes if box.kernel is not None))


def _skeleton(boxes: Sequence[Box], first: int) -> str:
    lines = [
        "digraph { nodesep=0.2; ranksep=0.3; nslimit=4; mclimit=0.5; newrank=true; edge [dir=none];",
        f'node [shape=box, fixedsize=true, label="", height={_BOX_HEIGHT / 72:.3f}];',
    ]
    for number, box in enumerate(boxes):
        lines.append(f"{number} [width={box.width / 72:.3f}];")
        lines += [f"{source - first} -> {number};" for source in box.sources if source >= first]
    for cluster, kernel in enumerate(_kernels(boxes)):
        members = " ".join(str(number) for number, box in enumerate(boxes) if box.kernel == kernel)
        lines.append(f"subgraph cluster{cluster} {{ margin=18; {members} }}")
    return "\n".join([*lines, "}"])


@lru_cache(maxsize=256)  # most passes leave most panels alone
def _run_dot(skeleton: str) -> Any:
    try:
        import pygraphviz
    except ImportError as error:
        raise Error(
            f"drawing a graph needs pygraphviz, which did not load: {error}. Install it with pip, and on a minimal "
            "Linux also the libraries that it uses: apt install libglib2.0-0 libxrender1 libxext6 libexpat1"
        ) from None
    return json.loads(pygraphviz.AGraph(string=skeleton).draw(format="json0", prog="dot"))


def _numbers(text: str) -> list[int]:
    return [round(float(part)) for part in text.split(",")]
