"""PyTorch, ONNX Runtime and OpenVINO, each set up to do its best."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import axfuse as af
from axfuse.runtime.device.quirks import NVIDIA, driver_of
from axfuse.tools.bench.networks import Layers, Network, filter_weights, norm_weights, seeded
from axfuse.tools.bench.timing import Runner

FORMATS = (torch.contiguous_format, torch.channels_last)


def torch_device(device: af.Device, precision: str) -> str:
    """PyTorch's name for `device`, with its matrix precision set to match ours."""
    if not device.is_cpu and not (driver_of(device.cl_device) == NVIDIA and torch.cuda.is_available()):
        raise af.Error(f"PyTorch cannot run on {device.name}, so there is no peer. Use `axfuse profile` there.")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.set_num_threads(device.target.units if device.is_cpu else 1)
    return "cpu" if device.is_cpu else "cuda"


def to_torch(array: np.ndarray, device: str, layout: Any = torch.contiguous_format) -> Any:
    if array.dtype.name == "bfloat16":
        return to_torch(array.astype(np.float32), device, layout).bfloat16()
    tensor = torch.from_numpy(np.ascontiguousarray(array)).to(device)
    return tensor.contiguous(memory_format=layout) if tensor.ndim == 4 else tensor


def eager(call: Callable[[], Sequence[Any]], device: str) -> Runner:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    return Runner(call, wait, lambda results: [result.detach().float().cpu().numpy() for result in results])


def graphed(call: Callable[[], Sequence[Any]], device: str, label: str = "") -> Runner:
    """In a CUDA graph on a GPU, and eager on a CPU."""
    if device == "cpu":
        return eager(call, device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = call()
    replayed = eager(lambda: (graph.replay(), results, call)[1], device)  # `call` keeps the weights alive
    return replace(replayed, label=label)


def training_step(loss_of_batch: Callable[[], Any], optimiser: Any) -> Callable[[], list[Any]]:
    def call() -> list[Any]:
        optimiser.zero_grad()
        result = loss_of_batch()
        result.backward()
        optimiser.step()
        return [result.detach()]

    return call


def compiled(model: Any, x: Any) -> Runner:
    """`torch.compile` with the weights frozen, in a CUDA graph on a GPU."""
    import torch._inductor.config

    torch._dynamo.reset()
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        fast = torch.compile(model)
        fast(x)
        return graphed(torch.no_grad()(lambda: [fast(x)]), x.device.type, "torch.compile")


def export(model: Any, x: np.ndarray) -> bytes:
    file, given = io.BytesIO(), torch.from_numpy(x)
    given = given.to(next(model.parameters(), given).device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (given,), file, input_names=["x"], opset_version=17, dynamo=False)
    return file.getvalue()


def onnx_runtime(model: bytes | str, feeds: dict[str, np.ndarray], threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return Runner(lambda: session.run(None, feeds))


def open_vino(model: bytes, x: np.ndarray, threads: int, precision: str) -> list[Runner]:
    """Its two ways to run one request: on threads that are pinned to cores, and on threads that are not."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # or the import reports its use
    try:
        import openvino
    except ImportError:
        raise af.Error("this benchmark needs its peer: pip install openvino") from None
    core = openvino.Core()

    def variant(pinned: bool) -> Runner:
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision],
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": pinned,
        }
        request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
        return Runner(lambda: request.infer([x], share_inputs=True, share_outputs=True).to_tuple())

    return [variant(False), variant(True)]


def has_bfloat16() -> bool:
    """Whether the processor multiplies in it."""
    return any(found for name, found in torch.cpu.get_capabilities().items() if "bf16" in name)


class TorchModel(torch.nn.Module, Layers):
    """Makes its modules during a first call."""

    def __init__(self, network: Network, example: np.ndarray) -> None:
        super().__init__()
        self.network, self.made = network, torch.nn.ModuleDict()
        with torch.no_grad():
            self(torch.from_numpy(example[:1]).float())

    def forward(self, x: Any) -> Any:
        return self.network(self, x)

    def _make(self, name: str, module: Any, **values: np.ndarray) -> None:
        module.load_state_dict({part: torch.from_numpy(array) for part, array in values.items()}, strict=False)
        self.made[name] = module.eval()

    def conv_norm(self, name: str, x: Any, channels: int, size: int, stride: int = 1, depthwise: bool = False) -> Any:
        if name not in self.made:
            groups, norm = channels if depthwise else 1, norm_weights(name, channels)
            conv = torch.nn.Conv2d(x.shape[1], channels, size, stride, size // 2, groups=groups, bias=False)
            self._make(name, conv, weight=filter_weights(name, conv.weight.shape))
            statistics = {"running_mean": norm["mean"], "running_var": norm["var"]}
            self._make(
                f"{name}_norm", torch.nn.BatchNorm2d(channels), weight=norm["scale"], bias=norm["bias"], **statistics
            )
        return self.made[f"{name}_norm"](self.made[name](x))

    def relu(self, x: Any, limit: float | None = None) -> Any:
        return F.relu(x, inplace=True) if limit is None else F.hardtanh(x, 0.0, float(limit), inplace=True)

    def silu(self, x: Any) -> Any:
        return F.silu(x, inplace=True)

    def gate(self, x: Any, logits: Any) -> Any:
        return x * torch.sigmoid(logits)[:, :, None, None]

    def max_pool(self, x: Any) -> Any:
        return F.max_pool2d(x, 3, 2, 1)

    def average(self, x: Any) -> Any:
        return F.adaptive_avg_pool2d(x, 1).flatten(1)

    def linear(self, name: str, x: Any, channels: int) -> Any:
        if name not in self.made:
            weight, bias = filter_weights(name, (channels, x.shape[-1])), seeded(f"{name} bias", [channels], spread=0.1)
            self._make(name, torch.nn.Linear(x.shape[-1], channels), weight=weight, bias=bias)
        return self.made[name](x)

    def layer_norm(self, name: str, x: Any) -> Any:
        if name not in self.made:
            norm = norm_weights(name, x.shape[-1])
            self._make(name, torch.nn.LayerNorm(x.shape[-1]), weight=norm["scale"], bias=norm["bias"])
        return self.made[name](x)

    def gelu(self, x: Any) -> Any:
        return F.gelu(x)

    def attention(self, q: Any, k: Any, v: Any, heads: int) -> Any:
        q, k, v = [x.reshape(*x.shape[:2], heads, -1).transpose(1, 2) for x in (q, k, v)]
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
