"""A released path of `af.apply`."""

from axfuse.graph.primitives.elementwise import apply

__all__ = ["apply"]
