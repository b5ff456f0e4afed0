"""The converters from ATen ops to graph ops, by family."""

from axfuse._torch.ops import (  # noqa: F401
    bags,
    creation,
    elementwise,
    indexing,
    normalization,
    on_complex,
    ordering,
    products,
    recurrent,
    reductions,
    sampling,
    shapes,
    special,
    windows,
)
