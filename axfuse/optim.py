"""Optimisers. They build updates for `af.executor`, so forward, backward and update run as one plan."""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NoReturn, TypeAlias, TypedDict, Unpack

import numpy as np

import axfuse as af
from axfuse.graph.dtypes import carried, is_float, promote
from axfuse.graph.habits import MissingMember, UnsupportedOperation
from axfuse.graph.primitives.elementwise import widen
from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.tensor import Operand, Tensor, check_tensors, sizes
from axfuse.graph.walk import in_order

__all__ = ["SGD", "Adam", "AdamW", "LossScale", "Optimizer", "clip_by_norm", "cosine_decay", "global_norm"]

_Parameters: TypeAlias = Mapping[str, Variable] | Iterable[Variable]
_Updates: TypeAlias = dict[Variable, Tensor]
_Schedule: TypeAlias = Callable[[Tensor], Operand]

_STEPPING = (
    "an optimiser only builds updates. Write step = af.executor(loss, ..., updates=optimizer.minimize(loss)), and each "
    "call of step is one step."
)


class LossScale:
    """Multiplies the loss by `scale`, so that small gradients survive in float16.

    A step whose gradients are not finite is skipped, and halves the scale. `growth_interval` good steps in a row
    double it. With `growth_interval=None` the scale never changes.
    """

    _LIMITS = (2.0**-32, 2.0**64)  # from 0 or infinity it could never come back

    def __init__(self, initial: float = 2.0**16, growth_interval: int | None = 2000) -> None:
        self.scale = af.variable(_number("the loss scale", initial, *self._LIMITS), name="loss scale")
        self._good_steps = af.variable(0, name="good steps")
        self._interval = None if growth_interval is None else int(_number("growth_interval", growth_interval, 1))

    def variables(self) -> dict[str, Variable]:
        """The state that a checkpoint holds."""
        return {"scale": self.scale, "good_steps": self._good_steps}

    def _adjust(self, finite: Tensor) -> _Updates:
        if self._interval is None:
            return {}
        run = af.where(finite, self._good_steps + 1, 0)
        grows = run >= self._interval
        scale = self.scale * af.where(finite, af.where(grows, 2.0, 1.0), 0.5)
        return {self.scale: af.clip(scale, *self._LIMITS), self._good_steps: af.where(grows, 0, run)}


class _Options(TypedDict, total=False):
    no_decay: _Parameters
    clip_norm: float | None
    clip_value: float | None
    schedule: _Schedule | None
    loss_scale: LossScale | None


