"""GPUs that share the host's memory, imitated by the default device."""

import numpy as np
import pytest
from compiling import values

import axfuse as af
from axfuse.runtime.device import host_memory
from axfuse.runtime.device.host_bytes import aligned_bytes
from axfuse.runtime.device.host_memory import PAGE
from axfuse.runtime.launch import transfer

SHAPE = (520, 516)


def placed(array, start):
    copy = aligned_bytes(array.nbytes + start, PAGE)[start:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.fixture
def integrated(gpu_skeleton):
    return gpu_skeleton.imitating(host_memory=True)


@pytest.fixture
def uploads(monkeypatch):
    found, upload = [], transfer.Transfer._upload
    monkeypatch.setattr(transfer.Transfer, "_upload", lambda *args: found.append(args[2]) or upload(*args))
    return found


@pytest.mark.parametrize("start, copies", [(0, 0), (16, 0), (4, 1)])
def test_aligned_arrays_are_not_copied(start, copies, integrated, uploads):
    x, array = af.placeholder(dict(zip("AB", SHAPE))), placed(values(SHAPE), start)
    f = af.executor([x + 1, af.max(x, "B")], x, device=integrated)
    for call in (1, 2):
        array *= 2
        more, greatest = f(array)
        assert np.array_equal(more, array + 1) and np.array_equal(greatest, array.max(1))
        assert len(uploads) == call * copies and more.ctypes.data % PAGE == 0


def test_inputs_may_overlap(integrated, uploads):
    x, y = (af.placeholder(dict(zip("AB", SHAPE))) for _ in "xy")
    both = placed(values((SHAPE[0] + 1, SHAPE[1])), 16)
    assert np.array_equal(af.executor(x - y, x, y, device=integrated)(both[1:], both[:-1]), both[1:] - both[:-1])
    assert not uploads


def test_a_program_without_offsets_gets_copies(gpu_skeleton, uploads):
    device = gpu_skeleton.imitating(host_memory=False)
    x, array = af.placeholder(dict(zip("AB", SHAPE))), placed(values(SHAPE), 16)
    f = af.executor(x + 1, x, device=device)
    device.target = device.imitating(host_memory=True).target
    assert np.array_equal(f(array), array + 1) and len(uploads) == 1


def test_no_vector_of_an_input_counts_on_more_than_16_bytes(integrated):
    x = af.placeholder({"A": 4096}, "int64")
    (kernel,) = af.executor(x + 1, x, device=integrated).plan.kernels
    assert "vload4(0, in0" in kernel.source


def test_the_trial_notices_a_wrong_result(device, monkeypatch):
    assert host_memory.trial(device.context)[0]
    monkeypatch.setattr(host_memory, "_SOURCE", host_memory._SOURCE.replace("+ 1", ""))
    assert not host_memory.trial(device.context)[0]


@pytest.mark.parametrize("outcome, verdict", [((True, 0.5), True), ((True, 1.5), False), ((False, 0.5), False)])
def test_sharing_has_to_be_right_and_faster(outcome, verdict, monkeypatch, cache_folder):
    monkeypatch.setattr(host_memory, "trial", lambda context: outcome)
    assert host_memory.is_worth_sharing(None, "a GPU") == verdict
    monkeypatch.setattr(host_memory, "trial", None)
    assert host_memory.is_worth_sharing(None, "a GPU") == verdict
