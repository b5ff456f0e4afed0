import gguf
import numpy as np
import pytest

import axfuse as af
from axfuse.graph.ops.block_formats import FORMATS

rng = np.random.default_rng(0)


def random_blocks(format, rows, blocks):
    """Any bits at all, with scales that are finite."""
    row = FORMATS[format]
    data = rng.integers(0, 256, (rows, blocks, row.size), dtype=np.uint8)
    for start in {row.scale, row.minimum} - {None}:
        data[..., start : start + 2] = (rng.standard_normal((rows, blocks, 1)) / 64).astype("<f2").view(np.uint8)
    data = data.reshape(rows, -1)
    return data, gguf.dequantize(data, gguf.GGMLQuantizationType[format.upper()])


@pytest.mark.parametrize("format", FORMATS)
def test_any_bytes_read_as_the_gguf_package_reads_them(format):
    data, wanted = random_blocks(format, 19, 2)
    w = af.quantized(data, ("N", "K"), "K", format)
    np.testing.assert_allclose(af.reference(w)(), wanted, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(w.eval(), wanted)


@pytest.mark.parametrize("format", FORMATS)
def test_rounding_errs_by_about_half_a_level(format):
    values = rng.standard_normal((512, 3, 2)).astype(np.float32)
    values[:, 0, 0] = 0
    w = af.quantize(values, ("K", "A", "B"), "K", format)
    found = af.reference(w)()
    assert w.axes.names == ("K", "A", "B") and w.dtype == np.float32 and not found[:, 0, 0].any()
    assert np.sqrt(np.mean((found - values) ** 2)) < 1.6 / 2 ** FORMATS[format].codes.bits
    if not format.endswith("k"):
        kind, last = gguf.GGMLQuantizationType[format.upper()], np.moveaxis(values, 0, -1).copy()
        np.testing.assert_allclose(
            np.moveaxis(found, 0, -1), gguf.dequantize(gguf.quantize(last, kind), kind), atol=1e-6
        )


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: af.quantize(np.ones((2, 40)), "NK", "K", "q4_0"), "2 axis names"),
        (lambda: af.quantize(np.ones((2, 40)), ("N", "K"), "K", "q4_0"), "blocks of 32.*length 40"),
        (lambda: af.quantize(np.ones(32), "K", "K", "q3_k"), 'no format "q3_k"'),
        (lambda: af.quantize(np.ones(32), "K", "C", "q4_0"), '"C"'),
        (lambda: af.quantize(np.full(32, np.nan), "K", "K", "q4_0"), "finite"),
        (lambda: af.quantize(np.full(32, 1e9), "K", "K", "q8_0"), "float16"),
        (lambda: af.quantized(np.ones(20, np.uint8), "K", "K", "q4_0"), "18 bytes"),
    ],
)
def test_what_cannot_be_quantised_is_refused(make, words):
    with pytest.raises(af.Error, match=words):
        make()
