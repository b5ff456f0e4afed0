"""Converters for control flow. A branch is chosen and a loop is unrolled while importing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import axis_at, make_axes, named, position, usual_names
from axfuse.graph.dtypes import BOOL, INT64
from axfuse.graph.tensor import Tensor
from axfuse.onnx.model import Graph, ValueInfo
from axfuse.onnx.registry import Call, Value, converts

_SCAN_LAYOUT = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")


@converts("If")
def _if(call: Call, condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> tuple[Value, ...]:
    return tuple(call.run(then_branch if call.integer(condition) else else_branch, []))


@converts("Loop")
def _loop(
    call: Call, trips: Tensor | None = None, condition: Tensor | None = None, *carried: Value, body: Graph
) -> tuple[Value, ...]:
    if trips is None and condition is None:
        raise af.Error("it has neither a trip count nor a condition, so it never ends.")
    count = None if trips is None else call.integer(trips)
    going: Any = af.full((), True, BOOL) if condition is None else condition
    scanned = []
    for trip in itertools.count() if count is None else range(count):
        if condition is not None and not call.integer(going):
            break
        if count is not None and trip == 1 and (condition is None or _passes_condition_on(body)):
            call.reserve((count - 1) * (len(body.nodes) + 1))
        going, *results = call.run(body, [af.full((), trip, INT64), going, *carried])
        carried = tuple(results[: len(carried)])
        scanned.append(results[len(carried) :])
    declared = body.outputs[1 + len(carried) :]
    return *carried, *(_stacked([row[number] for row in scanned], 0, info) for number, info in enumerate(declared))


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
        _stacked([row[number] for row in (scanned[::-1] if back else scanned)], axis, info)
        for number, (info, axis, back) in enumerate(outputs)
    )


def _or_zeros(values: Sequence[int]) -> Any:
    return values or itertools.repeat(0)


def _stacked(parts: Sequence[Any], axis: int, declared: ValueInfo) -> Tensor:
    if parts:
        return stack(parts, axis)
    if declared.dtype is None:
        raise af.Error(f'it makes no trips, and the type of "{declared.name}" is not declared.')
    extents = [length if isinstance(length, int) else 0 for length in declared.shape]
    extents.insert(position(axis, len(extents) + 1), 0)
    return af.full(make_axes(usual_names(len(extents)), extents), 0, declared.dtype)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`parts` along a new axis at the position `axis`."""
    names, time = list(parts[0].axes.names), parts[0].axes.fresh_name("T")
    whole = af.stack([named(part, names) for part in parts], time)
    names.insert(position(axis, len(names) + 1), time)
    return whole.order(names)
