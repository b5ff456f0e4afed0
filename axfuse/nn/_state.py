"""A model's values as arrays by name, which is how PyTorch and safetensors files hold them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from axfuse.graph.axes import suggestion
from axfuse.graph.dtypes import convert
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.primitives.leaves import Variable

Arrays: TypeAlias = dict[str, np.ndarray]
Source: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]


class Unmatched(NamedTuple):
    """The variables that got no array, and the arrays that found no variable."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def read_arrays(source: Source) -> Arrays:
    if isinstance(source, Mapping):
        return {str(name): _as_array(values, f'"{name}"') for name, values in source.items()}
    if not isinstance(source, str | os.PathLike):
        raise Error(f"a state dict maps names to arrays, or is a safetensors file's path, but got {source!r:.80}.")
    try:
        return safetensors.numpy.load_file(source)
    except OSError as error:
        raise Error(f"cannot load {source}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # the last two for a type like float8
        raise Error(f"cannot load {source}: it is not a safetensors file of supported types ({error}).") from None


def _as_array(values: Any, what: str) -> np.ndarray:
    if isinstance(values, Variable):
        return values.numpy()
    if hasattr(values, "detach"):  # PyTorch hands NumPy neither bfloat16 nor a tensor that has a gradient
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
    is_double = str(getattr(values, "dtype", "")).endswith("float64")
    return convert(values, np.dtype("float64") if is_double else None, what)


def assign_all(variables: Mapping[str, Variable], arrays: Arrays, strict: bool) -> Unmatched:
    """Check everything, then assign. A variable that several paths share needs an array under only one of them."""
    given: dict[Variable, tuple[str, np.ndarray]] = {}
    for name in variables.keys() & arrays.keys():
        values = _fitted(arrays[name], variables[name], name)
        other, earlier = given.setdefault(variables[name], (name, values))
        if earlier is not values and earlier.tobytes() != values.tobytes():
            raise Error(f"{_listed(sorted([name, other]))} are one variable here, but their arrays differ.")
    missing = [name for name, variable in variables.items() if variable not in given and _is_needed(variable)]
    unexpected = [name for name in arrays if name not in variables]
    if strict and (missing or unexpected):
        problems = [f"it lacks {_listed(missing)}"] if missing else []
        problems += [f"there is no variable for {_listed(unexpected)}"] if unexpected else []
        hint = suggestion(missing[:1], unexpected)
        raise Error(f"cannot load the state dict: {', and '.join(problems)}.{hint} strict=False loads the rest.")
    for variable, (_, values) in given.items():
        variable.assign(values)
    return Unmatched(missing, unexpected)


def renamed(arrays: Arrays, names: Mapping[str, str]) -> Arrays:
    return {names.get(name, name): array for name, array in arrays.items()}


def reshaped(arrays: Arrays, name: str, theirs: tuple[int, ...], ours: Any) -> Arrays:
    """`arrays` with the one called `name` in our shape, if it has PyTorch's."""
    if name in arrays and arrays[name].shape == theirs:
        return arrays | {name: arrays[name].reshape(ours)}
    return arrays


def _is_needed(variable: Variable) -> bool:
    """PyTorch keeps no random state in a model."""
    return variable.name != "random state"


def _fitted(array: np.ndarray, variable: Variable, name: str) -> np.ndarray:
    """Axes of length 1 may differ, since PyTorch needs them to broadcast."""
    if [length for length in array.shape if length != 1] != [length for length in variable.shape if length != 1]:
        raise AxisError(
            f'cannot load "{name}": the array has the shape {array.shape}, and the variable {variable.axes}.'
        )
    return convert(array, variable.dtype, f'"{name}"').reshape(variable.axes.extents)  # type: ignore[arg-type]


def _listed(names: Iterable[str]) -> str:
    quoted = [f'"{name}"' for name in names]
    return ", ".join(quoted[:3]) + (f" and {len(quoted) - 3} more" if len(quoted) > 3 else "")
