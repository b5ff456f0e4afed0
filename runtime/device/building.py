"""One build by a driver. pyopencl's own would warn of every log, and no thread can safely silence warnings."""

from __future__ import annotations

from collections.abc import Sequence

import pyopencl as cl
from pyopencl._cl import _Program


def built(context: cl.Context, code: str | bytes, options: Sequence[str] = ("-w",)) -> cl.Program:
    """From source, or from a binary, for the context's one device. An error has the driver's log as a note."""
    program = _Program(context, code) if isinstance(code, str) else _Program(context, context.devices, [code])
    try:
        program._build(options=" ".join(options).encode())
    except cl.Error as error:
        error.add_note(program.get_build_info(context.devices[0], cl.program_build_info.LOG))
        raise
    return cl.Program(program)
