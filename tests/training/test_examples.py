"""Short runs of the training examples, and the code in docs/training.md."""

import re
from pathlib import Path

import pytest

from axfuse import checkpoint


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_mnist_learns(example, dtype):
    assert example("mnist").main(["--dtype", dtype, "--epochs", "1"]) >= 0.9


@pytest.mark.slow
def test_unet_learns(example):
    assert example("unet").main(["--steps", "120"]) >= 0.6


@pytest.mark.slow
def test_transformer_learns_and_resumes_exactly(example, tmp_path, monkeypatch, capsys):
    transformer, save = example("transformer"), checkpoint.save
    monkeypatch.setattr(transformer, "SAVE_EVERY", 50)
    arguments = ["--steps", "100", "--checkpoint", str(tmp_path / "run")]

    def keep_only_the_first(path, state, extra):
        if not path.exists():
            save(path, state, extra)

    monkeypatch.setattr(checkpoint, "save", keep_only_the_first)
    assert transformer.main(arguments) >= 0.22  # always guessing a space gets about 0.15
    whole = capsys.readouterr().out.splitlines()
    transformer.main(arguments)
    assert capsys.readouterr().out.splitlines() == ["resuming after step 50", *whole[1:]]


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert names["extra"]["epoch"] == 9
