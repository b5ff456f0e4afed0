from compiling import GPU

import axfuse as af


def test_the_parts_of_a_filter_gradient_over_open_lengths_take_bounded_memory(device):
    """The typical lengths of a volume multiply to millions of terms, whatever the call has."""
    x = af.placeholder({"N": None, "D": None, "H": None, "W": None, "C": 256})
    w = af.placeholder({"K": 256, "T": 3, "R": 3, "S": 3, "C": 256})
    y = af.conv(x, w, "C", {"D": "T", "H": "R", "W": "S"}, pad=1)
    gpu = device.imitating(gpu=True, units=GPU.units, max_group=256, local_bytes=32768)
    f = af.executor(af.grad(af.sum(y * y, y.axes.names), w), x, w, device=gpu)
    assert f.plan_for((2, 8, 8, 8, 256), w.shape).peak_bytes < 2**30
