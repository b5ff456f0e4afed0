"""Random scripts of views, copies and writes, on the device and on the CPU. Every live tensor has to agree."""

import random

import pytest
import torch
from marks import one_in

import axfuse.torch  # noqa: F401

SIDE = 4  # every tensor is square, so that a few programs serve all scripts
COMPILED = torch.compile(lambda x, y: (x + y, (x * 2).t()), backend="axfuse", dynamic=False)

MAKERS = [
    lambda x, y: x + y,
    lambda x, y: x.clone(),
    lambda x, y: x.t(),
    lambda x, y: x.detach(),
    lambda x, y: x.contiguous(),
    lambda x, y: torch.stack([x, y])[1],
    lambda x, y: torch.cat([x, y], 1)[:, ::2],
    lambda x, y: x.cpu().clone().to(x.device),
    lambda x, y: torch._foreach_add([x, y], 1.0)[1],
    lambda x, y: torch.empty_like(x).copy_(y),
    lambda x, y: COMPILED(x.contiguous(), y.contiguous())[1] if not x.is_cpu else (x.contiguous() * 2).t(),
]
WRITERS = [
    lambda x, y: x.add_(1),
    lambda x, y: x.copy_(y),
    lambda x, y: x.t_(),
    lambda x, y: x[1].copy_(y[2]),
    lambda x, y: x[:, 0].fill_(3),
    lambda x, y: torch.sub(y, 2, out=x),
    lambda x, y: torch._foreach_neg_([x, y]),
    lambda x, y: torch._foreach_add_([x], [y], alpha=-1),
    lambda x, y: torch._foreach_add_([x[0], x[2]], 2.0),
    lambda x, y: x.set_(y),
]


def script(seed, device, steps=60):
    choices = random.Random(seed)
    pool = [(torch.arange(SIDE**2.0) * n).view(SIDE, SIDE).clone().to(device) for n in range(1, 6)]
    for _ in range(steps):
        x, y = choices.sample(pool, 2)
        if choices.random() < 0.5:
            pool[choices.randrange(len(pool))] = choices.choice(MAKERS)(x, y)
        else:
            write, overlaps = choices.choice(WRITERS), x.untyped_storage() is y.untyped_storage()
            write(x, y.clone() if overlaps else y)
        del x, y
        yield [each.cpu().clone() for each in pool]


@pytest.mark.parametrize("seed", one_in(10, range(40)))
def test_a_random_script(seed):
    for step, (ours, theirs) in enumerate(zip(script(seed, "axfuse"), script(seed, "cpu"))):
        assert all(map(torch.equal, ours, theirs)), step
