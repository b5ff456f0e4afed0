"""The device "axfuse": its place in PyTorch, and the ops that only make, show or move memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

import axfuse as af
from axfuse._torch import residence
from axfuse._torch.registry import converter_for
from axfuse._torch.residence import METADATA_ONLY, is_resident
from axfuse._torch.tensors import DEVICE_TYPE
from axfuse.torch import _above_autograd, _eager, _lists, _optimisers, _recurrent

aten = torch.ops.aten

_KEY = "PrivateUse1"
_LOADER_PRIORITY = 19  # after PyTorch's loader for the CPU, and before its general one for added devices
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library does


class _Module(_DummyBackendModule):
    """`torch.axfuse`. Random ops take their seeds from the CPU's generator, so its state is the device's too."""

    def synchronize(self, device: Any = None) -> None:
        residence.synchronize()

    def get_rng_state(self, device: Any = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: Any = None) -> None:
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]


def _empty_strided(
    shape: Sequence[int], strides: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any
) -> torch.Tensor:
    if device is not None and device.index:
        raise af.Error(f'there is no device "{device}": a process has one. Choose it with AXFUSE_DEVICE.')
    return residence.empty(shape, strides, dtype or torch.get_default_dtype())


def _empty(shape: Sequence[int], *, memory_format: Any = None, **settings: Any) -> torch.Tensor:
    return _empty_strided(shape, torch.empty(shape, device="meta", memory_format=memory_format).stride(), **settings)


def _set(
    x: torch.Tensor, storage: Any, offset: int = 0, shape: Sequence[int] | None = None, strides: Sequence[int] = ()
) -> torch.Tensor:
    storage = getattr(storage, "_untyped_storage", storage)
    shape = [storage.nbytes() // x.itemsize] if shape is None else shape
    return residence.point_at(x, storage, offset, shape, strides or residence.row_major(shape))


def _restride(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> torch.Tensor:
    return _set(x, x.untyped_storage(), int(x.storage_offset()) if offset is None else offset, shape, strides)


def _resize(x: torch.Tensor, shape: Sequence[int], *, memory_format: Any = None) -> torch.Tensor:
    if tuple(shape) == x.shape and memory_format is None:
        return x
    storage, size = x.untyped_storage(), (x.storage_offset() + math.prod(shape)) * x.itemsize
    if size > storage.nbytes():
        storage = residence.memory_of(x).as_storage(size)
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    return residence.point_at(x, storage, x.storage_offset(), shape, strides)


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not is_resident(target):
        return target.copy_(residence.download(source))
    if not is_resident(source):
        source = source.to("cpu", target.dtype).expand(target.shape)
    elif (source.dtype, source.shape) != (target.dtype, target.shape):
        source = _eager.run(aten.copy.default, target, source)
    residence.write(target, source)
    return target


def _batch_norm(x: torch.Tensor, scale: Any, bias: Any, mean: Any, variance: Any, training: bool, *rates: float) -> Any:
    """This op changes the running statistics, though its schema does not say so."""
    if mean is None:
        return _eager.run(aten._native_batch_norm_legit.no_stats, x, scale, bias, training, *rates)
    op = aten._native_batch_norm_legit_functional.default
    *results, new_mean, new_variance = _eager.run(op, x, scale, bias, mean, variance, training, *rates)
    if training:
        mean.copy_(new_mean)
        variance.copy_(new_variance)
    return tuple(results)


_MEMORY_OPS: dict[Any, Callable[..., Any]] = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty_strided,
    aten.set_.source_Storage: _set,
    aten.set_.source_Storage_storage_offset: _set,
    aten.set_.source_Tensor: lambda x, y: _set(x, y.untyped_storage(), y.storage_offset(), y.shape, y.stride()),
    aten.resize_.default: _resize,
    aten.as_strided_.default: _restride,
    aten._copy_from.default: _copy,
    aten._local_scalar_dense.default: lambda x: residence.download(x).item(),
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten.native_batch_norm.default: _batch_norm,
    aten.is_set_to.default: functools.partial(aten.is_set_to.default.redispatch, METADATA_ONLY),
    aten._nested_tensor_from_mask_left_aligned.default: lambda *_: False,  # keeps nn.Transformer from nested tensors
    **{
        op: functools.partial(op.redispatch, METADATA_ONLY)
        for op in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default)
    },
}
# PyTorch's own code for these only calls the ops above, which is cheaper than a kernel.
_LEFT_TO_PYTORCH = {"_to_copy", "clone", "copy", "empty_like", "new_empty", "empty_permuted", "_unsafe_view"}


def _computing_ops() -> list[Any]:
    """The ops that go straight to a converter. Left alone, PyTorch would allocate their results, and then copy them."""
    ops = []
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and packet not in _LEFT_TO_PYTORCH and packet.rstrip("_") in _eager.whole_ops():
            ops.append(getattr(getattr(aten, packet), overload or "default"))
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    ops = [op for op in ops if not (op.is_view or op in _MEMORY_OPS or op.has_kernel_for_dispatch_key(composite))]
    ops = [op for op in ops if torch.Tag.inplace_view not in op.tags]
    return [op for op in ops if op is not aten.copy_.default and converter_for(_eager.functional_form(op))]


def _restored(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    """What `torch.load` makes of a storage that was saved from the device."""
    if not location.startswith(DEVICE_TYPE):
        return None
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).to(DEVICE_TYPE).untyped_storage()


def _print_from_the_cpu() -> None:
    """PyTorch does this for the devices that it knows to compile. Formatting a tensor takes dozens of ops."""
    formatted = torch._tensor_str._tensor_str
    torch._tensor_str._tensor_str = lambda x, indent: formatted(x.cpu() if is_resident(x) else x, indent)


def register() -> None:
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise af.Error(f'PyTorch has room for one added device, and "{taken}" has it. torch.compile needs none.')
    _setup_privateuseone_for_python_backend(DEVICE_TYPE, _Module())
    # Ops only enqueue work, so a thread for the backward pass gains nothing, and handing over costs milliseconds.
    torch.autograd.set_multithreading_enabled(False)
    ops, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([ops, others])
    kernels = {op: functools.partial(_eager.run, op) for op in _computing_ops()} | _MEMORY_OPS
    for op, kernel in (kernels | _lists.kernels() | _optimisers.kernels()).items():
        ops.impl(op, torch.compiler.disable(kernel), _KEY)
    _above_autograd.register(ops, others)
    for op, kernel in _recurrent.kernels().items():
        for key in (_KEY, f"Autograd{_KEY}"):  # inference mode skips the latter
            ops.impl(op, torch.compiler.disable(kernel), key)
    ops.impl(aten._pin_memory.default, lambda x, device=None: x.clone(), "CPU")  # so that a DataLoader may ask for it
    others.fallback(torch.compiler.disable(_eager.run), _KEY)
    torch.serialization.register_package(_LOADER_PRIORITY, lambda storage: None, _restored)
    _print_from_the_cpu()
