"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from axfuse.graph.axes import suggestion
from axfuse.graph.errors import Error
from axfuse.graph.primitives.leaves import Fill, Leaf
from axfuse.graph.primitives.loops import Handover, InLoop, Result
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor
from axfuse.passes.analysis.access import Contiguous
from axfuse.passes.context import Context
from axfuse.passes.fusion.fuse_kernels import fuse_kernels
from axfuse.passes.fusion.groups import Group
from axfuse.passes.fusion.schedule import schedule
from axfuse.passes.layout.insert_contiguous import insert_contiguous
from axfuse.passes.rewrites.align_operands import align_operands
from axfuse.passes.rewrites.batch_trips import batch_trips
from axfuse.passes.rewrites.bytes_in_floats import bytes_in_floats
from axfuse.passes.rewrites.detect_dbias import detect_dbias
from axfuse.passes.rewrites.fold_batch_norm import fold_batch_norm
from axfuse.passes.rewrites.fold_gates import fold_gates
from axfuse.passes.rewrites.fuse_attention import fuse_attention
from axfuse.passes.rewrites.fuse_attention_gradients import fuse_attention_gradients
from axfuse.passes.rewrites.fuse_conv_bias import fuse_conv_bias
from axfuse.passes.rewrites.fuse_decoding import fuse_decoding
from axfuse.passes.rewrites.join_gradients import join_gradients
from axfuse.passes.rewrites.join_groups import join_groups
from axfuse.passes.rewrites.join_loops import join_loops
from axfuse.passes.rewrites.join_products import join_products
from axfuse.passes.rewrites.lengthen_runs import lengthen_runs
from axfuse.passes.rewrites.lower_folds import lower_folds
from axfuse.passes.rewrites.pack_floats import pack_floats
from axfuse.passes.rewrites.pack_pairs import pack_pairs
from axfuse.passes.rewrites.pack_weights import pack_weights
from axfuse.passes.rewrites.pad_windows import pad_windows
from axfuse.passes.rewrites.recompute_activations import recompute_activations
from axfuse.passes.rewrites.round_operands import round_operands
from axfuse.passes.rewrites.settle_carries import settle_carries
from axfuse.passes.rewrites.simplify import simplify
from axfuse.passes.rewrites.sort_picks import sort_picks
from axfuse.passes.rewrites.sort_ranks import sort_ranks
from axfuse.passes.rewrites.sparse_carries import sparse_carries
from axfuse.passes.rewrites.sparse_updates import sparse_updates
from axfuse.passes.rewrites.split_running_totals import split_running_totals
from axfuse.passes.rewrites.split_sums import split_sums
from axfuse.passes.rewrites.split_windows import split_windows
from axfuse.passes.rewrites.store_live_parts import store_live_parts
from axfuse.passes.rewrites.survey_masks import survey_masks
from axfuse.passes.rewrites.tabulate import tabulate
from axfuse.passes.rewrites.thin_contractions import thin_contractions
from axfuse.passes.rewrites.trim_loops import trim_loops
from axfuse.passes.rewrites.unfold_channels import unfold_channels
from axfuse.passes.rewrites.widen_filters import widen_filters
from axfuse.passes.rewrites.winograd import winograd

Pass = Callable[[list[Tensor], Context], tuple[list[Tensor], int]]

PIPELINE: tuple[Pass, ...] = (
    sort_ranks,
    trim_loops,
    settle_carries,
    batch_trips,
    join_loops,
    sparse_carries,
    sparse_updates,
    lower_folds,
    pack_weights,
    join_gradients,
    detect_dbias,
    simplify,
    fuse_conv_bias,
    fold_batch_norm,
    fold_gates,
    pack_floats,
    fuse_decoding,
    bytes_in_floats,
    thin_contractions,
    store_live_parts,
    round_operands,
    fuse_attention,
    fuse_attention_gradients,
    join_products,
    survey_masks,
    recompute_activations,
    pack_pairs,
    winograd,
    widen_filters,
    join_groups,
    unfold_channels,
    align_operands,
    sparse_updates,
    simplify,
    insert_contiguous,
    sort_picks,
    split_running_totals,
    split_sums,
    simplify,
    split_windows,
    pad_windows,
    tabulate,
    lengthen_runs,
    trim_loops,  # a stack that has lost its readers since has no memory for its rows
)
REQUIRED = ("trim_loops", "store_live_parts", "lower_folds", "simplify", "thin_contractions", "split_sums")
OPTIONAL = (*{step.__name__: None for step in PIPELINE if step.__name__ not in REQUIRED}, "fuse_kernels")


class Stage(NamedTuple):
    """The graph as one pass left it."""

    name: str
    roots: list[Tensor]
    rewrites: int


@dataclass(frozen=True)
class Optimised:
    stages: list[Stage]  # the first is the graph as it was built
    roots: list[Tensor]  # each with a buffer of its own
    groups: list[Group]  # in the order in which they run
    rewrites: dict[str, int]


def check_disabled(names: str | Collection[str]) -> frozenset[str]:
    disabled = frozenset([names] if isinstance(names, str) else names)
    for name in sorted(disabled - set(OPTIONAL)):
        reason = "is needed" if name in REQUIRED else "is not a pass"
        raise Error(f'"{name}" {reason}. These can be disabled: {", ".join(OPTIONAL)}.{suggestion([name], OPTIONAL)}')
    return disabled


def optimise(
    roots: Sequence[Tensor], context: Context, disabled: Collection[str] = (), outputs: int | None = None
) -> Optimised:
    """`outputs` counts the roots that go to the caller, if others follow them before the updates."""
    stages = [Stage("input", list(roots), 0)]
    rewrites = dict.fromkeys([*(step.__name__ for step in PIPELINE), "fuse_kernels"], 0)
    for step in PIPELINE:
        if step.__name__ not in disabled:
            stages.append(Stage(step.__name__, *step(stages[-1].roots, context)))
            rewrites[step.__name__] += stages[-1].rewrites
    final = _with_own_buffers(stages[-1].roots)
    groups = fuse_kernels(final, context, "fuse_kernels" not in disabled, "sparse_updates" not in disabled, outputs)
    rewrites["fuse_kernels"] = sum(max(len(operations(group.nodes)) - 1, 0) for group in groups)
    once = [group for group in groups if group.hoisted]
    each_call = sorted(schedule([group for group in groups if not group.hoisted], final), key=lambda group: group.late)
    return Optimised(stages, final, once + each_call, rewrites)


def operations(nodes: Collection[Tensor]) -> list[Tensor]:
    """Those of `nodes` that compute something, as opposed to leaves, views and markers."""
    return [
        node
        for node in nodes
        if node.inputs and not node.op.transparent and not isinstance(node.op, (View, Handover, InLoop, Result))
    ]


def _with_own_buffers(roots: Sequence[Tensor]) -> list[Tensor]:
    distinct: dict[Tensor, None] = {}
    for root in roots:
        shared = root in distinct or isinstance(root.op, (Leaf, Fill, Result))
        distinct[Tensor(Contiguous(), [root], root.axes, root.dtype, root.origin) if shared else root] = None
    return list(distinct)
