"""The contests of `axfuse bench`: products, convolutions, and whole networks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl
import torch
import torch.nn.functional as F

import axfuse as af
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.walk import in_order
from axfuse.runtime.build import builder
from axfuse.runtime.device.building import built
from axfuse.runtime.options import PRECISIONS
from axfuse.tools.bench import peers
from axfuse.tools.bench.networks import NETWORKS, filter_weights, seeded
from axfuse.tools.bench.our_layers import OurLayers
from axfuse.tools.bench.timing import Contest, Runner, our_runner
from axfuse.tools.onnx_input import onnx_graph

_QUANTISED_TOLERANCE = 0.1  # a value that rounds the other way is a whole step off, and later layers pass that on


@dataclass(frozen=True)
class Setting:
    device: af.Device
    precision: str = "fp32"  # "tf32", "bf16"; the types "half", "bfloat16"; "mixed": bfloat16 with float32 weights
    tune: float = 0
    with_compile: bool = False

    @property
    def dtype(self) -> str:
        return {"half": "float16", "bfloat16": "bfloat16"}.get(self.precision, "float32")

    @property
    def tolerance(self) -> float:
        return 1e-3 if self.precision == "fp32" else 3e-2

    @property
    def torch_device(self) -> str:
        return peers.torch_device(self.device, self.precision)

    def rivals(self, plain: list[Runner], compiled: Callable[[], Runner]) -> dict[str, list[Runner]]:
        """On a GPU the peer is the fastest of PyTorch's libraries and `torch.compile`, all in CUDA graphs."""
        if not self.device.is_cpu:
            return {"PyTorch": [*plain, compiled()]}
        return {"PyTorch": plain, **({"torch.compile": [compiled()]} if self.with_compile else {})}

    def executor(self, outputs: Sequence[af.Tensor], *inputs: af.Tensor, **options: Any) -> af.Executor:
        precision = self.precision if self.precision in PRECISIONS else "fp32"
        return af.executor(outputs, *inputs, device=self.device, precision=precision, tune=self.tune, **options)


def product(setting: Setting, size: int) -> Contest:
    arrays = [seeded(name, (size, size)).astype(setting.dtype) for name in "ab"]
    a, b = (af.placeholder(dict.fromkeys(axes, size), setting.dtype) for axes in ("MK", "KN"))
    left, right = (peers.to_torch(array, setting.torch_device) for array in arrays)
    variants = [peers.graphed(lambda: [left @ right], setting.torch_device)]
    variants += [Runner(lambda: [arrays[0] @ arrays[1]])] * setting.device.is_cpu
    name = "NumPy or PyTorch" if setting.device.is_cpu else "cuBLAS"
    return Contest(our_runner(setting.executor([af.dot(a, b, "K")], a, b), arrays), {name: variants}, setting.tolerance)


def reference_case(setting: Setting) -> Contest:
    """A convolution with a bias and its three gradients. Ours has the batch innermost; the peer picks its format."""
    rng, device = np.random.default_rng(0), setting.torch_device
    x = af.placeholder({"C": 32, "D": 1, "H": 32, "W": 32, "N": 64})
    w, b = af.placeholder({"C": 32, "T": 1, "R": 3, "S": 3, "K": 32}), af.placeholder({"K": 32})
    y = af.conv(x, w, "C", {"D": "T", "H": "R", "W": "S"}) + b
    delta = af.placeholder(y.axes)
    arrays = [rng.uniform(-0.5, 0.5, each.shape).astype("float32") for each in (x, w, b, delta)]  # type: ignore[arg-type]
    ours = our_runner(setting.executor([y, *af.grad(y, [x, w, b], delta)], x, w, b, delta), arrays)

    def variant(layout: Any, compiled: bool = False) -> Runner:
        convolve = torch.compile(lambda *leaves: F.conv2d(*leaves)) if compiled else F.conv2d
        last_first = [array[:, 0].transpose(3, 0, 1, 2) if array.ndim > 1 else array for array in arrays]
        *leaves, upstream = (peers.to_torch(array, device, layout).requires_grad_() for array in last_first)

        def call() -> list[Any]:
            out = convolve(*leaves)
            results = [out, *torch.autograd.grad(out, leaves, upstream)]
            return [each.detach().permute(1, 2, 3, 0)[:, None] if each.ndim > 1 else each for each in results]

        return peers.graphed(call, device, "torch.compile" if compiled else "cuDNN")

    plain = [variant(layout) for layout in peers.FORMATS]
    return Contest(ours, setting.rivals(plain, lambda: variant(torch.channels_last, compiled=True)), 1e-4)


