"""A PyTorch training script on the device "axfuse": its speed beside our own API's, and its memory over many steps."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import axfuse as af
from axfuse import optim
from axfuse.runtime.diagnostics.report_text import time_text
from axfuse.tools.bench.scaling import resident_bytes
from axfuse.tools.bench.timing import Contest, Runner, compete, our_runner

if TYPE_CHECKING:
    from axfuse.tools.bench.gpt import Shape

_RATE = 3e-4
_STEPS = 1000
_SAMPLES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    if args.device is not None:
        raise af.Error('the device "axfuse" is the default one. Choose another with AXFUSE_DEVICE.')
    try:
        import axfuse.torch
    except ImportError as error:
        raise af.Error(f"this study needs PyTorch ({error}): pip install torch") from None
    from axfuse.tools.bench.gpt import Shape
    from axfuse.tools.bench.transformer_training import GPT2, SMALL

    axfuse.torch.configure(fallback=False)
    is_cpu = af.device().is_cpu
    outcome = compete(contest(SMALL if is_cpu else GPT2, 8, mixed=not is_cpu), settle=is_cpu)
    ratio = outcome.peers["our API"] / outcome.seconds
    print(f"A step of AdamW takes {time_text(outcome.seconds)}, which is {ratio:.2f} of the speed on our own API.")
    for compiles in (True, False):
        sizes = megabytes(Shape(layers=2, width=64, heads=2, length=32, vocabulary=256), compiles)
        print(f"MB of the process, {'compiled' if compiles else 'eager'}, every {_STEPS // _SAMPLES} steps:", *sizes)
    return 0


def contest(shape: Shape, batch: int, mixed: bool) -> Contest:
    """The first three losses are checked."""
    import torch

    from axfuse.tools.bench.gpt import OurModel, TheirModel

    arrays, model = _text(shape, batch), OurModel(shape, "bfloat16" if mixed else "float32")
    model.load_state_dict(TheirModel(shape).state_dict())
    inputs = [af.placeholder({"N": batch, "T": shape.length}, "int32") for _ in arrays]
    loss = model(*inputs)
    executor = af.executor([loss], *inputs, updates=optim.AdamW(model.parameters(), _RATE).minimize(loss))
    script = Runner(_script(shape, arrays, mixed, True), torch.axfuse.synchronize, lambda x: [x[0].cpu().numpy()])
    return Contest(script, {"our API": [our_runner(executor, arrays)]}, 2e-2 if mixed else 1e-3, checked_calls=3)


def megabytes(shape: Shape, compiles: bool) -> list[int]:
    step, sizes = _script(shape, _text(shape, 4), False, compiles), []
    for done in range(1, _STEPS + 1):
        step()[0].item()
        if done % (_STEPS // _SAMPLES) == 0:
            sizes.append(resident_bytes() // 10**6)
    return sizes


def _text(shape: Shape, batch: int) -> list[np.ndarray]:
    text = np.random.default_rng(0).integers(shape.vocabulary, size=(batch, shape.length + 1), dtype="int32")
    return [text[:, :-1].copy(), text[:, 1:].copy()]


def _script(shape: Shape, arrays: list[np.ndarray], mixed: bool, compiles: bool) -> Callable[[], list[Any]]:
    import torch

    from axfuse.tools.bench import peers
    from axfuse.tools.bench.gpt import TheirModel

    model, given = TheirModel(shape).to("axfuse"), [torch.from_numpy(array).long().to("axfuse") for array in arrays]

    def forward() -> Any:
        with torch.autocast("axfuse", torch.bfloat16, enabled=mixed):
            return model(*given)

    loss = torch.compile(forward, backend="axfuse", dynamic=False, options={"fallback": False}) if compiles else forward
    return peers.training_step(loss, torch.optim.AdamW(model.parameters(), _RATE, fused=compiles))
