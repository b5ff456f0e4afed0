import numpy as np
import pytest
from compiling import CPU, Leaves, nodes_of, planned

import axfuse as af
from axfuse.graph.ops.quantized import rounded_within
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.leaves import Fill
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import count
from axfuse.graph.walk import in_order
from axfuse.passes.context import Context
from axfuse.passes.rewrites.simplify import simplify

make = Leaves()
x, y = make.data(A=4, B=6), make.data(A=4, B=6)


def simplified(*outputs):
    planned(list(outputs))
    roots, _ = simplify(list(outputs), Context(CPU))
    assert simplify(roots, Context(CPU))[1] == 0, "a second run found more"
    return roots


NOTHING = {
    "reorders": x.order("B", "A").order("A", "B"),
    "renames": x.rename(A="C").rename(C="A"),
    "flips": af.flip(af.flip(x, "B"), "B"),
    "merge and split": af.split(af.merge(x, ("A", "B"), "M"), "M", {"A": 4, "B": 6}),
    "split and merge": af.merge(af.split(x, "B", {"P": 2, "Q": 3}), ("P", "Q"), "B"),
    "pad and slice": af.pad(x, {"B": 2}, 7)[{"B": slice(2, -2)}],
    "times one": 1 * x * 1 / 1,
    "stop_gradient": af.stop_gradient(x),
    "a sum of one term": af.sum(af.broadcast(x, {"C": 1}), "C"),
    "joined to nothing": af.concat([x[{"A": slice(0, 0)}], x], "A"),
}


@pytest.mark.parametrize("case", NOTHING)
def test_what_changes_nothing_goes(case):
    assert simplified(NOTHING[case])[0] is x


def test_views_compose():
    chain = af.flip(af.pad(af.merge(x.order("B", "A"), ("B", "A"), "M"), {"M": 3}), "M")[{"M": slice(1, None, 2)}]
    assert len(nodes_of(simplified(chain), View)) == 1


def test_pads_with_different_values_stay_apart():
    assert len(nodes_of(simplified(af.pad(af.pad(x, {"A": 1}, 5), {"A": 1}, 7)), View)) == 2


def test_a_slice_hides_what_a_later_pad_would_show():
    assert simplified(af.pad(x[{"B": slice(1, -1)}], {"B": 1}))[0] is not x


def test_constants_fold():
    (root,) = simplified(af.sqrt(af.full({"A": 3}, 7.0) + 2) / 4)
    assert root.op == Fill(0.75)


def test_equal_nodes_merge_under_any_names():
    first, second = simplified(af.exp(x + y), af.exp(y.rename(A="C") + x.rename(A="C")))
    assert first is second


def test_unequal_nodes_do_not_merge():
    same = np.ones(3, "float32")
    pairs = [(x - y, y - x), (x + x, x + y), (x * 0.0, x * -0.0), (af.variable(same, "A"), af.variable(same, "A"))]
    pairs += [(x.astype("float16"), x.astype("bfloat16")), (af.pad(x, {"A": 1}, 0.0), af.pad(x, {"A": 1}, -0.0))]
    for pair in pairs:
        assert len(set(simplified(*pair))) == 2, pair


@pytest.mark.parametrize(
    "output", [x * 0, x + 0, x - x, x / 3, x.astype("float16").astype("float32"), af.log(af.exp(x))]
)
def test_algebra_that_is_false_in_floating_point_is_not_used(output):
    labels = [[node.op.label for node in nodes_of([root], Map)] for root in (output, *simplified(output))]
    assert labels[0] == labels[1]


def test_a_map_of_broadcasts_is_done_before_the_broadcast():
    (root,) = simplified(af.exp(af.broadcast(make.data(B=6), x.axes) * 2))
    assert [count(node) for node in nodes_of([root], Map)] == [6, 6]


def test_such_a_map_of_weights_stays_fixed_beside_an_open_length():
    data = af.placeholder({"N": None, "C": 6})
    scale = af.exp(af.broadcast(make.weight(C=6), data.axes)) * 2
    assert len(af.executor(data * scale, data).plan_for((5, 6)).kernels) == 1


def test_a_map_of_repeated_heads_is_done_before_they_repeat():
    repeated = af.merge(af.broadcast(make.data(G=2, D=5), {"G": 2, "R": 3, "D": 5}), ("G", "R"), "H")
    (root,) = simplified(af.exp(repeated * 2))
    assert [count(node) for node in nodes_of([root], Map)] == [10, 10]


def test_empty_work_goes():
    (root,) = simplified(af.dot(make.data(M=4, K=0), make.data(K=0, N=4), "K"))
    assert root.op == Fill(0.0) and not nodes_of([root], Contract)


def test_what_only_a_gradient_needs_goes():
    assert not any(node.op.transparent for node in in_order(simplified(af.normalize(af.softmax(x, "A"), "B"))))


def test_a_quantiser_rounds_as_if_it_divided(device):
    if device.target.emulated_fma:
        pytest.skip("the last digit may differ there")
    steps = np.float32([0.1, 0.028928341, 3, 1.9999999, 7e-9])
    halves = ((np.arange(-130, 130) + 0.5) * steps[:, None]).astype(np.float32)
    extremes = np.tile(np.float32([np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-40, 0]), (len(steps), 1))
    data = np.concatenate([halves, np.nextafter(halves, 9e9), np.nextafter(halves, -9e9), extremes], 1)
    given = af.placeholder({"S": len(steps), "T": data.shape[1]})
    codes = [rounded_within(given[{"S": row}] / float(step), -128.0, 127.0) for row, step in enumerate(steps)]
    assert af.dump(simplify(codes, Context(CPU))[0]).count("divide_by_inverse") == len(steps)
    with np.errstate(over="ignore"):
        wanted = np.rint(np.fmin(np.fmax(data / steps[:, None], -128), 127))
    np.testing.assert_array_equal(af.executor(codes, given, device=device)(data), wanted)