def conv_layer(setting: Setting, batch: int, channels: int, side: int, filters: int, size: int, stride: int) -> Contest:
    """A convolution with a bias and ReLU. Ours has channels last; the peer picks its format."""
    device, dtype = setting.torch_device, setting.dtype
    data = seeded("x", (batch, channels, side, side)).astype(dtype)
    weights, bias = (
        filter_weights("w", (filters, channels, size, size)).astype(dtype),
        seeded("b", [filters]).astype(dtype),
    )
    x = af.placeholder({"N": batch, "H": side, "W": side, "C": channels}, dtype)
    y = af.conv(x, af.variable(weights, tuple("KCRS")), "C", {"H": "R", "W": "S"}, stride, size // 2)
    ours = our_runner(setting.executor([af.relu(y + af.variable(bias, "K"))], x), [data.transpose(0, 2, 3, 1).copy()])

    def variants(layout: Any) -> list[Runner]:
        operands = [peers.to_torch(array, device, layout) for array in (data, weights, bias)]
        geometry = (stride, stride), (size // 2, size // 2), (1, 1), 1
        calls = {
            "cuDNN": lambda: [F.conv2d(*operands, *geometry).relu_().permute(0, 2, 3, 1)],
            "fused cuDNN": lambda: [torch.cudnn_convolution_relu(*operands, *geometry).permute(0, 2, 3, 1)],
        }
        return [peers.graphed(call, device, label) for label, call in calls.items()]

    def compiled() -> Runner:
        given, *fixed = (peers.to_torch(array, device, torch.channels_last) for array in (data, weights, bias))
        return peers.compiled(lambda x: F.conv2d(x, *fixed, stride, size // 2).relu().permute(0, 2, 3, 1), given)

    plain = [variant for layout in peers.FORMATS for variant in variants(layout)]
    return Contest(ours, setting.rivals(plain, compiled), setting.tolerance)


def inference(setting: Setting, name: str, batch: int) -> Contest:
    (network, axes), device = NETWORKS[name], setting.torch_device
    x = af.placeholder({"N": batch, **axes}, setting.dtype)
    data = seeded("x", (batch, *axes.values())).astype(setting.dtype)
    executor = setting.executor([network(OurLayers(), x)], x)
    model = peers.TorchModel(network, data).eval().requires_grad_(False)
    rivals: dict[str, list[Runner]] = {}
    if setting.device.is_cpu:
        exported, threads = peers.export(model, data), setting.device.target.units
        rivals["ONNX Runtime"] = [peers.onnx_runtime(exported, {"x": data}, threads)]
        rivals["OpenVINO"] = peers.open_vino(exported, data, threads, setting.precision)
    plain = []
    for layout in peers.FORMATS if data.ndim == 4 else peers.FORMATS[:1]:
        given = peers.to_torch(data, device, layout)
        placed = copy.deepcopy(model).to(device, given.dtype, memory_format=layout)
        call = torch.no_grad()(lambda placed=placed, given=given: [placed(given)])
        plain.append(peers.graphed(call, device, "cuDNN and cuBLAS"))
    rivals = setting.rivals(plain, lambda: peers.compiled(placed, given)) | rivals
    return Contest(
        our_runner(executor, [data]), rivals, setting.tolerance, notes={"kernels": len(executor.plan.kernels)}
    )


def training(setting: Setting, name: str, batch: int) -> Contest:
    """A step of SGD with momentum. The losses of the first three steps are checked."""
    (network, axes), device, mixed = NETWORKS[name], setting.torch_device, setting.precision == "mixed"
    rate, momentum = 0.002, 0.9
    data, classes = seeded("x", (batch, *axes.values())), np.arange(batch, dtype="int32") * 7 % 1000
    x, labels, net = (
        af.placeholder({"N": batch, **axes}),
        af.placeholder({"N": batch}, "int32"),
        OurLayers(training=True),
    )
    logits = network(net, x.astype("bfloat16") if mixed else x).astype("float32")
    loss = af.mean(af.cross_entropy(logits, labels, "C"), "N")
    updates = {}
    for w, gradient in zip(net.parameters, af.grad(loss, net.parameters)):
        velocity = af.variable(np.zeros_like(w.numpy()), w.axes.names)
        updates[velocity] = momentum * velocity + gradient
        updates[w] = w - rate * updates[velocity]
    executor = setting.executor([loss], x, labels, updates=updates)

    def step(layout: Any, compiled: bool = False) -> tuple[Callable[[], list[Any]], Callable[[], None]]:
        """A step, and a function that goes back to before the first."""
        model = peers.TorchModel(network, data).train().to(device, memory_format=layout)
        optimiser = torch.optim.SGD(model.parameters(), rate, momentum, fused=device == "cuda" or None)
        given, wanted = peers.to_torch(data, device, layout), peers.to_torch(classes, device).long()
        start = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}

        def forward() -> Any:
            with torch.autocast(device, torch.bfloat16, enabled=mixed, cache_enabled=False):
                return F.cross_entropy(model(given), wanted)

        if compiled:
            torch._dynamo.reset()
        loss_of_batch = torch.compile(forward) if compiled else forward
        call = peers.training_step(loss_of_batch, optimiser)

        def restart() -> None:
            model.load_state_dict(start)
            for state in optimiser.state.values():
                state["momentum_buffer"].zero_()

        return call, restart

    def variant(layout: Any, compiled: bool = False) -> Runner:
        call, restart = step(layout, compiled)
        runner = peers.graphed(call, device, "torch.compile" if compiled else "cuDNN and cuBLAS")
        restart()  # capturing a graph takes a few steps first
        return runner

    notes = {"kernels": len(executor.plan.kernels), "MB": executor.plan.peak_bytes // 10**6}
    if device == "cuda":
        notes["PyTorch MB"] = min(_cuda_peak(partial(step, layout)) for layout in peers.FORMATS) // 10**6
    plain = [variant(layout) for layout in peers.FORMATS]
    rivals = setting.rivals(plain, lambda: variant(torch.channels_last, compiled=True))
    return Contest(our_runner(executor, [data, classes]), rivals, setting.tolerance, notes=notes, checked_calls=3)


def _cuda_peak(make: Any) -> int:
    """The most that a step holds once cuDNN's search for algorithms is over."""
    before = torch.cuda.memory_allocated()
    call, _ = make()
    for _ in range(2):
        call()
    torch.cuda.reset_peak_memory_stats()
    call()
    return int(torch.cuda.max_memory_allocated() - before)


def one_kernel(setting: Setting) -> Contest:
    """The cost of a call itself, beside the least that pyopencl allows: write, launch, read."""
    data, queue = seeded("x", [256]), setting.device.queue
    x = af.placeholder({"N": 256})
    executor = setting.executor([x + 1], x)
    source = "kernel void add(global float *x, global float *y) { y[get_global_id(0)] = x[get_global_id(0)] + 1; }"
    kernel = cl.Kernel(built(queue.context, source, builder.options(setting.device)), "add")
    buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, data.nbytes) for _ in range(2)]
    kernel.set_args(*buffers)

    def bare() -> list[np.ndarray]:
        result = np.empty_like(data)
        written = cl.enqueue_copy(queue, buffers[0], data, is_blocking=False)
        cl.enqueue_nd_range_kernel(queue, kernel, data.shape, None)
        cl.enqueue_copy(queue, result, buffers[1])
        del written  # dropping it earlier would wait for it
        return [result]

    return Contest(Runner(lambda: executor(data)), {"bare pyopencl": [Runner(bare)]}, 0)


def onnx_file(setting: Setting, path: str, inputs: Sequence[str], shapes: Sequence[str]) -> Contest:
    """A model of the user's, beside ONNX Runtime on the CPU."""
    outputs, placeholders, arrays, _ = onnx_graph(path, inputs, shapes, setting.device)
    executor = setting.executor(outputs, *placeholders)
    feeds = {getattr(x.op, "name", ""): array for x, array in zip(placeholders, arrays)}
    peer = peers.onnx_runtime(path, feeds, setting.device.target.units if setting.device.is_cpu else 0)
    notes = {"kernels": len(executor.plan.kernels)}
    quantises = any(node.op == Map(scalar.ROUND_WITHIN) for node in in_order(list(outputs)))
    tolerance = _QUANTISED_TOLERANCE if quantises else setting.tolerance
    return Contest(our_runner(executor, arrays), {"ONNX Runtime on the CPU": [peer]}, tolerance, notes=notes)
