"""Which nodes get a loop of their own, and which are computed again wherever they are read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import BiasGradient, Contract
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.leaves import Leaf
from axfuse.graph.primitives.loops import Carried, Handover, Repeat, Result, Scope
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import CAST, Map, applies
from axfuse.graph.primitives.sorting import Lowest, MergeRuns
from axfuse.graph.primitives.suppression import Suppress
from axfuse.graph.primitives.views import View
from axfuse.graph.records import record
from axfuse.graph.tensor import Tensor, is_open, sizes, typical_count
from axfuse.passes.analysis.access import Contiguous, access, beneath_views
from axfuse.passes.analysis.widening import widens
from axfuse.passes.context import BEYOND_CACHE
from axfuse.passes.fusion.saved_values import cheaper_to_save
from axfuse.passes.fusion.tallies import wants_a_host
from axfuse.passes.lowered.attention import Attention, RowTile
from axfuse.passes.lowered.attention_gradient import AttentionGradient
from axfuse.passes.lowered.exchange import Exchange
from axfuse.passes.lowered.further import FurtherResult
from axfuse.passes.lowered.packed import Packed, PackedProduct
from axfuse.passes.lowered.table import TABLE_COST, FromTable
from axfuse.passes.lowered.transform import Transform
from axfuse.passes.lowered.winograd import Winograd
from axfuse.passes.rewrites.sparse_updates import ScatterOver
from axfuse.passes.tiling.choice import TensorTile

_OF_LOOPS = Carried | Handover | Repeat | Result
_OF_ATTENTION = Attention | AttentionGradient | FurtherResult
_PRODUCTS = Contract | PackedProduct | Winograd
_COPIES = Contiguous | Packed | Exchange
_OF_ORDER = Accumulate | MergeRuns | Lowest | Suppress
ALWAYS_STORED = Leaf | Reduce | _PRODUCTS | _OF_ATTENTION | BiasGradient | Scatter | _OF_ORDER | _COPIES | _OF_LOOPS
_MOST_OPS = 48
_MOST_BUFFERS = 24
_SHORT_FORMULA, _WORTH_A_KERNEL, _LARGEST_TABLE = 8, 2048, 2**20  # work, work for each element, and elements
_LOOKUP_BY_LANE = 16  # each element has an index of its own
_SPARE_WORK = 40  # additions that cost less than one element's trip to memory and back


_NOTHING: frozenset[Tensor] = frozenset()


@record
class _Expression:
    """What computing a node on the spot takes."""

    ops: int
    work: int
    buffers: frozenset[Tensor]
    nodes: frozenset[Tensor] = _NOTHING


def stored_nodes(
    nodes: Sequence[Tensor],
    needed: Iterable[Tensor],
    hoisted: set[Tensor],
    decoded: set[Tensor],
    inside: Mapping[Tensor, Scope],
    fuse: bool,
) -> set[Tensor]:
    """The nodes that are not inlined. Fusion may still keep them out of memory."""
    stored = {node for node in nodes if isinstance(node.op, ALWAYS_STORED)}
    stored.update(needed, _read_before_overwriting(nodes))
    for node in nodes:
        if isinstance(node.op, Contract):
            left, right = (access(operand).base for operand in node.inputs[:2])
            # Tensor cores copy their operands as they lie, so for them a layer's weights are decoded in each call.
            decodes = right in decoded and not isinstance(node.op.tile, TensorTile) and not node.op.sums_right
            stored.update([left] if decodes else [left, right])
        elif isinstance(node.op, Attention) and not isinstance(node.op.tile, RowTile):
            stored.update(access(operand).base for operand in node.inputs[:3])
        elif isinstance(node.op, AttentionGradient):
            stored.update(access(operand).base for operand in node.inputs[:4])
        elif isinstance(node.op, Winograd):
            stored.add(node.inputs[1])
        elif isinstance(node.op, MergeRuns) and node.op.level != 0:  # a sort's first step reads each key once
            stored.update(node.inputs)
        elif isinstance(node.op, Lowest | Suppress):
            stored.add(node.inputs[0])
        elif isinstance(node.op, Transform):
            # Two mixes in a row are one transform. It reads each element many times, so its operand is stored.
            if isinstance(node.inputs[0].op, Transform):
                stored.add(node)
            else:
                stored.add(access(node.inputs[0]).base)
        elif not fuse and node.inputs and not isinstance(node.op, View) and node not in decoded:
            stored.add(node)
    chosen = _with_worthwhile(nodes, stored, hoisted, decoded, inside, {})
    settled = {*stored, *hoisted, *decoded, *(x for x in nodes if inside[x] or not isinstance(x.op, Map))}
    settled.update(beneath_views(x) for node in nodes if inside[node] for x in node.inputs)
    decided = cheaper_to_save(nodes, chosen, settled)
    return _with_worthwhile(nodes, stored, hoisted, decoded, inside, decided) if decided else chosen


def _read_before_overwriting(nodes: Sequence[Tensor]) -> list[Tensor]:
    """What is taken from a loop's carry that a scatter writes into. A later kernel could not look it up again."""
    scatters = [node for node in nodes if type(node.op) is ScatterOver]
    bases = {node.inputs[0] for node in scatters}
    lookups = (
        node for node in nodes if bases and isinstance(node.op, Gather) and beneath_views(node.inputs[0]) in bases
    )
    return [*lookups, *(node.inputs[2] for node in scatters)]


