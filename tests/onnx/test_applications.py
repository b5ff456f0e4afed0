"""Packages that were written for ONNX Runtime give the same answers with a Session in its place."""

import importlib
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from axfuse.onnx import Session

pytestmark = pytest.mark.slow


@pytest.fixture
def on_both(monkeypatch):
    """Imports a package afresh for each runtime, and gives what `use` makes of it."""

    def answers(package, use):
        pytest.importorskip(package)
        found, made = [], []

        class Counted(Session):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                made.append(self)

        for runtime in (onnxruntime.InferenceSession, Counted):
            monkeypatch.setattr(onnxruntime, "InferenceSession", runtime)
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                monkeypatch.delitem(sys.modules, name)
            found.append(use(importlib.import_module(package)))
        assert made and all(session.compilations for session in made)
        return found

    return answers


def test_rapidocr_reads_the_same_text(on_both):
    from PIL import Image, ImageDraw, ImageFont

    lines, image = ["Kernels are fused", "Invoice 40721"], Image.new("RGB", (480, 200), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(image).text((20, 30 + 80 * number), line, "black", ImageFont.load_default(40))
    wanted, found = on_both("rapidocr_onnxruntime", lambda package: package.RapidOCR()(np.asarray(image))[0])
    assert [row[:2] for row in found] == [row[:2] for row in wanted]
    assert "".join(row[1] for row in found).replace(" ", "") == "".join(lines).replace(" ", "")
    np.testing.assert_allclose([row[2] for row in found], [row[2] for row in wanted], atol=1e-3)


def test_magika_names_the_same_types(on_both):
    root = Path(__file__).parents[2]
    paths = [Path(__file__), root / "README.md", root / "pyproject.toml"]
    wanted, found = on_both("magika", lambda package: package.Magika().identify_paths(paths))
    assert [each.output.label for each in found] == [each.output.label for each in wanted]
    assert found[0].output.label == "python"
    np.testing.assert_allclose([each.score for each in found], [each.score for each in wanted], atol=1e-4)


@pytest.mark.parametrize(("opset", "rate"), [(16, 16000), (16, 8000), (15, 16000)])
def test_silero_vad_gives_the_same_probabilities(on_both, opset, rate):
    import torch

    time = np.arange(2 * rate) / rate
    phase = 2 * np.pi * np.cumsum(120 + 30 * np.sin(5 * time)) / rate
    formants = {k: sum(np.exp(-(((120 * k - peak) / 150) ** 2)) for peak in (700, 1200, 2500)) for k in range(1, 26)}
    voice = sum(level * np.sin(k * phase) for k, level in formants.items()) * np.maximum(np.sin(7 * time), 0) / 10
    threads = torch.get_num_threads()

    def listen(package):
        detector = package.load_silero_vad(onnx=True, opset_version=opset)
        return detector.audio_forward(torch.tensor(voice, dtype=torch.float32), rate).numpy()

    wanted, found = on_both("silero_vad", listen)
    torch.set_num_threads(threads)  # the package sets it to 1
    assert np.ptp(wanted) > 0.2
    np.testing.assert_allclose(found, wanted, atol=1e-4)
