"""A relay is a CPU's kernel that has other kernels as functions, and calls them as a script says.

Its work-items are threads, which share out each stage and then wait until that is done. They take over each other's
shares, so none waits for one that has not started. A function computes the same whoever calls it, so results repeat.

A line of the script is its own length, what to do, and the operands. From 0 up that is a function, and the line is a
stage, with its work-items first. A pointer is given by its place in a thread's table of them. A number `2 * n` stands
for n, and `2 * n + 1` for place n in the table of numbers. Each table starts with the relay's parameters.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from string import Template

from axfuse.codegen.program import INT, LONG, READ, START, WRITTEN, Kernel
from axfuse.graph.digest import digest
from axfuse.runtime.build.entry_points import as_functions

MOST = {WRITTEN: 76, START: 16, LONG: 32}  # with four more, they fit the 128 parameters that every device takes
FIRST = {WRITTEN: 0, START: 0, LONG: MOST[START]}  # the places of each kind in its table
OWN_PLACES, TABLE = 76, 192  # from where a script may write to a table, and its length

# What each thread does for itself, so a thread that starts late comes by the same way
_OWN = {
    "add": "RESULT = NUMBER(3) + NUMBER(4)",
    "multiply": "RESULT = NUMBER(3) * NUMBER(4)",
    "divide": "RESULT = floor_quotient(NUMBER(3), NUMBER(4))",
    "least": "RESULT = min(NUMBER(3), NUMBER(4))",
    "greatest": "RESULT = max(NUMBER(3), NUMBER(4))",
    "differ": "RESULT = NUMBER(3) != NUMBER(4)",
    "point": "POINTER(2) = (global char *)POINTER(3) + NUMBER(4)",
    "jump_if_equal": "if (NUMBER(3) == NUMBER(4)) next = line + line[2]",
    "jump_if_stopped": "if (__atomic_load_n(STOPPED_AT, __ATOMIC_RELAXED) == awaited) next = line + line[2]",
}
OWN = {name: -1 - number for number, name in enumerate(_OWN)}
# The stages that every relay has, before its functions
_BUILT_IN = {
    "copy": "copy_bytes(POINTER(3), POINTER(4), NUMBER(5))",
    "stop_unless": "if (!*(global char *)POINTER(3)) __atomic_store_n(STOPPED_AT, awaited, __ATOMIC_RELAXED)",
}
BUILT_IN = {name: number for number, name in enumerate(_BUILT_IN)}

_APART = 128  # bytes between counters, so that no two share a cache line or a pair of them
_SOURCE = Template("""$functions
#ifndef HAS_relay
#define HAS_relay
#define POINTER(place) pointers[line[place]]
#define NUMBER(place) (line[place] & 1 ? numbers[line[place] >> 1] : line[place] >> 1)
#define RESULT numbers[line[2] >> 1]
#define DONE counters
#define THREADS_GONE (counters + $apart)
#define STOPPED_AT (counters + 2 * $apart)
#define CLAIMS(share) (counters + (3 + (share)) * $apart)
static inline long floor_quotient(const long a, const long b) {
    return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}
static inline void copy_bytes(global char *to, global const char *from, const long size) {
    long at = 0;
    for (; at + 64 <= size; at += 64) *(global int16 *)(to + at) = *(global const int16 *)(from + at);
    for (; at < size; at++) to[at] = from[at];
}
#endif
constant long script_$mark[] = {$script};
__attribute__((vec_type_hint(float4)))
__attribute__((reqd_work_group_size(1, 1, 1)))
kernel void relay_$mark(
    $parameters
    global long *counters, const int start, const int end, const int threads
) {
    global void *pointers[$table];
    long numbers[$table];
    $tables
    const int me = get_global_id(0);
    long opened = 0, awaited = 0;
    for (constant long *line = script_$mark + start, *next; line < script_$mark + end; line = next) {
        next = line + line[0];
        if (line[1] < 0) {
            switch (line[1]) {
                $own
            }
            continue;
        }
        const long items = NUMBER(2);
        if (items <= 0) continue;
        const int shares = min(items, (long)threads), pieces = min((items + shares - 1) / shares, 8L);
        const int all = shares * pieces;
        awaited += all;
        for (uint turn = 0; __atomic_load_n(DONE, __ATOMIC_ACQUIRE) < awaited; turn++) {
            // The others get time to start on their own shares, whose data is in their caches.
            if (turn % 256 || (!turn && me >= shares)) continue;
            const int share = (me + turn / 256) % shares;
            long done = 0, seen = __atomic_load_n(CLAIMS(share), __ATOMIC_RELAXED);
            while (seen < opened + pieces) {
                const long claim = max(seen, opened) + 1, piece = share * pieces + claim - 1 - opened;
                if (!__atomic_compare_exchange_n(CLAIMS(share), &seen, claim, 0, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED))
                    continue;
                for (long item = items * piece / all, last = items * (piece + 1) / all; item < last; item++) {
                    switch (line[1]) {
                        $stages
                    }
                }
                seen = claim;
                done++;
            }
            if (done) __atomic_fetch_add(DONE, done, __ATOMIC_ACQ_REL);
        }
        opened += pieces;
    }
    if (__atomic_add_fetch(THREADS_GONE, 1, __ATOMIC_ACQ_REL) == threads) {
        for (global long *counter = counters; counter < CLAIMS(threads); counter += $apart) *counter = 0;
    }
}
""")


def counter_bytes(threads: int) -> int:
    """The counters start as zeros, and each launch leaves them so."""
    return (threads + 3) * _APART


def relay_kernel(functions: Sequence[Kernel], script: Sequence[int], counts: Mapping[str, int]) -> Kernel:
    """After so many parameters of each kind, it takes the counters, a range of the script, and its work-items."""
    words = ", ".join(map(str, script))
    recipe = [_SOURCE.template, *_OWN.values(), *_BUILT_IN.values(), words, str(counts)]
    mark = digest(*recipe, *(each.name for each in functions))[:12]
    given = [(kind, f"{kind}{n}", FIRST[kind] + n) for kind, count in counts.items() for n in range(count)]
    calls = [f"{each.name}_{mark}(item{_arguments(each)})" for each in functions]
    source = _SOURCE.substitute(
        functions=as_functions(functions, f"_{mark}"),
        mark=mark,
        script=words,
        apart=_APART // 8,
        table=TABLE,
        parameters=" ".join(f"{'global void *' if kind == WRITTEN else 'long '}{name}," for kind, name, _ in given),
        tables=" ".join(f"{'pointers' if kind == WRITTEN else 'numbers'}[{at}] = {name};" for kind, name, at in given),
        own="\n".join(f"case {OWN[name]}: {text}; break;" for name, text in _OWN.items()),
        stages="\n".join(f"case {n}: {text}; break;" for n, text in enumerate([*_BUILT_IN.values(), *calls])),
    )
    kinds = "".join(kind for kind, _, _ in given) + WRITTEN + INT * 3
    return Kernel(f"relay_{mark}", source, kinds, group_size=1, lone_items=False)


def _arguments(function: Kernel) -> str:
    macros = ["POINTER" if kind in (READ, WRITTEN) else "NUMBER" for kind in function.parameters]
    return "".join(f", {macro}({place})" for place, macro in enumerate(macros, 3))
