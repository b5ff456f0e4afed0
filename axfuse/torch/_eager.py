"""One op on tensors that live on the device, as a small program that is kept for the next call like it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as trees

import axfuse as af
from axfuse._torch import residence
from axfuse._torch.decompositions import decompositions
from axfuse._torch.options import Options, Strict, checked_options
from axfuse._torch.program import Program
from axfuse._torch.registry import CONVERTERS, converter_for
from axfuse._torch.residence import is_resident
from axfuse._torch.tensors import DEVICE_TYPE, Unsupported

aten = torch.ops.aten

_MOST_PROGRAMS = 4096
# An optimiser gives these ops other numbers at each step, so a program takes them as inputs.
_ANY_NUMBERS = {"add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp", "fill", "clamp", "eq", "ne"}
_options = Options()


def configure(**options: Any) -> None:
    """Set the options for ops that run on the device outside `torch.compile`: "fallback", and the executor's."""
    global _options
    if "device" in options:
        raise af.Error(f'the device "{DEVICE_TYPE}" is the default one. Choose another with AXFUSE_DEVICE.')
    _options = checked_options(options)
    _program.cache_clear()


def options() -> Options:
    return _options


class _Layout(NamedTuple):
    """All that a program depends on in a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _Number(NamedTuple):
    kind: type


class _Fixed(NamedTuple):
    """An argument that is built into a program. The text tells 1 from 1.0 and True, and 0.0 from -0.0."""

    value: Any
    text: str


class _Structure(NamedTuple):
    """Of a call's arguments."""

    lengths: tuple[int | None, ...]  # of those that are lists
    names: tuple[str, ...]  # of the last ones

    def arguments(self, leaves: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        remaining, count = iter(leaves), len(self.lengths) - len(self.names)
        values = [next(remaining) if n is None else list(itertools.islice(remaining, n)) for n in self.lengths]
        return tuple(values[:count]), dict(zip(self.names, values[count:]))


def run(op: Any, *positional: Any, **named: Any) -> Any:
    """PyTorch's kernel for `op` on the device."""
    pure = functional_form(op)
    written = _written_arguments(op, positional, named)
    kept = {name: value for name, value in named.items() if name not in _out_names(op)}
    if written and pure and _is_factory(pure):
        kept |= {"dtype": written[0].dtype, "device": written[0].device}
    result = _compute(pure, positional, kept) if pure else Unsupported("axfuse has no such op")
    if isinstance(result, Unsupported):
        _options.fall_back(pure or op, result)
        return _on_cpu(op, positional, named)
    if not written:
        return result
    for target, value in zip(written, _leaves([result]), strict=True):
        if not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(f"{op} gives {value.dtype}, which cannot be stored in a tensor of {target.dtype}.")
        if value.shape != target.shape and not _out_names(op):
            raise RuntimeError(f"{op} gives the shape {value.shape}, which does not fit its input, {target.shape}.")
        (target if value.shape == target.shape else target.resize_(value.shape)).copy_(value)
    return written[0] if len(written) == 1 else tuple(written)


@functools.cache
def whole_ops() -> set[str]:
    return {name.removeprefix("aten::").partition(".")[0] for name in CONVERTERS}


@functools.cache
def _out_names(op: Any) -> tuple[str, ...]:
    return tuple(each.name for each in op._schema.arguments if each.is_out)


@functools.cache
def functional_form(op: Any) -> Any:
    """The op that returns what `op` writes to its first argument or to `out=`, if there is one."""
    if not op._schema.is_mutable:
        return op
    written = [each for each in op._schema.arguments if each.is_write]
    if op.namespace != "aten" or len(written) != max(len(_out_names(op)), 1) or len(written) != len(op._schema.returns):
        return None
    name, wanted = op._opname if _out_names(op) else op._opname.removesuffix("_"), _parameters(op)
    name = name.replace("__i", "__", 1) + "_" if name.startswith("__i") else name
    for packet in (getattr(aten, each) for each in (name, f"{name}_functional") if hasattr(aten, each)):
        for candidate in (getattr(packet, overload) for overload in packet.overloads()):
            if not candidate._schema.is_mutable and _parameters(candidate) == wanted:
                return candidate
    return None


def _parameters(op: Any) -> list[tuple[str, bool]]:
    settled = ("dtype", "layout", "device", "pin_memory") if _is_factory(op) else ()
    return [(str(p.type), p.kwarg_only) for p in op._schema.arguments if not p.is_out and p.name not in settled]


@functools.cache
def _is_factory(op: Any) -> bool:
    """Its form with `out=` takes the type and the device from that tensor."""
    return any(each.name == "layout" for each in op._schema.arguments)


def _written_arguments(op: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> list[torch.Tensor]:
    written = [positional[place] if place < len(positional) else named.get(name) for place, name in _written_places(op)]
    return [x for x in _leaves(written) if x is not None]


@functools.cache
def _written_places(op: Any) -> list[tuple[int, str]]:
    return [(place, each.name) for place, each in enumerate(op._schema.arguments) if each.is_write]


def _leaves(values: Iterable[Any]) -> list[Any]:
    """An op's lists never nest, and PyTorch's trees take longer than a launch."""
    return [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]


def _compute(op: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
    values = (*positional, *named.values())
    structure = _Structure(tuple([len(x) if isinstance(x, list | tuple) else None for x in values]), tuple(named))
    varying = (int, float) if op._opname in _ANY_NUMBERS else ()
    facts: list[_Layout | _Number | _Fixed] = []
    inputs = []
    for leaf in _leaves(values):
        if isinstance(leaf, torch.Tensor):
            if leaf.layout != torch.strided:
                return Unsupported("axfuse has only dense tensors")
            facts.append(_Layout(tuple(leaf.shape), leaf.stride(), leaf.dtype, leaf.device))
        elif type(leaf) in varying:
            facts.append(_Number(type(leaf)))
        else:
            facts.append(_Fixed(leaf, repr(leaf)))
            continue
        inputs.append(leaf)
    program = _program(op, tuple(facts), structure, torch.get_default_dtype())
    return program if isinstance(program, Unsupported) else program(inputs)


@functools.lru_cache(_MOST_PROGRAMS)
def _program(
    op: Any, facts: tuple[Any, ...], structure: _Structure, default_dtype: torch.dtype
) -> Program | Unsupported:
    """The default type is here for the cache: it decides the type of some results."""
    if not converter_for(op) and op not in decompositions():
        return Unsupported("axfuse has no such op")
    try:
        return Program(_graph(op, facts, structure), Strict(executor=_options.executor))
    except Unsupported as reason:
        return Unsupported(str(reason))  # without the frames that it passed
    except (torch._subclasses.DynamicOutputShapeException, torch._subclasses.fake_tensor.DataDependentOutputException):
        return Unsupported("the data decides the shape of its result")


def _graph(op: Any, facts: tuple[Any, ...], structure: _Structure) -> GraphModule:
    def call(leaves: list[Any]) -> Any:
        positional, named = structure.arguments(leaves)
        return op(*positional, **named)

    def with_fixed(inputs: Any) -> list[Any]:
        remaining = iter(inputs)
        return [fact.value if isinstance(fact, _Fixed) else next(remaining) for fact in facts]

    with FakeTensorMode(allow_fallback_kernels=False):
        examples = [_example(fact) for fact in facts if not isinstance(fact, _Fixed)]
        if not converter_for(op):
            return make_fx(lambda *inputs: call(with_fixed(inputs)), decompositions())(*examples)
        result = call(with_fixed(examples))
    graph, symbols = Graph(), ShapeEnv()
    inputs = [graph.placeholder(f"input{number}") for number in range(len(examples))]
    for node, like in zip(inputs, examples):
        makers = {int: symbols.create_unbacked_symint, float: symbols.create_unbacked_symfloat}
        node.meta["val"] = makers[type(like)]() if type(like) in makers else like
    node = graph.call_function(op, *structure.arguments(with_fixed(inputs)))
    node.meta["val"] = result
    if isinstance(result, list | tuple):
        node = tuple(_item(node, place) for place in range(len(result)))
    graph.output(node)
    return GraphModule({}, graph)


def _example(fact: _Layout | _Number) -> Any:
    if isinstance(fact, _Number):
        return fact.kind(1)
    return torch.empty_strided(fact.shape, fact.strides, dtype=fact.dtype, device=fact.device)


def _item(node: torch.fx.Node, place: int) -> torch.fx.Node | None:
    if node.meta["val"][place] is None:
        return None
    item = node.graph.call_function(operator.getitem, (node, place))
    item.meta["val"] = node.meta["val"][place]
    return item


def _on_cpu(op: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
    copies: dict[int, torch.Tensor] = {}

    def to_cpu(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == DEVICE_TYPE:
            return torch.device("cpu")
        if not (isinstance(value, torch.Tensor) and is_resident(value)):
            return value
        if id(value) not in copies:
            copies[id(value)] = residence.download(value)
        return copies[id(value)]

    result = op(*trees.tree_map(to_cpu, positional), **trees.tree_map(to_cpu, named))
    originals = {}
    for target in filter(is_resident, _written_arguments(op, positional, named)):
        changed = copies[id(target)]
        originals[id(changed)] = target.resize_(changed.shape).copy_(changed)
    return trees.tree_map_only(
        torch.Tensor, lambda x: originals[id(x)] if id(x) in originals else x.to(DEVICE_TYPE), result
    )
