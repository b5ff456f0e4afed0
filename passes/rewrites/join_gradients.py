"""A weight that is used many times, as in a recurrent layer, gets its gradient from one product over all its uses.

Each use's own product would write a whole gradient for a few terms. Its operands are stacked instead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from axfuse.graph.axes import numbered
from axfuse.graph.dtypes import FLOAT32, carried
from axfuse.graph.index import Var, counters
from axfuse.graph.origin import inheriting
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.elementwise import cast
from axfuse.graph.primitives.joining import concat
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import applies
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, sizes, typical_count
from axfuse.graph.walk import in_order, readers, replace_nodes
from axfuse.passes.analysis.access import Access, access, only_rearranges, own_loops
from axfuse.passes.analysis.widening import widens
from axfuse.passes.context import Context

_FEWEST_USES = 4


def join_gradients(roots: list[Tensor], context: Context) -> tuple[list[Tensor], int]:
    nodes = in_order(roots)
    read_by = readers(nodes)
    private = {node for node in nodes if len(read_by[node]) == 1} - set(roots)
    sums = list(filter(_adds, nodes))
    subtotals = {x for node in sums for x in node.inputs if x in private and _adds(x)}
    totals = {node: _alike(_terms(node, subtotals), private) for node in sums if node not in subtotals}

    joiner, replacements = _Joiner(private), {}
    # Weights go first, since a bias's deltas are joined only where a weight's have been stacked already.
    for total in sorted(totals, key=typical_count, reverse=True):
        with inheriting(total.origin):
            terms = [term for kind in totals[total] for term in joiner.joined(kind)]
            if len(terms) < sum(map(len, totals[total])):
                replacements[total] = terms[0]
                for term in terms[1:]:
                    replacements[total] = Tensor(total.op, [replacements[total], term], total.axes, total.dtype)
    return (replace_nodes(roots, replacements) if replacements else roots), len(replacements)


def _adds(node: Tensor) -> bool:
    return applies(node, scalar.ADD) and node.inputs[0] is not node.inputs[1]


def _terms(total: Tensor, subtotals: set[Tensor]) -> list[Tensor]:
    terms, waiting = [], list(total.inputs)
    while waiting:
        if (node := waiting.pop()) in subtotals:
            waiting += node.inputs
        else:
            terms.append(node)
    return terms


def _keeps_values(node: Tensor) -> bool:
    """To the rounding of a half type."""
    if applies(node, scalar.CAST):
        return carried(node.dtype) == carried(node.inputs[0].dtype) == FLOAT32
    return only_rearranges(node)


def _source(term: Tensor, private: set[Tensor]) -> Access:
    return access(term, through=lambda node: node in private and _keeps_values(node))


def _alike(terms: Sequence[Tensor], private: set[Tensor]) -> list[list[Tensor]]:
    """The terms in lists that do the same to operands of the same lengths."""
    if len(terms) < _FEWEST_USES:
        return []
    kinds: dict[Hashable, list[Tensor]] = defaultdict(list)
    for term in terms:
        read = _source(term, private)
        node = read.base
        operands = tuple((sizes(x), x.dtype) for x in node.inputs)
        kinds[(node.op, read.index, operands) if node in private else id(term)].append(term)
    return list(kinds.values())


class _Joiner:
    def __init__(self, private: set[Tensor]) -> None:
        self._private = private
        self._stacks: dict[tuple[int, ...], Tensor] = {}  # by the identities of their parts

    def joined(self, terms: list[Tensor]) -> list[Tensor]:
        """One term for all of these, or else themselves."""
        read = _source(terms[0], self._private)
        first, op = read.base, read.base.op
        if len(terms) < _FEWEST_USES or first not in self._private or not all(map(typical_count, first.inputs)):
            return terms
        operands = list(zip(*(_source(term, self._private).base.inputs for term in terms)))
        if (
            isinstance(op, Contract)
            and op.filter_gradient
            and sum(map(typical_count, first.inputs)) <= 4 * typical_count(first)
        ):
            use = max(*op.left, *op.right) + 1
            op = replace(op, left=(use, *op.left), right=(use, *op.right))
        elif isinstance(op, Reduce) and op.combine is scalar.ADD and _key(_beneath(operands[0])) in self._stacks:
            op = replace(op, over=(0, *(axis + 1 for axis in op.over)))
        else:
            return terms
        whole = Tensor(op, [self._stacked(parts) for parts in operands], first.axes, carried(first.dtype), first.origin)
        return [cast(replace(read, base=whole).as_node(own_loops(terms[0]), terms[0].axes), terms[0].dtype)]

    def _stacked(self, parts: Sequence[Tensor]) -> Tensor:
        """`parts` along a new first axis."""
        reads, use = _beneath(parts), Var("use", len(parts))
        if (key := _key(reads)) not in self._stacks:
            axes = numbered([1, *sizes(reads[0].base)])
            rows = [Tensor(View(counters(axes.extents)[1:]), [read.base], axes, read.base.dtype) for read in reads]
            self._stacks[key] = concat(rows, axes.names[0])
        stacked = Access(self._stacks[key], (use, *reads[0].index))
        return cast(stacked.as_node([use, *own_loops(parts[0])]), parts[0].dtype)


def _beneath(parts: Sequence[Tensor]) -> list[Access]:
    """Seen through their views if those are alike, so that a weight and a bias find the same deltas."""
    reads = [access(part, through=lambda x: only_rearranges(x) or widens(x)) for part in parts]
    alike = len({(read.index, sizes(read.base), read.base.dtype) for read in reads}) == 1
    return reads if alike else [Access(part, own_loops(part)) for part in parts]


def _key(reads: Sequence[Access]) -> tuple[int, ...]:
    return tuple(id(read.base) for read in reads)
