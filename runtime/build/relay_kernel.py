"""A relay is a kernel that has other kernels as functions, and calls them as a script says.

A function computes the same whoever calls it, so results repeat. cpu_relay.py and gpu_relay.py share out the work.

A line of the script is its own length, what to do, and the operands. From 0 up that is a function, and the line is a
stage, with its work-items first. A pointer is given by its place in a table of them. A number `2 * n` stands for n, and
`2 * n + 1` for place n in the table of numbers. Each table starts with the relay's parameters.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from axfuse.codegen.program import INT, LONG, READ, START, WRITTEN, Kernel, Launch
from axfuse.graph.digest import digest
from axfuse.passes.target import Target

_ARITHMETIC = {
    "add": "RESULT = NUMBER(3) + NUMBER(4)",
    "multiply": "RESULT = NUMBER(3) * NUMBER(4)",
    "divide": "RESULT = floor_quotient(NUMBER(3), NUMBER(4))",
    "least": "RESULT = min(NUMBER(3), NUMBER(4))",
    "greatest": "RESULT = max(NUMBER(3), NUMBER(4))",
    "differ": "RESULT = NUMBER(3) != NUMBER(4)",
    "shift": "RESULT = shift_for(NUMBER(3), NUMBER(4))",
    "reciprocal": "RESULT = NUMBER(3) > 0 ? ((1L << shift_for(NUMBER(3), NUMBER(4))) - 1) / NUMBER(3) + 1 : 0",
}
# What each member of a relay does for itself, so one that starts late comes by the same way
_OWN = {
    **_ARITHMETIC,
    "round": "",  # so many words after it are arithmetic in any order, which a work-group shares out
    "beside": "BESIDE",  # the stage after this line need not wait for those that the one before it runs with
    "point": "POINTER(2) = (global char *)POINTER(3) + NUMBER(4)",
    "jump_if_equal": "if (NUMBER(3) == NUMBER(4)) next = line + line[2]",
    # After their count come pairs of pointers that change places. The rest are pointers, each with its step.
    "move_on": """{
        int at = 3;
        for (; at < 3 + line[2]; at += 2) {
            global void *const first = POINTER(at);
            POINTER(at) = POINTER(at + 1), POINTER(at + 1) = first;
        }
        for (; at < line[0]; at += 2) POINTER(at) = (global char *)POINTER(at) + NUMBER(at + 1);
    }""",
    "count_and_repeat": "if (++numbers[line[3] >> 1] != NUMBER(4)) next = line + line[2]",
    "jump_if_stopped": "if (HAS_STOPPED) next = line + line[2]",
}
OWN = {name: -1 - number for number, name in enumerate(_OWN)}
# The stages that every relay has, before its functions
BUILT_IN = {"copy": 0, "stop_unless": 1}

_APART = 128  # bytes between counters, so that no two share a cache line or a pair of them
_SHARED = f"""#ifndef HAS_relay
#define HAS_relay
#define POINTER(place) pointers[line[place]]
#define NUMBER(place) (line[place] & 1 ? numbers[line[place] >> 1] : (long)line[place] >> 1)
#define RESULT numbers[line[2] >> 1]
#define APART {_APART // 8}
#define DONE counters
#define MEMBERS_GONE (counters + APART)
#define STOPPED_AT (counters + 2 * APART)
#define CLAIMS(share) (counters + (3 + (share)) * APART)
static inline long floor_quotient(const long a, const long b) {{
    return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}}
static inline long shift_for(const long divisor, const long bits) {{
    return bits + 64 - clz(max(divisor - 1, 0L));
}}
#endif"""
CONSTANT_BYTES = 2**16  # that every device has for the scripts of one built program
MOST_WORDS = CONSTANT_BYTES // 8 - 256


