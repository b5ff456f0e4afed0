"""Rows for rearranging, sequences and control flow."""

import numpy as np
import torch
import torch.nn.functional as F
from sweep.onnx_rows import HALVES, evaluated, in_session, row
from sweep.operands import Integers, mask
from sweep.public_ops import (
    OF_THE_ROW,
)

# Rearranging

row("Reshape (a, shape)", lambda x: x.reshape(len(x), 3, 2), "N6", shape=[0, 3, 2])
row("Flatten <axis = 2> (a)", lambda x: x.flatten(0, 1), "NCH")
row("t = Unsqueeze (a, first) y = Squeeze (t, last)", lambda x: x[None, ..., 0], "N1", first=[0], last=[-1])
row("com.microsoft.ExpandDims (a, axis)", lambda x: x[:, None], "NC", axis=np.int32(1))
row("Transpose (a)", lambda x: x.T, "NC")
row("Expand (a, shape)", lambda x: x.expand(2, -1, 3), "N1", shape=[2, 1, 3])
row("Tile (a, counts)", lambda x: x.tile(2, 3), "NC", counts=[2, 3])
row("Concat <axis = 1> (a, b, a)", lambda a, b: torch.cat([a, b, a], 1), "NC", "NK")
row("y0, y1 = Split <axis = 1, num_outputs = 2> (a)", lambda x: x.split(3, 1), "N5")
row("Slice (a, start, end, axes, step)", lambda x: x.flip(1), "NC", start=[-1], end=[-99], axes=[1], step=[-1])
row("DynamicSlice (a, start, end)", lambda x: x[1:], "NC", start=[1], end=[99])
for mode, name in {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}.items():
    row(f'Pad <mode = "{mode}"> (a, pads)', lambda x, name=name: F.pad(x, (1, 2), name), "NCH", pads=[0, 0, 1, 0, 0, 2])
row('DepthToSpace <blocksize = 2, mode = "CRD"> (a)', lambda x: F.pixel_shuffle(x, 2), "N8HW", skip=("no rows",))
evaluated("SpaceToDepth <blocksize = 2> (a)", "NC24")
row("Trilu (a, k)", lambda x: x.triu(1), "NCH", k=1)
row("com.microsoft.Trilu <upper = 0> (a)", torch.tril, "NC")
row("Gather <axis = 1> (a, b)", lambda x, at: x[:, at], "N4", Integers("KH", 4, -4))
row("GatherElements <axis = 1> (a, b)", lambda x, at: x.gather(1, at), "NC", Integers("NH", "C"))
for op in ("GatherND", "com.microsoft.GatherND"):
    row(f"{op} (a, b)", lambda x, at: x[at[:, 0], at[:, 1]], "33C", Integers("N2", 3, -3))
row("Scatter <axis = 1> (a, b, c)", lambda x, at, new: x.scatter(1, at, new), "NC", Integers("N1", "C"), "N1", opset=9)
for reduction, name in {"add": "sum", "mul": "prod", "max": "amax"}.items():
    row(
        f'ScatterElements <axis = 1, reduction = "{reduction}"> (a, b, c)',
        lambda x, at, new, name=name: x.scatter_reduce(1, at, new, name),
        *("N3", Integers("NH", 3), "NH"),
        orders=1,
    )
evaluated('ScatterND <reduction = "add"> (a, b, c)', "3C", Integers("N1", 3), "NC")
evaluated("TensorScatter <axis = 1> (a, b, c)", "N4C", "N2C", Integers("N", 3))
evaluated("ReverseSequence (a, b)", "4NC", Integers("N", 5, 1))
row(
    "y0, y1 = TopK (a, k)",
    lambda x: [each[:, :1] for each in x.sort(dim=1, descending=True, stable=True)],
    "NL",
    k=[1],
    skip=("no columns",),
)
in_session("NonZero (a)", "NC", theirs=lambda x: x.nonzero().T)
in_session("Compress <axis = 1> (a, b)", "NC", mask("C"))
in_session("y0, y1, y2, y3 = Unique (a)", "NC", skip=("not finite",))
in_session(
    "NonMaxSuppression (boxes, a, most, overlap)",
    "123",
    boxes=[[[0, 0, 1, 1], [0, 0.125, 1, 1.125], [5, 5, 6, 6]]],
    most=[3],
    overlap=[0.5],
    skip=("zeros", "ties", "not finite", *HALVES),
)

# Constants, sequences and control flow

evaluated("y0 = Shape (a) y1 = Size (a) y2 = ConstantOfShape (y0) y3 = EyeLike <k = 1> (a)", "NC", orders=0)
evaluated(
    "y0 = Constant <value_ints = [1, -2]> () y1 = Range (first, last, step)",
    "N",
    first=9.0,
    last=1.0,
    step=-1.5,
    orders=0,
)
evaluated("OneHot (b, depth, a)", "2", Integers("NC", 3, -3), depth=3, skip=("not finite",))
evaluated(
    "MelWeightMatrix (bins, points, rate, low, high)",
    "1",
    **{"bins": 10, "points": 64, "rate": 8000, "low": np.float32(100), "high": np.float32(3800)},
    orders=0,
)
for op in ("HannWindow", "HammingWindow", "BlackmanWindow"):
    evaluated(f"{op} (size)", "1", size=9, orders=0, floor=OF_THE_ROW)
row(
    """s = SequenceConstruct (a, b) t = SequenceInsert (s, a, zero) u = SequenceErase (t) y0 = SequenceAt (t, last)
    y1 = ConcatFromSequence <axis = 1> (u) empty = SequenceEmpty () y2 = SequenceLength (empty)""",
    lambda a, b: (b, torch.cat([a, a], 1), 0),
    *("NC", "NC"),
    zero=0,
    last=-1,
)
row(
    """s = SplitToSequence <axis = 1> (a) t = SequenceMap <body = g (float[] x) => (float[] z) { z = Mul (x, x) }> (s)
    y = ConcatFromSequence <axis = 1> (t)""",
    lambda x: x * x,
    "N3",
)
row("o = Optional (a) y0 = OptionalGetElement (o) y1 = OptionalHasElement (o)", lambda x: (x, True), "NC")
row(
    "If <then_branch = g () => (z) { z = Sin (a) }, else_branch = h () => (z) { z = Neg (a) }> (yes)",
    *(torch.sin, "NC"),
    yes=True,
)
row(
    "Loop <body = g (i, go, x) => (on, z) { on = Identity (go) z = Max (x, b) }> (trips, yes, a)",
    *(torch.maximum, "NC", "NC"),
    trips=3,
    yes=True,
    skip=("ties",),
)
row(
    "y0, y1 = Scan <num_scan_inputs = 1, body = g (s, x) => (t, z) { t = Identity (x) z = Mul (s, x) }> (a, b)",
    lambda first, xs: (xs[-1], torch.cat([first[None], xs[:-1]]) * xs),
    *("NC", "3NC"),
)