def _with_worthwhile(
    nodes: Sequence[Tensor],
    needed: set[Tensor],
    hoisted: set[Tensor],
    decoded: set[Tensor],
    inside: Mapping[Tensor, Scope],
    decided: Mapping[Tensor, bool],
) -> set[Tensor]:
    stored = needed | {node for node, is_stored in decided.items() if is_stored}
    evaluations = _evaluations(nodes, stored)
    leaves_hoisted = {beneath_views(x, stored) for node in nodes if node not in hoisted for x in node.inputs} & hoisted
    # What a loop reads from outside is computed once.
    entering = ((node, beneath_views(x, stored)) for node in nodes if inside[node] for x in node.inputs)
    leaves_hoisted |= {x for node, x in entering if inside[x] < inside[node]}

    read_by: dict[Tensor, set[Tensor]] = defaultdict(set)
    for node in nodes:
        for source in node.inputs if node in stored or not isinstance(node.op, View) else ():
            read_by[beneath_views(source, stored)].add(node)
    inlined: dict[Tensor, _Expression] = {}

    def as_operand(node: Tensor) -> _Expression:
        base = beneath_views(node, stored)
        return _Expression(0, 0, frozenset([base])) if base in stored else inlined[base]

    for node in nodes:
        if isinstance(node.op, (View, Repeat, Leaf)):
            continue
        while _too_large(expression := _combine(node, [as_operand(x) for x in dict.fromkeys(node.inputs)])):
            largest = max(node.inputs, key=lambda x: as_operand(x).ops + 2 * len(as_operand(x).buffers))
            stored.add(beneath_views(largest, stored))
        inlined[node] = expression
        if (
            (expression.buffers or _is_worth_a_table(node, expression, evaluations[node]))
            and node not in stored
            and not isinstance(node.op, Transform)
            and node not in decoded
            and node not in decided
            and (node in leaves_hoisted or _worth_storing(node, expression, evaluations[node], read_by, needed))
        ):
            if (narrow := _kept_narrow(node, node in hoisted, stored)) is not None:
                stored.add(narrow)  # half the bytes, and its readers widen it
                inlined[node] = _combine(node, [as_operand(node.inputs[0])])
            else:
                stored.add(node)
    return stored


