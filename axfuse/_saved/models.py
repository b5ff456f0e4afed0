"""The bundle of an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from axfuse._saved.bundle import Bundle, Port
from axfuse._saved.collecting import Found, bundled, for_each_class
from axfuse._saved.examples import example_shapes, open_names
from axfuse._saved.programs import values_if_served
from axfuse.graph.dtypes import is_float
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.trees import Structure
from axfuse.onnx.compiled_routes import CompiledRoutes
from axfuse.onnx.interface import ValueInfo, check_shape
from axfuse.onnx.route import Request
from axfuse.runtime.launch.quantities import Shapes


def bundle_of_model(
    model: CompiledRoutes,
    lengths: Mapping[str, Sequence[int]],
    shapes: Mapping[str, Sequence[Sequence[int]]],
    arrays: Mapping[str, np.ndarray],
    binaries: bool,
) -> Bundle:
    """The examples have these `lengths`, by the model's names for them, and these `shapes` or `arrays` for inputs.

    An optional input, or one that has a default, stays an input only if it has a shape or an array.
    """
    shapes = {**shapes, **{name: [array.shape] for name, array in arrays.items()}}
    interface = model.interface
    infos = [x for x in interface.inputs if x.name in shapes or not _may_be_left_out(x, interface.defaults)]
    inputs = [_input_port(info, shapes.get(info.name, ())) for info in infos]
    ports, chosen = _with_shapes(inputs, shapes, lengths)
    names = [info.name for info in interface.outputs]

    def feeds_for(example: Shapes) -> dict[str, Any]:
        absent = {x.name: None for x in interface.required_inputs if x not in infos}
        given = {x.name: arrays[x.name] if x.name in arrays else _made_up(x, shape) for x, shape in zip(infos, example)}
        return given | absent

    def compiled(example: Shapes) -> Found:
        feeds = feeds_for(example)

        def traced(general: bool) -> Found | None:
            request = Request([feeds[info.name] for info in infos], example, model.draws, seed=0, number=0)
            route = model.traced(names, feeds, request, model.lengths(feeds, general), general)
            if route.last is None or (values := values_if_served(route.last.program, example)) is None:
                return None
            values.require(route.last.program.checks)
            return Found(route.last, route.layout, route.probes)

        with suppress(AxisError):
            if general := traced(general=True):
                return general
        exact = traced(general=False)
        assert exact is not None
        return exact

    made_up = len(chosen) < len(open_names(ports))
    found = for_each_class(
        example_shapes(ports, chosen), lambda x: model.lengths(feeds_for(x), True), compiled, made_up
    )
    random = any(model.draws in runnable.leaves for _, each in found for runnable in each.runnables)
    structure = Structure(list, tuple(range(len(names))), (Structure(None, (), ()),) * len(names))
    outputs = [Port(x.name, x.dtype and x.dtype.name, x.shape if x.ranked else None, x.type) for x in interface.outputs]
    bundle = bundled(
        found, (inputs, outputs), structure, {model.draws: "draws"} if random else {}, model.device, binaries
    )
    return replace(bundle, draws=0 if random else None, metadata=asdict(model.metadata()))


def _may_be_left_out(info: ValueInfo, defaults: Sequence[str]) -> bool:
    return info.name in defaults or info.type.startswith("optional")


def _input_port(info: ValueInfo, shapes: Sequence[Sequence[int]]) -> Port:
    if info.dtype is None or "seq(" in info.type:
        raise Error(f'a saved program takes only tensors of known types, but "{info.name}" is a {info.type or "?"}.')
    if not info.ranked and len({len(shape) for shape in shapes}) != 1:
        raise Error(f'the model does not say how many axes the input "{info.name}" has. Give it one --shape.')
    for shape in shapes:
        check_shape(info, shape)
    spelling = info.type.removeprefix("optional(").replace("))", ")")
    return Port(info.name, info.dtype.name, info.shape if info.ranked else [None] * len(shapes[0]), spelling)


def _with_shapes(
    ports: Sequence[Port], shapes: Mapping[str, Sequence[Sequence[int]]], lengths: Mapping[str, Sequence[int]]
) -> tuple[list[Port], dict[str, list[int]]]:
    """The ports with a name for each length that a shape gives, and the values of all named lengths."""
    chosen = {name: list(values) for name, values in lengths.items()}
    named = []
    for port in ports:
        own = list(port.shape or ())
        for shape in shapes.get(str(port.name), ()):
            for axis, value in enumerate(shape):
                if not isinstance(length := own[axis], int):
                    own[axis] = name = length or f"{port.name} {axis}"
                    chosen[name] = list(dict.fromkeys([*chosen.get(name, ()), value]))
        named.append(port._replace(shape=own))
    return named, chosen


def _made_up(info: ValueInfo, shape: Sequence[int]) -> np.ndarray:
    """A 1 is valid as a token, a mask and a length alike. Zeros take no memory until they are read."""
    assert info.dtype is not None
    try:
        return (np.zeros if is_float(info.dtype) else np.ones)(shape, info.dtype)
    except (MemoryError, ValueError):
        raise Error(f'the input "{info.name}" of shape {tuple(shape)} does not fit in memory.') from None
