"""Layers with weights. Each computes in its input's float type, from float32 variables that it casts in the graph."""

from __future__ import annotations

from collections.abc import Mapping

import axfuse as af
from axfuse.graph.axes import Axes, AxisNames, as_names
from axfuse.graph.ops.windows import Padding, PerAxis, positive
from axfuse.graph.primitives.elementwise import narrow
from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.tensor import Tensor, check_tensors
from axfuse.nn._initializers import Initializer, Seed, element_count, fan_in_uniform, filled, initialized, normal
from axfuse.nn._module import Module
from axfuse.nn._state import Arrays, reshaped

Lengths = Mapping[str, int]


class Linear(Module):
    """Sums over the axes `inputs` and puts `outputs` last: `Linear({"C": 64, "H": 7, "W": 7}, {"K": 10})`.

    A name may be in both. The weight then calls the output's "C_out" for "C".
    """

    def __init__(
        self, inputs: Lengths, outputs: Lengths, bias: bool = True, init: Initializer = fan_in_uniform, rng: Seed = None
    ) -> None:
        self._inputs, self._outputs = Axes(inputs), Axes(outputs)
        apart = {f"{axis.name}_out" if axis.name in self._inputs else axis.name: axis.extent for axis in self._outputs}
        fans = element_count(self._inputs), element_count(self._outputs)
        self.weight = initialized("weight", Axes([*Axes(apart), *self._inputs]), init, rng, *fans)
        self.bias = filled("bias", self._outputs, 0) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        check_input(self, x, self._inputs)
        if clash := [name for name in self._outputs.names if name in x.axes and name not in self._inputs]:
            raise af.AxisError(f'Linear adds the axis "{clash[0]}", but {x.axes} has it already. Rename one of them.')
        own = self.weight.axes.names[: len(self._outputs)]
        apart = [x.axes.fresh_name(name) for name in own]
        y = af.dot(x, narrow(self.weight, x).rename(dict(zip(own, apart))), over=self._inputs.names)
        return _biased(y.rename(dict(zip(apart, self._outputs.names))), self.bias)

    def _from_pytorch(self, arrays: Arrays) -> Arrays:
        rows, columns = element_count(self._outputs), element_count(self._inputs)
        arrays = reshaped(arrays, "weight", (rows, columns), self.weight.shape)
        return reshaped(arrays, "bias", (rows,), self._outputs.lengths)


