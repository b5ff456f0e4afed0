import numpy as np
import pytest
import safetensors.numpy

import axfuse as af
from axfuse import checkpoint, nn


def test_a_model_loads_a_plain_safetensors_file_with_pytorchs_shapes(tmp_path):
    path, layer = tmp_path / "plain.safetensors", nn.Linear({"H": 2, "W": 3}, {"K": 2}, bias=False)
    safetensors.numpy.save_file({"weight": np.arange(12.0).reshape(2, 6)}, path)
    assert checkpoint.load(path, layer) is None
    assert np.array_equal(layer.weight.numpy(), np.arange(12).reshape(2, 2, 3))
    with pytest.raises(af.Error, match=r'not an axfuse checkpoint.*lacks "bias"'):
        checkpoint.load(path, nn.Linear({"C": 6}, {"K": 2}))
