"""Which contests `axfuse bench` holds on each kind of device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from axfuse.tools.bench import deploying, peers, sequences, transformer_training, vision, workloads
from axfuse.tools.bench.attention import causal_attention, decoding
from axfuse.tools.bench.int8 import int8_inference
from axfuse.tools.bench.memory_bound import OPS, memory_bound
from axfuse.tools.bench.startup import startup
from axfuse.tools.bench.timing import Contest, Entry
from axfuse.tools.bench.workloads import Setting

Entries = Iterator[tuple[str, Entry]]

# batch, channels, side, filters, window, stride: from no particular network
_LAYERS = (
    (32, 96, 35, 96, 3, 1),
    (16, 48, 112, 80, 3, 2),
    (64, 384, 13, 256, 3, 1),
    (8, 160, 73, 64, 1, 1),
    (24, 64, 27, 192, 5, 1),
    (128, 832, 7, 384, 1, 1),
    (4, 128, 150, 128, 3, 1),
    (48, 3, 160, 48, 5, 2),
)


def suite(base: Setting) -> Entries:
    """Each contest's name, and how to set it up."""

    def each(name: str, make: Callable[..., Contest], precisions: str, *arguments: object) -> Entries:
        for precision in precisions.split():
            yield f"{name}-{precision}", partial(make, replace(base, precision=precision), *arguments)

    def network(name: str, batch: int, precisions: str) -> Entries:
        return each(f"{name}-b{batch}", workloads.inference, precisions, name, batch)

    attention, gpt = transformer_training.attention_gradients, transformer_training.gpt_step
    yield from each("reference", workloads.reference_case, "fp32")
    if base.device.is_cpu:
        yield from each("product-2048", workloads.product, "fp32", 2048)
        networks = {"resnet18": (1, 16), "resnet50": (1, 16), "mobilenet": (1,), "minilm": (8,), "vit": (1,)}
        for name, batch in ((name, batch) for name, batches in networks.items() for batch in batches):
            yield from network(name, batch, "fp32")
        for name, batch in (("resnet50", 1), ("minilm", 8), ("vit", 1)) if peers.has_bfloat16() else ():
            yield from network(name, batch, "bf16")
        for name, batch in (("resnet50", 1), ("minilm", 8)):
            yield f"{name}-b{batch}-int8", partial(int8_inference, base, name, batch)
        yield from each("train-resnet18-b16", workloads.training, "fp32", "resnet18", 16)
        yield from each("train-attention-1024", attention, "fp32", 2, 8, 1024, 64)
        yield from each("train-gpt-6x384-b8", gpt, "fp32", transformer_training.SMALL, 8)
        yield from each("train-gpt-6x384-b8", gpt, "mixed", transformer_training.SMALL, 8)
        yield "lstm-2x256-t50-b8", partial(sequences.lstm, base, 2, 256, 50, 8)
        for size in (1000, 8400):
            yield f"suppression-{size}", partial(sequences.suppression, base, size)
        for size in (400, 2048):
            yield f"spectrogram-{size}", partial(sequences.spectrogram, base, size)
        yield "histogram", partial(sequences.histogram, base, 10**6, 256)
        yield "startup-cold", partial(startup, base, warm=False)
        yield "startup-warm", partial(startup, base, warm=True)
    else:
        yield from each("product-4096", workloads.product, "fp32 tf32 half", 4096)
        yield from network("resnet18", 64, "fp32")
        yield from network("resnet50", 64, "fp32 tf32 half")
        yield from network("resnet50", 1, "fp32 half")
        yield from network("mobilenet", 64, "fp32")
        yield from network("efficientnet", 64, "half")
        yield from network("efficientnet", 1, "half")
        yield from network("bert", 32, "half")
        yield from network("vit", 32, "half")
        yield from network("vit", 1, "half")
        yield from each("causal-attention-4096", causal_attention, "bfloat16", 4, 16, 4096, 64)
        yield from each("causal-attention-open", causal_attention, "bfloat16", 4, 16, 4096, 64, True)
        yield from each("decode-attention-grouped", decoding, "bfloat16", 1, 8, 4, 32768, 128)
        yield from each("decode-attention-ungrouped", decoding, "bfloat16", 2, 16, 1, 8192, 64)
        yield from each("train-resnet18-b64", workloads.training, "fp32 mixed", "resnet18", 64)
        yield from each("train-attention-2048", attention, "bfloat16", 4, 16, 2048, 64)
        yield from each("train-gpt2-b8", gpt, "mixed", transformer_training.GPT2, 8)
        yield "lstm-1x256-t200-b16", partial(sequences.lstm, base, 1, 256, 200, 16)
        for batch, name in ((batch, name) for batch in (64, 1) for name in vision.NAMES):
            yield from each(f"torchvision-{name}-b{batch}", vision.torchvision_network, "half", name, batch)
        for layer in _LAYERS:
            yield from each(f"layer-{'x'.join(map(str, layer))}", workloads.conv_layer, "fp32 half", *layer)
        yield from _portable(base)
    yield "deployed-start-saved", partial(deploying.first_answer, base, "resnet50", from_c=False)
    yield "deployed-start-c", partial(deploying.first_answer, base, "resnet50", from_c=True)
    yield "deployed-call-resnet50", partial(deploying.call_from_c, base, "resnet50")
    yield "deployed-call-one-kernel", partial(deploying.call_from_c, base, None)
    yield "argsort", partial(sequences.argsort, base, 10**6)
    yield "top-k", partial(sequences.top_k, base, 50, 150_000)
    yield "one-kernel", partial(workloads.one_kernel, base)
    for name in OPS:
        yield f"op-{name}", partial(memory_bound, base, name)


def _portable(base: Setting) -> Entries:
    """The kernels that other makers' GPUs get, with NVIDIA's instructions turned off. The peers keep theirs."""
    plain = replace(base, device=base.device.imitating(cuda_capability=0, tensor_cores=""))
    yield "portable-product-4096-fp32", partial(workloads.product, plain, 4096)
    networks = ("resnet50", 64, "fp32"), ("resnet50", 64, "half"), ("mobilenet", 64, "fp32"), ("bert", 32, "fp32")
    for name, batch, precision in networks:
        setting = replace(plain, precision=precision)
        yield f"portable-{name}-b{batch}-{precision}", partial(workloads.inference, setting, name, batch)
