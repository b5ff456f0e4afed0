"""The table of converters, filled: each module below enters its own on import."""

from axfuse.onnx.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    casts,
    constants,
    control,
    diffusion,
    embedding,
    gathering,
    grouped_attention,
    losses,
    normalization,
    packed_weights,
    products,
    qlinear,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    retired,
    rotary,
    runtime,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    suppression,
    windows,
)
from axfuse.onnx.registry import CONVERTERS

__all__ = ["CONVERTERS"]
