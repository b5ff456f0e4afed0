"""Train a small convolutional network on handwritten digits, and show what the compiler did to it."""

from __future__ import annotations

import argparse
import gzip
import math
from importlib import resources

import numpy as np
from tqdm import tqdm

import axfuse as af
from axfuse import optim

BATCH = 48
TRAINING_DIGITS = 1440  # whole batches, so that one plan serves every step; the other 357 are held out


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=int, default=30, help="passes over the training digits (default: 30)")
    parser.add_argument("--seed", type=int, default=0, help="decides the split, the first weights and the order")
    parser.add_argument("--device", help="an index or part of a name from `axfuse devices` (default: the best)")


def run(args: argparse.Namespace) -> int:
    if args.epochs < 1 or args.seed < 0:
        raise af.Error(f"--epochs is from 1 up and --seed from 0 up, but got {args.epochs} and {args.seed}.")
    device = af.device(args.device)
    rng = np.random.default_rng(args.seed)
    images, digits = load_digits()
    training, held_out = np.split(rng.permutation(len(digits)), [TRAINING_DIGITS])
    print(f"Device: {device.name}")
    print(f"Data: {len(training)} handwritten digits to train on, {len(held_out)} held out (UCI optdigits, 8x8 pixels)")

    weights = make_weights(rng)
    x = af.placeholder({"N": BATCH, "C": 1, "H": 8, "W": 8}, name="images")
    labels = af.placeholder({"N": BATCH}, "int32", name="labels")
    loss = af.mean(af.cross_entropy(network(x, weights), labels, over="K"), over="N")
    steps = args.epochs * TRAINING_DIGITS // BATCH
    optimizer = optim.Adam(weights, lr=0.01, schedule=optim.cosine_decay(steps, warmup=steps // 10))

    with af.executor(loss, x, labels, updates=optimizer.minimize(loss), device=device) as step:
        describe(step)
        with tqdm(total=steps, desc="Training", unit="step", disable=None) as bar:
            for _ in range(args.epochs):
                batches = rng.permutation(training).reshape(-1, BATCH)
                losses = []
                for batch in batches:
                    losses.append(step(images[batch], digits[batch]))
                    bar.update()
                bar.set_postfix(loss=f"{np.mean(losses):.2g}")
    print(f"Training loss after {steps} steps: {np.mean(losses):.2g}")

    unseen = af.placeholder({"N": None, "C": 1, "H": 8, "W": 8}, name="images")
    with af.executor(af.argmax(network(unseen, weights), over="K"), unseen, device=device) as classify:
        right = int(np.sum(classify(images[held_out]) == digits[held_out]))
    print(f"Held-out accuracy: {right / len(held_out):.1%} ({right} of {len(held_out)})")
    return 0


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    """The images (N, C, H, W) from 0 to 1, and their digits. data/README.md has the credit."""
    packed = (resources.files("axfuse.tools") / "data" / "digits.csv.gz").read_bytes()
    rows = np.loadtxt(gzip.decompress(packed).splitlines(), "int32", delimiter=",")
    return rows[:, :-1].reshape(-1, 1, 8, 8).astype("float32") / 16, rows[:, -1]


def make_weights(rng: np.random.Generator) -> dict[str, af.Variable]:
    layers = {
        "conv1": {"K": 32, "C": 1, "R": 3, "S": 3},
        "conv2": {"K": 32, "C": 32, "R": 3, "S": 3},
        "conv3": {"K": 64, "C": 32, "R": 3, "S": 3},
        "linear": {"K": 10, "C": 64, "H": 2, "W": 2},
    }
    weights = {}
    for name, axes in layers.items():
        outputs, *inputs = axes.values()
        values = rng.normal(0, math.sqrt(2 / math.prod(inputs)), (outputs, *inputs))
        weights[name] = af.variable(values, axes, name)
        weights[f"{name} bias"] = af.variable(np.zeros(outputs), "K", f"{name} bias")
    return weights


def network(x: af.Tensor, weights: dict[str, af.Variable]) -> af.Tensor:
    """A score for each digit, along "K"."""

    def convolve(x: af.Tensor, name: str) -> af.Tensor:
        y = af.conv(x, weights[name], over="C", window={"H": "R", "W": "S"}, pad=1) + weights[f"{name} bias"]
        return af.relu(y).rename(K="C")

    x = af.max_pool(convolve(convolve(x, "conv1"), "conv2"), {"H": 2, "W": 2})
    x = af.max_pool(convolve(x, "conv3"), {"H": 2, "W": 2})
    return af.dot(x, weights["linear"], over=("C", "H", "W")) + weights["linear bias"]


def describe(step: af.Executor) -> None:
    plan = step.plan
    print("\nOne plan runs three convolutions and a linear layer, their gradients and Adam. The passes made:")
    fired = {name: count for name, count in plan.rewrites.items() if count}
    width = max(map(len, fired))
    for name, count in fired.items():
        print(f"  {name:<{width}} {count:>5} rewrite{'s' * (count != 1)}")
    print(f"{plan.op_count} ops became {len(plan.kernels)} kernels.\n", flush=True)
