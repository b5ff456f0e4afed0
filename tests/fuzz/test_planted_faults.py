"""The random graphs can fail: they find a fault planted in each pass, in index arithmetic and in the memory plan."""

import functools
import random
from dataclasses import replace

import pytest
from compiling import CPU, GPU
from fuzz.checks import Setting, check_on_device, check_stages, context_for
from fuzz.graphs import random_graph
from fuzz.oracle import WrongAnswer
from marks import slow

from axfuse.codegen import memory_plan
from axfuse.graph import index
from axfuse.graph.index import Guard
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.views import view
from axfuse.graph.tensor import count, sizes
from axfuse.graph.walk import in_order, rewrite
from axfuse.passes import pipeline
from axfuse.passes.analysis import inverse
from axfuse.passes.analysis.access import own_loops
from axfuse.passes.fusion import merging
from axfuse.passes.pipeline import optimise

TENSOR_CORES = replace(GPU, cuda_capability=80, tensor_cores="mma", local_bytes=49152)
NEEDS = {
    "fuse_attention": (GPU, Setting(copies=True)),
    "fuse_decoding": (GPU, Setting(copies=True)),
    "round_operands": (TENSOR_CORES, Setting(precision="bf16")),
    "pack_pairs": (replace(CPU, vector_width=16, bfloat16_dots="pairs"), Setting(precision="bf16")),
    "winograd": (CPU, Setting(convolution="winograd")),
    "unfold_channels": (GPU, Setting(copies=True)),
}
# Random graphs lack the patterns of these. Their own tests check them.
UNREACHED = (
    "survey_masks",
    "join_products",
    "join_groups",
    "align_operands",
    "store_live_parts",
    "fold_gates",
    "recompute_activations",
    "bytes_in_floats",
    "tabulate",
    "lengthen_runs",
    "sort_picks",
    "sort_ranks",
    "split_running_totals",
    "split_windows",
    "pad_windows",
    "settle_carries",
    "batch_trips",
    "join_loops",
    "sparse_carries",
)
# Only to save time: seeds at which the rarer passes fired when these were noted.
FIRST_SEED = {
    "join_gradients": 30,
    "widen_filters": 132,
    "fuse_attention": 166,
    "fuse_decoding": 201,
    "fold_batch_norm": 166,
    "detect_dbias": 138,
    "winograd": 206,
    "sparse_updates": 691,
    "unfold_channels": 78,
    "split_sums": 3,
    "pack_floats": 18,
    "pack_weights": 4,
}


def graphs(number, large=False, first=0, closing=0.0, packs=False):
    return (
        random_graph(random.Random(seed), large, fp64=False, closing=closing, packs=packs)
        for seed in range(first, first + number)
    )


def off_by_one(step):
    """`step`, except that where it fires, the last node of its own making loses its last row."""

    @functools.wraps(step)
    def faulty(roots, context):
        known = {(node.op, sizes(node)) for node in in_order(roots)}
        roots, rewrites = step(roots, context)
        made = [node for node in in_order(roots) if (node.op, sizes(node)) not in known and count(node) > 1]
        made = [node for node in made if not (isinstance(node.op, Contract) and node.op.sums_right)]

        def rule(node, original):
            if rewrites and made and original is made[-1]:
                loops, axis = own_loops(node), sizes(node).index(max(sizes(node)))
                return view(node, node.axes, loops, guards=[Guard(loops[axis], sizes(node)[axis] - 1)])
            return None

        return rewrite(roots, rule)[0], rewrites

    return faulty


def fires(name, graph, target, setting):
    with setting.applied():
        return optimise(graph.bound()[0], context_for(graph, target, setting)).rewrites[name]


REACHED = [step for step in dict.fromkeys(pipeline.PIPELINE) if step.__name__ not in UNREACHED]
STEPS = [slow(step) if step.__name__ == "split_sums" else step for step in REACHED]


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.__name__)
def test_in_a_pass(step, monkeypatch):
    name, faulty = step.__name__, [off_by_one(step) if each is step else each for each in pipeline.PIPELINE]
    target, setting = NEEDS.get(name, (CPU, Setting(copies=True)))
    large, closing, packs = name == "split_sums", float(name == "trim_loops"), name.startswith("pack_")
    with pytest.raises(WrongAnswer, match=f"after {name}"):
        for graph in graphs(1000, large, FIRST_SEED.get(name, 0), closing, packs):
            if fires(name, graph, target, setting):
                with monkeypatch.context() as patch:
                    patch.setattr(pipeline, "PIPELINE", faulty)
                    check_stages(graph, target, setting)


def forget_index_arithmetic():
    for function in (index._divide, index._modulo, index._sum_of, inverse.invert):
        function.cache_clear()


INDEX_FAULTS = {
    "a bound one too tight": (
        "_floor",
        lambda bound, divisor: bound if isinstance(bound, float) else max(bound - 1, 0) // divisor,
    ),
    "halves of a division joined at any weight": (
        "_rejoin",
        lambda low, weight, terms: [(low, -weight), (low.operand, weight)],
    ),
}


@pytest.mark.parametrize("fault", [slow("a bound one too tight"), "halves of a division joined at any weight"])
def test_in_index_simplification(fault):
    with pytest.raises(WrongAnswer):
        for graph in graphs(100):  # each is built before the fault is planted, so that the reference is right
            with pytest.MonkeyPatch.context() as patch:
                forget_index_arithmetic()
                patch.setattr(index, *INDEX_FAULTS[fault])
                try:
                    check_stages(graph, CPU, Setting())
                finally:
                    forget_index_arithmetic()


def test_in_fusion(device, monkeypatch):
    def careless(stores, store, connect=merging.connect):
        """Takes a fused operand from the neighbouring op, where that has the same type and loops."""
        values = [each.value.operands[0] if each.value.operands else each.value for each in stores]
        pairs = zip(stores, values)
        return connect(
            [replace(s, value=v) if type(v) is type(s.value) and v.dtype == s.value.dtype else s for s, v in pairs],
            store,
        )

    monkeypatch.setattr(merging, "connect", careless)
    with pytest.raises(WrongAnswer):
        for graph in graphs(40):
            check_on_device([graph], device, Setting())


def test_in_the_memory_plan(device, monkeypatch):
    def too_soon(first, last, bits=memory_plan._bits):
        """Hands memory on while its last reader is still running."""
        return bits(first, max(last - 1, first))

    monkeypatch.setattr(memory_plan, "_bits", too_soon)
    with pytest.raises(WrongAnswer):
        for graph in graphs(40):
            check_on_device([graph], device, Setting())
