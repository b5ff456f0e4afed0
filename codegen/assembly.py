"""From a compilation to its `Program`: tensors become numbered buffers, and kernels become steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from axfuse.codegen import program
from axfuse.codegen.compilation import Compilation
from axfuse.codegen.emit.kernel import GroupKernel, Zeros
from axfuse.codegen.memory_plan import byte_size
from axfuse.codegen.program import Buffer, Kernel, Launch, Lookup, Message, Program, Receive, Send, Step, Update
from axfuse.codegen.scalars import ScalarTable
from axfuse.graph.collector import collector_paused
from axfuse.graph.origin import Origin
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.leaves import Constant, Placeholder, State
from axfuse.graph.tensor import Op, Tensor, sizes
from axfuse.passes.sharding.collectives import AllGather, Collective

_BUCKET_BYTES = 2**21  # a message is closed once it has this many, and a tensor that has travels alone


class Assembly:
    """Beside the `program`, it has what ties that to the graph: each tensor's buffer, and the leaves and origins."""

    @collector_paused()
    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.numbers: dict[Tensor, int] = {}
        self.leaves: dict[Op, int] = {}
        self.origins: dict[Origin, int] = {}
        self._scalars = ScalarTable()
        self._buffers: list[Buffer] = []
        self._kernels: dict[str, tuple[int, Kernel]] = {}
        self._lookups: list[Lookup] = []
        self._places = {
            x: (n, offset) for n, slot in enumerate(compilation.slots) for x, offset in slot.offsets.items()
        }
        self._prepared = set(compilation.prepared)
        self._add_faults_buffer()
        self.program = self._program()

    def _program(self) -> Program:
        compilation = self.compilation
        inputs, outputs = (list(map(self._buffer, tensors)) for tensors in (compilation.inputs, compilation.outputs))
        updates = [
            Update(self._leaf(variable.op), self._buffer(new), new in compilation.in_place)
            for variable, new in zip(compilation.context.updated, compilation.next_values)
        ]
        messages = self._messages(compilation.exchanges)
        setup = list(map(self._launch, compilation.setup_kernels))
        steps = self._steps([kernel for kernel in compilation.kernels if not compilation.commits(kernel)], messages)
        commit = [self._launch(kernel) for kernel in compilation.kernels if compilation.commits(kernel)]
        return Program(
            buffers=self._buffers,
            slots=[slot.size for slot in compilation.slots],
            inputs=inputs,
            outputs=outputs,
            updates=updates,
            lengths={},
            scalars=self._scalars.rows,
            assumptions=[],
            checks=[],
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
        if x not in self.numbers:
            role, place, offset = self._role(x)
            shape, size = list(map(self._scalars.quantity, sizes(x))), self._scalars.quantity(byte_size(x))
            self.numbers[x] = len(self._buffers)
            named = x.op.label, x.axes.names, self._origin(x)
            self._buffers.append(Buffer(role, x.dtype.type.__name__, shape, size, *named, place, offset))
        return self.numbers[x]

    def _role(self, x: Tensor) -> tuple[str, int, int]:
        if x in self._places:
            return program.TEMPORARY, *self._places[x]
        if isinstance(x.op, State | Constant):
            return program.VARIABLE if isinstance(x.op, State) else program.CONSTANT, self._leaf(x.op), 0
        if isinstance(x.op, Placeholder | Zeros):
            return program.INPUT if isinstance(x.op, Placeholder) else program.ZEROS, 0, 0
        return program.PREPARED if x in self._prepared else program.RESULT, 0, 0

    def _launch(self, kernel: GroupKernel) -> Launch:
        number, _ = self._kernels.setdefault(kernel.name, (len(self._kernels), kernel.code))
        arguments: list[Any] = [*map(self._buffer, kernel.arguments + kernel.placed)]
        arguments += map(self._scalars.quantity, kernel.scalars)
        arguments += [0, len(self._lookups)] * bool(kernel.lookups)
        for node in kernel.lookups:
            assert isinstance(node.op, Gather | Scatter)
            rows = self._scalars.quantity(sizes(node.inputs[0])[node.op.batch])
            self._lookups.append(Lookup(node.op.rows, rows, self._origin(node)))
        return Launch(number, self._scalars.quantity(kernel.work_items), arguments)

    def _messages(self, exchanges: Sequence[tuple[Tensor, Collective]]) -> list[Message]:
        """The last round has a lane of its own, and travels beside the others."""
        messages: list[Message] = []
        filling: dict[Hashable, list[int]] = {}
        filled: dict[Hashable, int] = defaultdict(int)
        for tensor, op in exchanges:
            kind = op if isinstance(op, AllGather) else (op.round, tensor.dtype)
            if kind not in filling or max(filled[kind], byte_size(tensor)) >= _BUCKET_BYTES:
                filling[kind], filled[kind] = [], 0
                cuts = op.cuts if isinstance(op, AllGather) else None
                messages.append(Message(filling[kind], cuts, lane=int(op.round == exchanges[-1][1].round)))
            filling[kind].append(self._buffer(tensor))
            filled[kind] += byte_size(tensor)
        return messages

    def _steps(self, kernels: Sequence[GroupKernel], messages: Sequence[Message]) -> list[Step]:
        """A buffer is sent once it is written. Its message is received before the first kernel that reads from it."""
        message_of = {buffer: number for number, message in enumerate(messages) for buffer in message.buffers}
        unsent = [len(message.buffers) for message in messages]
        unread = dict.fromkeys(range(len(messages)))
        steps: list[Step] = []
        for kernel in kernels:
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
        return [*steps, *map(Receive, unread)]
