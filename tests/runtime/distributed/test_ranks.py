"""Real ranks. Starting them is slow, so each job makes many checks: they are in on_ranks.py."""

import pytest
from marks import slow

CHECKS = {
    2: [
        "cnn",
        "mlp",
        "ops",
        "loops",
        "recurrence",
        "order",
        "embedding",
        "local_slices",
        "refusals",
        "state",
        "long_messages",
        "open_lengths",
        "brief_calls",
    ],
    3: ["cnn", "mlp", "ops", "local_slices", "state", "llama", "long_messages"],
    4: ["cnn", "mlp", "state", "llama"],
}
OVER_TCP = {
    "mpich": {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"},
    "openmpi": {
        "launcher": "mpiexec.openmpi",  # Debian's name
        "MPI4PY_LIBMPI": "libmpi.so.40",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,tcp",
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "OMPI_MCA_oob_tcp_if_include": "lo",
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, so that each job resumes from the checkpoint of one with another number of ranks."""
    return tmp_path_factory.mktemp("ranks")


@pytest.mark.parametrize("ranks", [2, slow(3), slow(4)])
def test_ranks_match_one_process(mpiexec, folder, ranks):
    job = mpiexec(ranks, "on_ranks.py", folder, *CHECKS[ranks])
    assert job.returncode == 0, job.stderr
    assert job.stdout.splitlines() == [f"{check} passed" for check in CHECKS[ranks]]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["mpich", "openmpi"])
def test_over_tcp_on_the_loopback_address(mpiexec, folder, library):
    checks = ["cnn", "mlp", "ops", "state", "llama", "long_messages"]
    job = mpiexec(2, "on_ranks.py", folder, *checks, **OVER_TCP[library])
    assert job.returncode == 0, job.stderr
    assert job.stdout.splitlines() == [f"{check} passed" for check in checks]


@pytest.mark.slow
def test_random_graphs_on_unlike_devices(mpiexec):
    job = mpiexec(2, "random_graphs.py", 0, 8)
    assert job.returncode == 0, job.stderr
    assert int(job.stdout) >= 4


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "rank 1 ends the job: ValueError: the data ran out"),
        slow("raises early", "there is no data"),
        slow("exits", "has ended"),
        ("dies", "signal 9"),
        slow("stalls", "AXFUSE_SHARD_TIMEOUT"),
    ],
)
def test_one_rank_ends_the_job(mpiexec, how, message):
    job = mpiexec(2, "failing.py", how, AXFUSE_SHARD_TIMEOUT="3" if how == "stalls" else "600")
    assert job.returncode != 0
    assert "TIMED OUT" not in job.stdout + job.stderr
    assert message in job.stdout + job.stderr
    assert "went on" not in job.stdout
