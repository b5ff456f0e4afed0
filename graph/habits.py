"""What NumPy and PyTorch users try on a tensor, and how each is spelt here."""

from __future__ import annotations

from typing import Any, NoReturn

from axfuse.graph.errors import Error


class MissingMember(Error, AttributeError):
    """`hasattr` still says False."""


class UnsupportedOperation(Error, TypeError):
    """Python's own error for this would be a TypeError."""


_NO_VALUES = (
    "A tensor is a node in a graph, and has no values yet. Compute them with af.executor(x, *placeholders)(*arrays), "
    "or with x.eval() if it reads no placeholder. A variable also has .numpy()."
)
_GRADIENTS = (
    "Write af.grad(loss, model.parameters()) for the gradients, or "
    "af.executor(loss, ..., updates=optimizer.minimize(loss)) for a training step."
)
_PRODUCT = 'Write af.dot(x, w, over="C"), which names the axis that is summed.'
_REDUCTIONS = "all any argmax argmin cumsum flip log_softmax logsumexp max mean min norm prod softmax std sum var"
_ELEMENTWISE = "abs cos exp floor isnan log relu round sigmoid sin sqrt tanh"

# The members that a tensor lacks, and the advice for each.
_ADVICE = {
    "numpy item tolist": _NO_VALUES,
    "backward grad requires_grad requires_grad_": _GRADIENTS,
    "dot matmul": _PRODUCT,
    "detach": "Write af.stop_gradient(x).",
    "reshape view flatten": 'Write af.merge(x, ("H", "W"), "P") or af.split(x, "C", {{"G": 2, "C": None}}).',
    "T permute transpose": 'Ops find axes by name, in any order. For an output, write x.order("N", "C").',
    "squeeze unsqueeze expand": 'A missing axis broadcasts. x[{{"C": 0}}] drops an axis, and af.broadcast adds one.',
    "clamp clip": "Write af.clip(x, low, high).",
    _REDUCTIONS: "Write af.{name}(x, over=...), and name some of the axes {axes}.",
    _ELEMENTWISE: "Write af.{name}(x).",
}


def _missing_member(name: str, advice: str) -> property:
    def refuse(tensor: Any) -> NoReturn:
        raise MissingMember(f"a tensor has no .{name}. " + advice.format(name=name, axes=tensor.axes.names))

    return property(refuse)


def _unsupported(message: str) -> Any:
    def refuse(*operands: object, **options: object) -> NoReturn:
        raise UnsupportedOperation(message)

    return refuse


class ForeignHabits:
    """The base of `Tensor`. It uses properties, since a `__getattr__` would slow down every look-up in the compiler."""

    __slots__ = ()

    __matmul__ = __rmatmul__ = _unsupported(f"tensors have no @. {_PRODUCT}")
    __float__ = __int__ = __round__ = _unsupported(f"cannot make a number of an af.Tensor. {_NO_VALUES}")
    __array__ = _unsupported(f"cannot make an array of an af.Tensor. {_NO_VALUES}")
    __setitem__ = _unsupported(
        'a tensor is immutable. af.set_slice(x, {"C": 0}, value) gives a changed one, and a variable has .assign().'
    )


for _names, _advice in _ADVICE.items():
    for _name in _names.split():
        setattr(ForeignHabits, _name, _missing_member(_name, _advice))
