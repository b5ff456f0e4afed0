"""`af.dump`: what a graph is, and what the compiler made of it."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeAlias

from axfuse._dump import drawing, text, viewer
from axfuse._dump.layout import boxes_of, lay_out
from axfuse._dump.records import KERNELS, Records, Stage, record_graph, record_plan
from axfuse.graph.axes import suggestion
from axfuse.graph.errors import Error
from axfuse.graph.primitives.leaves import Placeholder
from axfuse.graph.tensor import METHODS, Tensor
from axfuse.graph.walk import in_order
from axfuse.runtime.diagnostics.report_text import write_text
from axfuse.runtime.executor import Executor
from axfuse.runtime.factory import executor
from axfuse.runtime.plan import Plan

Subject: TypeAlias = Tensor | Sequence[Tensor] | Executor | Plan

FORMATS = {"text": ".txt", "json": ".json", "dot": ".dot", "svg": ".svg", "html": ".html", "source": ".cl"}
_SUFFIXES = {suffix: name for name, suffix in FORMATS.items()} | {".diff": "text", ".gv": "dot", ".htm": "html"}
_MOST_IN_A_NOTEBOOK = 400  # nodes


def dump(
    subject: Subject,
    path: str | os.PathLike[str] | None = None,
    *,
    format: str | None = None,
    stage: str | None = None,
    diff: str | None = None,
) -> str:
    """Describe tensors, an executor or a plan. Returns the text, and also writes it to `path` if there is one.

    `format` is "text", "json", "dot", "svg", "html" (the viewer) or "source", and follows from the suffix of `path`.
    `stage` picks "input", the graph after a pass, or "kernels". `diff` names a pass, and shows what it changed.
    Tensors are shown as they were built, unless the format or the stage needs them compiled for the default device.
    """
    format = check_format(format, path, stage, diff)
    compiled = diff is not None or stage not in (None, "input") or format == "source"
    return write(_record(subject, compiled, compiled_if_possible=format == "html"), path, format, stage, diff)


def write(
    records: Records, path: str | os.PathLike[str] | None, format: str, stage: str | None, diff: str | None
) -> str:
    """The rest of `dump`, for a request that `check_format` has passed."""
    if diff is None:
        result = _written_as(format, records, None if stage is None else _find(records, stage))
    else:
        after = _find(records, diff)
        if after.name == "input":
            raise Error('a diff needs a pass, and "input" comes before the first.')
        before = records.stages[records.stages.index(after) - 1]
        result = text.listing(records, after) if after.name == KERNELS else text.difference(before, after)
    if path is not None:
        write_text(path, result)
    return result


def check_format(format: str | None, path: str | os.PathLike[str] | None, stage: str | None, diff: str | None) -> str:
    format = _format_of(format, path)
    if diff is not None and (stage is not None or format != "text"):
        raise Error("a diff is text and names its own stage, so give neither a stage nor another format with it.")
    return format


def _format_of(format: str | None, path: str | os.PathLike[str] | None) -> str:
    if path is not None and not isinstance(path, str | os.PathLike):
        raise Error(f"the second argument of dump is a path, but got {path!r}. Put several tensors in a list.")
    if format is None and path is not None:
        if Path(path).suffix.lower() not in _SUFFIXES:
            raise Error(f"cannot tell the format of {path}. End it in {', '.join(FORMATS.values())}, or give a format.")
        return _SUFFIXES[Path(path).suffix.lower()]
    if format not in (None, *FORMATS):
        raise Error(f"the format is one of {', '.join(FORMATS)}, but got {format!r}.")
    return format or "text"


def notebook_picture(subject: Tensor | Plan) -> str | None:
    """SVG, or None for a graph that is too large to take in, which a notebook then shows by its repr."""
    roots = subject.compilation.roots if isinstance(subject, Plan) else [subject]
    return dump(subject, format="svg") if len(in_order(roots)) <= _MOST_IN_A_NOTEBOOK else None


METHODS["picture"] = notebook_picture


def _record(subject: Subject, compiled: bool, compiled_if_possible: bool) -> Records:
    if isinstance(subject, Executor | Plan):
        return record_plan(subject if isinstance(subject, Plan) else subject.plan)
    roots = list(subject) if isinstance(subject, list | tuple) else [subject]
    tensors = [root for root in roots if isinstance(root, Tensor)]
    if not roots or len(tensors) < len(roots):
        raise Error(f"dump takes a tensor, a list of tensors, an executor or a plan, but got {subject!r:.80}.")
    inputs = [node for node in in_order(tensors) if isinstance(node.op, Placeholder)]
    bound = all(None not in node.shape for node in inputs)
    if compiled and not bound:
        raise Error("the passes need every length. Make an executor f, and dump f.plan_for(*shapes).")
    if compiled or (compiled_if_possible and bound):
        return record_plan(executor(tensors, *inputs).plan)
    return record_graph(tensors)


def _find(records: Records, name: str) -> Stage:
    stages = {stage.name: stage for stage in records.stages}
    if (found := stages.get(KERNELS if name == "fuse_kernels" else name)) is None:
        raise Error(f'there is no stage "{name}". There are: {", ".join(stages)}.{suggestion([str(name)], [*stages])}')
    return found


def _written_as(format: str, records: Records, only: Stage | None) -> str:
    if format == "text":
        return text.listing(records, only)
    if format == "source":
        return text.source(records)
    if format == "json":
        if only is not None:
            records = replace(records, stages=[only]) if only.name == KERNELS else Records([only])
        return json.dumps({"version": 1, **asdict(records)}) + "\n"
    stage = only or records.stages[-1]
    if format == "html":
        return viewer.page(records, stage)
    boxes = boxes_of(records, stage)
    return drawing.dot(boxes, records.kernels) if format == "dot" else drawing.svg(lay_out(boxes), records.kernels)
