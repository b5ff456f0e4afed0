import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from axfuse._torch.options import Options

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
]


def compiled(function, **more):
    return torch.compile(function, backend="axfuse", options={"fallback": False}, **more)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_becomes_one_attention(dynamic, monkeypatch):
    executors, make = [], Options.make_executor
    monkeypatch.setattr(Options, "make_executor", lambda *given: executors.append(make(*given)) or executors[-1])
    q, k, v = torch.randn(2, 4, 70, 16), torch.randn(2, 2, 90, 16), torch.randn(2, 2, 90, 32)
    slopes, documents = torch.rand(4), torch.arange(90) // 25
    mask = create_block_mask(lambda b, h, i, j: (j < i) & (documents[i] == documents[j]), None, None, 70, 90, "cpu")

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda x, b, h, i, j: x + slopes[h] * (j - i), mask, enable_gqa=True)

    torch.testing.assert_close(compiled(attend, dynamic=dynamic)(q, k, v), attend(q, k, v), rtol=1e-4, atol=1e-4)
    assert dynamic or [each.plan.rewrites["fuse_attention"] for each in executors] == [1]
