"""Products that share an operand become one on a GPU, where no epilogue is lost."""

import pytest
from compiling import GPU, Leaves, check, planned

import axfuse as af


def projected(new, x, width, biased=True):
    y = af.dot(x, new.weight(K=width, C=16), "C")
    return y + new.weight(K=width) if biased else y


def mixed(new, biased=True, change=lambda x: x, width=24):
    """Keys and queries of one width, and values of another."""
    x = new.data(N=2, T=20, C=16)
    q, k, v = (change(projected(new, x, n, biased)) for n in (width, width, 8))
    return af.attention(q, k.rename(T="S"), v.rename(T="S", K="E"), "K", "S")


@pytest.mark.parametrize("biased", [False, True])
def test_queries_keys_and_values_come_from_one_product(gpu_skeleton, biased):
    y = mixed(Leaves(), biased)
    plan = planned(y, target=GPU)
    assert plan.rewrites["join_products"] == 3
    assert sum("contract" in kernel.name for kernel in plan.kernels) == 1
    check(y, gpu_skeleton)


def test_products_stay_apart_where_joining_would_cost():
    assert not planned(mixed(Leaves(), change=af.tanh), target=GPU).rewrites["join_products"]
    assert not planned(mixed(Leaves(), width=21), target=GPU).rewrites["join_products"]


def test_a_joined_weight_follows_its_variable(gpu_skeleton):
    new = Leaves()
    x, first, second = new.data(T=20, C=16), new.weight(K=8, C=16), new.weight(K=8, C=16)
    y = af.dot(af.dot(x, first, "C"), af.dot(x, second, "C").rename(T="S"), "K")
    f, data = af.executor(y, x, device=gpu_skeleton), new.weight(T=20, C=16).numpy()
    assert f.plan.rewrites["join_products"] == 2
    before = f(data)
    second.assign(2 * second.numpy())
    assert (f(data) == 2 * before).all()
