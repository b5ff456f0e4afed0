"""Which cells of the scores a survey finds hidden or plain, and when it lets them be skipped."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import GPU, Leaves, after, as_graph, check, nodes_of, planned, values

import axfuse as af
from axfuse.passes.lowered.attention import Attention
from axfuse.passes.rewrites import fuse_attention, survey_masks
from axfuse.passes.rewrites.survey_masks import CELL, Cell

HOPPER = replace(GPU, units=132, max_group=1024, local_bytes=49152, cuda_capability=90, tensor_cores="bulk")
ROWS, KEYS = 3 * CELL, 3 * CELL + 10
ROW, KEY = np.ogrid[:ROWS, :KEYS]


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    for name in ("_SHORTEST", "_FEWEST_SCORES", "_FEWEST_ALIKE_ROWS"):
        monkeypatch.setattr(survey_masks, name, 1)


def operands(new):
    return [new.data("float16", H=2, **{name: n}, D=8) for name, n in (("T", ROWS), ("S", KEYS), ("S", KEYS))]


def positions():
    return [af.iota({"T": ROWS, "S": KEYS}, name) for name in "TS"]


def findings(y):
    """For each head, row and key: whether its cell may be skipped, and whether it is plain."""
    [node] = nodes_of(after(planned(y, target=HOPPER), "survey_masks"), Attention)
    feeds = as_graph(y).feeds
    *tame, cell = af.reference(node.inputs[-4:], *feeds)(*feeds.values())
    return np.all(tame, axis=0) & (cell == Cell.HIDDEN), cell == Cell.PLAIN


def in_whole_cells(holds, beyond):
    padded = np.pad(np.broadcast_to(holds, (ROWS, KEYS)), [(0, 0), (0, -KEYS % CELL)], constant_values=beyond)
    return padded.reshape(3, CELL, 4, CELL).all((1, 3))[ROW // CELL, KEY // CELL]


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize(
    "rule",
    [lambda i, j: j <= i, lambda i, j: (j <= i) & (j > i - 20), lambda i, j: i // 70 == j // 70, lambda i, j: j < 100],
)
def test_cells_are_found_for_any_rule(rule, added):
    mask, shown = rule(*positions()), rule(ROW, KEY)
    hidden, plain = findings(
        af.attention(*operands(Leaves()), "D", "S", af.where(mask, 0.0, -np.inf) if added else mask)
    )
    assert hidden.any()
    assert (hidden == in_whole_cells(~shown, beyond=True)).all()
    assert (plain == in_whole_cells(shown, beyond=False)).all()


def test_a_mask_may_be_an_input_that_differs_by_head():
    new = Leaves()
    present = new.given(np.arange(KEYS) < np.array([[64], [130]]), "H", "S")
    hidden, plain = findings(af.attention(*operands(new), "D", "S", present))
    assert [list(x[head, 0, ::CELL]) for x in (hidden, plain) for head in (0, 1)] == [
        [False, True, True, True],
        [False, False, False, True],
        [True, False, False, False],
        [True, True, False, False],
    ]


@pytest.mark.parametrize(("spoilt", "added", "skipped"), [(2, False, False), (1, False, True), (1, True, False)])
@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_a_cell_is_kept_where_its_operands_could_show_through(spoilt, added, skipped, number):
    new, (i, j) = Leaves(), positions()
    given, array = operands(new), np.ones((2, KEYS, 8), np.float16)
    array[1, 2 * CELL + 5, 3] = number
    given[spoilt] = new.given(array, "H", "S", "D")
    hidden, _ = findings(af.attention(*given, "D", "S", af.where(j <= i, 0.0, -np.inf) if added else j <= i))
    assert hidden[0, 0, 2 * CELL] and hidden[1, 0, CELL]
    assert hidden[1, 0, 2 * CELL] == skipped


@pytest.mark.parametrize(
    "change",
    [
        lambda scores, mask: af.where(mask, scores, -1e4),
        lambda scores, mask: af.tanh(af.where(mask, scores, -np.inf)),
        lambda scores, mask: af.where(mask, scores, -np.inf) * -1.0,
        lambda scores, mask: af.exp(scores) + af.where(mask, 0.0, -np.inf),
    ],
)
def test_scores_that_may_not_end_as_minus_infinity_are_not_surveyed(change):
    (q, k, v), (i, j) = operands(Leaves()), positions()
    scores = change(af.dot(q.astype("float32"), k.astype("float32"), "D"), j <= i)
    plan = planned(af.dot(af.softmax(scores, "S").astype("float16"), v, "S"), target=HOPPER)
    assert (plan.rewrites["fuse_attention"], plan.rewrites["survey_masks"]) == (1, 0)


@pytest.mark.parametrize("tensor_cores", ["", "mma"])
def test_the_other_kernels_skip_hidden_tiles_too(gpu_skeleton, monkeypatch, tensor_cores):
    if tensor_cores and not gpu_skeleton.target.tensor_cores:
        pytest.skip("the device has no tensor cores")
    monkeypatch.setattr(fuse_attention, "_pays", lambda *sizes: True)
    device, new, (i, j) = gpu_skeleton.imitating(tensor_cores=tensor_cores), Leaves(), positions()
    q, k, _ = operands(new)
    spoilt = values((2, KEYS, 8), "float16")
    spoilt[1, KEYS - 1, 3] = np.nan
    y = af.attention(q, k, new.given(spoilt, "H", "S", "D"), "D", "S", (j <= i - 70) & (j > i - 100))
    assert "if (hidden) continue;" in planned(y, target=device.target).kernels[-1].source
    check(y, device)