class _Convolution(Module):
    _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: Lengths,
        stride: PerAxis = 1,
        pad: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        channels: str = "C",
        init: Initializer = fan_in_uniform,
        rng: Seed = None,
    ) -> None:
        taps = Axes(window)
        positive(groups, "groups")
        if positive(in_channels, "in_channels") % groups or positive(out_channels, "out_channels") % groups:
            raise af.AxisError(f"{groups} groups must divide both {in_channels} and {out_channels} channels.")
        self._channels, self._made, self._inputs = channels, f"{channels}_out", Axes({channels: in_channels})
        self._window = {name: name for name in taps.names}
        self._geometry = stride, pad, dilation, groups
        if self._transposed:
            axes = Axes({channels: in_channels, self._made: out_channels // groups})
        else:
            axes = Axes({self._made: out_channels, channels: in_channels // groups})
        fan_in, fan_out = (count // groups * element_count(taps) for count in (in_channels, out_channels))
        self.weight = initialized("weight", Axes([*axes, *taps]), init, rng, fan_in, fan_out)
        self.bias = filled("bias", Axes({channels: out_channels}), 0) if bias else None

    def _filter(self, x: Tensor) -> tuple[Tensor, str]:
        """The weight for `x`, and the name of its output axis, which `x` does not have."""
        check_input(self, x, self._inputs)
        made = x.axes.fresh_name(self._made)
        return narrow(self.weight, x).rename({self._made: made}), made


class Conv(_Convolution):
    """`af.conv` and a bias: `Conv(3, 16, {"H": 3, "W": 3}, pad=1)`. The channel axis keeps its name."""

    def forward(self, x: Tensor) -> Tensor:
        w, made = self._filter(x)
        y = af.conv(x, w, self._channels, self._window, *self._geometry)
        return _biased(y.rename({made: self._channels}), self.bias)


class ConvTranspose(_Convolution):
    """`af.conv_transpose` and a bias, with the arguments of `Conv`. A call may give `out_size`."""

    _transposed = True

    def forward(self, x: Tensor, out_size: Lengths | None = None) -> Tensor:
        w, made = self._filter(x)
        y = af.conv_transpose(x, w, self._channels, self._window, *self._geometry, out_size=out_size)
        return _biased(y.rename({made: self._channels}), self.bias)


class Embedding(Module):
    """A row of features for each integer below `rows`: `Embedding(1000, {"C": 64})`. The features come last."""

    def __init__(self, rows: int, features: Lengths, init: Initializer | None = None, rng: Seed = None) -> None:
        axes = Axes([*Axes({"row": rows}), *Axes(features)])
        self.weight = initialized("weight", axes, init or normal(), rng, element_count(axes[1:]), rows)

    def forward(self, indices: Tensor) -> Tensor:
        check_input(self, indices, Axes())
        if clash := [name for name in self.weight.axes.names if name in indices.axes]:
            raise af.AxisError(f'Embedding uses the axis "{clash[0]}", but {indices.axes} has it too. Rename it.')
        return af.take(self.weight, indices, over="row")


class _Norm(Module):
    """Statistics, scale and bias are in float32 whatever the input's type, and the result rounds once."""

    def __init__(self, features: Lengths, eps: float = 1e-5, affine: bool = True) -> None:
        self._features, self._eps = Axes(features), eps
        self.weight = filled("weight", self._features, 1) if affine else None
        self.bias = filled("bias", self._features, 0) if affine else None

    def _normalize(self, x: Tensor, over: AxisNames) -> Tensor:
        check_input(self, x, self._features)
        return af.normalize(x, over, self._eps, self.weight, self.bias)


class LayerNorm(_Norm):
    """Normalises along the axes `features`: `LayerNorm({"C": 64})`."""

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize(x, self._features.names)


class InstanceNorm(_Norm):
    """Normalises each channel of each sample along `over`: `InstanceNorm({"C": 64}, over=("H", "W"))`."""

    def __init__(self, features: Lengths, over: AxisNames, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(features, eps, affine)
        self._over = as_names(over)

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize(x, self._over)


class GroupNorm(_Norm):
    """Normalises each group of channels along `over`: `GroupNorm({"C": 64}, groups=8, over=("H", "W"))`."""

    def __init__(self, features: Lengths, groups: int, over: AxisNames, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(features, eps, affine)
        if len(self._features) != 1 or element_count(self._features) % positive(groups, "groups"):
            raise af.AxisError(f"GroupNorm needs one channel axis that {groups} groups divide, but got {features}.")
        self._groups, self._over = groups, as_names(over)

    def forward(self, x: Tensor) -> Tensor:
        check_input(self, x, self._features)
        (channels,) = self._features.names
        return af.group_norm(x, channels, self._groups, self._over, self.weight, self.bias, self._eps)


class RMSNorm(Module):
    """Divides by the root of the mean square along the axes `features`, and scales: `RMSNorm({"C": 64})`."""

    def __init__(self, features: Lengths, eps: float = 1e-6, affine: bool = True) -> None:
        self._features, self._eps = Axes(features), eps
        self.weight = filled("weight", self._features, 1) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        check_input(self, x, self._features)
        return af.rms_norm(x, self._features.names, self._eps, self.weight)


class BatchNorm(_Norm):
    """Normalises along every axis but `features`: `BatchNorm({"C": 64})`.

    In train mode, an executor that computes it also moves the running statistics by `momentum` towards the batch's.
    """

    untrained = ("running_mean", "running_var")

    def __init__(self, features: Lengths, momentum: float = 0.1, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(features, eps, affine)
        self._momentum = momentum
        self.running_mean = filled("running_mean", self._features, 0)
        self.running_var = filled("running_var", self._features, 1)

    def forward(self, x: Tensor) -> Tensor:
        check_input(self, x, self._features)
        over = x.axes.without(self._features.names).names
        variables = self.running_mean, self.running_var, self.weight, self.bias
        return af.batch_norm(x, over, *variables, self.training, self._momentum, self._eps)

    def _from_pytorch(self, arrays: Arrays) -> Arrays:
        return {name: array for name, array in arrays.items() if name != "num_batches_tracked"}


class PReLU(Module):
    """A learnt slope below zero: one for each of `features`, or one in all."""

    def __init__(self, features: Lengths | None = None, slope: float = 0.25) -> None:
        self.weight = filled("weight", Axes(features or {}), slope)

    def forward(self, x: Tensor) -> Tensor:
        check_input(self, x, self.weight.axes)
        return af.prelu(x, self.weight)


class Dropout(Module):
    """`af.dropout` in train mode, and nothing in eval mode. Its random state is one of the model's variables."""

    def __init__(self, rate: float, rng: af.RandomState) -> None:
        if not isinstance(rng, af.RandomState):
            raise af.Error(f"Dropout draws on the device, so rng must be an af.RandomState, but got {rng!r}.")
        if not 0 <= rate <= 1:
            raise af.Error(f"a dropout rate is from 0 to 1, but got {rate!r}.")
        self.rate, self.rng = rate, rng

    def forward(self, x: Tensor) -> Tensor:
        return af.dropout(x, self.rate, self.rng) if self.training else x


def check_input(layer: Module, x: Tensor, expected: Axes) -> None:
    """Without this, a layer's variables would broadcast an input that lacks one of their axes."""
    action = f"apply {type(layer).__name__}"
    check_tensors(f"{action} to", x)
    for axis, position in zip(expected, x.axes.positions(expected.names, f"{action} along")):
        if x.shape[position] not in (None, axis.length):
            raise af.AxisError(f"cannot {action} to {x.axes}, made at {x.origin}: the layer was built for {expected}.")


def _biased(y: Tensor, bias: Variable | None) -> Tensor:
    return y if bias is None else y + narrow(bias, y)