def _kept_narrow(node: Tensor, is_hoisted: bool, stored: set[Tensor]) -> Tensor | None:
    """What to store in place of a value that is only widened. Weights that fit the cache are better widened once."""
    if not widens(node):
        return None
    if is_hoisted:
        return beneath_views(node.inputs[0], stored) if typical_count(node) >= BEYOND_CACHE else None
    return node.inputs[0] if isinstance(node.inputs[0].op, Map) and node.inputs[0] not in stored else None


def _evaluations(nodes: Sequence[Tensor], stored: set[Tensor]) -> dict[Tensor, float]:
    """How often each element of a node is asked for."""
    times: dict[Tensor, float] = defaultdict(float)
    for node in reversed(nodes):
        if isinstance(node.op, BiasGradient):
            continue
        if wants_a_host(node):  # the rows that fill its last run are not computed
            times[beneath_views(node.inputs[0], stored)] += 1
            continue
        picks = isinstance(node.op, (View, Gather))
        own = times[node] if isinstance(node.op, View) and node not in stored else 1
        for source in dict.fromkeys(node.inputs):
            times[source] += own * typical_count(node) / max(typical_count(source), 1) if picks else 1
    return times


def _combine(node: Tensor, operands: Sequence[_Expression]) -> _Expression:
    ops = int(bool(node.inputs))
    work = _own_work(node)
    buffers, nodes = _NOTHING, frozenset([node])
    for operand in operands:
        ops, work = ops + operand.ops, work + operand.work
        buffers, nodes = buffers | operand.buffers, nodes | operand.nodes
    return _Expression(ops, work, buffers, nodes)


def _own_work(node: Tensor) -> int:
    if isinstance(node.op, Map):
        return node.op.scalar.cost
    if isinstance(node.op, Gather) and typical_count(node) == typical_count(node.inputs[1]):
        return _LOOKUP_BY_LANE
    return TABLE_COST if isinstance(node.op, FromTable) else int(bool(node.inputs))


def _too_large(expression: _Expression) -> bool:
    return expression.ops > _MOST_OPS or len(expression.buffers) > _MOST_BUFFERS


def _is_worth_a_table(node: Tensor, expression: _Expression, times: float) -> bool:
    """For a formula of positions alone, such as the places of a resizing. A mask's table would grow with the square."""
    if sum(length != 1 for length in sizes(node)) == 1:
        return expression.work >= _SHORT_FORMULA and expression.work * times >= _WORTH_A_KERNEL
    return expression.work >= _SPARE_WORK and times >= 4 and not is_open(node) and typical_count(node) <= _LARGEST_TABLE


def _worth_storing(
    node: Tensor, expression: _Expression, times: float, read_by: dict[Tensor, set[Tensor]], needed: set[Tensor]
) -> bool:
    large = [buffer for buffer in expression.buffers if 4 * typical_count(buffer) > typical_count(node)]
    if len(large) == 1 and read_by[wide := large[0]] <= expression.nodes and typical_count(node) <= typical_count(wide):
        is_result = isinstance(wide.op, _PRODUCTS) or (isinstance(wide.op, Map) and wide not in needed)
        narrows = applies(node, CAST) and node.dtype.itemsize < wide.dtype.itemsize
        if is_result and (narrows or isinstance(node.op, FromTable)):
            return True  # in place of a result that is wider, or as wide and less finished
    if times <= 1.001:
        return False
    if len(large) == 1 and node.dtype.itemsize > large[0].dtype.itemsize and expression.work <= 2:
        return False  # a mere widening: storing it would only double the bytes
    # Storing this node in place of a result that nothing else reads is free.
    results = [
        x
        for x in large
        if isinstance(x.op, (_PRODUCTS, Attention, Reduce, Transform)) and read_by[x] <= expression.nodes
    ]
    if results and all(read_by[step] <= expression.nodes for step in expression.nodes - {node}):
        return True
    bytes_read = sum(buffer.dtype.itemsize * min(typical_count(buffer) / typical_count(node), 1) for buffer in large)
    return bytes_read > node.dtype.itemsize or expression.work * (times - 1) > _SPARE_WORK or expression.work >= 16
