"""The ops that the compiler knows, each beside its gradient rule and the functions that build it."""

from axfuse.graph.primitives import methods  # noqa: F401
