"""Fine-tune a language model with low-rank adapters (LoRA), while its own weights stay quantised.

    pip install "axfuse[llm]"
    python examples/finetune_llm.py [--model MODEL] [--text FILE] [--save adapters.safetensors]

Without --text, the model learns the Zen of Python, and then recites it. The method is from Hu and others, "LoRA:
Low-Rank Adaptation of Large Language Models" (2021).
"""

import argparse
import codecs
import contextlib
import io
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import axfuse as af
from axfuse import llm, optim


class Adapters:
    """Adds a detour through `rank` features to the products of attention. It starts as zero."""

    def __init__(self, rank: int, random: np.random.Generator) -> None:
        self.rank, self.random = rank, random
        self.parameters: dict[str, af.Variable] = {}

    def __call__(self, name: str, x: af.Tensor, y: af.Tensor) -> af.Tensor:
        if not name.endswith(("qkv", "out")):
            return y
        if f"{name}.down" not in self.parameters:
            inputs, outputs = x.axes["C"].length, y.axes["K"].length
            down = self.random.normal(scale=inputs**-0.5, size=(self.rank, inputs))
            self.parameters[f"{name}.down"] = af.variable(down, ("R", "C"))
            self.parameters[f"{name}.up"] = af.variable(np.zeros((self.rank, outputs)), ("R", "K"))
        return y + af.dot(af.dot(x, self.parameters[f"{name}.down"], "C"), self.parameters[f"{name}.up"], "R")


def zen_of_python() -> str:
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    return codecs.decode(this.s, "rot13")


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a GGUF file, name or folder")
    parser.add_argument("--weights", default="q8_0", help="the format in which the model's own weights are kept")
    parser.add_argument("--text", type=Path, help="a file of text to learn from, in UTF-8")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--length", type=int, default=128, help="the tokens in a step")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--rate", type=float, default=2e-3)
    parser.add_argument("--save", type=Path, help="a safetensors file for the adapters")
    args = parser.parse_args(argv)

    random = np.random.default_rng(0)
    adapters = Adapters(args.rank, random)
    model = llm.load(args.model, args.weights).adapted(adapters)
    ids = np.array(model.encode(args.text.read_text("utf-8-sig") if args.text else zen_of_python()))
    if len(ids) <= args.length:
        parser.error(f"the text has {len(ids)} tokens, but needs more than --length, which is {args.length}.")
    prompt = model.decode(ids[:8])
    print(f"Before: {prompt}{''.join(model.generate(prompt, 32))}\n")

    given, following = (af.placeholder({"T": args.length}, "int32") for _ in range(2))
    loss = af.mean(af.cross_entropy(model.forward(given), following, over="V"), over="T")
    updates = optim.Adam(adapters.parameters, lr=args.rate).minimize(loss)
    losses = []
    with af.executor(loss, given, following, updates=updates) as step:
        for number in range(args.steps):
            last = len(ids) - args.length - 1
            start = np.clip(random.integers(-args.length // 2, last + args.length // 2), 0, last)  # favours both ends
            passage = ids[start : start + args.length + 1]
            losses.append(float(step(passage[:-1], passage[1:])))
            print(f"step {number + 1}: loss {losses[-1]:.3f}", flush=True)

    print(f"\nAfter: {prompt}{''.join(model.generate(prompt, 32))}")
    if args.save:
        save_file({name: variable.numpy() for name, variable in adapters.parameters.items()}, args.save)
    return losses


if __name__ == "__main__":
    main()
