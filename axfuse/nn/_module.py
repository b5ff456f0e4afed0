"""The base of every layer: it finds the variables in its attributes, and holds the mode."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from axfuse.graph.dtypes import is_float
from axfuse.graph.errors import Error
from axfuse.graph.ops.randomness import RandomState
from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.tensor import Tensor


class Module:
    """A part of a model. A subclass keeps its variables and layers in attributes, and defines `forward`.

    They are found inside lists, tuples and dicts too. `untrained` names the attributes that `parameters` leaves out.
    """

    training: bool = True
    untrained: tuple[str, ...] = ()
    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "forward"):
            raise Error(f"{type(self).__name__} cannot be called: it defines no forward method.")
        return self.forward(*args, **kwargs)

    def variables(self) -> dict[str, Variable]:
        """Every variable by its path, such as "layers.0.weight". A shared one is listed once."""
        return {path: part for path, part in _parts(self) if isinstance(part, Variable)}

    def parameters(self) -> dict[str, Variable]:
        """The variables that an optimiser trains: all but running statistics, random state and `untrained`."""
        frozen = [getattr(part, name) for part in self._modules() for name in part.untrained]
        left_out = {id(part) for _, part in _parts(frozen)}
        return {path: v for path, v in self.variables().items() if is_float(v.dtype) and id(v) not in left_out}

    def train(self, mode: bool = True) -> Self:
        """Set the mode for the graphs built from now on. Those already built keep theirs."""
        for module in self._modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """`train(False)`: batch norm reads its running statistics, and dropout does nothing."""
        return self.train(False)

    def _modules(self) -> list[Module]:
        return [part for _, part in _parts(self) if isinstance(part, Module)]


class Sequential(Module):
    """Layers, or any functions of one tensor, applied in order."""

    def __init__(self, *layers: Callable[[Tensor], Tensor]) -> None:
        for number, layer in enumerate(layers):
            if not callable(layer):
                raise Error(f"layer {number} is a {type(layer).__name__}. Pass each layer as its own argument.")
        self.layers = list(layers)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def _parts(root: object) -> Iterator[tuple[str, object]]:
    """Everything that `root` holds, once, under the first path that reaches it."""
    seen: set[int] = set()
    stack = [("", root)]
    while stack:
        path, part = stack.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield path, part
            stack.extend(reversed(members(path, vars(part) if isinstance(part, Module) else part)))


def members(path: str, holder: object) -> list[tuple[str, object]]:
    """What a dict, a list, a tuple or a random state holds, by dotted path."""
    if isinstance(holder, RandomState):
        holder = {"state": holder.state}
    elif isinstance(holder, list | tuple):
        holder = dict(enumerate(holder))
    elif not isinstance(holder, Mapping):
        return []
    return [(f"{path}.{key}" if path else str(key), member) for key, member in holder.items()]
