import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pytest

import axfuse as af


def test_every_kernel_is_timed_and_no_variable_changes(make_step, each_skeleton):
    step, images, w = make_step(device=each_skeleton)
    before = w.numpy()
    profile = step.profile(x=images, repeats=3)
    assert [kernel.name for kernel in profile.kernels] == [kernel.name for kernel in step.plan.kernels]
    assert all(kernel.seconds > 0 and kernel.share_of_limit > 0 for kernel in profile.kernels)
    assert "contract+bias" in str(profile) and "conftest.py:" in str(profile)
    assert f"and {len(profile.kernels) - 1} more" in profile.table(1)
    assert np.array_equal(w.numpy(), before)
    assert step(images) == make_step(device=each_skeleton)[0](images)


def test_work_is_counted():
    a, b = af.placeholder({"M": None, "K": 32}), af.placeholder({"K": 32, "N": 48})
    y = af.relu(af.dot(a, b, "K"))
    kernels = af.executor(y, a, b).profile(np.ones((64, 32)), np.ones((32, 48)), repeats=1).kernels
    (product,) = (kernel for kernel in kernels if "contract" in kernel.ops)
    assert product.flops == 2 * 64 * 32 * 48 + 64 * 48
    assert product.bytes_moved == 4 * (64 * 32 + 32 * 48 + 64 * 48)
    assert product.lines == [f"test_profile.py:{y.origin.line}"]


def test_a_lookup_counts_only_the_rows_that_it_reads():
    table, rows = af.placeholder({"V": 1000, "C": 8}), af.placeholder({"N": 2}, "int32")
    f = af.executor(af.take(table, rows, "V"), table, rows)
    assert f.profile(np.ones((1000, 8)), [1, 2], repeats=1).kernels[0].bytes_moved == 4 * (2 + 16 + 16)
    with pytest.raises(af.Error, match="out of range"):
        f.profile(np.ones((1000, 8)), [1, 1000])
    with pytest.raises(af.Error, match="repeats"):
        f.profile(np.ones((1000, 8)), [1, 2], repeats=0)


def test_the_trace_and_the_roofline(make_step, tmp_path):
    step, images, _ = make_step()
    profile = step.profile(images, repeats=2)
    profile.save_trace(tmp_path / "trace.json")
    profile.save_roofline(tmp_path / "roofline.svg")
    slices = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert len(slices) == len(step.plan.kernels)
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(slices))
    dots = ElementTree.parse(tmp_path / "roofline.svg").findall("{*}circle")
    assert len(dots) == sum(kernel.flops > 0 for kernel in profile.kernels)
    assert all(0 < float(dot.get("cx")) < 760 and 0 < float(dot.get("cy")) < 480 for dot in dots)


def test_a_plan_without_kernels(tmp_path):
    empty = af.placeholder({"N": 0})
    profile = af.executor(empty + 1, empty).profile([])
    profile.save_roofline(tmp_path / "roofline.svg")
    assert "0 kernels" in str(profile)


def test_a_loop_of_no_trips_is_left_out():
    x = af.placeholder({"T": None})
    f = af.executor(af.sort(x, "T"), x)
    short, long = (len(f.profile(np.zeros(length), repeats=1).kernels) for length in (1000, 5000))
    assert 0 < short < long
