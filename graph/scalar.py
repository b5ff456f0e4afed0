"""A released path of `af.ScalarOp`."""

from axfuse.graph.primitives.scalar import ScalarOp

__all__ = ["ScalarOp"]
