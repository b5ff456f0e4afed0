"""What compiling ends in: buffers, scalars, kernels and steps, as plain data that refers to no graph.

The compiler and the runtime meet only here, so this module imports nothing of either.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Quantity: TypeAlias = int | str  # a number, or the name of a scalar

INT_REACH = 2**31 - 2**20  # loops and work-groups overshoot their ranges a little
RELAY_GROUP = 512  # work-items of a GPU's relay, which runs many brief launches as one
RELAY_FLOATS = 2**16 // RELAY_GROUP - 32  # that each of those can hold in arrays
RELAY_TABLE_BYTES = 10 * 1024  # of local memory, which a relay needs for itself

# The roles of buffers
INPUT, RESULT = "input", "result"  # bound for each call. A result is an output, or a variable's next value
DONATED = "donated"  # an output that is written over the input whose turn is its `place`. No saved program has one
VARIABLE, CONSTANT = "variable", "constant"  # the program's leaves, whose values the caller supplies
ZEROS = "zeros"
PREPARED = "prepared"  # written by the setup, and read in each call
TEMPORARY = "temporary"
ALIAS = "alias"  # has no memory of its own: a loop says where it lies in each trip
FAULTS = "faults"  # two integers for each lookup: whether it met an index out of range, and that index
UNUSED = "unused"  # has no memory. It is a relay's null pointer, or only a setup used it that ran before saving

# The kinds of a kernel's parameters
READ, WRITTEN = "r", "w"  # the argument is the number of a buffer
START = "s"  # also the number of a buffer; the kernel gets the position of its first element, as a long
INT, UNSIGNED, LONG = "i", "u", "l"  # the argument is a quantity


class Scalar(NamedTuple):
    name: str
    operation: str  # a key of graph.length_operations.OPERATIONS
    left: Quantity
    right: Quantity


class Check(NamedTuple):
    """`left == right`, or `left >= right` if `at_least`. The message may show them as {left} and {right}."""

    left: Quantity
    right: Quantity
    message: str
    at_least: bool


class Buffer(NamedTuple):
    role: str
    dtype: str
    shape: Sequence[Quantity]
    size: Quantity  # in bytes
    label: str  # this and the next two are for errors
    axes: Sequence[str]
    origin: int
    place: int = 0  # the number of a variable's or a constant's leaf, or of a temporary's slot
    offset: int = 0  # in that slot


class Kernel(NamedTuple):
    """`name` and `source` are public. Equal layers have equal sources, and no user text is in them."""

    name: str  # it ends in 12 hexadecimal digits, a digest of the source
    source: str
    parameters: str  # the kind of each
    group_size: int
    lone_items: bool  # its work-items know nothing but their global number

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


class Launch(NamedTuple):
    """It is skipped where there are no work-items."""

    kernel: int
    work_items: Quantity
    arguments: Sequence[Any]  # for the kernel's parameters
    brief: bool = False  # so that the launch itself is a good part of its time


class Message(NamedTuple):
    """Buffers that travel together between the ranks, and are changed in place."""

    buffers: Sequence[int]
    cuts: Sequence[int] | None  # of the first axis, for an all-gather or a reduce-scatter; None for an all-reduce
    lane: int  # each of the lanes 0 and 1 has an order of its own
    scatters: bool = False  # it is a reduce-scatter


class Send(NamedTuple):
    """The buffer is written, so its message can leave once the others are too."""

    buffer: int
    urgent: bool  # the message is complete, and leaves before anything more is launched


class Receive(NamedTuple):
    message: int


class Measure(NamedTuple):
    """Reads lengths back from the device. The steps after it may use them, and the scalars that follow from them."""

    lengths: Mapping[str, int]  # the buffer that holds each
    scalars: Sequence[Scalar]
    checks: Sequence[Check]


class Carry(NamedTuple):
    """Its first value lies in one buffer, and the later ones take turns in the two halves of another.

    One that is updated in place has halves of no size, which lie where its first value does.
    """

    first: int
    halves: int
    current: Sequence[int]  # the aliases through which a trip reads it, and later steps read its last value
    next: int  # an alias


class Stack(NamedTuple):
    whole: int
    row: int  # an alias


class Loop(NamedTuple):
    trip: str  # the scalar that has the position
    limit: Quantity | None
    reverse: bool
    guarded: bool  # a trip starts only while the first carry, a bool, is true
    scalars: Sequence[Scalar]  # those that follow from the position
    carries: Sequence[Carry]
    stacks: Sequence[Stack]
    steps: Sequence[Step]


Step: TypeAlias = Launch | Send | Receive | Measure | Loop


def flat_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """With each loop after its own steps."""
    for step in steps:
        yield from (*flat_steps(step.steps), step) if isinstance(step, Loop) else (step,)


class Lookup(NamedTuple):
    """An op whose indices a kernel checks."""

    axis: str
    length: Quantity
    origin: int


class Update(NamedTuple):
    leaf: int
    buffer: int  # of the next value
    in_place: bool  # that is the variable's own memory, which only the steps of `commit` write


class Program(NamedTuple):
    buffers: Sequence[Buffer]
    slots: Sequence[Quantity]  # the sizes of the allocations in which temporaries take turns
    inputs: Sequence[int]
    outputs: Sequence[int]
    updates: Sequence[Update]
    lengths: Mapping[str, Sequence[int]]  # the scalars that a call gives: for each, an input and one of its axes
    scalars: Sequence[Scalar]  # those that follow from them, in order
    assumptions: Sequence[Check]  # where one fails, the call needs another program
    checks: Sequence[Check]  # where one fails, the call is wrong
    reach: Quantity  # of the kernels' 32-bit indices, which has to stay below INT_REACH
    kernels: Sequence[Kernel]
    setup: Sequence[Launch]  # at the first call, and after a variable that they read has changed
    steps: Sequence[Step]
    commit: Sequence[Launch]  # once the call has succeeded
    messages: Sequence[Message]
    lookups: Sequence[Lookup]
    origins: Sequence[str]  # the lines of the user's program, which buffers and lookups name by number
    rewrites: Mapping[str, int]  # how often each pass fired
    op_count: int

    def launches(self) -> Iterator[Launch]:
        """Those of each call, in order."""
        return (step for step in flat_steps([*self.steps, *self.commit]) if isinstance(step, Launch))

    def buffers_of(self, launch: Launch, kinds: str = READ + WRITTEN) -> list[int]:
        parameters = self.kernels[launch.kernel].parameters
        return [argument for kind, argument in zip(parameters, launch.arguments) if kind in kinds]


_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        Scalar,
        Check,
        Buffer,
        Kernel,
        Launch,
        Message,
        Send,
        Receive,
        Measure,
        Carry,
        Stack,
        Loop,
        Lookup,
        Update,
        Program,
    )
}


def to_json(value: object) -> str:
    """Of anything that JSON can hold, with the records of this module in it."""
    return json.dumps(_tagged(value), separators=(",", ":"))


def from_json(text: str | bytes) -> Any:
    return json.loads(text, object_hook=lambda found: _RECORDS[found["@"]](*found["="]) if "@" in found else found)


def _tagged(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tagged(each) for key, each in value.items()}
    if not isinstance(value, (list, tuple)):
        return value
    parts = [each if isinstance(each, (int, str)) else _tagged(each) for each in value]
    return {"@": type(value).__name__, "=": parts} if type(value).__name__ in _RECORDS else parts
