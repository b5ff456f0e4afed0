"""From a compilation to its `Program`: tensors become numbered buffers, and kernels become steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from axfuse.codegen import program
from axfuse.codegen.brevity import is_brief
from axfuse.codegen.compilation import Compilation
from axfuse.codegen.emit.kernel import GroupKernel, Zeros
from axfuse.codegen.emit.reach import envelope, in_fewer_terms
from axfuse.codegen.memory_plan import byte_size
from axfuse.codegen.nesting import Body, Item, bodies_in, kernels_in
from axfuse.codegen.program import (
    INT_REACH,
    Buffer,
    Carry,
    Check,
    Kernel,
    Launch,
    Lookup,
    Loop,
    Measure,
    Message,
    Program,
    Quantity,
    Receive,
    Send,
    Stack,
    Step,
    Update,
)
from axfuse.codegen.scalars import ScalarTable
from axfuse.graph.collector import collector_paused
from axfuse.graph.lengths import Size, Trip, bind, ceil_div, last_round, surely_at_least, typical, unknowns_in
from axfuse.graph.origin import Origin
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.leaves import Constant, Placeholder, State
from axfuse.graph.primitives.loops import Carried, Handover, Repeat, Result, Role, handovers
from axfuse.graph.tensor import Op, Tensor, sizes
from axfuse.passes.sharding.collectives import Collective, InParts, ReduceScatter

_BUCKET_BYTES = 2**21  # a message is closed once it has this many, and a tensor that has travels alone
_ALIGNMENT = 256
_MOST_COMPARED = 4
_TOO_LARGE = "a length that the data decides makes an index of up to {right}, and the limit is {left}."


class Assembly:
    """Beside the `program`, it has what ties that to the graph: each tensor's buffer, and the leaves and origins."""

    @collector_paused()
    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.numbers: dict[Tensor, int] = {}
        self.leaves: dict[Op, int] = {}
        self.origins: dict[Origin, int] = {}
        self._scalars = ScalarTable([_repeat(body).trip.name for body in bodies_in(compilation.items)])
        self._slots = [slot.sizes for slot in compilation.slots]
        self._carried = [x for kernel in compilation.kernels for x in kernel.arguments if isinstance(x.op, Carried)]
        self._buffers: list[Buffer] = []
        self._kernels: dict[str, tuple[int, Kernel]] = {}
        self._lookups: list[Lookup] = []
        self._checks: dict[int, list[Check]] = defaultdict(list)  # by the round after which they can be made
        self._places = {
            x: (n, offset) for n, slot in enumerate(compilation.slots) for x, offset in slot.offsets.items()
        }
        self._in_place = {x for group in compilation.optimised.groups if group.overwrites_carry for x in group.results}
        self._prepared = set(compilation.prepared)
        self._turns = {x: turn for turn, x in enumerate(compilation.inputs)}
        self._add_faults_buffer()
        self.program = self._program()

    def _program(self) -> Program:
        compilation = self.compilation
        inputs, outputs = (list(map(self._buffer, tensors)) for tensors in (compilation.inputs, compilation.outputs))
        updates = [
            Update(self._leaf(variable.op), self._buffer(new), new in compilation.in_place)
            for variable, new in zip(compilation.context.updated, compilation.next_values)
        ]
        for variable in (x for group in compilation.optimised.groups for x in group.overwrites):
            self._buffer(variable)  # its memory counts, though a kernel may know it only as its own result
        messages = self._messages(compilation.exchanges)
        setup = list(map(self._launch, compilation.setup_kernels))
        steps = self._steps(
            [x for x in compilation.items if isinstance(x, Body) or not compilation.commits(x)], messages
        )
        commit = [self._launch(kernel) for kernel in compilation.kernels if compilation.commits(kernel)]
        graph, table = compilation.graph, self._scalars
        slots = [table.combined("greatest", list(map(table.quantity, _candidates(own)))) for own in self._slots]
        assumptions, reaches = {_condition(x): x for x in map(table.check, graph.assumptions)}, self._reaches()
        for turn, reach in reaches.items():
            self._checks[turn] += [Check(INT_REACH, reach, _TOO_LARGE, at_least=True)] * bool(turn)
        for check in (x for x in map(table.check, graph.checks) if _condition(x) not in assumptions):
            self._checks[max(table.round_of(check.left), table.round_of(check.right))].append(check)
        return Program(
            buffers=self._buffers,
            slots=slots,
            inputs=inputs,
            outputs=outputs,
            updates=updates,
            lengths=graph.lengths,
            scalars=table.rows[0],
            assumptions=list(assumptions.values()),
            checks=self._checks[0],
            reach=reaches.get(0, 0),
            kernels=[kernel for _, kernel in self._kernels.values()],
            setup=setup,
            steps=steps,
            commit=commit,
            messages=messages,
            lookups=self._lookups,
            origins=list(map(str, self.origins)),
            rewrites=compilation.rewrites,
            op_count=compilation.op_count,
        )

    def _reaches(self) -> dict[int, Quantity]:
        reaches: dict[int, Size] = {}
        for own in dict.fromkeys(kernel.reach for kernel in self.compilation.kernels):
            reach = bind(own, {x: x.limit or 0 for x in unknowns_in(own) if isinstance(x, Trip)})
            reaches[last_round(reach)] = envelope(reaches.get(last_round(reach), 0), reach)
        return {
            turn: self._scalars.quantity(reach if turn else in_fewer_terms(reach)) for turn, reach in reaches.items()
        }

    def _measure(self, turn: int) -> Measure:
        """Its lists of scalars and checks are still being filled."""
        sources = {length: x for length, x in self.compilation.measures.items() if length.round == turn}
        for length, x in sources.items():
            message = f"a length cannot be {{left}}. It was computed at {x.origin}."
            self._checks[turn].append(Check(length.name, 0, message, at_least=True))
        lengths = {length.name: self._buffer(x) for length, x in sources.items()}
        return Measure(lengths, self._scalars.rows[turn], self._checks[turn])

    def _add_faults_buffer(self) -> None:
        """It is the first, if there is one."""
        if lookups := [node for kernel in self.compilation.launches for node in kernel.lookups]:
            shape, origin = (len(lookups), 2), self._origin(lookups[0])
            self._buffers.append(Buffer(program.FAULTS, "int64", shape, 16 * len(lookups), "faults", "LF", origin))

    def _origin(self, node: Tensor) -> int:
        return self.origins.setdefault(node.origin, len(self.origins))

    def _leaf(self, op: Op) -> int:
        return self.leaves.setdefault(op, len(self.leaves))

    def _buffer(self, x: Tensor) -> int:
        if x in self.compilation.in_carries:
            self.numbers[x] = self._buffer(self.compilation.in_carries[x])
        elif x not in self.numbers:
            role, place, offset = self._role(x)
            shape, size = list(map(self._scalars.quantity, sizes(x))), self._scalars.quantity(byte_size(x))
            self.numbers[x] = len(self._buffers)
            named = x.op.label, x.axes.names, self._origin(x)
            self._buffers.append(Buffer(role, x.dtype.type.__name__, shape, size, *named, place, offset))
        return self.numbers[x]

    def _role(self, x: Tensor) -> tuple[str, int, int]:
        if x in self._places:
            return program.TEMPORARY, *self._places[x]
        if (isinstance(x.op, Handover) and x.op.role is Role.FIRST) or (isinstance(x.op, Result) and x.op.stacked):
            return program.TEMPORARY, self._own_slot(byte_size(x)), 0
        if isinstance(x.op, (Handover, Carried, Result)):
            return program.ALIAS, 0, 0
        if isinstance(x.op, (State, Constant)):
            return program.VARIABLE if isinstance(x.op, State) else program.CONSTANT, self._leaf(x.op), 0
        if isinstance(x.op, (Placeholder, Zeros)):
            return program.INPUT if isinstance(x.op, Placeholder) else program.ZEROS, 0, 0
        if (donor := self.compilation.donors.get(x)) is not None:
            return program.DONATED, self._turns[donor], 0
        return program.PREPARED if x in self._prepared else program.RESULT, 0, 0

    def _launch(self, kernel: GroupKernel) -> Launch:
        number, _ = self._kernels.setdefault(kernel.name, (len(self._kernels), kernel.code))
        arguments: list[Any] = [*map(self._buffer, kernel.arguments + kernel.placed)]
        arguments += [*map(self._scalars.quantity, kernel.scalars), *kernel.groups[0].numbers]
        arguments += [0, len(self._lookups)] * bool(kernel.lookups)
        for node in kernel.lookups:
            assert isinstance(node.op, (Gather, Scatter))
            rows = self._scalars.quantity(sizes(node.inputs[0])[node.op.batch])
            self._lookups.append(Lookup(node.op.rows, rows, self._origin(node)))
        brief = is_brief(kernel, self.compilation.context.target)
        return Launch(number, self._scalars.quantity(kernel.work_items), arguments, brief)

    def _own_slot(self, size: Size) -> int:
        self._slots.append([size])
        return len(self._slots) - 1

    def _loop(self, body: Body) -> Loop:
        node, op = body.loop.nodes[-1], _repeat(body)
        steps = [self._loop(item) if isinstance(item, Body) else self._launch(item) for item in body.items]
        firsts, nexts, rows = (handovers(node, role) for role in Role)
        carries = []
        for key, first in firsts.items():
            readers = [
                x for x in (*self._carried, *body.loop.results) if x.op in (Carried(op.trip, key), Result(key, False))
            ]
            current = list(dict.fromkeys(map(self._buffer, readers)))
            halves = self._no_halves(first) if nexts[key] in self._in_place else self._halves(first)
            carries.append(Carry(self._buffer(first), halves, current, self._buffer(nexts[key])))
        stacked = [(x, x.op.key) for x in body.loop.results if isinstance(x.op, Result) and x.op.stacked]
        stacks = [Stack(self._buffer(whole), self._buffer(rows[key])) for whole, key in stacked]
        limit = None if op.trip.limit is None else self._scalars.quantity(op.trip.limit)
        scalars = self._scalars.in_loops[op.trip.name]
        return Loop(op.trip.name, limit, op.trip.reverse, op.guarded, scalars, carries, stacks, steps)

    def _halves(self, carry: Tensor) -> int:
        size = ceil_div(byte_size(carry), _ALIGNMENT) * (2 * _ALIGNMENT)
        quantity, named = self._scalars.quantity(size), ("carries", ["byte"], self._origin(carry))
        self._buffers.append(Buffer(program.TEMPORARY, "uint8", [quantity], quantity, *named, self._own_slot(size)))
        return len(self._buffers) - 1

    def _no_halves(self, carry: Tensor) -> int:
        self._buffers.append(self._buffers[self._buffer(carry)]._replace(shape=[0], size=0, axes=["byte"]))
        return len(self._buffers) - 1

    def _messages(self, exchanges: Sequence[tuple[Tensor, Collective]]) -> list[Message]:
        messages: list[Message] = []
        filling: dict[Hashable, list[int]] = {}
        filled: dict[Hashable, int] = defaultdict(int)
        for tensor, op in exchanges:
            kind = op if isinstance(op, InParts) else (op.round, tensor.dtype)
            if kind not in filling or max(filled[kind], typical(byte_size(tensor))) >= _BUCKET_BYTES:
                filling[kind], filled[kind] = [], 0
                cuts = op.cuts if isinstance(op, InParts) else None
                messages.append(Message(filling[kind], cuts, int(op.leisurely), isinstance(op, ReduceScatter)))
            filling[kind].append(self._buffer(tensor))
            filled[kind] += typical(byte_size(tensor))
        return messages

    def _steps(self, items: Sequence[Item], messages: Sequence[Message]) -> list[Step]:
        """A buffer is sent once it is written. Its message is received before the first kernel that reads from it."""
        message_of = {buffer: number for number, message in enumerate(messages) for buffer in message.buffers}
        unsent = [len(message.buffers) for message in messages]
        unread = dict.fromkeys(range(len(messages)))
        steps: list[Step] = []
        rounds = sorted({length.round for length in self.compilation.measures})
        for kernel in items:
            while rounds and rounds[0] <= (kernel.loop if isinstance(kernel, Body) else kernel.groups[0]).round:
                steps.append(self._measure(rounds.pop(0)))
            if isinstance(kernel, Body):
                loop = self._loop(kernel)
                read = (message_of.get(self.numbers[x]) for each in kernels_in(kernel.items) for x in each.arguments)
                for awaited in sorted(unread.keys() & set(read)):
                    steps.append(Receive(awaited))
                    del unread[awaited]
                steps.append(loop)
                continue
            launch, sends = self._launch(kernel), []
            for tensor in kernel.arguments if messages else ():
                if (number := message_of.get(self.numbers[tensor])) is None:
                    continue
                if tensor in kernel.outputs:
                    unsent[number] -= 1
                    sends.append(Send(self.numbers[tensor], urgent=not unsent[number] and messages[number].lane == 0))
                elif number in unread:
                    steps.append(Receive(number))
                    del unread[number]
            steps += [launch, *sorted(sends, key=lambda send: send.urgent)]
        return [*steps, *map(Receive, unread), *map(self._measure, rounds)]


def _repeat(body: Body) -> Repeat:
    assert body.loop.anchor is not None and isinstance(body.loop.anchor.op, Repeat)
    return body.loop.anchor.op


def _candidates(sizes: Sequence[Size]) -> list[Size]:
    """Those that may be the greatest. Each other one would cost the host time at every new shape."""
    found: list[Size] = []
    for size in sorted(sizes, key=typical, reverse=True):
        found += [] if any(surely_at_least(other, size) for other in found[:_MOST_COMPARED]) else [size]
    return found


def _condition(check: Check) -> Hashable:
    return (check.left, check.right) if check.at_least else frozenset([check.left, check.right])
