import pytest
import torch


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
