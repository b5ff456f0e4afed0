"""One import of a model for a call, which ends in the route for all calls like it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from axfuse._assumptions import Assumptions, assuming
from axfuse.graph.binding import bind_graph
from axfuse.graph.collector import collector_paused
from axfuse.graph.computation import Computation
from axfuse.graph.errors import Error
from axfuse.graph.lengths import Size, Unknown
from axfuse.graph.ops.randomness import RandomState
from axfuse.graph.origin import Origin, inheriting
from axfuse.graph.primitives.leaves import Constant, Placeholder, placeholder
from axfuse.graph.size_classes import Given
from axfuse.graph.tensor import Tensor
from axfuse.onnx.element_types import TINY_TENSORS
from axfuse.onnx.folding import Folder, Stepped
from axfuse.onnx.importer import import_graph
from axfuse.onnx.interface import Feed, ValueInfo, flatten
from axfuse.onnx.model import Model
from axfuse.onnx.naming import input_axes
from axfuse.onnx.narrowing import without_float64
from axfuse.onnx.registry import Value
from axfuse.onnx.route import Probe, Request, Route
from axfuse.onnx.stages import is_steppable
from axfuse.onnx.tiny import Tiny, codes_of
from axfuse.passes.context import Context
from axfuse.passes.pipeline import check_disabled
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device.devices import Device
from axfuse.runtime.device.devices import device as find_device
from axfuse.runtime.fallbacks import Concessions
from axfuse.runtime.launch.runnable import Runnable
from axfuse.runtime.proofs.targets import proven_target
from axfuse.runtime.tuning import stored_tiles

_MOST_COMPUTED_PROBES = 64  # each is a program that starts again from the inputs


class Options(NamedTuple):
    device: Device | None
    precision: str
    disable: Sequence[str]
    weight: Callable[[np.ndarray], object]  # what a program holds for a constant
    concessions: Concessions | None = None
    may_step: bool = False


class Trace:
    """Those of `lengths` that have a typical value stay open, and with `measures` so do those that data decides."""

    @collector_paused()
    def __init__(
        self,
        model: Model,
        feeds: Mapping[str, Feed],
        request: Request,
        lengths: Sequence[Given],
        options: Options,
        measures: bool,
    ) -> None:
        self._request, self._options = request, options
        self._lengths = {Unknown(): given for given in lengths if given.typical}
        self._assumptions = Assumptions({unknown: given.value for unknown, given in self._lengths.items()})
        self._probes: list[Probe] = []
        self.placeholders: list[Tensor] = []
        declared = {info.name: info for info in model.graph.inputs}
        given = {name: self._stand_in(declared[name], feed) for name, feed in feeds.items()}
        self._stepped: int | None = None
        can_step = partial(is_steppable, model.graph, given) if options.may_step else None
        folder = Folder(self._probe, measures, can_step, model.is_part)
        try:
            with assuming(self._assumptions):
                self.values = import_graph(model, given, folder, RandomState(0))
        except Stepped as stepped:
            self._stepped = model.graph.nodes.index(stepped.args[0])

    def route(self, names: Sequence[str]) -> Route:
        if self._stepped is not None:
            # Fed switches may have led here. The other probes would only repeat what the parts compute.
            return Route(list(takewhile(self._is_switch, self._probes)), stepped=self._stepped)
        outputs = [self.values[name] for name in names]
        return Route(self._probes, self._compiled(flatten(map(codes_of, outputs))), list(map(_kind, outputs)))

    def _is_switch(self, probe: Probe) -> bool:
        return isinstance(probe.source, int) and self.placeholders[probe.source].shape in ((), (1,))

    def _compiled(self, outputs: Sequence[Tensor]) -> Runnable:
        wanted, precision, disable, weight, concessions, _ = self._options
        device = find_device(wanted)
        concessions = concessions or Concessions(device.target.max_group)
        outputs = outputs if device.target.fp64 else without_float64(outputs)
        roots = Computation(list(outputs), self.placeholders, None).outputs  # the random state's next value is unused
        graph = bind_graph(roots, self.placeholders, self._lengths, list(self._assumptions.made))
        context = Context(replace(proven_target(device, roots, precision), max_group=concessions.max_group), precision)
        disabled = check_disabled(disable) | concessions.disabled
        compiler = Compiler(graph, replace(context, tiles=stored_tiles(device, context)), disabled)
        program, leaves = compiler.cached_program(device)
        held = [weight(leaf.array) if isinstance(leaf, Constant) else self._request.draws for leaf in leaves]
        return Runnable(program, held, device)

    def _stand_in(self, info: ValueInfo, feed: Feed) -> Value:
        first, unknowns = len(self.placeholders), {given[1:3]: unknown for unknown, given in self._lengths.items()}
        for number, array in enumerate(flatten([feed]), first):
            extents: list[Size] = [unknowns.get((number, axis), length) for axis, length in enumerate(array.shape)]
            with inheriting(Origin(f'the model\'s input "{info.name}"')):
                self.placeholders.append(placeholder(input_axes(info, extents, array.dtype), array.dtype, info.name))
        if info.type in TINY_TENSORS:
            return Tiny(self.placeholders[first], TINY_TENSORS[info.type])
        return self.placeholders[first:] if isinstance(feed, list) else next(iter(self.placeholders[first:]), None)

    def _probe(self, x: Tensor) -> np.ndarray:
        source: Runnable | int
        if isinstance(x.op, Placeholder):
            source = next(number for number, node in enumerate(self.placeholders) if node is x)
        elif sum(isinstance(probe.source, Runnable) for probe in self._probes) < _MOST_COMPUTED_PROBES:
            source = self._compiled([x])
        else:
            raise Error(f"the model's branches and loops depend on computed values over {_MOST_COMPUTED_PROBES} times.")
        found = self._request.probe(source, tuple(probe.value for probe in self._probes))
        self._probes.append(Probe(source, found.tobytes()))
        return found.copy()


def _kind(output: Value) -> int | bool | str:
    """Its entry in a route's layout."""
    if isinstance(output, Tiny):
        return output.dtype.name
    return len(output) if isinstance(output, list) else output is not None
