"""The verifier accepts what the compiler makes, and names each fault that is planted in it."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import CPU, GPU, Leaves, output_of, planned, start_python
from template_cases import EVERY_TEMPLATE

import axfuse as af
from axfuse.codegen import memory_plan
from axfuse.codegen.assembly import Assembly
from axfuse.codegen.program import PREPARED, TEMPORARY, WRITTEN, Message, Receive, Send
from axfuse.codegen.verify import verify_compilation, verify_program, verify_schedule


def chain():
    """Four kernels in a row, of which the first runs in the setup."""
    make = Leaves()
    return planned(af.exp(af.sin(af.tanh(make.weight(A=64)) * make.data(A=64))), disable=("fuse_kernels",))


@pytest.fixture
def program():
    return Assembly(chain()).program


def result_of(program, launch):
    (number,) = program.buffers_of(launch, WRITTEN)
    return number


def with_buffer(program, launch, **fields):
    """The result of `launch` is changed."""
    buffers, number = list(program.buffers), result_of(program, launch)
    buffers[number] = buffers[number]._replace(**fields)
    return program._replace(buffers=buffers)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_every_template_passes(target):
    plan = planned([output for case in EVERY_TEMPLATE for output in case()], target=target)
    assert plan.slots and plan.setup_kernels
    verify_compilation(plan)


SCHEDULES = {
    "cycle": lambda a, b, c, d: [[a], [replace(b, operands=(*b.operands, *d.values))], [c], [d]],
    "read before it is written": lambda a, b, c, d: [[a], [c], [b], [d]],
    "before it is written": lambda a, b, c, d: [[a], [b, c], [d]],
    "two writers": lambda a, b, c, d: [[a], [b], [replace(b)], [c], [d]],
    "no writer": lambda a, b, c, d: [[a], [c], [d]],
    "the setup reads": lambda a, b, c, d: [[a], [b], [replace(c, hoisted=True)], [d]],
}


@pytest.mark.parametrize("fault", SCHEDULES)
def test_a_fault_in_a_schedule(fault):
    groups = chain().optimised.groups
    verify_schedule([[group] for group in groups])
    with pytest.raises(AssertionError, match=fault):
        verify_schedule(SCHEDULES[fault](*groups))


def in_one_place(program, **fields):
    for launch in program.steps[:2]:
        program = with_buffer(program, launch, place=0, offset=0)
    return with_buffer(program, program.steps[0], **fields)


PROGRAMS = {
    "read before it is written": lambda p: p._replace(steps=p.steps[::-1]),
    "two writers": lambda p: p._replace(steps=[p.steps[0], *p.steps]),
    "no writer": lambda p: p._replace(steps=p.steps[:-1]),
    "overwritten": lambda p: with_buffer(p, p.steps[0], role="input"),
    "overlaps": lambda p: in_one_place(p._replace(slots=[1024]), offset=252),
    "past the end": lambda p: with_buffer(p, p.steps[0], offset=4),
    "does not start its slot": lambda p: with_buffer(p, p.steps[0], size="s0", offset=256),
    "outlast the setup": lambda p: with_buffer(p._replace(slots=[*p.slots, 256]), p.setup[0], role=TEMPORARY, place=2),
}


@pytest.mark.parametrize("fault", PROGRAMS)
def test_a_fault_in_a_program(fault, program):
    assert program.buffers[result_of(program, program.setup[0])].role == PREPARED
    verify_program(program)
    with pytest.raises(AssertionError, match=fault):
        verify_program(PROGRAMS[fault](program))


def test_temporaries_may_touch_unless_the_first_has_an_open_size(program):
    touching = with_buffer(in_one_place(program._replace(slots=[512])), program.steps[1], offset=256)
    verify_program(touching)
    with pytest.raises(AssertionError, match="overlaps"):
        verify_program(with_buffer(touching, program.steps[0], size="s0"))


@pytest.mark.parametrize(
    ("order", "fault"),
    [
        ("send write receive read", "sent before it is written"),
        ("write receive send read", "received before it is sent"),
        ("write send read receive", "read before it is received"),
    ],
)
def test_a_fault_in_an_exchange(program, order, fault):
    write, read, last = program.steps
    number = result_of(program, write)
    steps = {"write": write, "send": Send(number, urgent=True), "receive": Receive(0), "read": read}
    program = program._replace(messages=[Message([number], None, 0)])
    verify_program(program._replace(steps=[*steps.values(), last]))
    with pytest.raises(AssertionError, match=fault):
        verify_program(program._replace(steps=[*map(steps.get, order.split()), last]))


def test_a_variable_that_changes_before_the_call_has_succeeded():
    make = Leaves()
    table = make.weight(V=50, D=6)
    rows = af.take(table, make.given(np.array([7, 49], "int32"), "T"), "V")
    program = Assembly(planned(rows, {table: table - 0.5 * af.grad(af.sum(rows * rows, ("T", "D")), table)})).program
    verify_program(program)
    with pytest.raises(AssertionError, match="before the call has succeeded"):
        verify_program(program._replace(steps=[*program.steps, *program.commit], commit=[]))


def test_a_memory_plan_that_hands_memory_on_too_soon(monkeypatch):
    bits = memory_plan._bits
    monkeypatch.setattr(memory_plan, "_bits", lambda first, last: bits(first, max(last - 1, first)))
    with pytest.raises(AssertionError, match="overlaps"):
        verify_compilation(chain())


def test_networkx_is_imported_only_when_it_is_needed():
    script = "import sys, axfuse.codegen.verify; print('networkx' in sys.modules)"
    assert output_of(start_python(script)) == "False\n"
