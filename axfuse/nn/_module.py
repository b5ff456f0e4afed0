"""The base of every layer: it finds the variables in its attributes, and holds the mode."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from axfuse.graph.dtypes import is_float
from axfuse.graph.errors import Error
from axfuse.graph.ops.randomness import RandomState
from axfuse.graph.origin import current_layer, inside_layer, warn
from axfuse.graph.primitives.leaves import Placeholder, Variable, warn_of_replacement
from axfuse.graph.tensor import Tensor, typical_count
from axfuse.graph.walk import in_order
from axfuse.nn._state import Arrays, Source, Unmatched, assign_all, read_arrays


class Module:
    """A part of a model. A subclass keeps its variables and layers in attributes, and defines `forward`.

    They are found inside lists, tuples and dicts too. `untrained` names the attributes that `parameters` leaves out.
    """

    training: bool = True
    untrained: tuple[str, ...] = ()
    forward: Callable[..., Any]
    __path: str = ""  # under which a model holds this module; messages use it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "forward"):
            raise Error(f"{type(self).__name__} cannot be called: it defines no forward method.")
        if current_layer() is None:
            self.__name_parts()
        with inside_layer(self.__path):
            return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(old, Variable) and _takes_the_place_of(old, value):
            warn_of_replacement(old)
        super().__setattr__(name, value)

    def variables(self) -> dict[str, Variable]:
        """Every variable by its path, such as "layers.0.weight". A shared one is listed once."""
        self.__name_parts()
        return {path: part for path, part in _parts(self) if isinstance(part, Variable)}

    def parameters(self) -> dict[str, Variable]:
        """The variables that an optimiser trains: all but running statistics, random state and `untrained`."""
        _warn_of_hidden_variables(self)
        return _trained(self, self.variables())

    def state_dict(self) -> Arrays:
        """A copy of every variable's values, by its path."""
        return {path: variable.numpy() for path, variable in self.variables().items()}

    def load_state_dict(self, arrays: Source, strict: bool = True) -> Unmatched:
        """Give the variables their values from a dict of arrays by path, or from a safetensors file.

        PyTorch's names and shapes are accepted too. Everything is checked before any variable changes. Without
        `strict`, names may be missing on either side, and are returned.
        """
        found, variables = read_arrays(arrays), {}
        for path, part in _parts(self, once=False):
            if isinstance(part, Module):
                found = _translated(found, f"{path}." if path else "", part)
            elif isinstance(part, Variable):
                variables[path] = part
        return assign_all(variables, found, strict)

    def train(self, mode: bool = True) -> Self:
        """Set the mode for the graphs built from now on. Those already built keep theirs."""
        for module in _modules(self):
            module.training = mode
        return self

    def eval(self) -> Self:
        """`train(False)`: batch norm reads its running statistics, and dropout does nothing."""
        return self.train(False)

    def __repr__(self) -> str:
        return _outline(self, ())

    def _from_pytorch(self, arrays: Arrays) -> Arrays:
        """The arrays under this module, with what PyTorch names or shapes in another way made ours."""
        return arrays

    def __name_parts(self) -> None:
        """Tell each part its path. One that a larger model has named keeps that name."""
        for path, part in _parts(self):
            if isinstance(part, Module) and path and not _ends_with(part.__path, path):
                vars(part)["_Module__path"] = path  # a subclass may be a frozen dataclass
            elif isinstance(part, Variable) and not _ends_with(part.op.contents.path, path):
                part.op.contents.path = path


class Sequential(Module):
    """Layers, or any functions of one tensor, applied in order."""

    def __init__(self, *layers: Callable[[Tensor], Tensor]) -> None:
        for number, layer in enumerate(layers):
            if not callable(layer):
                raise Error(f"layer {number} is a {type(layer).__name__}. Pass each layer as its own argument.")
        self.layers = list(layers)

    def forward(self, x: Tensor) -> Tensor:
        for number, layer in enumerate(self.layers):
            with inside_layer(_joined(current_layer() or "", f"layers.{number}")):  # for a plain function
                x = layer(x)
        return x

    def _from_pytorch(self, arrays: Arrays) -> Arrays:
        return {f"layers.{name}" if name[:1].isdigit() else name: array for name, array in arrays.items()}


