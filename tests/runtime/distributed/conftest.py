import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def mpiexec():
    """Runs a script from this folder on real ranks of this machine."""
    pytest.importorskip("mpi4py")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def launch(ranks, script, *arguments, launcher="mpiexec", **environment):
        command = [
            shutil.which(launcher, path=path) or pytest.skip(f"there is no {launcher}"),
            "-n",
            str(ranks),
            sys.executable,
            str(Path(__file__).parent / script),
            *map(str, arguments),
        ]
        environment = {**os.environ, "UCX_TLS": "self,sm", "MPIEXEC_TIMEOUT": "300", **environment}
        return subprocess.run(command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    return launch
