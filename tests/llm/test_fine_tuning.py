"""The example and the manual's code, on SmolLM2."""

import re
import runpy
from pathlib import Path

import pytest
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_loss_of_the_example_falls(tmp_path):
    main, path = runpy.run_path(str(ROOT / "examples" / "finetune_llm.py"))["main"], tmp_path / "adapters.safetensors"
    losses = main(["--steps", "12", "--length", "64", "--save", str(path)])
    assert sum(losses[-3:]) < 0.7 * sum(losses[:3])
    assert all(array.any() for array in load_file(path).values())


@pytest.mark.slow
def test_the_manuals_code_runs():
    manual, names = (ROOT / "docs" / "language-models.md").read_text("utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert "Paris" in names["answer"] and names["losses"][-1] < names["losses"][0]
