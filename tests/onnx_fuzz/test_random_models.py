"""A sample of random ONNX graphs against ONNX Runtime. campaign.py runs more."""

import pytest
from onnx_fuzz.campaign import faults
from onnx_fuzz.steps import random_graph

from axfuse.onnx.ops import arithmetic


def test_a_quick_sample():
    assert faults([random_graph(seed) for seed in range(5)]) == []


@pytest.mark.slow
@pytest.mark.parametrize("first", range(5, 85, 10))
def test_a_larger_sample(first):
    assert faults([random_graph(seed) for seed in range(first, first + 10)]) == []


def test_a_wrong_converter_is_found(monkeypatch):
    monkeypatch.setitem(arithmetic._ELEMENTWISE, "Sub", lambda a, b: b - a)
    graphs = (random_graph(seed) for seed in range(1000))
    subtracting = (graph for graph in graphs if graph.nodes and graph.nodes[-1].op_type == "Sub")
    assert any(faults([graph]) for graph in subtracting)
