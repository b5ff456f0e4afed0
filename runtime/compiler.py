"""From a bound graph to a program: out of the cache on disk, or else through the passes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from axfuse.codegen.assembly import Assembly
from axfuse.codegen.compilation import Compilation
from axfuse.codegen.program import Program, from_json, to_json
from axfuse.graph.binding import BoundGraph
from axfuse.graph.collector import collector_paused
from axfuse.graph.digest import digest
from axfuse.graph.fingerprint import describe_nodes
from axfuse.graph.origin import Origin
from axfuse.graph.primitives.leaves import State
from axfuse.graph.tensor import Op
from axfuse.graph.walk import in_order
from axfuse.passes.context import Context
from axfuse.runtime.build import builder, cache
from axfuse.runtime.device.devices import Device
from axfuse.runtime.launch.replay import Replay
from axfuse.runtime.launch.runnable import MakeReplay, Runnable

_MANY_NODES = 400  # which take about as long to plan as a process does to start


class Compiler:
    """One graph with its options. Most users need only its program, so the rest is made when it is asked for."""

    def __init__(self, graph: BoundGraph, context: Context, disabled: Collection[str] = ()) -> None:
        self.graph, self.context, self.disabled = graph, context, disabled

    @cached_property
    def assembly(self) -> Assembly:
        return self._assemble()

    @property
    def compilation(self) -> Compilation:
        return self.assembly.compilation

    def runnable(self, device: Device, replay: MakeReplay | None = Replay) -> Runnable:
        """Of `assembly`, so that its buffers and launches can be matched with the graph."""
        return Runnable(self.assembly.program, _values_of(list(self.assembly.leaves)), device, replay)

    def cached_runnable(self, device: Device) -> Runnable:
        program, leaves = self.cached_program(device)
        return Runnable(program, _values_of(leaves), device)

    def _assemble(self) -> Assembly:
        return Assembly(Compilation(self.graph, self.context, self.disabled))

    @collector_paused()
    def cached_program(self, device: Device) -> tuple[Program, list[Op]]:
        """An entry names its leaves and origins by their places in the graph, so moving a line outdates nothing."""
        graph, context = self.graph, self.context
        ends = [*graph.inputs, *graph.roots, *context.updated, *graph.measures.values()]
        nodes = in_order(ends)
        numbers = {node: number for number, node in enumerate(nodes)}
        lines: dict[Origin, int] = {}
        pattern = [lines.setdefault(node.origin, len(lines)) for node in nodes]
        frame = [len(graph.inputs), len(graph.roots), [numbers[node] for node in ends], pattern]
        options = [context.target, context.precision, context.convolution, sorted(self.disabled), dict(context.tiles)]
        described = repr([frame, options, graph.lengths, graph.assumptions, graph.checks, [*graph.measures]])
        name = digest(cache.source_digest(), described, "\n".join(describe_nodes(nodes))) + ".json"

        if (stored := cache.load(name)) is not None:
            program, leaves, origins = from_json(stored)
            texts = list(map(str, lines))
            origins = [texts[origin] if isinstance(origin, int) else origin for origin in origins]
            return program._replace(origins=origins), [nodes[number].op for number in leaves]
        if len(nodes) >= _MANY_NODES:
            builder.expect_large_build(device)
        assembly = self._assemble()
        holders = {node.op: number for number, node in enumerate(nodes) if not node.inputs}
        origins = [lines.get(origin, str(origin)) for origin in assembly.origins]
        cache.save(name, to_json([assembly.program, [holders[op] for op in assembly.leaves], origins]).encode())
        return assembly.program, list(assembly.leaves)


def _values_of(leaves: Sequence[Op]) -> list[Any]:
    return [op.contents if isinstance(op, State) else op for op in leaves]
