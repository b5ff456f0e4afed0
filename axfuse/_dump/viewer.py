"""The viewer: one HTML file that holds its script, its style and every stage, laid out."""

from __future__ import annotations

import json
import linecache
from dataclasses import asdict
from importlib import resources
from typing import Any

from tqdm import tqdm

from axfuse._dump.drawing import COLOURS
from axfuse._dump.layout import Box, Layout, boxes_of, lay_out
from axfuse._dump.records import KERNELS, Node, Records, Stage, type_text
from axfuse.graph.origin import Origin
from axfuse.runtime.diagnostics.report_text import printable

_SCRIPTS = "text", "data", "camera", "canvas", "memory", "panel", "search", "address", "divider", "page"  # in order


class _Table(dict[Any, int]):
    """Numbers distinct values. Stages have most of their nodes and strings in common."""

    def __missing__(self, value: Any) -> int:
        self[value] = len(self)
        return self[value]


def page(records: Records, first: Stage) -> str:
    """`first` is the stage at which it opens."""
    strings, nodes, views = _Table(), _Table(), _Table()
    stages, view, drawn = [], "", None
    for stage in tqdm(records.stages, desc="Laying out", unit="stage", disable=None, delay=1, leave=False):
        if stage.nodes != drawn or stage.name == KERNELS:
            view = json.dumps(_view(lay_out(boxes_of(records, stage)), nodes, strings), separators=(",", ":"))
            drawn = stage.nodes
        stages.append({"name": stage.name, "rewrites": stage.rewrites, "roots": stage.roots, "view": views[view]})
    data = {
        "first": records.stages.index(first),
        "colours": COLOURS,
        "stages": stages,
        "views": list(views),  # as text, so that the page parses only those that are looked at
        "nodes": [_node(node, strings) for node in nodes],
        "kernels": [{**asdict(kernel), "source": strings[kernel.source]} for kernel in records.kernels],
        "memory": records.memory and asdict(records.memory),
        "strings": list(strings),
    }
    files = resources.files("axfuse._dump") / "page"
    html, style = ((files / name).read_text("utf-8") for name in ("page.html", "page.css"))
    scripts = [(files / f"{name}.js").read_text("utf-8") for name in _SCRIPTS]
    # With no "<" in the data, no name can end the element that holds it.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return html.replace("/*STYLE*/", style).replace("/*SCRIPT*/", "\n".join(scripts)).replace("/*DATA*/", text)


def _view(layout: Layout, nodes: _Table, strings: _Table) -> dict[str, Any]:
    return {
        "size": [layout.width, layout.height],
        "panels": layout.panels,
        "boxes": [_box(box, nodes, strings) for box in layout.boxes],
        "frames": [[kernel, *place] for kernel, place in layout.frames.items()],
        "curves": [[*ends, *curve] for ends, curve in layout.curves.items()],
    }


def _box(box: Box, nodes: _Table, strings: _Table) -> list[Any]:
    texts = strings[box.title], strings[box.subtitle], [strings[operand] for operand in box.operands]
    return [nodes[box.node], *texts, box.kernel, box.sources, *box.place]


def _node(node: Node, strings: _Table) -> list[Any]:
    code = linecache.getline(node.file, node.line).strip()
    order = ", ".join(name for name, _ in node.axes)
    texts = node.kind, node.op, node.detail, type_text(node), order, str(Origin(node.file, node.line)), code
    names = [strings[printable(name)] for name in node.names]
    return [node.id, names, *(strings[printable(text)] for text in texts)]
