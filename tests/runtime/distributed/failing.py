"""Run under mpiexec: `failing.py HOW`. The last rank fails, while the others go on."""

import os
import signal
import sys
import time

import numpy as np

import axfuse as af

how = sys.argv[1]
if how == "raises early" and os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
    raise ValueError("there is no data")
if how == "stalls":
    import mpi4py.MPI  # noqa: F401 (so that a slow start does not count against the short time limit)
x = af.placeholder({"N": 4})
step = af.executor(af.sum(x, "N"), x, shard="N")
step(np.ones(4))
if step.rank == step.ranks - 1:
    if how == "raises":
        raise ValueError("the data ran out")
    if how == "exits":
        sys.exit(0)
    if how == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3600)
step(np.ones(4))
print("went on")
