"""A CPU's relay. Its work-items are threads, which share out each stage and then wait until that is done.

They take over each other's shares, so none waits for one that has not started. One that has waited long calls
Linux's sched_yield, since the thread that it waits for may need its core. PoCL reaches that by assembly, Intel by name.

A launch reports the address of the relay's code, and its arguments as words, so that the host can call it directly.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from string import Template

from axfuse.codegen.program import Kernel, Launch
from axfuse.runtime.build.entry_points import as_functions
from axfuse.runtime.build.relay_kernel import BUILT_IN, OWN, RelayKind, arguments_of

_REPORT_WORDS = 144  # before the counters
_SOURCE = Template("""$functions
$shared
#ifndef HAS_STOPPED
#define BESIDE
#define HAS_STOPPED (__atomic_load_n(STOPPED_AT, __ATOMIC_RELAXED) == awaited)
// PoCL 5 aborts at assembly in the body of a kernel.
static __attribute__((noinline)) void give_way(void) {
    #if defined(__linux__) && defined(__x86_64__)
    long call = 24;
    __asm volatile("syscall" : "+a"(call) :: "rcx", "r11", "memory");
    #elif defined(__linux__) && defined(__aarch64__)
    __asm volatile("mov x8, 124; svc 0" ::: "x0", "x8", "memory");
    #elif defined(ON_LINUX) && defined(__SPIR__)
    int sched_yield(void);
    sched_yield();
    #endif
}
// The pieces of a share get shorter, so that no thread waits long for the last.
static inline long piece_start(const long piece, const long pieces, const long length) {
    return piece + (length - pieces) * piece * (2 * pieces - piece) / (pieces * pieces);
}
static inline void copy_bytes(global char *to, global const char *from, const long size) {
    long at = 0;
    for (; at + 64 <= size; at += 64) *(global int16 *)(to + at) = *(global const int16 *)(from + at);
    for (; at < size; at++) to[at] = from[at];
}
#endif
__attribute__((noinline)) void follow_MARK(const long *given, const int me) {
    $unpacking
    counters += $report;
    global void *pointers[$table];
    long numbers[$table];
    $tables
    long opened = 0, awaited = 0;
    for (constant $word *line = script_MARK + start, *next; line < script_MARK + end; line = next) {
        next = line + line[0];
        if (line[1] < 0) {
            switch (line[1]) {
                $own
            }
            continue;
        }
        const long each = NUMBER(2);
        long items = each;
        for (; next < script_MARK + end && next[1] == $beside; next += 2 + line[0]) items += each;
        constant $word *const first_line = line;
        if (items <= 0) continue;
        const int shares = min(items, (long)members), pieces = min((items + shares - 1) / shares, 8L);
        awaited += shares * pieces;
        for (uint turn = 0; __atomic_load_n(DONE, __ATOMIC_ACQUIRE) < awaited; turn++) {
            // The others get time to start on their own shares, whose data is in their caches.
            if (turn % 256 || (!turn && me >= shares)) continue;
            if (turn >= 16384) give_way();
            const int share = (me + turn / 256) % shares;
            long done = 0, seen = __atomic_load_n(CLAIMS(share), __ATOMIC_RELAXED);
            while (seen < opened + pieces) {
                const long claim = max(seen, opened) + 1, piece = claim - 1 - opened;
                if (!__atomic_compare_exchange_n(CLAIMS(share), &seen, claim, 0, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED))
                    continue;
                const long first = items * share / shares, length = items * (share + 1) / shares - first;
                const long last = first + piece_start(piece + 1, pieces, length);
                for (long number = first + piece_start(piece, pieces, length); number < last; number++) {
                    constant $word *line = first_line;
                    long item = number;
                    for (; item >= each; item -= each) line += 2 + line[0];
                    switch (line[1]) {
                        case 0: copy_bytes(POINTER(3), POINTER(4), NUMBER(5)); break;
                        case 1:
                            if (!*(global char *)POINTER(3)) __atomic_store_n(STOPPED_AT, awaited, __ATOMIC_RELAXED);
                            break;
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
    if (__atomic_add_fetch(MEMBERS_GONE, 1, __ATOMIC_ACQ_REL) == members) {
        for (global long *counter = counters; counter < CLAIMS(members); counter += APART) *counter = 0;
    }
}
#ifdef ON_LINUX
extern constant char code_MARK __asm("follow_MARK");  // OpenCL C has no pointers to functions
#endif
__attribute__((vec_type_hint(float4)))
__attribute__((reqd_work_group_size(1, 1, 1)))
kernel void relay_MARK($parameters) {
    const long given[] = {$words};
    #ifdef ON_LINUX
    if (get_global_id(0) == 0) {
        counters[0] = (long)&code_MARK;
        for (int at = 0; at < sizeof given / 8; at++) counters[1 + at] = given[at];
    }
    #endif
    follow_MARK(given, get_global_id(0));
}
""")


class CpuRelay(RelayKind):
    most_source = 120_000
    table_length = 448
    most_pointers = 76  # with the others, they fit the 128 parameters that every device takes

    @property
    def counter_bytes(self) -> int:
        return 8 * _REPORT_WORDS + super().counter_bytes

    def can_call(self, kernel: Kernel) -> bool:
        return kernel.lone_items

    def gains_beside(self, first: Launch, second: Launch) -> bool:
        """Their work-items are shared out as if of one stage, so they have to be alike."""
        return (first.kernel, first.work_items) == (second.kernel, second.work_items)

    def _group_size(self, functions: Sequence[Kernel]) -> int:
        return 1

    def _source(
        self, functions: Sequence[Kernel], types: Mapping[str, str], tables: Sequence[str], **parts: str
    ) -> str:
        given = [", ".join(["item", *arguments_of(each)]) for each in functions]
        calls = enumerate((f"{each.name}_MARK({own})" for each, own in zip(functions, given)), len(BUILT_IN))
        stages = "\n".join(f"case {number}: {call}; break;" for number, call in calls)
        return _SOURCE.substitute(
            parts,
            words=", ".join(f"(long){name}" for name in types),
            unpacking=" ".join(f"{kind}{name} = ({kind})given[{at}];" for at, (name, kind) in enumerate(types.items())),
            report=_REPORT_WORDS,
            functions=as_functions(functions, "_MARK"),
            tables=" ".join(tables),
            stages=stages,
            beside=OWN["beside"],
        )
