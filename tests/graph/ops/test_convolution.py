import numpy as np
import torch
import torch.nn.functional as F
from op_cases import against_torch, engines, values, vector

import axfuse as af

OTHERS = ("float16", "bfloat16", "float64")


def geometry(case):
    """Random sliding axes, the filter's names for them, taps, strides, dilations and pads."""
    names = "DHW"[-case.cycle(2, 1, 3, 2) :]
    window = dict(zip(names, case.choice(names, "TRS"[-len(names) :])))
    pads = {name: (case.integer(0, 2), case.integer(0, 2)) for name in names}
    return names, window, case.lengths(names, 1, 3), case.lengths(names, 1, 3), case.lengths(names, 1, 2), pads


def torch_pad(x, pairs, value=0):
    return F.pad(x, [side for pair in reversed(list(pairs)) for side in pair], value=value)


@against_torch(cases=80, compiled=10, others=OTHERS)
def test_conv(case):
    names, window, taps, stride, dilation, pad = geometry(case)
    groups, cover_all = case.choice(1, 1, 2, 3), case.flag()
    inputs, outputs = case.choice(1, 2, 5), case.choice(1, 3, 8)
    spans = {name: (taps[name] - 1) * dilation[name] + 1 for name in names}
    lengths = {name: max(spans[name] - sum(pad[name]), 1) + case.integer(0, 6) for name in names}
    x, tx = case.input({"N": case.integer(1, 3), "C": inputs * groups, **lengths})
    w, tw = case.input({"K": outputs * groups, "C": inputs, **{window[name]: taps[name] for name in names}})
    b, tb = case.input({"K": outputs * groups})
    y = af.conv(x, w, "C", window, stride, pad, dilation, groups, cover_all)
    assert y.axes.names == tuple("K" if name == "C" else name for name in x.axes.names)

    extra = {name: cover_all * (-(lengths[name] + sum(pad[name]) - spans[name]) % stride[name]) for name in names}
    padded = torch_pad(tx, [(pad[name][0], pad[name][1] + extra[name]) for name in names])
    conv = getattr(F, f"conv{len(names)}d")
    expected = conv(padded, tw, tb, tuple(stride.values()), 0, tuple(dilation.values()), groups)
    case.expect(y + b, expected, ["N", "K", *names])


@against_torch(cases=48, compiled=6, others=OTHERS)
def test_conv_transpose(case):
    names, window, taps, stride, dilation, pad = geometry(case)
    groups, inputs, outputs = case.choice(1, 1, 2, 3), case.choice(1, 2, 5), case.choice(1, 3, 8)
    lengths = {name: case.integer(1, 4) + sum(pad[name]) for name in names}
    x, tx = case.input({"N": case.integer(1, 3), "C": inputs * groups, **lengths})
    w, tw = case.input({"C": inputs * groups, "K": outputs, **{window[name]: taps[name] for name in names}})
    b, tb = case.input({"K": outputs * groups})
    conv = getattr(F, f"conv_transpose{len(names)}d")
    whole = conv(tx, tw, None, tuple(stride.values()), 0, 0, groups, tuple(dilation.values()))

    natural = {name: length - sum(pad[name]) for name, length in zip(names, whole.shape[2:])}
    out_size = {name: max(natural[name] + case.integer(1 - stride[name], stride[name] - 1), 1) for name in names}
    out_size = {name: out_size[name] for name in case.subset(names)}
    y = af.conv_transpose(x, w, "C", window, stride, pad, dilation, groups, out_size or None)
    assert y.axes.names == tuple("K" if name == "C" else name for name in x.axes.names)
    cuts = [(-pad[name][0], out_size.get(name, natural[name]) - natural[name] - pad[name][1]) for name in names]
    case.expect(y + b, torch_pad(whole, cuts) + tb.view(-1, *[1] * len(names)), ["N", "K", *names])


@against_torch(cases=6, compiled=1)
def test_second_gradients_of_conv(case):
    x, tx = case.input({"N": 2, "C": 3, "W": 9})
    w, tw = case.input({"K": 4, "C": 3, "S": 3})
    y = af.tanh(af.conv(x, w, "C", {"W": "S"}, stride=2, pad=1))
    case.expect(y, F.conv1d(tx, tw, None, 2, 1).tanh(), "NKW", gradients=2)


@against_torch(cases=6, compiled=1)
def test_shared_axes_are_batch_axes(case):
    x, tx = case.input({"N": 2, "C": 3, "B": 2, "W": 7})
    w, tw = case.input({"K": 3, "C": 3, "B": 2, "S": 2})
    for op, twin in [(af.conv, F.conv1d), (af.conv_transpose, lambda a, b: F.conv_transpose1d(a, b.transpose(0, 1)))]:
        expected = torch.stack([twin(tx[:, :, each], tw[:, :, each]) for each in range(2)])
        case.expect(op(x, w, "C", {"W": "S"}), expected, "BNKW")


@against_torch(cases=60, compiled=8, others=OTHERS)
def test_dot(case):
    batch, over = case.subset("ab"), case.subset("ijk")
    left, right = case.subset("mn"), case.subset("pq")
    lengths = {name: case.choice(1, 2, 3, 5) for name in "abijkmnpq"} | {case.choice(*"imp"): case.choice(16, 37)}
    a_names, b_names, names = ("".join(n) for n in (batch + over + left, batch + over + right, batch + left + right))
    a, ta = case.input({name: lengths[name] for name in a_names})
    b, tb = case.input({name: lengths[name] for name in b_names})
    y = af.dot(a, b, over)
    assert y.axes.names == (*(n for n in a.axes.names if n not in over), *(n for n in b.axes.names if n in right))
    case.expect(y, torch.einsum(f"{a_names},{b_names}->{names}", ta, tb), names)


@against_torch(cases=8, compiled=2)
def test_linear_on_images_with_accumulated_gradient(case):
    image = case.lengths("CHW", 1, 4)
    x, tx = case.input({"N": 5, **image})
    w, tw = case.input({"K": 7, **image})
    b, tb = case.input({"K": 7})
    old, told = case.input({"K": 7, **image})
    y, expected = af.dot(x, w, ("C", "H", "W")) + b, F.linear(tx.flatten(1), tw.flatten(1), tb)
    case.expect(y, expected, "NK")
    (slope,) = torch.autograd.grad(expected.square().sum(), tw)
    case.expect(0.9 * old + 0.1 * af.grad(af.sum(y * y, ("N", "K")), w), 0.9 * told + 0.1 * slope, "KCHW", gradients=0)


@engines
def test_known_values(engine):
    x, w = af.variable([[1.0, 2.0]], ("C", "W")), af.variable([[1.0, 10.0]], ("C", "S"))
    spread = af.conv_transpose(x, w, "C", {"W": "S"}, stride=2, dilation=3)
    nothing = af.dot(*(af.variable(np.zeros((2, 0), "float32"), (name, "K")) for name in "MN"), "K")
    whole = af.dot(vector([2**24 + 1, 2], "int32"), vector([3, -1], "int32"), "L")
    assert values(engine, spread, nothing, whole) == [[1, 0, 2, 10, 0, 20], [[0, 0], [0, 0]], 3 * 2**24 + 1]
