"""The manual's examples run, and its tables say what the code does."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

import axfuse as af
from axfuse.passes.pipeline import OPTIONAL, PIPELINE
from axfuse.testing import assert_close
from axfuse.tools.cli import main

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_page(page):
    Path("example.py").write_text("\n".join(blocks(page, "python")))
    return runpy.run_path("example.py")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        "tutorial.md",
        "recipes.md",
        "api.md",
        "lengths-and-loops.md",
        "architecture.md",
        "extending.md",
        "tools.md",
        "quantisation.md",
    ],
)
def test_python_examples(page):
    assert "af" in run_page(page)


def test_commands():
    Path("model.py").write_text(blocks("tools.md", "python")[0])
    commands = [shlex.split(line) for block in blocks("tools.md", "sh") for line in block.splitlines()]
    for _, *arguments in commands:
        if arguments[0] != "selftest":  # it has a test of its own
            assert main(arguments) == 0, arguments
    assert {"graph.html", "trace.json", "roofline.svg"} <= {path.name for path in Path().iterdir()}


def test_each_pytorch_row_gives_what_its_translation_does():
    torch = pytest.importorskip("torch")
    ours, random = run_page("from-pytorch.md"), np.random.default_rng(0)
    inputs = {name: x for name, x in ours.items() if isinstance(x, af.Tensor)}
    arrays = {
        name: random.integers(3, size=x.shape) if x.dtype == np.int32 else random.normal(size=x.shape)
        for name, x in inputs.items()
    }
    theirs = {"torch": torch, "F": torch.nn.functional} | {name: torch.tensor(x) for name, x in arrays.items()}
    tables = (DOCS / "from-pytorch.md").read_text("utf-8").partition("## Habits")[0]
    rows = re.findall(r"^\| `(.*?)` \| `(.*?)`", tables, re.MULTILINE)
    assert len(rows) > 25
    for left, right in rows:
        result = af.reference(eval(right, ours), *inputs.values())(*arrays.values())
        assert_close(result, eval(left, theirs).numpy(), what=right)


def test_the_reference_has_every_public_name_with_its_true_signature():
    text = (DOCS / "api.md").read_text("utf-8")
    assert [name for name in af.__all__ if not re.search(rf"`{name}[`(]", text)] == []
    for name, parameters in re.findall(r"`(\w+)\((.*?)\)`", text):
        if inspect.isfunction(function := getattr(af, name, None)):
            real = inspect.signature(function).parameters.values()
            written = inspect.signature(eval(f"lambda {parameters}: 0")).parameters.values()
            assert [(p.name, p.default) for p in written] == [(p.name, p.default) for p in real], name


def test_the_readme_lists_every_page():
    text = (DOCS.parent / "README.md").read_text("utf-8")
    assert [page.name for page in DOCS.glob("*.md") if f"](docs/{page.name}) |" not in text] == []


def test_links_lead_to_files_and_headings():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page


def test_the_table_of_passes_follows_the_pipeline():
    table = (DOCS / "architecture.md").read_text("utf-8").partition("## Passes")[2].partition("###")[0]
    names = dict.fromkeys([*(step.__name__ for step in PIPELINE), "fuse_kernels"])
    rows = re.findall(r"^\| `(\w+)` (\*?)", table, re.MULTILINE)
    assert rows == [(name, "" if name in OPTIONAL else "*") for name in names]
