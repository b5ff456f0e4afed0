"""Converters for control flow.

Where shapes change from trip to trip or differ between branches, or where sequences are carried, the loop is written
out and the branch is chosen while importing. If such a loop's trips differ from call to call, see ../stepping.py.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import axis_at, scalar
from axfuse.graph.dtypes import BOOL, INT64, is_float
from axfuse.graph.primitives.leaves import Placeholder
from axfuse.graph.primitives.loops import scopes
from axfuse.graph.tensor import Tensor, typical_count
from axfuse.graph.walk import in_order
from axfuse.onnx.model import Graph
from axfuse.onnx.ops.kept_loop import KeptLoop
from axfuse.onnx.ops.stacks import TRIP, alike, placed, stack, stacked
from axfuse.onnx.registry import Call, Value, converts

_SCAN_LAYOUT = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")


@converts("If", tiny=True)
def _if(call: Call, condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> tuple[Value, ...]:
    def branches() -> list[Tensor]:
        taken: list[Any] = []

        def if_true() -> list[Any]:
            taken.extend(call.run(then_branch, []))
            return taken

        found: list[Tensor] = af.cond(scalar(condition), if_true, lambda: alike(call.run(else_branch, []), taken))
        return found

    # A condition that is fed, such as a sample rate, seldom changes, and its branches often take other shapes.
    if _is_worked_out(call, condition) and (results := call.attempt(branches)):
        return tuple(results)
    return tuple(call.run(then_branch if call.integer(condition) else else_branch, []))


def _is_worked_out(call: Call, x: Tensor) -> bool:
    nodes = in_order([x])
    fed = any(isinstance(node.op, Placeholder) and (is_float(node.dtype) or typical_count(node) > 1) for node in nodes)
    return call.folder.literal(x) is None if scopes(nodes)[x] else fed and call.folder.is_computed(x)


@converts("Loop", tiny=True)
def _loop(
    call: Call, trips: Tensor | None = None, condition: Tensor | None = None, *carried: Value, body: Graph
) -> tuple[Value, ...]:
    if trips is None and condition is None:
        raise af.Error("it has neither a trip count nor a condition, so it never ends.")
    if (kept := KeptLoop(call, trips, condition, carried, body).results()) is not None:
        return kept

    def settled(x: Tensor) -> int:
        if call.folder.literal(x) is None and not call.folder.is_fed(x):
            call.folder.step_if_possible()
        return call.integer(x)

    count = None if trips is None else settled(trips)
    going: Any = af.full((), True, BOOL) if condition is None else condition
    scanned = []
    for trip in itertools.count() if count is None else range(count):
        if condition is not None and not settled(going):
            break
        if count is not None and trip == 1 and (condition is None or _passes_condition_on(body)):
            call.reserve((count - 1) * (len(body.nodes) + 1))
        going, *results = call.run(body, [af.full((), trip, INT64), going, *carried])
        carried = tuple(results[: len(carried)])
        scanned.append(results[len(carried) :])
    declared = body.outputs[1 + len(carried) :]
    return *carried, *(stacked([row[number] for row in scanned], 0, info) for number, info in enumerate(declared))


def _passes_condition_on(body: Graph) -> bool:
    given, returned = body.inputs[1].name, body.outputs[0].name
    copies = (node for node in body.nodes if node.op == "Identity" and node.inputs == [given])
    return returned == given or any(node.outputs == [returned] for node in copies)


@converts("Scan", also=_SCAN_LAYOUT)
def _any_scan(
    call: Call, *inputs: Any, body: Graph, num_scan_inputs: int, directions: Sequence[int] = (), **layout: Any
) -> tuple[Value, ...]:
    if call.opset >= 9:
        return _scan(call, inputs, body, num_scan_inputs, **layout)
    lengths, *batched = inputs  # opset 8 has a batch axis
    if lengths is not None:
        raise af.Error("sequence lengths are not supported in the Scan of opset 8.")
    items = ([x[{x.axes[0].name: item}] for x in batched] for item in range(fixed(batched[0].axes[0].extent)))
    results = [_scan(call, item, body, num_scan_inputs, scan_input_directions=directions) for item in items]
    return tuple(stack(parts, 0) for parts in zip(*results))


def _scan(
    call: Call,
    inputs: Sequence[Any],
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    states, sequences = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    times = [axis_at(x, axis) for x, axis in zip(sequences, _or_zeros(scan_input_axes))]

    def step(before: list[Any], rows: list[Any]) -> tuple[list[Tensor], list[Any]]:
        results = call.run(body, [*before, *rows])
        return alike(results[: len(before)], before), results[len(before) :]

    def kept() -> Any:
        ordered = zip(sequences, times, _or_zeros(scan_input_directions))
        rows = [(af.flip(x, time.name) if back else x).rename({time.name: TRIP}) for x, time, back in ordered]
        return af.scan(step, states, rows, TRIP)

    if found := call.attempt(kept):
        placings = zip(found[1], _or_zeros(scan_output_axes), _or_zeros(scan_output_directions))
        return *found[0], *(placed(af.flip(x, TRIP) if back else x, axis) for x, axis, back in placings)
    (count,) = {fixed(time.extent) for time in times}
    call.reserve(count * (len(body.nodes) + 1))
    scanned = []
    for trip in range(count):
        directions = _or_zeros(scan_input_directions)
        slices = [x[{time.name: ~trip if back else trip}] for x, time, back in zip(sequences, times, directions)]
        results = call.run(body, [*states, *slices])
        states = results[: len(states)]
        scanned.append(results[len(states) :])
    outputs = zip(body.outputs[len(states) :], _or_zeros(scan_output_axes), _or_zeros(scan_output_directions))
    return *states, *(
        stacked([row[number] for row in (scanned[::-1] if back else scanned)], axis, info)
        for number, (info, axis, back) in enumerate(outputs)
    )


def _or_zeros(values: Sequence[int]) -> Any:
    return values or itertools.repeat(0)
