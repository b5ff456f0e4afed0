"""Group nodes into kernels: inline what is cheap, then let each stored node join a kernel that touches its operands."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from axfuse.graph.primitives.contraction import BiasGradient
from axfuse.graph.primitives.leaves import Leaf
from axfuse.graph.primitives.loops import Carried, Result, Scope, scopes
from axfuse.graph.primitives.sorting import MergeRuns
from axfuse.graph.tensor import Tensor, typical_count
from axfuse.graph.walk import in_order, post_order
from axfuse.passes.analysis.access import Contiguous
from axfuse.passes.analysis.inverse import typical_extent
from axfuse.passes.context import Context
from axfuse.passes.fusion.carries import mark_carries, scattered_versions
from axfuse.passes.fusion.fewer_reads import read_fewer
from axfuse.passes.fusion.groups import Boundary, Group, Lowering
from axfuse.passes.fusion.in_place import late_updates, mark_overwrites
from axfuse.passes.fusion.merging import Refusal, check_kinds, merge
from axfuse.passes.fusion.reuse import mark_donations, mark_reuses
from axfuse.passes.fusion.stencils import as_stencil, recomputing
from axfuse.passes.fusion.storage import stored_nodes
from axfuse.passes.fusion.tallies import join_tallies, wants_a_host
from axfuse.passes.lowered.exchange import Exchange, rounds_awaited, rounds_measured
from axfuse.passes.lowered.further import FurtherResult
from axfuse.passes.target import Target

_MOST_NEIGHBOURS = 8
_SLIGHT = 64  # times smaller than another kernel
_JOINED_ANOTHER = "joined the kernel that makes another of its operands, and an op joins only one"
_DISABLED = "stays apart, because fuse_kernels is disabled"


@dataclass(eq=False)
class _Slot:
    """A kernel in the making. Slots only ever read from slots with a lower `turn`."""

    group: Group
    turn: int | Fraction
    round: int  # of exchanges, which it follows
    feeds_others: bool = False
    sources: set[_Slot] = field(default_factory=set)


def fuse_kernels(
    roots: Sequence[Tensor], context: Context, fuse: bool = True, in_place: bool = True, outputs: int | None = None
) -> list[Group]:
    """The kernels that compute `roots`, which are distinct and not leaves, in an order in which they can run.

    The first `outputs` of the roots go to the caller. By default all do that are no updates.
    """
    outputs = len(roots) - len(context.updated) if outputs is None else outputs
    nodes = in_order(roots)
    fixed, decoded = context.fixed_and_decoded(nodes)
    hoisted = _hoisted(nodes, roots, fixed)
    inside = scopes(nodes)
    late = late_updates(nodes, roots, context.updated if fuse and in_place else (), outputs)
    # A sort takes its keys one by one, and a CPU computes them faster in vectors.
    keys = [node.inputs[0] for node in nodes if isinstance(node.op, MergeRuns)] if context.target.has.caches else []
    stored = stored_nodes(nodes, [*roots, *late.operands, *keys], hoisted, decoded, inside, fuse)
    lowering, turns = Lowering(stored), itertools.count()
    awaited, measured = rounds_awaited(nodes), rounds_measured(nodes)
    made_by: dict[Tensor, _Slot] = {}
    read_by: dict[Tensor, list[_Slot]] = defaultdict(list)
    in_scope: dict[Scope, list[_Slot]] = defaultdict(list)

    for node in nodes:
        if node not in stored or isinstance(node.op, (Leaf, Carried)) or not typical_count(node):
            continue
        if isinstance(node.op, BiasGradient):
            made_by[node] = made_by[node.inputs[0]]
            made_by[node].group.bias_gradient = node
            continue
        if isinstance(node.op, (Result, FurtherResult)) or scattered_versions(node):
            made_by[node] = made_by[node.inputs[0]]
            made_by[node].group.results.append(node)
            continue
        group = lowering.group(node)
        group.hoisted, group.round, group.scope = node in hoisted, measured[node], inside[node]
        group.late = node in late.nodes
        joins = fuse and not wants_a_host(node)
        if joins:
            group = as_stencil(group)
            for producer in dict.fromkeys(made_by[x] for x in group.inputs if x in made_by):
                group = recomputing(group, producer.group)
        inputs = group.inputs
        producers = {made_by[x] for x in inputs if x in made_by}
        work = max(typical_count(x) for x in (node, *node.inputs))
        siblings = [slot for x in inputs if 16 * typical_count(x) >= work for slot in read_by[x][-4:]]
        siblings = [] if isinstance(node.op, Contiguous) and node.op.purpose else siblings  # it is made anew on purpose
        if group.scope and not group.inner:  # each trip pays for its launches, so even unrelated maps share one
            siblings = [*in_scope[group.scope][-_MOST_NEIGHBOURS:], *siblings]
        hosts = dict.fromkeys([*sorted(producers, key=lambda slot: -slot.turn), *reversed(siblings)]) if joins else {}
        willing = (x for x in hosts if not wants_a_host(x.group.nodes[-1]))
        slot, reasons = _join_first(willing, group, awaited[node], producers, context.target)
        if slot is None:
            slot = _Slot(group, next(turns), awaited[node])
            in_scope[group.scope].append(slot)
        elif _later(producers, slot) and not slot.feeds_others:
            slot.turn = next(turns)
        slot.sources |= producers - {slot}
        for producer in producers - {slot}:
            producer.feeds_others = True
        made_by[node] = slot
        for x in inputs:
            read_by[x].append(slot)
            if made_by.get(x, slot) is not slot:
                reason = reasons.get(made_by[x], _JOINED_ANOTHER if fuse else _DISABLED)
                slot.group.boundaries.append(Boundary(node, x, reason))

    groups = [slot.group for slot in sorted(set(made_by.values()), key=lambda slot: slot.turn)]
    if fuse:
        groups = join_tallies(groups, context.target)
        read_fewer(groups)
    groups = _without_unread_stores(groups, roots)
    mark_overwrites(groups, dict(zip(roots[len(roots) - len(context.updated) :], context.updated)))
    if fuse and in_place:
        mark_reuses(groups, roots)
        mark_donations(groups, roots)
        groups = mark_carries(groups)
    return groups


def _hoisted(nodes: Sequence[Tensor], roots: Sequence[Tensor], fixed: set[Tensor]) -> set[Tensor]:
    """The fixed nodes on the way to one that is not. They are computed once, and again after a variable changes."""
    hoisted: set[Tensor] = set()
    for node in reversed(nodes):
        if node in hoisted or node not in fixed:
            hoisted.update(fixed.intersection(node.inputs))
    per_call = set(roots)
    for node in nodes:
        if not per_call.isdisjoint(node.inputs):
            per_call.add(node)
    hoisted -= per_call
    # A kernel's results go together.
    further = [node for node in nodes if isinstance(node.op, (BiasGradient, FurtherResult))]
    return hoisted | {node for node in further if node.inputs[0] in hoisted}


def _join_first(
    hosts: Iterable[_Slot], guest: Group, awaited: int, producers: set[_Slot], target: Target
) -> tuple[_Slot | None, dict[_Slot, str]]:
    """The first host that takes `guest` in, and why each one before it did not."""
    reasons: dict[_Slot, str] = {}
    for host in hosts:
        try:
            _check_exchanges(host, guest, awaited)
            check_kinds(host.group, guest)
            earlier = _order(host, guest, producers)
            host.group = merge(host.group, guest, target)
        except Refusal as reason:
            reasons[host] = str(reason)
        else:
            for slot, turn in earlier.items():
                slot.turn = turn
            return host, reasons
    return None, reasons


def _check_exchanges(host: _Slot, guest: Group, awaited: int) -> None:
    if awaited and not {x for x in host.group.outputs if isinstance(x.op, Exchange)}.isdisjoint(guest.inputs):
        raise Refusal("reads that kernel's result only after the ranks have exchanged it")
    if host.round != awaited:
        raise Refusal("also waits for an exchange between the ranks, which that kernel does not need")


def _order(host: _Slot, guest: Group, producers: set[_Slot]) -> dict[_Slot, Fraction]:
    """The turns that other kernels have to take instead of their own."""
    if host.group.bias_gradient is not None and host.group.bias_gradient in set(guest.inputs):
        raise Refusal("reads the bias gradient, which is not complete until that kernel ends")
    if host.group.results and not set(host.group.results).isdisjoint(guest.inputs):
        raise Refusal("reads a further result of that kernel, which other work-items write")
    if (earlier := _turns_before(host, producers) if host.feeds_others else {}) is None:
        raise Refusal(
            "also needs a third kernel's result, and that kernel cannot wait for it while others read from it"
        )
    return earlier


def _later(producers: Iterable[_Slot], host: _Slot) -> list[_Slot]:
    return sorted((x for x in producers if x.turn >= host.turn and x is not host), key=lambda x: x.turn)


def _turns_before(host: _Slot, producers: set[_Slot]) -> dict[_Slot, Fraction] | None:
    """New turns for those that come too late, if they are slight and need nothing of `host`, as a loss's scale."""
    moved = post_order(_later(producers, host), lambda x: _later(x.sources, host) if _is_slight(x, host) else ())
    if not all(_is_slight(x, host) and host not in x.sources for x in moved):
        return None
    first = max((x.turn for slot in moved for x in slot.sources if x.turn < host.turn), default=host.turn - 1)
    step = Fraction(host.turn - first) / (len(moved) + 1)
    return {slot: first + step * number for number, slot in enumerate(moved, 1)}


def _is_slight(slot: _Slot, host: _Slot) -> bool:
    own, others = (typical_extent([*x.group.outer, *x.group.inner]) for x in (slot, host))
    alike = (slot.round, slot.group.scope, slot.group.round) == (host.round, host.group.scope, host.group.round)
    return alike and slot.group.anchor is None and _SLIGHT * own <= others


def _without_unread_stores(groups: Sequence[Group], roots: Sequence[Tensor]) -> list[Group]:
    wanted, kept = set(roots), []
    for group in reversed(groups):
        wanted.update(x for end in group.results for x in scattered_versions(end))
        group.stores = [store for store in group.stores if store.tensor in wanted]
        if wanted.intersection(group.outputs):
            wanted.update(group.inputs)
            kept.append(group)
    return kept[::-1]
