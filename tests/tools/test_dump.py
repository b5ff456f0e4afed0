import json
from xml.etree import ElementTree

import pygraphviz
import pytest

import axfuse as af
from axfuse._dump.naming import with_names
from axfuse._dump.records import record_plan
from axfuse.graph.origin import Origin, inheriting


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_tensors_are_listed_as_built():
    x = af.placeholder({"N": None, "C": 3}, name="x")
    y = af.sum(x * 2, "C")
    lines = [" ".join(line.split()) for line in af.dump(y).splitlines()]
    assert lines[1] == f'%0 = placeholder "x" float32 (N=None, C=3) # test_dump.py:{x.origin.line}'
    assert "= multiply %0, 2.0 " in lines[2]
    assert " over C float32 (N=None) " in lines[3]


def test_an_executor_shows_every_pass_and_kernel(make_step):
    step, _, _ = make_step()
    text = af.dump(step)
    assert all(f"== after {name}:" in text for name in step.plan.rewrites if name not in ("fuse_kernels", "winograd"))
    assert all(kernel.name in text for kernel in step.plan.kernels)
    assert all(kernel.source in af.dump(step, format="source") for kernel in step.plan.kernels)
    assert "not fused with" in af.dump(step, stage="kernels")


def test_a_diff_holds_only_what_the_pass_changed(make_step):
    step, _, _ = make_step()
    changed = [line for line in af.dump(step, diff="fuse_conv_bias").splitlines()[2:] if line[0] in "+-"]
    assert sorted(line[0] + line.split()[2] for line in changed) == [
        "+contract+bias",
        "+relu",
        "-add",
        "-contract",
        "-relu",
    ]
    assert af.dump(step, diff="fold_batch_norm") == "fold_batch_norm changed nothing.\n"


def test_json_agrees_with_the_plan(make_step, each_skeleton):
    plan = make_step(device=each_skeleton)[0].plan
    data = json.loads(af.dump(plan, format="json"))
    for stage in data["stages"]:
        seen = set()
        for node in stage["nodes"]:
            assert node["id"] not in seen and seen.issuperset(node["inputs"])
            seen.add(node["id"])
    assert [kernel["source"] for kernel in data["kernels"] if not kernel["setup"]] == [k.source for k in plan.kernels]
    computed = {number for kernel in data["kernels"] for number in kernel["nodes"]}
    assert computed >= {node["id"] for node in data["stages"][-1]["nodes"] if node["inputs"]}
    assert data["memory"]["held_bytes"] + sum(data["memory"]["slots"]) == plan.peak_bytes


def test_names_stay_text(make_step):
    name = '<b>&lt;"\\N\n\0|名'
    step, _, _ = make_step(name)
    shown = 'placeholder "<b>&lt;"\\N\\n\\x00|名"'
    assert shown in af.dump(step)
    assert shown in texts(af.dump(step, format="svg"))
    assert shown in texts(pygraphviz.AGraph(string=af.dump(step, format="dot")).draw(format="svg", prog="dot"))


def test_a_large_graph_is_drawn_without_overlaps():
    y = x = af.placeholder({"N": 3})
    for _ in range(1200):
        y = af.tanh(y) + x
    groups = ElementTree.fromstring(af.dump(y, format="svg")).findall("{*}g/{*}rect")
    boxes = sorted(tuple(int(rect.get(key)) for key in ("y", "x", "width", "height")) for rect in groups)
    assert len(boxes) == 2401
    for number, (top, left, width, height) in enumerate(boxes):
        assert not any(t < top + height and x < left + width and left < x + w for t, x, w, _ in boxes[number + 1 :])
    assert y._repr_svg_() is None


def test_notebooks_draw_tensors_and_plans():
    x = af.placeholder({"N": 3})
    assert "exp" in texts(af.exp(x)._repr_svg_())
    assert "kernel 0" in texts(af.executor(af.exp(x), x).plan._repr_svg_())


@pytest.mark.parametrize("suffix", ["txt", "json", "dot", "svg", "html", "cl"])
def test_graphs_with_nothing_to_compute(suffix, tmp_path):
    x, empty = af.placeholder({"N": 3}), af.placeholder({"N": 0})
    for f in (
        af.executor([x, x, af.full({}, 1)], x),
        af.executor(empty + 1, empty),
        af.executor(af.sum(empty, "N"), empty),
    ):
        path = tmp_path / f"graph.{suffix}"
        assert af.dump(f, path) == path.read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": "simplfy"}, 'Did you mean "simplify"'),
        ({"diff": "input"}, "needs a pass"),
        ({"diff": "simplify", "format": "svg"}, "a diff is text"),
        ({"format": "png"}, "one of text"),
        ({"path": "graph.png"}, "cannot tell the format"),
        ({"path": "no/such/folder/graph.txt"}, "cannot write"),
        ({"subject": 3}, "dump takes a tensor"),
        ({"subject": af.placeholder({"N": None}), "stage": "kernels"}, "plan_for"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(af.Error, match=message):
        af.dump(**{"subject": af.placeholder({"N": 3}) + 1, **options})


def test_a_models_names_follow_their_tensors_through_the_passes():
    x = af.placeholder({"N": 4, "C": 3})
    with inheriting(Origin("a node of several ops")):
        inner = af.exp(x - af.max(x, "C"))
    output = af.tanh(inner)
    records = record_plan(af.executor(output, x).plan)
    for stage in with_names(records, {"inner": inner, "y": output, "alias": output}, [output]).stages:
        assert {node.op: node.names for node in stage.nodes if node.names} == {
            "exp": ("inner",),
            "tanh": ("y", "alias"),
        }


def test_a_kernel_may_read_the_result_of_a_loop():
    x = af.placeholder({"T": 5, "C": 3})
    last, _ = af.scan(lambda h, row: (af.sin(h) + row, None), af.sum(x, "T"), x, "T")
    assert "tanh" in af.dump(af.executor(af.tanh(last), x), stage="kernels")
