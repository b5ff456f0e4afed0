"""Real ranks. Starting them is slow, so each job makes many checks: they are in on_ranks.py."""

import pytest
from marks import slow

CHECKS = {
    2: ["cnn", "mlp", "ops", "embedding", "local_slices", "refusals"],
    3: ["cnn", "mlp", "ops", "local_slices"],
    4: ["cnn", "mlp"],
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