class RelayKind(ABC):
    """Its members are threads or work-groups, at most one for each compute unit."""

    most_source: int  # characters in one relay, so that a large program is still built by several processes
    most_pointers: int
    stages_at_once = 1  # for which there are members, since those of the next get ready meanwhile
    table_length: int  # of the pointers and of the numbers. A script may write to the places after the parameters
    worth_deriving = 0  # with more scalars than this, scripts work them out sooner than the host sets them

    def __init__(self, target: Target) -> None:
        self.target = target
        self.most = {WRITTEN: self.most_pointers, START: 16, LONG: 32}  # parameters, beside the four of every relay
        self.first = {WRITTEN: 0, START: 0, LONG: self.most[START]}  # the places of each kind in its table
        self.first_own = {kind: self.first[kind] + self.most[kind] for kind in (WRITTEN, LONG)}

    @property
    def counter_bytes(self) -> int:
        """They start as zeros, and each launch leaves them so."""
        return (self.target.units + 3) * _APART

    @abstractmethod
    def can_call(self, kernel: Kernel) -> bool: ...

    def is_worth(self, functions: Sequence[Kernel]) -> bool:
        """Whether launches of these, one after the other, are reason enough to build a relay."""
        return len(functions) > 1

    @abstractmethod
    def gains_beside(self, first: Launch, second: Launch) -> bool:
        """Whether two stages that need not wait for each other should run together."""

    @abstractmethod
    def _group_size(self, functions: Sequence[Kernel]) -> int: ...

    @abstractmethod
    def _source(
        self, functions: Sequence[Kernel], types: Mapping[str, str], tables: Sequence[str], **parts: str
    ) -> str:
        """Its names end in MARK. `types` has the type of each parameter, by its name."""

    def kernel(self, functions: Sequence[Kernel], script: Sequence[int], counts: Mapping[str, int]) -> Kernel:
        """After so many parameters of each kind, it takes the counters, a range of the script, and its members."""
        given = [(kind, f"{kind}{n}", self.first[kind] + n) for kind, count in counts.items() for n in range(count)]
        parameters = {name: "global void *" if kind == WRITTEN else "long " for kind, name, _ in given}
        parameters |= {"counters": "global long *", **dict.fromkeys(["start", "end", "members"], "const int ")}
        word = "int" if max(map(abs, script)) < 2**31 else "long"
        used = _operations(script)  # on a GPU, even the cases that never run slow every stage
        text = self._source(
            functions,
            parameters,
            [f"{'pointers' if kind == WRITTEN else 'numbers'}[{at}] = {name};" for kind, name, at in given],
            shared=f"{_SHARED}\nconstant {word} script_MARK[{len(script)}] = {{{', '.join(map(str, script))}}};",
            word=word,
            parameters=", ".join(kind + name for name, kind in parameters.items()),
            table=str(self.table_length),
            own=_cases(_OWN, used),
            arithmetic=_cases(_ARITHMETIC, used),
            overlaps=f"{OWN['beside'] in used:d}",
        )
        mark, kinds = digest(text)[:12], "".join(kind for kind, _, _ in given) + WRITTEN + INT * 3
        source = text.replace("_MARK", f"_{mark}")
        return Kernel(f"relay_{mark}", source, kinds, self._group_size(functions), lone_items=False)


def _operations(script: Sequence[int]) -> set[int]:
    found, at = set(), 0
    while at < len(script):
        found.add(script[at + 1])
        at += script[at]
    return found


def _cases(statements: Mapping[str, str], used: set[int]) -> str:
    return "\n".join(f"case {OWN[name]}: {text}; break;" for name, text in statements.items() if OWN[name] in used)


def arguments_of(function: Kernel) -> list[str]:
    """As a stage's line has them."""
    macros = ["POINTER" if kind in (READ, WRITTEN) else "NUMBER" for kind in function.parameters]
    return [f"{macro}({place})" for place, macro in enumerate(macros, 3)]


def is_relay(kernel: Kernel) -> bool:
    return f"script{kernel.name.removeprefix('relay')}[" in kernel.source


def constant_bytes(kernel: Kernel) -> int:
    """With room for a relay's other constants."""
    found = re.search(r"constant (int|long) script_\w+\[(\d+)\]", kernel.source)
    return int(found[2]) * (4 if found[1] == "int" else 8) + 2048 if found else 0
