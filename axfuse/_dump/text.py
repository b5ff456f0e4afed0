"""The formats that are read as text: listings, the diff of a pass, and the kernels' source."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence

from axfuse._dump.records import KERNELS, Launch, Node, Records, Stage, operand_texts, type_text
from axfuse.graph.origin import Origin
from axfuse.runtime.diagnostics.report_text import byte_text, counted, printable


def listing(records: Records, only: Stage | None = None) -> str:
    """One stage, or all of them. A stage that is the same as the one before it is then only named."""
    parts = []
    for before, stage in zip([None, *records.stages], records.stages):
        if only not in (None, stage):
            continue
        if stage.name == KERNELS:
            parts.append(_kernel_lines(records))
        elif only is None and before and (before.nodes, before.roots) == (stage.nodes, stage.roots):
            parts.append([f"== after {stage.name}: no change"])
        else:
            title = f"after {stage.name}: {counted(stage.rewrites, 'rewrite')}," if before else f"{stage.name}:"
            parts.append([f"== {title} {counted(len(stage.nodes), 'node')}", *_stage_lines(stage)])
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def difference(before: Stage, after: Stage) -> str:
    old, new = _stage_lines(before), _stage_lines(after)
    lines = list(difflib.unified_diff(old, new, f"before {after.name}", f"after {after.name}", n=2, lineterm=""))
    return "\n".join(lines or [f"{after.name} changed nothing."]) + "\n"


def source(records: Records) -> str:
    """One OpenCL program. Equal kernels appear once."""
    numbers: dict[str, list[str]] = {}
    for number, kernel in enumerate(records.kernels):
        numbers.setdefault(kernel.source, []).append(str(number))
    return "\n".join(f"// kernel {', '.join(users)}\n{text}" for text, users in numbers.items())


def _stage_lines(stage: Stage) -> list[str]:
    by_id = {node.id: node for node in stage.nodes}
    lines = [_line(node, by_id) for node in stage.nodes if node.kind != "number"]
    return [*lines, f"return {_operands(stage.roots, by_id)}"]


def _kernel_lines(records: Records) -> list[str]:
    assert records.memory
    by_id = {node.id: node for node in records.stages[-1].nodes}
    setup = sum(kernel.setup for kernel in records.kernels)
    lines = [
        f"== kernels: {len(records.kernels) - setup} in each call, {setup} after a variable has changed; "
        f"{byte_text(records.memory.peak_bytes)} of device memory"
    ]
    lines += [_line(node, by_id) for node in by_id.values() if node.kind == "leaf"]
    for number, kernel in enumerate(records.kernels):
        lines += ["", *_one_kernel(number, kernel, by_id)]
    return [*lines, "", f"return {_operands(records.stages[-1].roots, by_id)}"]


def _one_kernel(number: int, kernel: Launch, by_id: Mapping[int, Node]) -> Iterable[str]:
    yield f"kernel {number}{' (setup)' * kernel.setup}: {kernel.name}"
    yield f"  reads {_operands(kernel.inputs, by_id) or 'nothing'}; writes {', '.join(f'%{n}' for n in kernel.outputs)}"
    yield from (f"  {_line(by_id[n], by_id)}" for n in kernel.nodes if by_id[n].kind != "number" or n in kernel.outputs)
    yield from (f"  {printable(reason)}" for reason in kernel.refusals)


def _line(node: Node, by_id: Mapping[int, Node]) -> str:
    call = " ".join(filter(None, [node.op, _operands(node.inputs, by_id), node.detail]))
    return printable(f"{f'%{node.id} = {call}':<48} {type_text(node):<44} # {Origin(node.file, node.line)}")


def _operands(ids: Sequence[int], by_id: Mapping[int, Node]) -> str:
    return ", ".join(operand_texts(ids, by_id))
