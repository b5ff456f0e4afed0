"""The bundle of an ONNX model."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from axfuse._saved.bundle import Bundle, Port
from axfuse._saved.collecting import Found, bundled, for_each_class
from axfuse._saved.examples import example_shapes, free_lengths, length_names
from axfuse._saved.programs import values_if_served
from axfuse.graph.dtypes import is_float
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.size_classes import Given
from axfuse.graph.trees import Structure
from axfuse.onnx.compiled_routes import CompiledRoutes
from axfuse.onnx.interface import ValueInfo, check_shape
from axfuse.onnx.route import Request
from axfuse.runtime.launch.quantities import Shapes


def bundle_of_model(
    model: CompiledRoutes,
    lengths: Mapping[str, Sequence[int]],
    shapes: Mapping[str, Sequence[Sequence[int]]],
    arrays: Mapping[str, Sequence[np.ndarray]],
    binaries: bool,
) -> Bundle:
    """The examples have these `lengths`, by the model's names for them, and these `shapes` or `arrays` for inputs.

    The arrays for one input have one shape. An optional input, or one that has a default, stays an input only if it has
    a shape or an array.
    """
    shapes = {**shapes, **{name: [own[0].shape] for name, own in arrays.items()}}
    interface = model.interface
    infos = [x for x in interface.inputs if x.name in shapes or not _may_be_left_out(x, interface.defaults)]
    inputs = [_input_port(info, shapes.get(info.name, ())) for info in infos]
    ports, chosen = _with_shapes(inputs, shapes, lengths)
    names = [info.name for info in interface.outputs]

    def feeds_for(given: Mapping[str, np.ndarray], example: Shapes) -> dict[str, Any]:
        absent = {x.name: None for x in interface.required_inputs if x not in infos}
        return {
            x.name: given[x.name] if x.name in given else _made_up(x, own) for x, own in zip(infos, example)
        } | absent

    def classed(given: Mapping[str, np.ndarray], example: Shapes) -> list[Given]:
        return model.lengths(feeds_for(given, example), general=True)

    def compiled(given: Mapping[str, np.ndarray], example: Shapes) -> Found:
        feeds = feeds_for(given, example)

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

    examples, free, found = example_shapes(ports, chosen), free_lengths(ports, chosen), []
    for values in itertools.product(*arrays.values()):
        given = dict(zip(arrays, values))
        found += for_each_class(examples, partial(classed, given), partial(compiled, given), free)
    _warn_of_made_up_values([each for _, each in found], infos, arrays.keys())
    random = any(model.draws in runnable.leaves for _, each in found for runnable in each.runnables)
    structure = Structure(list, tuple(range(len(names))), (Structure(None, (), ()),) * len(names))
    outputs = [Port(x.name, x.dtype and x.dtype.name, x.shape if x.ranked else None, x.type) for x in interface.outputs]
    bundle = bundled(
        found, (inputs, outputs), structure, {model.draws: "draws"} if random else {}, model.device, binaries
    )
    return replace(bundle, draws=0 if random else None, metadata=asdict(model.metadata()))


def _warn_of_made_up_values(found: Sequence[Found], infos: Sequence[ValueInfo], given: Collection[str]) -> None:
    probed: set[int] = set()
    for source, _ in (probe for each in found for probe in each.probes):
        if isinstance(source, int):
            probed.add(source)
        else:
            read = {number for launch in source.program.launches() for number in source.program.buffers_of(launch)}
            probed.update(position for position, number in enumerate(source.program.inputs) if number in read)
    if names := [f'"{infos[number].name}"' for number in sorted(probed) if infos[number].name not in given]:
        warnings.warn(
            f"the model's branches or shapes depend on the values of {', '.join(names)}, and the result serves only "
            "made-up ones. Give each value that you need as --input NAME=FILE.",
            stacklevel=2,
        )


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
    """The ports with a name for each open length, and the values that were given for those.

    Lengths of one name that were given different values are told apart.
    """
    chosen = {name: list(values) for name, values in lengths.items()}
    named = []
    for port, own in zip(ports, length_names(ports)):
        for axis, given in enumerate(zip(*shapes.get(str(port.name), ()))):
            values = list(dict.fromkeys(given))
            if isinstance(name := own[axis], str) and chosen.setdefault(name, values) != values:
                own[axis] = name = f"{port.name} {axis}"
                chosen[name] = values
        named.append(port._replace(shape=own))
    return named, chosen


def _made_up(info: ValueInfo, shape: Sequence[int]) -> np.ndarray:
    """A 1 is valid as a token, a mask and a length alike. Zeros take no memory until they are read."""
    assert info.dtype is not None
    try:
        return (np.zeros if is_float(info.dtype) else np.ones)(shape, info.dtype)
    except (MemoryError, ValueError):
        raise Error(f'the input "{info.name}" of shape {tuple(shape)} does not fit in memory.') from None
