"""A row for every ONNX converter, and for every op that ONNX defines as a function of other ops."""

from sweep.converters import elementwise, fused, products, quantization, random, reductions, structure  # noqa: F401
from sweep.onnx_rows import ROWS  # noqa: F401
