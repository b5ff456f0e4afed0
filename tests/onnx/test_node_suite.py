"""ONNX's own node tests. All pass but those in not_passing.txt, which says what happens to each.

Building kernels takes most of the time, so many cases run side by side in one model. A sample of each op's
cases runs by default, and the others with --all.
"""

import itertools
import warnings
from collections import defaultdict
from pathlib import Path

import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import axfuse as af
from axfuse.onnx import backend

PINNED_VERSION, TOTAL = "1.24", 2228
IS_PINNED = onnx.__version__.startswith(PINNED_VERSION + ".")
LINES = (Path(__file__).parent / "not_passing.txt").read_text().splitlines()
NOT_PASSING = dict(line.split()[::-1] for line in LINES if line and not line.startswith("#"))
# In onnx 1.19, for one, these expect other values than in the pinned version.
EXPECTED_OTHERWISE = {
    "test_l2normalization_axis_0",
    "test_maxunpool_export_with_output_shape",
    *(f"test_qlinearmatmul_{rank}D_int8_float{bits}" for rank in (2, 3) for bits in (16, 32)),
    *(f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")),
}
BATCH, PARTS, SAMPLE_STEP = 48, 8, 8


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def arrays(values):
    return [onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in values]


def add_prefix(graph, prefix):
    """To every name of a value. `onnx.compose` misses some of those in subgraphs."""
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = prefix + value.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                add_prefix(attribute.g, prefix)


def side_by_side(batch):
    """One model with the inputs and outputs of all the cases, in order."""
    merged = onnx.ModelProto(ir_version=max(case.model.ir_version for case in batch))
    merged.opset_import.extend(batch[0].model.opset_import)
    for case in batch:
        graph = onnx.GraphProto()
        graph.CopyFrom(case.model.graph)
        add_prefix(graph, f"{case.name}_")
        merged.graph.MergeFrom(graph)
    return merged


def outcomes(batch):
    """For each case, "passes", "refused" or "differs", and the details. One refusal is that of the whole batch."""
    try:
        prepared = backend.prepare(side_by_side(batch) if len(batch) > 1 else batch[0].model)
        calls = zip(*(case.data_sets for case in batch), strict=True)
        results = [iter(prepared.run(arrays(x for inputs, _ in call for x in inputs))) for call in calls]
    except af.Error as error:
        return [("refused", error)] * len(batch)
    return [
        compare(case, [list(itertools.islice(each, len(case.model.graph.output))) for each in results])
        for case in batch
    ]


def compare(case, results):
    try:
        for found, (_, wanted) in zip(results, case.data_sets, strict=True):
            Runner.assert_similar_outputs(arrays(wanted), found, case.rtol, case.atol)
    except (AssertionError, TypeError) as error:
        return "differs", error
    return "passes", None


def allowed(case):
    """Another version of onnx has other cases. Those may be refused beforehand, but may not give a wrong answer."""
    listed = NOT_PASSING.get(case.name, "passes")
    if listed == "differs":
        return {"differs", "passes"}  # rounding depends on the device
    if not IS_PINNED and case.name in EXPECTED_OTHERWISE:
        return {"differs", "passes"}
    if not IS_PINNED and (listed == "refused" or not backend.is_compatible(case.model)):
        return {"refused", "passes"}
    return {listed}


def sample(cases):
    """It leaves out the cases that spell an op out as the function that defines it."""
    by_op = defaultdict(list)
    for case in cases:
        if "_expanded" not in case.name:
            by_op[case.model.graph.node[-1].op_type].append(case)
    return [case for of_one_op in by_op.values() for case in of_one_op[::SAMPLE_STEP]]


def batches(cases):
    """Cases share a model if they have the same opsets, and none is expected to be refused."""
    alike = defaultdict(list)
    for case in cases:
        opsets = tuple((opset.domain, opset.version) for opset in case.model.opset_import)
        alone = "refused" in allowed(case) or case.model.functions
        alike[case.name if alone else (opsets, len(case.data_sets))].append(case)
    return [group[start : start + BATCH] for group in alike.values() for start in range(0, len(group), BATCH)]


def surprises(batch):
    """A line for each case that does what it should not. It is one that does so alone, if there is any."""
    found = {
        f"{case.name} {outcome}, but should be {sorted(allowed(case))}: {str(details)[:400]}": case
        for case, (outcome, details) in zip(batch, outcomes(batch))
        if outcome not in allowed(case)
    }
    if len(batch) == 1:
        return list(found)
    alone = [line for case in found.values() for line in surprises([case])]
    return alone or [f"only beside other cases, {line}" for line in found]


def test_the_count_in_the_manual_is_the_pinned_one(cases):
    passing = TOTAL - len(NOT_PASSING)
    assert passing >= 1650
    assert f"{passing:,} of the {TOTAL:,}" in (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    if IS_PINNED:
        assert len(cases) == TOTAL
        assert set(NOT_PASSING) <= {case.name for case in cases}
    else:
        assert sum(backend.is_compatible(case.model) for case in cases) >= 0.7 * len(cases)


def test_a_sample_of_each_op(cases):
    found = [line for batch in batches(sample(cases)) for line in surprises(batch)]
    assert not found, "\n".join(found)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_the_other_cases(cases, part):
    sampled = {case.name for case in sample(cases)}
    others = [case for case in cases if case.name not in sampled]
    found = [line for batch in batches(others)[part::PARTS] for line in surprises(batch)]
    assert not found, "\n".join(found)
