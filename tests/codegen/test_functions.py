"""The functions that kernels bring themselves, over the whole range of float32."""

import numpy as np
import pytest

import axfuse as af

EDGES = [np.inf, -np.inf, 0.0, -0.0, 9.1, 10, -20, 88.3, 88.7, 88.8, -87, 2**-25, 0.34657, -0.34657]
X = np.concatenate([np.arange(0, 2**32, 65521).astype("uint32").view("float32"), np.float32(EDGES)])
EXACT = {
    "exp": np.exp,
    "expm1": np.expm1,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize("name", EXACT)
def test_within_three_last_places(name, device):
    if not device.target.has.slow_builtins:
        pytest.skip("this device's own functions are used")
    x = af.placeholder({"A": len(X)})
    found = af.executor(getattr(af, name)(x), x, device=device)(X)
    with np.errstate(all="ignore"):
        exact = EXACT[name](X.astype("float64"))
        rounded = exact.astype("float32")
        finite = np.isfinite(rounded)
        allowed = np.where(abs(rounded) < 1e-36, 1e-36, 3 * np.spacing(abs(rounded) / 2) * 2)
        assert (abs(found - exact) <= allowed)[finite].all()
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[X == 0]), np.signbit(rounded[X == 0]))
