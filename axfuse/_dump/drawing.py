"""A stage as a picture: DOT for Graphviz's own tools, and SVG."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from html import escape

from axfuse._dump.layout import Box, Layout
from axfuse._dump.records import Launch
from axfuse.graph.origin import Origin
from axfuse.runtime.diagnostics.report_text import printable

COLOURS = {
    "leaf": "#e3f1e0",
    "number": "#ffffff",
    "view": "#f1f1ef",
    "contraction": "#ffd9a8",
    "reduction": "#e6dcf7",
    "elementwise": "#d9e9fb",
}
_INK, _FRAME, _PAPER = "#70757d", "#3b6fb6", "#f6f9fe"


def kernel_title(number: int, kernel: Launch) -> str:
    return f"kernel {number}{' (setup)' * kernel.setup}"


def dot(boxes: Sequence[Box], kernels: Sequence[Launch]) -> str:
    lines = ["digraph axfuse {", '  node [shape=box, style="rounded,filled", fontname=monospace, fontsize=10];']
    members = defaultdict(list)
    for number, box in enumerate(boxes):
        label = f"{_quoted(box.title)}\\n{_quoted(box.subtitle)}"
        lines.append(f'  n{number} [label="{label}", fillcolor="{COLOURS[box.node.kind]}"];')
        lines += [f"  n{source} -> n{number};" for source in box.sources]
        if box.kernel is not None:
            members[box.kernel].append(f"n{number};")
    for number, names in members.items():
        title = kernel_title(number, kernels[number])
        lines.append(f'  subgraph cluster{number} {{ label="{title}"; color="{_FRAME}"; {" ".join(names)} }}')
    return "\n".join([*lines, "}\n"])


def _quoted(text: str) -> str:
    """Graphviz expands backslashes and HTML entities in a label."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def svg(layout: Layout, kernels: Sequence[Launch]) -> str:
    width, height = layout.width + 16, layout.height + 16
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="-8 -8 {width} {height}" '
        'font-family="monospace" font-size="12">',
        f'<rect x="-8" y="-8" width="{width}" height="{height}" fill="white"/>',
    ]
    for number, (x, y, w, h) in layout.frames.items():
        parts.append(f'<rect x="{x}" y="{y}" width="{w}" height="{h}" rx="8" fill="{_PAPER}" stroke="{_FRAME}"/>')
        parts.append(f'<text x="{x + 6}" y="{y + 13}" fill="{_FRAME}">{kernel_title(number, kernels[number])}</text>')
    for number, box in enumerate(layout.boxes):
        parts += [_edge(layout, source, number) for source in box.sources]
    return "\n".join([*parts, *map(_box, layout.boxes), "</svg>\n"])


def _edge(layout: Layout, tail: int, head: int) -> str:
    if curve := layout.curves.get((tail, head)):
        path = f'<path d="M{curve[0]} {curve[1]}C{" ".join(map(str, curve[2:]))}" fill="none" stroke="{_INK}"/>'
        return f'{path}<circle cx="{curve[-2]}" cy="{curve[-1]}" r="3" fill="{_INK}"/>'
    (x0, y0, w0, h0), (x1, y1, w1, _) = layout.boxes[tail].place, layout.boxes[head].place
    return f'<path d="M{x0 + w0 // 2} {y0 + h0}L{x1 + w1 // 2} {y1}" stroke="{_INK}" opacity="0.25"/>'


def _box(box: Box) -> str:
    (x, y, width, height), node = box.place, box.node
    middle, origin = x + width // 2, printable(str(Origin(node.file, node.line)))
    return (
        f'<g text-anchor="middle"><title>%{node.id}, from {escape(origin)}</title>'
        f'<rect x="{x}" y="{y}" width="{width}" height="{height}" rx="5" fill="{COLOURS[node.kind]}" stroke="{_INK}"/>'
        f'<text x="{middle}" y="{y + 16}">{escape(box.title)}</text>'
        f'<text x="{middle}" y="{y + 30}" font-size="10" fill="#50555c">{escape(box.subtitle)}</text></g>'
    )
