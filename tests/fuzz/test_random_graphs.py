"""A quick, seeded sample of what campaign.py does at length."""

import random

import pytest
from compiling import CPU, GPU
from fuzz import campaign
from fuzz.checks import Setting, check_on_device, check_stages, random_setting
from fuzz.graphs import random_graph
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from marks import slow

from axfuse.passes.pipeline import OPTIONAL

repeatable = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


@settings(repeatable, max_examples=120)
@given(st.randoms(use_true_random=False), st.sampled_from([CPU, GPU]))
def test_every_pass_keeps_the_values(choices, target):
    graph, setting = random_graph(choices), random_setting(choices, target)
    note("\n".join([str(setting), *graph.recipe]))
    check_stages(graph, target, setting)


@pytest.mark.parametrize("seed", range(6))
def test_every_pass_keeps_the_values_of_large_graphs(seed):
    check_stages(random_graph(random.Random(seed), large=True), [CPU, GPU][seed % 2], Setting())


@pytest.mark.parametrize("disable", [(), slow(OPTIONAL)], ids=["fused", "unfused"])
def test_kernels_agree_with_the_reference(each_skeleton, disable):
    graphs = [random_graph(random.Random(seed), seed == 0, each_skeleton.target.fp64) for seed in range(6)]
    checked, excused = check_on_device(graphs, each_skeleton, Setting(disable=disable))
    assert excused <= checked / 10


@pytest.mark.parametrize("seed", range(8))
def test_every_pass_keeps_the_values_of_quantised_graphs(seed):
    check_stages(random_graph(random.Random(seed), packs=True), [CPU, GPU][seed % 2], Setting())


@pytest.mark.slow
def test_kernels_with_quantised_weights_agree_with_the_reference(each_skeleton):
    graphs = [random_graph(random.Random(seed), fp64=each_skeleton.target.fp64, packs=True) for seed in range(5)]
    checked, excused = check_on_device(graphs, each_skeleton, Setting())
    assert excused <= checked / 10


def test_a_campaign_reports_its_counts(capfd):
    assert campaign.main(["--graphs", "3", "--seed", "8", "--large", "0", "--no-device"]) == 0
    assert ": 3 graphs, " in capfd.readouterr().out


@pytest.mark.parametrize("typical", [8, slow(128)])
def test_one_program_agrees_with_the_reference_at_many_lengths(each_skeleton, typical):
    seeds = range(typical, typical + 4)
    graphs = [random_graph(random.Random(seed), False, each_skeleton.target.fp64, stretches=True) for seed in seeds]
    checked, excused = check_on_device(graphs, each_skeleton, Setting(typical=typical))
    assert excused <= checked / 10
