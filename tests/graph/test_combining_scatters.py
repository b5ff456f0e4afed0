"""Scatters that multiply or keep extremes, against the same sums written as reductions over a mask."""

import numpy as np
import pytest
from compiling import Leaves, as_graph, check

import axfuse as af
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.indexing import scatter_with

CASES = {"prod": (scalar.MULTIPLY, 1), "max": (scalar.MAXIMUM, -np.inf), "min": (scalar.MINIMUM, np.inf)}


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_derivatives_at_zeros_and_ties(name, device):
    (combine, neutral), make, random = CASES[name], Leaves(), np.random.default_rng(0)
    base, updates = (make.given(random.integers(-2, 3, (n, 9)).astype("f4"), a, "F") for a, n in (("R", 5), ("P", 7)))
    rows = make.given(random.integers(0, 4, 7).astype("i4"), "P")
    every = {"R": 5, "P": 7, "F": 9}
    spread = af.where(af.iota(every, "R") == rows, af.broadcast(updates, every), neutral)
    plain = getattr(af, name)(af.concat([spread, af.broadcast(base, every | {"P": 1})], "P"), "P")

    def with_derivatives(y):
        first = af.grad(af.sum(y * y + y, ("R", "F")), [base, updates])
        total = af.sum(first[0] * (base + 3), ("R", "F")) + af.sum(first[1] * (updates + 3), ("P", "F"))
        return [y, *first, *af.grad(total, [base, updates])]

    found = with_derivatives(scatter_with(combine, base, rows, updates, "R"))
    check(found, device)
    arrays = as_graph(found).feeds
    for one, other in zip(*(af.reference(ys, *arrays)(*arrays.values()) for ys in (found, with_derivatives(plain)))):
        np.testing.assert_allclose(one, other, atol=1e-9)
