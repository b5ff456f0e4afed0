"""A relay is a CPU's kernel that has other kernels as functions, and calls them as a script says.

Its work-items are threads, which share out each stage and then wait until that is done. They take over each other's
shares, so none waits for one that has not started. A function computes the same whoever calls it, so results repeat.

A stage of the script is its own length, its function, its work-items and its arguments. A pointer is given by its place
among the relay's. A number `2 * n` stands for n, and `2 * n + 1` for the relay's n-th number.
"""

from __future__ import annotations

from collections.abc import Sequence
from string import Template

from axfuse.codegen.program import INT, LONG, READ, START, WRITTEN, Kernel
from axfuse.graph.digest import digest
from axfuse.runtime.build.entry_points import as_functions

_APART = 128  # bytes between counters, so that no two share a cache line or a pair of them

# Counter 0 has the pieces that are done, counter 1 the threads that have left, and the others the claims on each share.
_SOURCE = Template("""$functions
constant long script_$mark[] = {$script};
#define POINTER(place) pointers[stage[place]]
#define NUMBER(place) (stage[place] & 1 ? numbers[stage[place] >> 1] : stage[place] >> 1)
#define COUNTER(number) (counters + (number) * $apart)
__attribute__((vec_type_hint(float4)))
__attribute__((reqd_work_group_size(1, 1, 1)))
kernel void relay_$mark(
    $parameters
    global int *counters, const int start, const int end, const int threads
) {
    global void *const pointers[] = {$pointers};
    const long numbers[] = {$numbers};
    const int me = get_global_id(0);
    int opened = 0, awaited = 0;
    for (constant long *stage = script_$mark + start; stage < script_$mark + end; stage += stage[0]) {
        const long items = NUMBER(2);
        if (items <= 0) continue;
        const int shares = min(items, (long)threads), pieces = min((items + shares - 1) / shares, 8L);
        const int all = shares * pieces;
        awaited += all;
        for (uint turn = 0; __atomic_load_n(COUNTER(0), __ATOMIC_ACQUIRE) < awaited; turn++) {
            // The others get time to start on their own shares, whose data is in their caches.
            if (turn % 256 || (!turn && me >= shares)) continue;
            const int share = (me + turn / 256) % shares;
            global int *claims = COUNTER(2 + share);
            int done = 0, seen = __atomic_load_n(claims, __ATOMIC_RELAXED);
            while (seen < opened + pieces) {
                const int next = max(seen, opened) + 1, piece = share * pieces + next - 1 - opened;
                if (!__atomic_compare_exchange_n(claims, &seen, next, 0, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) continue;
                for (long item = items * piece / all, last = items * (piece + 1) / all; item < last; item++) {
                    switch (stage[1]) {
                        $cases
                    }
                }
                seen = next;
                done++;
            }
            if (done) __atomic_fetch_add(COUNTER(0), done, __ATOMIC_ACQ_REL);
        }
        opened += pieces;
    }
    if (__atomic_add_fetch(COUNTER(1), 1, __ATOMIC_ACQ_REL) == threads) {
        for (int number = 0; number < threads + 2; number++) *COUNTER(number) = 0;
    }
}
#undef POINTER
#undef NUMBER
#undef COUNTER
""")


def counter_bytes(threads: int) -> int:
    """The counters start as zeros, and each launch leaves them so."""
    return (threads + 2) * _APART


def relay_kernel(functions: Sequence[Kernel], script: Sequence[int], pointers: int, starts: int, longs: int) -> Kernel:
    """After its pointers and numbers, it takes the counters, a range of the script, and how many work-items it has."""
    words = ", ".join(map(str, script))
    mark = digest(_SOURCE.template, *(each.name for each in functions), words, str((pointers, starts, longs)))[:12]
    buffers, numbers = [f"p{n}" for n in range(pointers)], [f"n{n}" for n in range(starts + longs)]
    source = _SOURCE.substitute(
        functions=as_functions(functions, f"_{mark}"),
        mark=mark,
        script=words,
        apart=_APART // 4,
        parameters=" ".join([*(f"global void *{name}," for name in buffers), *(f"long {name}," for name in numbers)]),
        pointers=", ".join(buffers),
        numbers=", ".join(numbers or "0"),
        cases="\n".join(_case(number, each, mark) for number, each in enumerate(functions)),
    )
    kinds = WRITTEN * pointers + START * starts + LONG * longs + WRITTEN + INT * 3
    return Kernel(f"relay_{mark}", source, kinds, group_size=1, lone_items=False)


def _case(number: int, function: Kernel, mark: str) -> str:
    arguments = [
        f", {'POINTER' if kind in (READ, WRITTEN) else 'NUMBER'}({place})"
        for place, kind in enumerate(function.parameters, 3)
    ]
    return f"case {number}: {function.name}_{mark}(item{''.join(arguments)}); break;"
