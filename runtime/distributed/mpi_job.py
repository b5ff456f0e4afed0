"""What a process knows of the launcher that started it, and how it ends the whole job. Nothing here starts MPI."""

from __future__ import annotations

import functools
import os
import signal
import sys
import time
from typing import Any, NoReturn

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_processes() -> int:
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdecimal()), 1)


def guard_if_launched() -> None:
    """For the import of axfuse: a rank may fail before its first executor, while the others wait for it in theirs."""
    if launched_processes() > 1:
        end_job_on_uncaught_errors()


@functools.cache
def end_job_on_uncaught_errors() -> None:
    report, process = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        report(kind, error, traceback)
        if os.getpid() == process and (_running_mpi() or "PMI_SIZE" in os.environ):
            end_job(f"{kind.__name__}: {error}")

    sys.excepthook = hook


def end_job(reason: str) -> NoReturn:
    mpi = _running_mpi()
    rank = mpi.COMM_WORLD.rank if mpi else os.environ.get("PMI_RANK", "?")
    try:
        print(f"axfuse: rank {rank} ends the job: {reason}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(0.2)  # the launcher drops output that it has not passed on yet
    finally:
        if mpi:
            mpi.COMM_WORLD.Abort(1)
        else:  # MPICH's launcher overlooks the exit status of a process that never started MPI, but not a signal
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        os._exit(1)


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None
