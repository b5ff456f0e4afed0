"""A relay on NVIDIA's GPUs. Each of its work-groups stays on a compute unit, and acts as several of a function's.

A stage has up to one piece for each unit. A work-group draws a ticket for the next piece, and waits until the pieces of
all earlier stages are done. Only work-groups that run hold tickets, so none waits for one that has not started, however
little of the GPU the launch gets.

The last warp, which most often has no work, draws and waits. Meanwhile the others fetch the stage's code and arguments.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from string import Template
from typing import NamedTuple

from axfuse.codegen.program import READ, RELAY_FLOATS, RELAY_GROUP, RELAY_TABLE_BYTES, WRITTEN, Kernel, Launch
from axfuse.runtime.build.hidden_ptx import HIDDEN
from axfuse.runtime.build.relay_kernel import BUILT_IN, OWN, RelayKind, arguments_of

_SEAT_BARRIERS = 14  # of 16. The first is the work-group's, and the last opens a stage.
_WITH_TENSOR_CORES = 384
_FEWEST_WITH_TILES = 4  # launches
_SMALLEST_TILE = 4 * 4  # floats of one work-item
_FEWEST_IN_PIECE = 256  # work-items of a light function. The units that this leaves free get ready for the next stage.
_BYTES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}
_LOCAL_ARRAYS = re.compile(r"(?m)^ *local (u?([a-z]+)(\d*)) (\w+\[.*\]);(?: *//.*)?$")
_LOCAL_VARIABLE = re.compile(r"(?m)^ *local [^*=;]*;")
_FLOAT_ARRAYS = re.compile(r"(?m)^ *float(\d*) (\w+\[.*\]);$")
_ARRAY = re.compile(r"(\w+)\[(\d+)\]((?:\[\d+\])*)")
_OWN_REGISTERS = re.compile(r"(?m)^.*(setmaxnreg|minnctapersm).*$")  # a relay's warps keep equal shares
_LATE_START = "// Only prepared buffers are touched before this."

_AS_FUNCTIONS = {
    "kernel": "__attribute__((always_inline)) static inline",
    "reqd_work_group_size(x, y, z)": "",
    "get_local_id(dimension)": "local_id",
    "get_group_id(dimension)": "group_id",
    "get_global_id(dimension)": "(group_id * GROUP_SIZE + local_id)",
    "barrier(fence)": "MEET(seat + 1, GROUP_SIZE)",
}
_HIDDEN_PARAMETERS = (
    "const uint local_id, const uint group_id, const uint seat, local char *pool, global long *counters, long awaited"
)

_SOURCE = Template(r"""$shared
#ifndef MEET
#define MEET(number, size) asm volatile("bar.sync %0, %1;" :: "r"((uint)(number)), "r"(size) : "memory")
// A wait that does not end stops the kernel with an error, rather than hang the device.
static inline void await_pieces(global long *counters, const long awaited) {
    long done;
    for (uint tries = 0; ; tries++) {
        asm volatile("ld.acquire.gpu.global.s64 %0, [%1];" : "=l"(done) : "l"(DONE) : "memory");
        if (done >= awaited) break;
        if (tries == 0x4000000) asm volatile("trap;");
    }
}
#define DRAW(to) asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], 1;" : "=l"(to) : "l"(CLAIMS(0)) : "memory")
#define AWAIT_OPENING if (!leads) MEET(15, whole)
#define BESIDE needed = needed_before
#define HAS_STOPPED (await_pieces(counters, awaited), *(volatile global long *)STOPPED_AT == awaited)
// Work-items that are left over take no part. `call` may use its local memory again once all have left it.
// `local_id` seems to change with `group`. Otherwise what all the functions derive from it is kept, and spills.
#define STAGE(size, seats, has_local_memory, call) { \
    const uint seat = seats > 1 ? warp / (size / 32) : 0, groups = items / size; \
    if (warp < seats * size / 32) { \
        _Pragma("unroll 1") \
        for (uint group = piece + seat * pieces; group < groups; group += seats * pieces) { \
            const uint local_id = (me - seat * size + (group >> 31)) & (size & size - 1 ? 1023 : size - 1); \
            call; \
            if (has_local_memory && group + seats * pieces < groups) MEET(seat + 1, size); \
        } \
    } \
}
#endif
$functions
constant uint shapes_MARK[][3] = {$shapes};
__attribute__((reqd_work_group_size($size, 1, 1)))
kernel void relay_MARK($parameters) {
    asm volatile("//^.minnctapersm 1");
    local uint4 memory[$memory];
    global void *local pointers[$table];
    local long numbers[$table], pieces_before[1 + $overlaps];
    local uint turn[4];
    const uint me = get_local_id(0);
    uint warp;
    asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"(warp) : "r"(me >> 5));
    const uint whole = $size;
    const bool leads = warp == whole / 32 - 1;
    $tables
    constant $word *first = script_MARK + start;
    for (; first[1] == $round; first += first[0] + first[2]) {
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int at = 5 * (me % 32 * ($size / 32) + warp); at < first[2]; at += 5 * $size) {
            constant $word *line = first + first[0] + at;
            switch (line[1]) {
                $arithmetic
            }
        }
    }
    if (me == 0) turn[0] = first - script_MARK, pieces_before[0] = pieces_before[$overlaps] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (long ticket = -1;;) {
        if (me == whole - 32) {
            if (ticket < 0) DRAW(ticket);
            // Of the pieces before a stage, it needs those before the stages that it runs beside.
            long awaited = pieces_before[0], needed = pieces_before[$overlaps], needed_before = 0;
            constant $word *line = script_MARK + turn[0], *next;
            for (; line < script_MARK + end; line = next) {
                next = line + line[0];
                if (line[1] < 0) {
                    switch (line[1]) {
                        $own
                    }
                    continue;
                }
                constant uint *shape = shapes_MARK[line[1]];
                const uint items = (uint)max(NUMBER(2), 0L);
                const uint pieces = min((uint)(((ulong)items + shape[0] - 1) * shape[1] >> 31), (uint)members);
                if (ticket < awaited + pieces) {
                    turn[1] = ticket - awaited, turn[2] = pieces, turn[3] = items;
                    break;
                }
                needed_before = needed, needed = awaited += pieces;
            }
            turn[0] = line - script_MARK, pieces_before[0] = awaited, pieces_before[$overlaps] = needed;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (turn[0] >= end) break;
        constant $word *line = script_MARK + turn[0];
        const uint piece = turn[1], pieces = turn[2], items = turn[3];
        ticket = -1;
        if (leads) {
            const bool waits = me == whole - 32 && !shapes_MARK[line[1]][2];
            if (waits) await_pieces(counters, pieces_before[$overlaps]);
            asm volatile("bar.warp.sync 0xffffffff; bar.arrive 15, $size;" ::: "memory");
            // By now others hold the rest of this stage's tickets, so the next is not for work that could start.
            if (waits && !$overlaps && pieces_before[0]) DRAW(ticket);
        }
        switch ((int)line[1]) {
            case 0:
                AWAIT_OPENING;
                for (long at = me; at < NUMBER(5); at += $size)
                    ((global char *)POINTER(3))[at] = ((global char *)POINTER(4))[at];
                break;
            case 1:
                AWAIT_OPENING;
                if (me == 0 && !*(global char *)POINTER(3)) *STOPPED_AT = pieces_before[0] + 1;
                break;
            $stages
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me == 32) asm volatile("red.release.gpu.global.add.u64 [%0], 1;" :: "l"(DONE) : "memory");
    }
    if (me == 0) {
        long gone;
        asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(gone) : "l"(MEMBERS_GONE) : "memory");
        if (gone == members - 1) *DONE = *MEMBERS_GONE = *STOPPED_AT = *CLAIMS(0) = 0;
    }
}
""")


class _Function(NamedTuple):
    source: str
    local_bytes: int
    starts_late: bool  # it has work to do before it needs its inputs, and says where to wait for them


class GpuRelay(RelayKind):
    most_source = 300_000
    stages_at_once, table_length, worth_deriving = 2, 564, 16
    most_pointers = 448  # with the others, they fit the driver's 4,352 bytes of parameters

    def can_call(self, kernel: Kernel) -> bool:
        fits = kernel.group_size <= RELAY_GROUP and kernel.group_size % 32 == 0
        function = _function(kernel)
        fits &= _floats_held(kernel) <= RELAY_FLOATS and function.local_bytes <= self._room
        return fits and not _LOCAL_VARIABLE.search(function.source)  # the seats would share it

    def is_worth(self, functions: Sequence[Kernel]) -> bool:
        """A kernel that keeps a tile of sums is slower as a stage, which only several spared launches make up for."""
        return len(functions) >= (_FEWEST_WITH_TILES if any(map(_has_tile, functions)) else 2)

    def gains_beside(self, first: Launch, second: Launch) -> bool:
        return True

    @property
    def _room(self) -> int:
        return self.target.most_local_bytes - RELAY_TABLE_BYTES

    def _group_size(self, functions: Sequence[Kernel]) -> int:
        """Tensor cores are better served by fewer work-items with more registers."""
        wanted = _WITH_TENSOR_CORES if any("mma" in kernel.source for kernel in functions) else RELAY_GROUP
        return max(wanted, *(kernel.group_size for kernel in functions))

    def _source(
        self, functions: Sequence[Kernel], types: Mapping[str, str], tables: Sequence[str], **parts: str
    ) -> str:
        whole = self._group_size(functions)
        texts = [f"#define {macro} {text}" for macro, text in _AS_FUNCTIONS.items()]
        awaited = f"pieces_before[{parts['overlaps']}]"
        shapes, stages, memory = [_shape(1, starts_late=False)] * len(BUILT_IN), [], 16
        for number, kernel in enumerate(functions, len(BUILT_IN)):
            (source, own, starts_late), size = _function(kernel), kernel.group_size
            seats = 1 if starts_late else min(whole // size, _SEAT_BARRIERS, self._room // max(own, 1))
            memory = max(memory, seats * own)
            texts += [f"#define GROUP_SIZE {size}", source, "#undef GROUP_SIZE"]
            together = 1 if _has_tile(kernel) else min(max(_FEWEST_IN_PIECE // size, 1), seats)
            shapes.append(_shape(size * together, starts_late))
            hidden = f"local_id, group, seat, (local char *)memory + seat * {own}, counters, {awaited}"
            fetched, names = _fetched(kernel)
            stage = f"STAGE({size}, {seats}, {own > 0:d}, {kernel.name}_MARK({', '.join([hidden, *names])}))"
            stages.append(f"case {number}: {{ {fetched} AWAIT_OPENING; {stage}; break; }}")
        texts += [f"#undef {macro.partition('(')[0]}" for macro in _AS_FUNCTIONS]
        each = -(-len(tables) * 32 // whole)  # the warps share out the filling of the tables
        shares = enumerate(" ".join(tables[at : at + each]) for at in range(0, len(tables), each or 1))
        return _SOURCE.substitute(
            parts,
            functions="\n".join(texts),
            shapes=", ".join(shapes),
            stages="\n".join(stages),
            tables="\n".join(f"if (me == {32 * warp}) {{ {share} }}" for warp, share in shares),
            memory=memory // 16,
            size=whole,
            round=OWN["round"],
        )


def _shape(in_piece: int, starts_late: bool) -> str:
    """The fewest work-items of a piece come with their reciprocal, since every stage would wait for a division."""
    return f"{{{in_piece}, {-(-(2**31) // in_piece)}u, {starts_late:d}}}"


def _fetched(kernel: Kernel) -> tuple[str, list[str]]:
    """Statements that put a stage's arguments into variables, and their names."""
    names = [f"given{number}" for number in range(len(kernel.parameters))]
    types = ["global void *" if kind in (READ, WRITTEN) else "long " for kind in kernel.parameters]
    return " ".join(map("{}{} = {};".format, types, names, arguments_of(kernel))), names


