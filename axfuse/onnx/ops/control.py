"""Converters for control flow.

Where shapes change from trip to trip or differ between branches, or where sequences are carried, the loop is written
out and the branch is chosen while importing. If such a loop's trips differ from call to call, see ../stepping.py.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import axis_at, scalar
from axfuse.graph.dtypes import BOOL, INT64, is_float
from axfuse.graph.lengths import Size, typical
from axfuse.graph.primitives.leaves import Placeholder
from axfuse.graph.primitives.loops import Carried
from axfuse.graph.tensor import Tensor, typical_count
from axfuse.graph.walk import in_order
from axfuse.onnx.model import Graph
from axfuse.onnx.ops.stacks import TRIP, Stacked, alike, placed, stack, stacked
from axfuse.onnx.registry import Call, Value, converts

_MOST_TRIPS = 2**24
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
    if call.folder.keeps_loops and _is_worked_out(call, condition) and (results := call.attempt(branches)):
        return tuple(results)
    return tuple(call.run(then_branch if call.integer(condition) else else_branch, []))


def _is_worked_out(call: Call, x: Tensor) -> bool:
    fed = [node for node in in_order([x]) if isinstance(node.op, Placeholder | Carried)]
    return call.folder.is_computed(x) and any(is_float(node.dtype) or typical_count(node) > 1 for node in fed)


@converts("Loop", tiny=True)
def _loop(
    call: Call, trips: Tensor | None = None, condition: Tensor | None = None, *carried: Value, body: Graph
) -> tuple[Value, ...]:
    if trips is None and condition is None:
        raise af.Error("it has neither a trip count nor a condition, so it never ends.")
    if call.folder.keeps_loops and (kept := _kept_loop(call, trips, condition, carried, body)) is not None:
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


def _kept_loop(
    call: Call, trips: Tensor | None, condition: Tensor | None, carried: Sequence[Any], body: Graph
) -> tuple[Any, ...] | None:
    """A stack needs its length first, so a loop that ends itself and stacks values is run twice."""
    going = af.full((), True, BOOL) if condition is None else scalar(condition)
    collected = [number for number, x in enumerate(carried) if isinstance(x, list) and _collects(call, body, number)]
    first = af.full((), 0, INT64), going, [x for number, x in enumerate(carried) if number not in collected]
    may_stop = False

    def step(state: Any, _: object = None) -> tuple[Any, list[Any]]:
        nonlocal may_stop
        trip, going, values = state
        arguments = _with_others(values, {number: [] for number in collected})
        results: list[Any] = call.run(body, [trip, going, *arguments])
        again = results.pop(0)
        may_stop = condition is not None and again is not going and not _is_true(call, again)
        kept = alike([x for number, x in enumerate(results[: len(carried)]) if number not in collected], values)
        items = [results[number][0] for number in collected]
        return (trip + 1, scalar(again) if may_stop else going, kept), [*items, *results[len(carried) :]]

    def scanned(count: Size) -> tuple[Any, ...]:
        (_, _, lasts), stacks = af.scan(step, first, af.iota({TRIP: count}, TRIP), TRIP)
        sequences = {number: Stacked.after(carried[number], rows) for number, rows in zip(collected, stacks)}
        return *_with_others(lasts, sequences), *(placed(stack, 0) for stack in stacks[len(collected) :])

    def goes_on(state: Any) -> Any:
        return state[1] if trips is None else state[1] & (state[0] < scalar(trips))

    # Trying a short scan first spares a loop that cannot be kept the measuring of its length.
    if call.attempt(lambda: scanned(1)) is None:
        return None
    if trips is not None and not may_stop:
        total = af.where(going, af.maximum(scalar(trips), 0), 0)
    elif ended := call.attempt(lambda: af.while_loop(goes_on, lambda state: step(state)[0], first)):
        total, _, lasts = ended
        if len(lasts) == len(body.outputs) - 1:
            return tuple(lasts)
    else:
        return None
    if typical(count := call.folder.length(total)) > _MOST_TRIPS:
        raise af.Error(f"it makes {count:,} trips, and the limit is {_MOST_TRIPS:,}.")
    found: tuple[Any, ...] | None = call.attempt(lambda: scanned(count))
    return found


def _with_others(values: Sequence[Any], others: Mapping[int, Any]) -> list[Any]:
    """`others` go at their positions, and `values` fill the rest."""
    rest = iter(values)
    return [others[at] if at in others else next(rest) for at in range(len(values) + len(others))]


def _is_true(call: Call, x: Tensor) -> bool:
    return (known := call.folder.literal(x)) is not None and bool(known.all())


def _collects(call: Call, body: Graph, number: int) -> bool:
    """Whether each trip only appends to the carried sequence, whose items are joined after the loop."""
    grown, result = body.outputs[1 + number].name, "".join(call.node.outputs[number : number + 1])
    appender, joiner = body.only_reader(body.inputs[2 + number].name), call.graph.only_reader(result)
    if not appender or not joiner or (appender.full_op, joiner.full_op) != ("SequenceInsert", "ConcatFromSequence"):
        return False
    at_the_end = not any(appender.inputs[2:])
    return at_the_end and appender.outputs == [grown] and all(grown not in node.reads for node in body.nodes)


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

    if call.folder.keeps_loops and (found := call.attempt(kept)):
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
