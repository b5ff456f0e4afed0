"""Layers and initialisers. A layer holds variables, and adds ops to the graph each time that it is called."""

from axfuse import _evaluate  # noqa: F401
from axfuse.nn._initializers import (
    fan_in_uniform,
    glorot_normal,
    glorot_uniform,
    he_normal,
    he_uniform,
    normal,
    zeros,
)
from axfuse.nn._layers import (
    BatchNorm,
    Conv,
    ConvTranspose,
    Dropout,
    Embedding,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    Linear,
    PReLU,
    RMSNorm,
)
from axfuse.nn._module import Module, Sequential
from axfuse.nn._sequence import GRU, LSTM, MultiHeadAttention

__all__ = [
    "GRU",
    "LSTM",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "Linear",
    "Module",
    "MultiHeadAttention",
    "PReLU",
    "RMSNorm",
    "Sequential",
    "fan_in_uniform",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "normal",
    "zeros",
]