def members(path: str, holder: object) -> list[tuple[str, object]]:
    """What a dict, a list, a tuple or a random state holds, by dotted path."""
    if isinstance(holder, RandomState):
        holder = {"state": holder.state}
    elif isinstance(holder, list | tuple):
        holder = dict(enumerate(holder))
    elif not isinstance(holder, Mapping):
        return []
    return [(_joined(path, key), member) for key, member in holder.items()]


def _parts(root: object, once: bool = True, inside_modules: bool = True) -> Iterator[tuple[str, object]]:
    """Everything that `root` holds, each before its own parts: under the first path that reaches it, or under all."""
    seen: set[int] = set()
    stack: list[tuple[str, object, tuple[int, ...]]] = [("", root, ())]
    while stack:
        path, part, holders = stack.pop()
        while isinstance(part, functools.partial) and hasattr(part, "__wrapped__"):  # as af.recompute gives a layer
            part = part.__wrapped__
        if id(part) in (seen if once else holders):
            continue
        seen.add(id(part))
        yield path, part
        held = members(path, vars(part) if isinstance(part, Module) and inside_modules else part)
        stack.extend((place, member, (*holders, id(part))) for place, member in reversed(held))


def _modules(root: Module) -> list[Module]:
    return [part for _, part in _parts(root) if isinstance(part, Module)]


def _trained(root: Module, variables: Mapping[str, Variable]) -> dict[str, Variable]:
    frozen = [getattr(part, name) for part in _modules(root) for name in part.untrained]
    left_out = {id(part) for _, part in _parts(frozen)}
    return {path: v for path, v in variables.items() if is_float(v.dtype) and id(v) not in left_out}


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _ends_with(path: str, tail: str) -> bool:
    return f".{path}".endswith(f".{tail}")


def _translated(arrays: Arrays, prefix: str, module: Module) -> Arrays:
    own = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
    others = {name: array for name, array in arrays.items() if not name.startswith(prefix)}
    return others | {prefix + name: array for name, array in module._from_pytorch(own).items()}


def _takes_the_place_of(old: Variable, value: object) -> bool:
    """Whether `value` was probably meant as new values for `old`. A view of another variable is a tied weight."""
    if isinstance(value, Tensor) and not isinstance(value, Variable):
        sources = {node for node in in_order([value]) if isinstance(node, Variable)}
        return old in sources or not sources
    return not isinstance(value, Variable | Module | None)


def _warn_of_hidden_variables(root: Module) -> None:
    """`self.w = af.variable(...) * 0.01` holds a product, and the variable under it is not found."""
    parts = dict(_parts(root))
    held = {part for part in parts.values() if isinstance(part, Variable)}
    for path, part in parts.items():
        nodes = in_order([part]) if isinstance(part, Tensor) else []
        hidden = [node for node in nodes if isinstance(node, Variable) and is_float(node.dtype) and node not in held]
        if hidden and not any(isinstance(node.op, Placeholder) for node in nodes):
            warn(
                f'"{path}" is computed from {hidden[0].op.label}, which the module does not hold, so parameters() '
                "leaves it out. Keep the variable itself in an attribute, and use assign to change its values."
            )


def _outline(module: Module, holders: tuple[Module, ...]) -> str:
    """A line with the module's own variables and its count of parameters, then its layers, indented."""
    if any(module is holder for holder in holders):
        return f"{type(module).__name__}(...)"
    own, layers = [], []
    for path, part in _parts(vars(module), once=False, inside_modules=False):
        if isinstance(part, Variable):
            own.append(f"{path}={part.axes}")
        elif isinstance(part, Module):
            layers.append(f"{path}: {_outline(part, (*holders, module))}")
        elif callable(part):
            layers.append(f"{path}: {getattr(part, '__name__', type(part).__name__)}")
    variables = {path: part for path, part in _parts(module) if isinstance(part, Variable)}
    total = sum(map(typical_count, _trained(module, variables).values()))
    title = f"{type(module).__name__}({', '.join(own)})" + (
        f", {total:,} parameter{'s' * (total > 1)}" if total else ""
    )
    return "\n".join([title, *(textwrap.indent(layer, "  ") for layer in layers)])