class Optimizer(ABC):
    """What every optimiser shares. A subclass makes its state with `slot` and gives its rule as `update`.

    `no_decay` lists parameters that weight decay spares. Gradients are held within `clip_value` each, and then within
    `clip_norm` together. `schedule` maps the count of finished steps, a float tensor, to a factor on `lr`.
    """

    def __init__(
        self,
        parameters: _Parameters,
        lr: float,
        weight_decay: float = 0.0,
        *,
        no_decay: _Parameters = (),
        clip_norm: float | None = None,
        clip_value: float | None = None,
        schedule: _Schedule | None = None,
        loss_scale: LossScale | None = None,
    ) -> None:
        self._names = _names_of(parameters)
        if not self._names:
            raise af.Error("an optimiser needs at least one parameter.")
        if not isinstance(loss_scale, LossScale | None):
            raise af.Error(f"loss_scale must be an optim.LossScale, but got {loss_scale!r}.")
        if schedule is not None and not callable(schedule):
            raise af.Error(f"schedule must be a function of the step, but got {schedule!r}.")
        dtype = carried(promote(weight.dtype for weight in self._names))
        self._lr = af.variable(_number("lr", lr), name="lr", dtype=dtype)
        self._steps = af.variable(0, name="steps")
        self._state = {"lr": self._lr, "steps": self._steps}
        self._weight_decay, self._no_decay = _number("weight_decay", weight_decay), _names_of(no_decay)
        self._clip_norm = None if clip_norm is None else _number("clip_norm", clip_norm)
        self._clip_value = None if clip_value is None else _number("clip_value", clip_value)
        self._schedule, self._loss_scale = schedule, loss_scale

    @property
    def parameters(self) -> list[Variable]:
        """The variables that are trained, in the order of `apply`'s gradients."""
        return list(self._names)

    @property
    def lr(self) -> float:
        """The learning rate, before any schedule. Setting it reaches compiled executors with no recompile."""
        return float(self._lr.numpy())

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr.assign(_number("lr", value))

    @property
    def steps(self) -> int:
        """How many updates have been made. A step that the loss scale skipped does not count."""
        return int(self._steps.numpy())

    def variables(self) -> dict[str, Variable]:
        """The state that a checkpoint holds. The parameters themselves belong to the model."""
        scaling = self._loss_scale.variables() if self._loss_scale else {}
        return self._state | {f"loss_scale.{name}": value for name, value in scaling.items()}

    def minimize(self, loss: Tensor) -> _Updates:
        """The updates of one step down the gradient of `loss`, for `af.executor(..., updates=)`."""
        return self.apply(self.gradients(loss))

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """The gradient of `loss` to each parameter. Any loss scale has been applied and undone."""
        check_tensors("minimise", loss)
        if loss.axes:
            raise af.AxisError(f"cannot minimise a loss with the axes {loss.axes}. Reduce it first, as with af.mean.")
        if not any(node in self._names for node in in_order([loss])):
            raise af.Error(f"the loss made at {loss.origin} depends on none of this optimiser's parameters.")
        if self._loss_scale is None:
            return af.grad(loss, self.parameters)
        scale = self._loss_scale.scale
        inverse = 1 / scale
        return [gradient * inverse for gradient in af.grad(loss * scale, self.parameters)]

    def apply(self, gradients: Sequence[Tensor] | Mapping[str, Tensor]) -> _Updates:
        """The updates of one step with these gradients: a list in the order of `parameters`, or a dict by name."""
        gradients = self._checked(gradients)
        finished = self._steps.astype(self._lr.dtype)
        lr = self._lr * self._schedule(finished) if self._schedule else self._lr
        step = finished + 1
        updates: _Updates = {self._steps: self._steps + 1}
        for weight, gradient in zip(self._names, self._clipped(gradients)):
            decay = 0.0 if weight in self._no_decay else self._weight_decay
            updates.update(self.update(weight, gradient, lr, decay, step))
        if self._loss_scale is None:
            return updates
        finite = _total(~(abs(gradient) < math.inf) for gradient in gradients) == 0
        return {old: af.where(finite, new, old) for old, new in updates.items()} | self._loss_scale._adjust(finite)

    def __iter__(self) -> NoReturn:
        raise UnsupportedOperation(_STEPPING)

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("step", "zero_grad"):
            raise MissingMember(f"there is no .{name}: {_STEPPING}")
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'", name=name, obj=self)

    @abstractmethod
    def update(self, weight: Variable, gradient: Tensor, lr: Tensor, decay: float, step: Tensor) -> _Updates:
        """The new values of `weight` and of its slots. `step` counts from 1."""

    def slot(self, name: str) -> dict[Variable, Variable]:
        """For each parameter a new variable of zeros, in at least float32, which checkpoints will hold."""
        slots = {w: af.variable(np.zeros(sizes(w)), w.axes.names, name, carried(w.dtype)) for w in self._names}
        self._state.update({f"{name}.{self._names[weight]}": slot for weight, slot in slots.items()})
        return slots

    def _checked(self, gradients: Sequence[Tensor] | Mapping[str, Tensor]) -> list[Tensor]:
        if isinstance(gradients, Mapping):
            if missing := [name for name in self._names.values() if name not in gradients]:
                raise af.Error(f'the gradients lack one for the parameter "{missing[0]}".')
            gradients = [gradients[name] for name in self._names.values()]
        if not isinstance(gradients, Sequence) or len(gradients) != len(self._names):
            raise af.Error(f"expected a list of {len(self._names)} gradients, one for each parameter.")
        check_tensors("apply", *gradients)
        for (weight, name), gradient in zip(self._names.items(), gradients):
            if set(gradient.axes.names) != set(weight.axes.names):
                raise af.AxisError(f'parameter "{name}" has the axes {weight.axes}, but its gradient {gradient.axes}.')
        return [widen(gradient) for gradient in gradients]

    def _clipped(self, gradients: list[Tensor]) -> list[Tensor]:
        if self._clip_value is not None:
            gradients = [af.clip(gradient, -self._clip_value, self._clip_value) for gradient in gradients]
        return gradients if self._clip_norm is None else clip_by_norm(gradients, self._clip_norm)


