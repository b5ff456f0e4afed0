"""`Executor.save`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from axfuse._saved.bundle import Bundle, Port
from axfuse._saved.collecting import Found, bundled, for_each_class
from axfuse._saved.examples import checked_lengths, example_shapes, free_lengths
from axfuse._saved.manifest import write_bundle
from axfuse.graph.errors import Error
from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.size_classes import Given
from axfuse.graph.tensor import METHODS, Tensor
from axfuse.runtime.executor import Executor
from axfuse.runtime.launch.quantities import Shapes

Lengths = Mapping[str, int | Sequence[int]] | None


def save(executor: Executor, path: str | os.PathLike[str], lengths: Lengths, binaries: bool) -> None:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"save takes the path of a file, but got {type(path).__name__}.")
    write_bundle(bundle_of(executor, lengths, binaries), path)


def input_ports(executor: Executor) -> list[Port]:
    return [_port(getattr(node.op, "name", None), node) for node in executor._computation.inputs]


def bundle_of(executor: Executor, lengths: Lengths, binaries: bool) -> Bundle:
    computation, settings = executor._computation, executor._settings
    paths = computation.structure.paths()
    if executor.shard is not None or settings.debug or len(paths) != len(computation.outputs):
        raise Error("a saved program runs on one process and prints nothing. Leave out shard=, debug= and debug_print.")
    inputs = input_ports(executor)
    outputs = [_port(path if path.strip("0123456789") else None, x) for path, x in zip(paths, computation.outputs)]
    chosen = checked_lengths(lengths, inputs)
    free = free_lengths(inputs, chosen)

    def class_of(shapes: Shapes) -> Mapping[Any, Given]:
        given = computation.lengths(shapes)
        return given if settings.specialize and not free else executor._classed(given)

    def compiled(shapes: Shapes) -> Found:
        runnable = executor._compiler(class_of(shapes), {}).cached_runnable(executor.device)
        values = runnable.values_for(shapes)
        if values is not None and not values.fit_indices(runnable.program):
            runnable = executor._compiler(computation.lengths(shapes), {}).cached_runnable(executor.device)
        return Found(runnable, [True] * len(outputs))

    examples = example_shapes(inputs, chosen)
    if free and not chosen and executor._latest:  # its lengths suit the graph, even if no made-up ones do
        examples.insert(0, executor._latest[0])
    found = for_each_class(examples, lambda shapes: list(class_of(shapes).values()), compiled, free)
    variables = _named(list(computation.updates))
    return bundled(found, (inputs, outputs), computation.structure, variables, executor.device, binaries)


def _port(name: str | None, node: Tensor) -> Port:
    return Port(name, node.dtype.name, [axis.name if axis.length is None else axis.length for axis in node.axes])


def _named(variables: Sequence[Variable]) -> dict[Any, str]:
    """Each one's contents, with its path in a model or its name. Those that share one are numbered."""
    names: dict[str, Any] = {}
    for variable in variables:
        name = stem = variable.op.contents.path or variable.name or "variable"
        number = 1
        while name in names:
            name, number = f"{stem}.{number}", number + 1
        names[name] = variable.op.contents
    return {contents: name for name, contents in names.items()}


METHODS["save"] = save
