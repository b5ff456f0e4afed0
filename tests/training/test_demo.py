import argparse
import re
import subprocess
import sys

import numpy as np
import pytest

import axfuse as af
from axfuse.tools import demo


def run(*arguments):
    parser = argparse.ArgumentParser()
    demo.add_arguments(parser)
    return demo.run(parser.parse_args(arguments))


@pytest.mark.slow
def test_the_demo_learns_the_digits_and_reports_the_passes(capsys):
    assert run() == 0
    out, err = capsys.readouterr()
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", out)[1]) >= 97
    ops, kernels = map(int, re.search(r"(\d+) ops became (\d+) kernels", out).groups())
    assert 0 < kernels < ops / 2
    assert re.search(r"fuse_conv_bias +[1-9]", out) and re.search(r"detect_dbias +[1-9]", out)
    assert " 0 rewrites" not in out and "fuse_attention" not in out
    assert "Training" not in err  # the bar is only for terminals


def test_the_digits_are_all_there():
    images, digits = demo.load_digits()
    assert images.shape == (1797, 1, 8, 8) and (images.min(), images.max()) == (0, 1)
    assert np.bincount(digits)[:5].tolist() == [178, 182, 177, 183, 181]  # as UCI lists them


def test_it_needs_no_optional_package():
    absent = "import sys; sys.modules.update(dict.fromkeys(['sklearn', 'scipy', 'torch', 'onnx', 'PIL']))"
    code = f"{absent}; from axfuse.tools import demo; print(len(demo.load_digits()[1]))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "1797\n"


def test_a_bad_count_is_named():
    with pytest.raises(af.Error, match="--epochs"):
        run("--epochs", "0")