class SGD(Optimizer):
    """`v = momentum * v + (g + weight_decay * w)` and `w -= lr * v`, as in PyTorch."""

    def __init__(
        self,
        parameters: _Parameters,
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(parameters, lr, weight_decay, **options)
        self._momentum, self._nesterov = _number("momentum", momentum), nesterov
        if nesterov and not momentum:
            raise af.Error("nesterov=True needs a momentum above 0.")
        self._velocity = self.slot("velocity") if momentum else {}

    def update(self, weight: Variable, gradient: Tensor, lr: Tensor, decay: float, step: Tensor) -> _Updates:
        if decay:
            gradient = gradient + decay * widen(weight)
        if not self._momentum:
            return {weight: weight - lr * gradient}  # in this form an embedding's update touches only the rows used
        velocity = self._momentum * self._velocity[weight] + gradient
        direction = gradient + self._momentum * velocity if self._nesterov else velocity
        return {weight: weight - lr * direction, self._velocity[weight]: velocity}


class Adam(Optimizer):
    """Adam with bias correction, as in PyTorch. Weight decay is added to the gradient."""

    def __init__(
        self,
        parameters: _Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(parameters, lr, weight_decay, **options)
        if np.shape(betas) != (2,) or not all(_number("a beta", beta) < 1 for beta in betas):
            raise af.Error(f"betas must be two numbers from 0 to below 1, but got {betas!r}.")
        self._betas, self._eps = betas, _number("eps", eps)
        self._mean, self._square = self.slot("mean"), self.slot("square")

    def update(self, weight: Variable, gradient: Tensor, lr: Tensor, decay: float, step: Tensor) -> _Updates:
        if decay:
            gradient = gradient + decay * widen(weight)
        beta1, beta2 = self._betas
        mean = beta1 * self._mean[weight] + (1 - beta1) * gradient
        square = beta2 * self._square[weight] + (1 - beta2) * (gradient * gradient)
        spread = af.sqrt(square) * af.rsqrt(_bias_correction(beta2, step)) + self._eps
        moved = weight - lr / _bias_correction(beta1, step) * (mean / spread)
        return {weight: moved, self._mean[weight]: mean, self._square[weight]: square}


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, by `lr * weight_decay` of themselves."""

    def __init__(
        self,
        parameters: _Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(parameters, lr, betas, eps, weight_decay, **options)

    def update(self, weight: Variable, gradient: Tensor, lr: Tensor, decay: float, step: Tensor) -> _Updates:
        updates = super().update(weight, gradient, lr, 0.0, step)
        if decay:
            updates[weight] -= lr * decay * weight
        return updates


def global_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The Euclidean norm of all the elements of `tensors` together, in at least float32."""
    return af.sqrt(_total(widen(each) ** 2 for each in tensors))


def clip_by_norm(gradients: Sequence[Tensor], limit: float) -> list[Tensor]:
    """`gradients` times one factor, at most 1, that brings their global norm down to `limit`."""
    factor = af.minimum(_number("the norm's limit", limit) / (global_norm(gradients) + 1e-6), 1.0)
    return [gradient * factor for gradient in gradients]


def cosine_decay(steps: int, warmup: int = 0, final: float = 0.0) -> _Schedule:
    """The schedule that climbs to 1 over `warmup` steps, then falls along a cosine to `final` at `steps`."""
    _number("final", final)
    if _number("warmup", warmup) >= _number("steps", steps):
        raise af.Error(f"steps must be more than warmup, but got steps={steps} and warmup={warmup}.")
    return partial(_cosine_factor, steps, warmup, final)  # unlike a closure, it can be pickled


def _cosine_factor(steps: int, warmup: int, final: float, step: Tensor) -> Tensor:
    progress = af.minimum((step - warmup) / (steps - warmup), 1.0)
    falling = final + (1 - final) * 0.5 * (1 + af.cos(math.pi * progress))
    return af.where(step < warmup, (step + 1) / warmup, falling) if warmup else falling


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    """`1 - beta ** step`, without the cancellation that float32 suffers for a beta near 1."""
    return -af.expm1(step * math.log(beta)) if beta else af.ones_like(step)


def _total(tensors: Iterable[Tensor]) -> Tensor:
    return sum((af.sum(each, each.axes.names) for each in tensors), start=af.full({}, 0, "int32"))


def _names_of(parameters: _Parameters) -> dict[Variable, str]:
    """Each distinct parameter with its key in a dict, or its position in a list."""
    if isinstance(parameters, Tensor) or not isinstance(parameters, Iterable):
        found = type(parameters).__name__
        raise af.Error(f"parameters are a dict or list of variables, as model.parameters() is, but got a {found}.")
    names: dict[Variable, str] = {}
    for name, weight in parameters.items() if isinstance(parameters, Mapping) else enumerate(parameters):
        if not isinstance(weight, Variable) or not is_float(weight.dtype):
            raise af.Error(f"parameter {name!r} must be a variable of floats, but is {weight!r}.")
        names.setdefault(weight, str(name))
    return names


def _number(what: str, value: object, low: float = 0, high: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not (math.isfinite(value) and low <= float(value) <= high):
        bounds = f"from {low:g} " + ("up" if high == math.inf else f"to {high:g}")
        raise af.Error(f"{what} must be a finite number {bounds}, but got {value!r}.")
    return float(value)
