"""Arguments that may be left out or given as plain numbers."""

import numpy as np

import axfuse as af
from axfuse.testing import assert_close


def test_a_convolution_needs_no_channel_axis():
    random = np.random.default_rng(0)
    signal, taps = random.normal(size=(2, 9)), random.normal(size=(4, 3))
    x, w = af.placeholder({"N": 2, "T": None}), af.constant(taps, ("K", "R"))
    one, bank = af.conv(x, w[{"K": 0}], (), {"T": "R"}), af.conv(x, w, None, {"T": "R"})
    back = af.conv_transpose(x, w[{"K": 0}], (), {"T": "R"})
    assert (one.axes.names, bank.axes.names) == (("N", "T"), ("N", "T", "K"))
    found = af.executor([one, bank, back], x)(signal)
    assert_close(found[0], [np.correlate(row, taps[0]) for row in signal])
    assert_close(found[1], [np.transpose([np.correlate(row, each) for each in taps]) for row in signal])
    assert_close(found[2], [np.convolve(row, taps[0]) for row in signal])


def test_a_scatters_update_may_be_a_number():
    base, picks = af.full({"K": 3}, 0, "int8"), af.constant([2, 0, 2], "N")
    counts, marks = af.scatter(base, picks, 1, "K", add=True), af.scatter(base, picks, 0.5, "K")
    assert (counts.dtype, marks.dtype) == ("int8", "float32")
    assert [each.tolist() for each in af.executor([counts, marks])()] == [[1, 0, 2], [0.5, 0, 0.5]]
