"""PyTorch's tensors, as types and as memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from axfuse.graph.dtypes import BFLOAT16, BOOL, FLOATS, INTEGERS, DType
from axfuse.graph.errors import Error
from axfuse.runtime.device.host_bytes import bytes_at

DEVICE_TYPE = "axfuse"
DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.name): dtype for dtype in (BOOL, *INTEGERS, *FLOATS)}
_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


class Unsupported(Error):
    """An op, or this use of it, has no converter. The message says why, and goes after the op's name."""


def graph_dtype(example: torch.Tensor) -> DType:
    """The type of `example` in a graph, if a graph can hold such a tensor. For a complex one it is that of a part."""
    if (dtype := _PARTS.get(example.dtype, example.dtype)) not in DTYPES:
        raise Unsupported(f"axfuse has no type for {example.dtype}")
    if example.layout != torch.strided or example.is_nested:
        raise Unsupported("axfuse has only dense tensors")
    if example.device.type not in ("cpu", DEVICE_TYPE):
        raise Unsupported(f"axfuse cannot read tensors on {example.device}")
    return DTYPES[dtype]


def hint(number: Any) -> Any:
    """What a symbolic number was when it was traced, without adding a guard. None if the data decides it."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def memory_order(example: torch.Tensor) -> list[int]:
    """The dimensions from the outermost in memory. One of length 1, or that repeats, keeps its place."""
    strides, order = [hint(stride) for stride in example.stride()], list(range(example.dim()))
    if None in strides:
        return order
    stepping = [dim for dim in order if strides[dim] and hint(example.shape[dim]) != 1]
    for place, dim in zip(stepping, sorted(stepping, key=lambda dim: -strides[dim])):
        order[place] = dim
    return order


def inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def shared_array(tensor: torch.Tensor) -> np.ndarray:
    """The memory of a contiguous CPU tensor, to read. `.numpy()` would count as a write, and forbid resizing it."""
    if not tensor.numel():
        return np.empty(tensor.shape, DTYPES[tensor.dtype])
    start, offset = torch._C._data_address(tensor), tensor.storage_offset() * tensor.itemsize
    if not start or tensor.untyped_storage().nbytes() < offset + tensor.nbytes:
        raise Error(f"a tensor of shape {tuple(tensor.shape)} has no memory for its values. Was its storage freed?")
    return np.ndarray(tensor.shape, DTYPES[tensor.dtype], bytes_at(start + offset, tensor.nbytes, tensor))


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with its values in row-major order in its memory. Usually that is `tensor` itself."""
    return tensor.resolve_neg().contiguous()


def shared_tensor(array: np.ndarray) -> torch.Tensor:
    if not array.size:  # NumPy gives it strides of 0, which some views refuse
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
