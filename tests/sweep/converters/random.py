"""Rows for random ops, which are judged by their mean and mean square."""

import math

from sweep.onnx_rows import row
from sweep.operands import Given
from sweep.public_ops import (
    SAMPLING_ERROR,
)

DRAWS = 2**14
MOMENTS = "f = Cast <to = 1> (t) y0 = ReduceMean <keepdims = 0> (f) s = Mul (f, f) y1 = ReduceMean <keepdims = 0> (s)"
for text, moments in {
    f"RandomUniform <shape = [{DRAWS}], low = -1.0> ()": (0.0, 1 / 3),
    f"RandomNormal <shape = [{DRAWS}], mean = 1.0, scale = 0.5> ()": (1.0, 1.25),
    "RandomUniformLike (many)": (0.5, 1 / 3),
    "RandomNormalLike (many)": (0.0, 1.0),
    "Bernoulli (many)": (0.25, 0.25),
    f"Multinomial <sample_size = {DRAWS}> (logits)": (0.75, 0.75),
    "Dropout (many, rate, yes)": (0.25, 0.125),
}.items():
    constants = {"many": [0.25] * DRAWS, "logits": [[0, math.log(3)]], "rate": 0.5, "yes": True}
    row(
        f"t = {text} {MOMENTS}",
        lambda x, moments=moments: moments,
        Given(0),
        orders=0,
        floor=SAMPLING_ERROR,
        **constants,
    )
