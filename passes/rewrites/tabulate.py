"""On a CPU, a long formula from one byte to another, such as a quantised GELU, becomes a table that is made once."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from axfuse.graph.axes import numbered
from axfuse.graph.index import counters
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.leaves import Fill, formula
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, typical_count
from axfuse.graph.walk import in_order, post_order, replace_nodes
from axfuse.passes.analysis.access import contiguous
from axfuse.passes.analysis.affine import is_byte
from axfuse.passes.context import Context
from axfuse.passes.lowered.table import ENTRIES, TABLE_COST, FromTable

_WORTH_A_TABLE = 4 * ENTRIES  # elements
_COST_BY_LANE = 100  # where each entry is loaded alone


def tabulate(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    if context.target.has.work_groups or not any(map(is_byte, nodes)):
        return roots, 0
    fixed, decoded = context.fixed_and_decoded(nodes)
    uniform = _uniform(nodes, fixed)
    steps = _functions_of_a_byte([node for node in nodes if node not in fixed and node not in decoded], uniform)
    ends = _last_bytes(roots, nodes, steps)
    least = 2 * TABLE_COST if context.target.permutes_bytes else _COST_BY_LANE
    tables = {}
    for end in ends:
        found = post_order(end.inputs, lambda x: x.inputs if x in steps and x not in ends else ())
        chain = [*(x for x in found if x in steps and x not in ends), end]
        sources = [x for x in found if x not in uniform and (x in ends or x not in steps)]
        cost = sum(x.op.scalar.cost for x in chain if isinstance(x.op, Map))
        if len(sources) == 1 and cost >= least and typical_count(end) >= _WORTH_A_TABLE:
            with inheriting(end.origin):
                tables[end] = Tensor(FromTable(), [*sources, _table(sources[0], chain)], end.axes, end.dtype)
    return replace_nodes(roots, tables), len(tables)


def _uniform(nodes: Sequence[Tensor], fixed: Collection[Tensor]) -> set[Tensor]:
    """Those that have one value everywhere, and in every call."""
    found: set[Tensor] = set()
    for node in nodes:
        op = node.op
        if isinstance(op, View):
            (source,) = node.inputs
            if source in fixed and not op.conditions(source.axes) and not any(form.terms for form in op.index):
                found.add(node)
        elif isinstance(op, Fill) or (isinstance(op, Map) and found.issuperset(node.inputs)):
            found.add(node)
    return found


def _functions_of_a_byte(nodes: Sequence[Tensor], uniform: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """The maps that depend on one tensor of bytes alone, each with that."""
    origins: dict[Tensor, Tensor] = {}
    for node in nodes:
        sources = {origins.get(x, x) for x in node.inputs if x not in uniform} if isinstance(node.op, Map) else set()
        if len(sources) == 1 and is_byte(source := sources.pop()):
            origins[node] = source
    return origins


def _last_bytes(roots: Sequence[Tensor], nodes: Sequence[Tensor], steps: Mapping[Tensor, Tensor]) -> set[Tensor]:
    """The bytes among `steps` that the rest of the graph reads, as they are or once they are widened."""
    read = [*roots, *(x for node in nodes if node not in steps for x in node.inputs)]
    reached = post_order(read, lambda x: x.inputs if x in steps and not is_byte(x) else ())
    return {x for x in reached if x in steps and is_byte(x)}


def _table(source: Tensor, chain: Sequence[Tensor]) -> Tensor:
    """The last of `chain`, for every value of `source`."""
    axes = numbered([ENTRIES])
    entries = {source: cast(formula(counters(axes.extents)[0], axes), source.dtype)}

    def for_each_entry(node: Tensor) -> Tensor:
        if node not in entries:
            inputs = [*map(for_each_entry, node.inputs)] if isinstance(node.op, Map) else node.inputs
            entries[node] = Tensor(node.op, inputs, axes, node.dtype)
        return entries[node]

    return contiguous([*map(for_each_entry, chain)][-1])
