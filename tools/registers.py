"""Compile networks for AMD's and Intel's GPUs with their makers' compilers, and report registers and spills."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import axfuse as af
from axfuse.codegen.program import Kernel
from axfuse.graph.binding import BoundGraph
from axfuse.passes.context import Context
from axfuse.passes.gpu_families import GPU_FAMILIES
from axfuse.passes.target import Target
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.diagnostics.report_text import table
from axfuse.tools.bench.networks import NETWORKS, encoder, filter_weights
from axfuse.tools.bench.our_layers import OurLayers
from axfuse.tools.gpu_compilers import Usage, amd_usage, intel_usage

Graph = tuple[list[af.Tensor], list[af.Tensor]]  # outputs and inputs


class Card(NamedTuple):
    """A common GPU of a family."""

    name: str
    usage: Callable[[Sequence[Kernel]], dict[str, Usage]]
    units: int
    max_group: int


CARDS = {
    "gcn": Card("Radeon VII", partial(amd_usage, chip="gfx906"), 60, 256),
    "rdna2": Card("Radeon RX 6800", partial(amd_usage, chip="gfx1030"), 30, 256),
    "rdna3": Card("Radeon RX 7900 XTX", partial(amd_usage, chip="gfx1100"), 48, 256),
    "xe": Card("Iris Xe", partial(intel_usage, chip="tgllp"), 6, 512),
    "arc": Card("Arc A770", partial(intel_usage, chip="acm-g10"), 32, 1024),
}


def _network(name: str, batch: int) -> Graph:
    network, axes = NETWORKS[name]
    x = af.placeholder({"N": batch, **axes})
    return [(encoder(2, 768, 12) if name == "bert" else network)(OurLayers(), x)], [x]  # equal layers share kernels


def _decoder(batch: int) -> Graph:
    """A layer of Llama's kind in 4 bits, for the next token and for a prompt, with a past of 512 tokens."""
    width, hidden, heads = 1024, 2816, {"head": 16, "D": 64}

    def linear(x: af.Tensor, channels: int) -> af.Tensor:
        weights = filter_weights("decoder", (channels, x.axes["C"].length))
        return af.dot(x, af.quantize(weights, ("K", "C"), "C", "q4_0"), "C").rename(K="C")

    def normalised(x: af.Tensor) -> af.Tensor:
        return x / af.sqrt(af.mean(x * x, "C") + 1e-5)

    outputs, inputs = [], []
    for tokens in (1, 128):
        x = af.placeholder({"N": batch, "T": tokens, "C": width})
        past = [af.placeholder({"N": batch, "S": 512, **heads}) for _ in "kv"]
        q, k, v = (af.split(linear(normalised(x), width), "C", heads) for _ in "qkv")
        k, v = (af.concat([old, new.rename(T="S")], "S") for old, new in zip(past, (k, v)))
        plane = {"T": tokens, "S": 512 + tokens}
        seen = af.attention(q, k, v, "D", "S", af.iota(plane, "S") <= af.iota(plane, "T") + 512)
        y = x + linear(af.merge(seen, ("head", "D"), "C"), width)
        outputs.append(y + linear(af.silu(linear(normalised(y), hidden)) * linear(normalised(y), hidden), width))
        inputs += [x, *past]
    return outputs, inputs


MODELS: dict[str, Callable[[int], Graph]] = {name: partial(_network, name) for name in NETWORKS} | {"decoder": _decoder}
USUAL_MODELS = ("resnet50", "bert", "decoder")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--family", action="append", choices=CARDS, help="which GPUs (default: all)")
    parser.add_argument("--model", action="append", choices=MODELS, help=f"(default: {', '.join(USUAL_MODELS)})")
    parser.add_argument("--batch", type=int, default=1, help="the batch size (default: 1)")
    parser.add_argument("--json", action="store_true", help="print every kernel's figures as JSON")


def run(args: argparse.Namespace) -> int:
    if args.batch < 1:
        raise af.Error(f"--batch must be at least 1, but is {args.batch}.")
    graphs = {name: MODELS[name](args.batch) for name in args.model or USUAL_MODELS}
    found: list[dict[str, Any]] = [
        {"family": family, "card": CARDS[family].name, "model": name, "kernels": usage_of(graph, family)}
        for family in args.family or CARDS
        for name, graph in graphs.items()
    ]
    print(json.dumps(found, indent=2) if args.json else "\n".join(_lines(found)))
    return int(any(kernel["spilled_bytes"] for each in found for kernel in each["kernels"].values()))


def target_of(family: str) -> Target:
    card, local_bytes = CARDS[family], min(65536, GPU_FAMILIES[family].local_bytes)
    described = Target(gpu=True, units=card.units, max_group=card.max_group, local_bytes=local_bytes)
    return replace(described, family=family, subgroups=True, half_arithmetic=True, watchdog=True)


def usage_of(graph: Graph, family: str) -> dict[str, dict[str, int]]:
    kernels = Compiler(BoundGraph(*graph), Context(target_of(family))).assembly.program.kernels
    usage = CARDS[family].usage(kernels)
    if missing := [kernel.name for kernel in kernels if kernel.name not in usage]:
        raise af.Error(f"the compiler for {CARDS[family].name} says nothing of {missing[0]}.")
    return {kernel.name: usage[kernel.name]._asdict() for kernel in kernels}


def _lines(found: Iterable[dict[str, Any]]) -> list[str]:
    rows, spills = [["family", "card", "model", "kernels", "most registers", "kernels that spill"]], []
    for each in found:
        kernels = each["kernels"]
        spilling = {name: kernel["spilled_bytes"] for name, kernel in kernels.items() if kernel["spilled_bytes"]}
        counts = len(kernels), max(kernel["registers"] for kernel in kernels.values()), len(spilling)
        rows.append([each["family"], each["card"], each["model"], *map(str, counts)])
        spills += [f"{each['family']}: {name} spills {size} bytes" for name, size in spilling.items()]
    return [*table(rows), *spills]
