"""A graph's whole way to its kernels. The runtime needs only the `Program` that is assembled from it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from operator import attrgetter

from axfuse.codegen.emit.kernel import GroupKernel
from axfuse.codegen.generate import Generator
from axfuse.codegen.memory_plan import Slot, byte_size, lifetimes, with_heirs
from axfuse.codegen.nesting import bodies_in, kernels_in, nested
from axfuse.codegen.passed_numbers import pass_numbers
from axfuse.graph.binding import BoundGraph
from axfuse.graph.collector import collector_paused
from axfuse.graph.lengths import last_round
from axfuse.graph.primitives.loops import Handover
from axfuse.graph.tensor import sizes
from axfuse.graph.walk import in_order, walks_remembered
from axfuse.passes.context import Context
from axfuse.passes.fusion.bundles import bundle
from axfuse.passes.fusion.carries import scattered_versions
from axfuse.passes.fusion.groups import Group
from axfuse.passes.pipeline import operations, optimise
from axfuse.passes.rewrites.sparse_updates import ScatterInPlace
from axfuse.passes.sharding.collectives import between_rounds, collectives

_ROUND = attrgetter("round")


class Compilation:
    """The stages, groups and kernels, all tied to the graph. Making one needs no device and allocates nothing.

    `roots` are the outputs, the measured lengths, the exchanges, and the next values of `context.updated`.
    """

    @collector_paused()
    @walks_remembered()
    def __init__(self, graph: BoundGraph, context: Context, disabled: Collection[str] = ()) -> None:
        self.graph, self.context, self.inputs, roots = graph, context, list(graph.inputs), graph.roots
        self.op_count = len(operations(in_order(roots)))
        outputs = len(roots) - len(context.updated)
        # A rank whose slice is empty reads few of the exchanges, but has to take part in all.
        taken = set(roots)
        extra = [*graph.measures.values(), *(node for node, _ in collectives(roots) if node not in taken)]
        self.optimised = optimise([*roots[:outputs], *extra, *roots[outputs:]], context, disabled, outputs)
        self.roots, self.rewrites = self.optimised.roots, self.optimised.rewrites
        self.outputs, self.next_values = self.roots[:outputs], self.roots[outputs + len(extra) :]
        self.measures = dict(zip(graph.measures, self.roots[outputs:]))
        self.in_place = {root for root in self.roots if isinstance(root.op, ScatterInPlace)}
        self.in_place.update(new for group in self.optimised.groups for new in group.overwrites.values())
        self.exchanges = collectives(self.roots)

        groups = self.optimised.groups
        pass_numbers(groups, context.target)
        generator = Generator(context.target, self.roots, {x for each in groups if each.hoisted for x in each.outputs})
        self.setup_kernels = [kernel for group in groups if group.hoisted for kernel in generator.kernels([group])]

        def kernels_of(run: list[Group]) -> list[GroupKernel]:
            launches = self._launches(run, "fuse_kernels" not in disabled)
            return [kernel for launch in launches for kernel in generator.kernels(launch)]

        each_call = sorted((group for group in groups if not group.hoisted), key=_ROUND)
        if self.exchanges and any(group.scope for group in each_call):  # no loop may cut a round in two
            each_call = [group for run in between_rounds(each_call, self.roots) for group in run]
        self.items = nested(each_call, kernels_of)
        self.kernels = sorted(kernels_in(self.items), key=self.commits)
        self.launches = [*self.setup_kernels, *self.kernels]

        read_each_call = {tensor for kernel in self.kernels for tensor in kernel.arguments}
        self.prepared = [x for k in self.setup_kernels for x in k.arguments if x in k.outputs and x in read_each_call]
        written = {tensor for kernel in self.launches for tensor in kernel.outputs}
        # What a scatter writes in the place of a loop's next value, with that value
        self.in_carries = {
            x: end
            for group in groups
            for end in group.results
            for x in scattered_versions(end)[1 if group.overwrites_carry else -1 :]
        }
        temporary = {
            x for x in written - {*self.roots, *self.prepared, *self.in_carries} if not isinstance(x.op, Handover)
        }
        self.lifetimes = lifetimes(self.launches, temporary, [kernels_in(body.items) for body in bodies_in(self.items)])
        # A caller cannot supply the memory of a result whose size is not known yet.
        late = [*self.measures.values(), *(x for x in self.outputs if any(map(last_round, sizes(x))))]
        heirs = {old: new for group in groups for old, new in group.reuses.items() if old in temporary}
        self.donors = {new: old for group in groups for old, new in group.reuses.items() if old not in temporary}
        self.slots = [*with_heirs(self.lifetimes, heirs), *(Slot([byte_size(x)], {x: 0}) for x in late)]

    def commits(self, kernel: GroupKernel) -> bool:
        """Whether it writes into a variable, and so has to wait until the call has succeeded."""
        return kernel.groups[0].late or not kernel.outputs.isdisjoint(self.in_place)

    def _launches(self, groups: Sequence[Group], share: bool) -> list[list[Group]]:
        """The groups of each launch."""
        if self.exchanges:
            runs = [*between_rounds([x for x in groups if not x.late], self.roots), [x for x in groups if x.late]]
        else:
            runs = [list(run) for _, run in itertools.groupby(groups, attrgetter("round", "late"))]
        if not share:
            return [[group] for run in runs for group in run]
        return [launch for run in runs for launch in bundle(run, self.context.target)]
