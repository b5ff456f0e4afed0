import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from compiling import CPU, GPU

import axfuse as af
from axfuse.codegen.compilation import Compilation
from axfuse.codegen.emit import kernel
from axfuse.graph.binding import bind_graph
from axfuse.graph.computation import Computation
from axfuse.passes.context import Context
from axfuse.runtime.proofs import tensor_cores
from axfuse.tools import selftest
from axfuse.tools.cli import main
from axfuse.tools.selftest_cases import CASES, Case, Inputs


@pytest.mark.slow
def test_the_cases_reach_every_template_and_every_pass(monkeypatch):
    # A GPU fuses attention's gradient only for more scores than a selftest's reference can work out.
    monkeypatch.setattr("axfuse.passes.rewrites.fuse_attention_gradients.HUGE_SCORES", 0)
    nvidia = replace(GPU, units=132, max_group=1024, local_bytes=49152, cuda_capability=90, byte_dots="mma")
    templates, rewrites = kernel._environment(), Counter()
    templates.cache.clear()
    for target in (
        CPU,
        replace(CPU, vector_width=16, bfloat16_dots="pairs"),
        GPU,
        replace(GPU, family="mali"),
        replace(GPU, matrix_instruction="wmma"),
        *(replace(nvidia, tensor_cores=name) for name in tensor_cores._FALLBACK),
    ):
        for case in CASES:
            computation = Computation(case.build(new := Inputs()), list(new.feeds), new.updates)
            lengths = computation.lengths([array.shape for array in new.feeds.values()])
            graph = bind_graph(computation.roots, computation.inputs, lengths)
            context = Context(target, case.precision, computation.updates.keys(), case.convolution)
            rewrites.update(Compilation(graph, context).rewrites)
    reached = {name for _, name in templates.cache}
    of_graphs = {name for name in templates.list_templates() if name.endswith(".j2") and "peak" not in name}
    assert of_graphs - reached == set()
    assert [name for name, count in rewrites.items() if not count] == []


def test_the_report_has_timings_and_no_folders_and_outlives_a_crash(tmp_path, monkeypatch):
    def crash(new):
        raise SystemExit(139)

    broken = af.ScalarOp("broken", "{0} +", lambda x: x)
    cases = [
        Case("right", lambda new: [new.floats(N=5) + 1]),
        Case("broken", lambda new: [af.apply(broken, new.floats(N=5))]),
        Case("fatal", crash),
    ]
    monkeypatch.setattr(selftest, "CASES", cases)
    (tmp_path / "Ada Lovelace").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "Ada Lovelace"))
    with pytest.raises(SystemExit):
        main(["selftest", "--report", str(tmp_path / "report.json")])
    text = (tmp_path / "report.json").read_text()
    right, wrong, fatal = json.loads(text)["cases"]
    assert right["call_seconds"] > 0 and "could not build" in wrong["reason"] and fatal["status"] == "did not end"
    assert "Lovelace" not in text and str(Path.home()) not in text


def test_folders_on_windows_are_left_out_too():
    assert selftest._FOLDERS.sub("", r"It is in C:\Users\Q. O'Hara\Temp\a.cl.") == "It is in a.cl."


def test_only_some_cases_are_run(capsys):
    assert main(["selftest", "--json", "--only", "products of bytes", "--only", "one row"]) == 0
    names = [case["name"] for case in json.loads(capsys.readouterr().out)["cases"]]
    assert names == ["quantised, one row", "products of bytes"]
    assert main(["selftest", "--only", "nothing"]) == 1 and 'no case has "nothing"' in capsys.readouterr().err