@lru_cache(1024)
def _function(kernel: Kernel) -> _Function:
    """Its local arrays become pointers into the relay's memory, which the functions use in turn."""
    used = 0

    def pointers(declaration: re.Match[str]) -> str:
        nonlocal used
        kind, scalar, lanes, arrays = declaration.groups()
        lines = []
        for name, first, rest in _ARRAY.findall(arrays):
            lines.append(f"local {kind} (*const {name}){rest} = (local {kind} (*){rest})(pool + {used});")
            used += -(-_count(first, rest) * _BYTES[scalar] * int(lanes or 1) // 128) * 128
        return "\n".join(lines)

    source = _OWN_REGISTERS.sub("", _LOCAL_ARRAYS.sub(pointers, kernel.source))
    source = source.replace(f"{kernel.name}(", f"{kernel.name}_MARK({_HIDDEN_PARAMETERS},")
    if starts_late := _LATE_START in source:
        # The copy engine has to see what others wrote, and no load may be moved above the wait.
        fence = f'asm volatile("{HIDDEN}fence.proxy.async.global;");'
        wait = f"if (local_id == 0) {{ await_pieces(counters, awaited); {fence} }}"
        source = source.replace(_LATE_START, wait).replace("*restrict ", "*")
    return _Function(source, used, starts_late)


def _has_tile(kernel: Kernel) -> bool:
    return _floats_held(kernel) >= _SMALLEST_TILE or "mma" in kernel.source


def _floats_held(kernel: Kernel) -> int:
    found = _FLOAT_ARRAYS.findall(kernel.source)
    return sum(int(lanes or 1) * _count(*array[1:]) for lanes, arrays in found for array in _ARRAY.findall(arrays))


def _count(first: str, rest: str) -> int:
    return int(first) * math.prod(map(int, re.findall(r"\d+", rest)))
