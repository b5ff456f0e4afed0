"""What a NumPy or PyTorch user tries first, and the ways to look at a graph."""

import networkx
import numpy as np
import pytest

import axfuse as af
from axfuse import optim


@pytest.fixture
def x():
    return af.placeholder({"N": None, "C": 3}, name="x")


@pytest.mark.parametrize(
    ("habit", "kind", "advice"),
    [
        (lambda x: x.sum(), AttributeError, r"af.sum\(x, over=...\).*'N', 'C'"),
        (lambda x: x.reshape(-1), AttributeError, "af.merge"),
        (lambda x: x.numpy(), AttributeError, r"x.eval\(\)"),
        (lambda x: x.backward(), AttributeError, "af.grad"),
        (lambda x: x @ x, TypeError, "af.dot"),
        (lambda x: np.ones(3) @ x, TypeError, "af.dot"),
        (float, TypeError, "af.executor"),
        (np.asarray, TypeError, "af.executor"),
        (lambda x: np.array([x, x]), TypeError, "af.executor"),
        (af.mean, TypeError, 'af.mean .* over="C"'),
        (lambda x: af.softmax(x, dim=-1), TypeError, 'over="C"'),
        (lambda x: af.dot(x, x), TypeError, 'over="C"'),
        (lambda x: af.executor(x, x, updates=optim.SGD([af.variable(1.0)], 1)), TypeError, r"minimize\(loss\)"),
        (lambda x: optim.SGD([af.variable(1.0)], 1).step(), AttributeError, r"minimize\(loss\)"),
    ],
)
def test_a_habit_gets_our_spelling_and_pythons_kind_of_error(x, habit, kind, advice):
    with pytest.raises(af.Error, match=advice) as caught:
        habit(x)
    assert isinstance(caught.value, kind)


def test_eval(x):
    w = af.variable([1.0, 2.0], "C")
    assert w.eval().tolist() == [1, 2] and af.sum(w * w, "C").eval() == 5
    with pytest.raises(af.Error, match=r'placeholder "x".*af.executor'):
        (x + 1).eval()


def test_to_networkx(x):
    graph = af.to_networkx([af.sum(x * x, "C"), x])
    total, source = graph.graph["roots"]
    assert [graph.nodes[n]["op"] for n in networkx.shortest_path(graph, source, total)][1:] == ["multiply", "sum"]
    assert (graph.nodes[total]["axes"], graph.nodes[total]["dtype"]) == ({"N": None}, "float32")
    assert [operands for *_, operands in graph.out_edges(source, "operands")] == [(0, 1)]


def test_to_networkx_of_an_executor_at_any_stage():
    x = af.placeholder({"N": 3})
    f = af.executor(af.stop_gradient(af.exp(x)), x)
    built, compiled = af.to_networkx(f), af.to_networkx(f.plan, stage="kernels")
    assert (len(built), len(compiled)) == (3, 2) and networkx.is_directed_acyclic_graph(compiled)
