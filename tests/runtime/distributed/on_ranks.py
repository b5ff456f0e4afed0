"""Run under mpiexec: `on_ranks.py FOLDER CHECK...`. Each check asserts on every rank."""

import sys
from pathlib import Path

import numpy as np
import pyopencl.array
import pytest
from mpi4py import MPI

import axfuse as af
from axfuse import checkpoint, nn, optim
from axfuse.passes.fusion import in_place
from axfuse.runtime.distributed import ranks

RANK, RANKS = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
FOLDER = Path(sys.argv[1])
in_place._LARGE = 64  # so that these small weights are updated in place, and the smallest are not


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def close(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)


def same_everywhere(*arrays):
    assert len(set(MPI.COMM_WORLD.allgather(b"".join(array.tobytes() for array in arrays)))) == 1


def momentum_updates(loss, parameters):
    updates = {}
    for w, gradient in zip(parameters, af.grad(loss, parameters)):
        velocity = af.variable(np.zeros(w.shape), w.axes.names)
        updates[velocity] = 0.9 * velocity + gradient
        updates[w] = w - 0.05 * updates[velocity]
    return updates


def follows_one_process(step, reference, variables, batches):
    """The reference runs the unsharded graph. Its last outputs are the variables as the call found them."""
    for arrays in batches:
        expected = reference(*arrays)
        values = [variable.numpy() for variable in variables]
        found = step(*arrays)
        for one, other in zip([*found, *values], expected, strict=True):
            close(one, other)
        same_everywhere(*found, *values)


def loops():
    """A loop that the data ends reads a cut value, a sum over the ranks and the result of a scan."""
    x = af.placeholder({"N": None, "C": 3})
    scanned, _ = af.scan(lambda total, column: (total + abs(column), None), af.sum(x, "C") * 0, x, "C")
    step = af.mean(abs(x), "N")
    count, y = af.while_loop(
        lambda s: af.sum(s[1], ("N", "C")) < 300, lambda s: (s[0] + 1, s[1] * 1.1 + step + scanned), (0, abs(x))
    )
    outputs = [count, y, af.sum(y * x, "N"), af.max(af.sum(x * x, "N") - x, "N") + af.mean(y, "N")]
    f, reference = af.executor(outputs, x, shard="N"), af.reference(outputs, x)
    follows_one_process(f, reference, [], [(normal(size, size, 3),) for size in (5, 4)])


def recurrence():
    """A scan stays a loop of any length, unless its body needs the other ranks' rows."""
    x, layer = af.placeholder({"N": None, "T": None, "C": 3}), nn.LSTM(3, 4, rng=0)
    parameters, y = list(layer.parameters().values()), layer(x)[0]
    _, losses = af.scan(lambda _, row: (0, af.mean(row * row, ("N", "C"))), 0, y, "T")
    updates = momentum_updates(af.mean(losses, "T"), parameters)
    step = af.executor([losses, y], x, updates=updates, shard="N")
    batches = [(normal(length, size, length, 3),) for size, length in ((5, 9), (5, 30), (5, 6), (2, 7))]
    follows_one_process(step, af.reference([losses, y, *updates], x, updates=updates), updates, batches)
    assert step.compilations == 2

    last, _ = af.scan(lambda h, row: (af.softmax(h + row, "N"), None), x[{"T": 0}], x, "T")
    follows_one_process(af.executor([last], x, shard="N"), af.reference([last], x), [], batches[2:])


def cnn():
    """Batch norm, dropout and a strided convolution, from weights that start out different on each rank."""
    x = af.placeholder({"N": None, "C": 3, "H": 8, "W": 8}, name="x")
    labels = af.placeholder({"N": None}, "int32", name="labels")
    shapes = {"KCRS": (8, 3, 3, 3), "LKRS": (8, 8, 3, 3), "K": (8,), "L": (8,), "OL": (5, 8)}
    parameters = [
        af.variable(0.3 * normal(n + 10 * RANK, *s), tuple(names)) for n, (names, s) in enumerate(shapes.items())
    ]
    first, second, scale, bias, head = parameters
    running, rng = [af.variable(np.full(8, value), "K") for value in (0.0, 1.0)], af.RandomState(RANK)
    window = {"H": "R", "W": "S"}
    y = af.batch_norm(af.conv(x, first, "C", window, pad=1), ("N", "H", "W"), *running, scale, training=True)
    y = af.dropout(af.relu(af.conv(af.relu(y), second, "K", window, stride=2) + bias), 0.25, rng)
    logits = af.dot(af.mean(y, ("H", "W")), head, "L")
    loss = af.mean(af.cross_entropy(logits, labels, "O"), "N")
    updates = momentum_updates(loss, parameters)
    step = af.executor([loss, logits], x, labels, updates=updates, shard="N")
    assert (step.rank, step.ranks) == (RANK, RANKS)

    batches = [(normal(n, 7, 3, 8, 8), (np.arange(7) + n) % 5) for n in range(4)]
    if RANKS == 2:  # an even split, where nothing is copied between ranks, and a rank with nothing
        batches += [(normal(n, size, 3, 8, 8), np.arange(size) % 5) for n, size in enumerate([6, 6, 6, 1])]
    step(*batches[0])
    assert sum(update.in_place for update in step.plan_for(*batches[0]).program.updates) == 4
    variables = [*updates, *running, rng.state]
    follows_one_process(step, af.reference([loss, logits, *variables], x, labels, updates=updates), variables, batches)

    before = first.numpy()
    with pytest.raises(af.Error, match="index 9 is out of range"):
        step(batches[0][0], np.array([0, 0, 0, 0, 0, 0, 9]))
    with pytest.raises(af.Error, match='input "labels" holds int32'):
        step(batches[0][0], batches[0][1] + 0.5 if RANK == 1 else batches[0][1])
    with pytest.raises(af.AxisError, match="on rank 0, but"):
        step(*(array[: 7 - RANK] for array in batches[0]))
    np.testing.assert_array_equal(first.numpy(), before)
    step(*batches[0])


def mlp():
    """The hidden axis is split. The job resumes from the checkpoint of the last one, whatever its number of ranks."""
    x, wanted = af.placeholder({"N": 6, "C": 5}, name="x"), af.placeholder({"N": 6, "O": 3}, name="wanted")
    first, bias = af.variable(normal(0, 5, 11), ("C", "H")), af.variable(normal(1, 11), "H")
    second, offset = af.variable(normal(2, 3, 11), ("O", "H")), af.variable(normal(3, 3), "O")
    hidden = af.tanh(af.dot(x, first, "C") + bias)
    loss = af.mse_loss(af.dot(hidden, second, "H") + offset, wanted)
    updates = momentum_updates(loss, [first, bias, second, offset])
    variables, batch, path = list(updates), (normal(4, 6, 5), normal(5, 6, 3)), FOLDER / "mlp.safetensors"
    step = af.executor([loss, hidden], x, wanted, updates=updates, shard="H")
    own = len(np.array_split(range(11), RANKS)[RANK])
    shapes = {tuple(x.shape) for x in step.plan.program.buffers if x.role == "variable"}
    assert shapes == {(5, own), (own,), (3, own), (3,)}
    assert "all_reduce" in af.dump(step, stage="kernels")

    reference = af.reference([loss, hidden, *variables], x, wanted, updates=updates)
    done = checkpoint.load(path, variables) if path.exists() else 0
    for _ in range(done):
        reference(*batch)
    follows_one_process(step, reference, variables, [batch] * 3)
    checkpoint.save(path, variables, extra=done + 3)

    with pytest.raises(af.Error, match='input "x" differs between rank 0 and rank 1'):
        step(batch[0] + RANK, batch[1])
    expected = af.reference(loss, x, wanted)(*batch)
    close(af.executor(loss, x, wanted)(*batch), expected)
    close(step(*batch)[0], expected)
    if RANK == 1:
        offset.assign(np.zeros(3))
    with pytest.raises(af.Error, match="changed on rank 1 but not on rank 0"):
        step(*batch)


def state():
    """Adam's moments are cut, with a norm and a check across all gradients. It resumes as `mlp` does."""
    x, labels = af.placeholder({"N": 12, "C": 33}), af.placeholder({"N": 12}, "int32")
    layers = nn.Linear({"C": 33}, {"F": 36}, rng=0), nn.BatchNorm({"F": 36}), af.tanh
    model = nn.Sequential(*layers, nn.Linear({"F": 36}, {"G": 35}, rng=1), nn.Linear({"G": 35}, {"K": 31}, rng=2))
    loss = af.mean(af.cross_entropy(model(x), labels, "K"), "N")
    optimizer = optim.AdamW(model.parameters(), 0.01, eps=1e-3, clip_norm=0.5, loss_scale=optim.LossScale())
    updates, path = optimizer.minimize(loss), FOLDER / "state.safetensors"
    step = af.executor([loss], x, labels, updates=updates, shard="N", shard_state=True)
    assert af.dump(step, stage="kernels").count("= reduce_scatter") == 3

    variables, batch = list(updates), (normal(0, 12, 33), np.arange(12, dtype="int32"))
    reference = af.reference([loss, *variables], x, labels, updates=updates)
    done = checkpoint.load(path, [model, optimizer]) if path.exists() else 0
    for _ in range(done):
        reference(*batch)
    follows_one_process(step, reference, variables, [batch] * 2)
    with pytest.raises(af.Error, match="index 31 is out of range"):
        step(batch[0], batch[1] + 20)
    follows_one_process(step, reference, variables, [batch])
    checkpoint.save(path, [model, optimizer], extra=done + 3)


def llama():
    """A block whose heads and hidden axis are split. Both are called "P", since one name is sharded."""
    x, heads = af.placeholder({"T": 20, "C": 16}), {"P": 4, "D": 8}
    first, second = nn.RMSNorm({"C": 16}), nn.RMSNorm({"C": 16})
    shapes = [{**heads, "G": 2}, heads, heads, {"P": 44}, {"P": 44}]
    query, key, value, gate, up = (nn.Linear({"C": 16}, each, False, rng=n) for n, each in enumerate(shapes))
    output, down = (nn.Linear(shapes[n], {"C": 16}, False, rng=n) for n in (0, 3))
    q, k = (af.rotary_embedding(layer(first(x)), "D", "T") for layer in (query, key))
    k, v, plane = k.rename(T="S"), value(first(x)).rename(T="S"), {"T": 20, "S": 20}
    h = x + output(af.attention(q, k, v, "D", "S", af.iota(plane, "S") <= af.iota(plane, "T")))
    y = h + down(af.silu(gate(second(h))) * up(second(h)))
    weights = nn.Sequential(first, second, query, key, value, gate, up, output, down).parameters()
    updates = momentum_updates(af.mean(y * y, ("T", "C")), list(weights.values()))
    step = af.executor([y], x, updates=updates, shard="P")
    assert "all_gather" not in af.dump(step, stage="kernels")
    reference = af.reference([y, *updates], x, updates=updates)
    follows_one_process(step, reference, list(updates), [(normal(n, 20, 16),) for n in range(2)])


def long_messages():
    """A message that is too long for one call of MPI goes in several."""
    world, cuts = ranks.world(), (0, *range(7, 7 + RANKS - 1), 12)
    own, whole = slice(3 * cuts[RANK], 3 * cuts[RANK + 1]), np.arange(36, dtype="float32")
    for limit in (ranks._MOST_BYTES, 20):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ranks, "_MOST_BYTES", limit)
            summed, scattered, copied, gathered = whole.copy(), whole.copy(), whole + RANK, np.zeros_like(whole)
            gathered[own] = whole[own]
            world.wait(world.start_sum(summed, 0))
            world.wait(world.start_scattered_sum(scattered, cuts, 1))
            world.wait(world.start_gather(gathered, cuts, 1))
            world.broadcast(copied)
        np.testing.assert_array_equal([summed / RANKS, copied, gathered], [whole] * 3)
        np.testing.assert_array_equal(scattered[own], RANKS * whole[own])


def ops():
    """Every way in which a cut passes through a primitive, also with fewer positions than ranks."""
    x, picks = af.placeholder({"C": 4, "N": None}), af.placeholder({"N": None}, "int32")
    table = af.variable(normal(0, 6, 4), ("V", "C"))
    rows, keys = af.take(table, picks, "V"), x.rename(N="M")
    weights = af.softmax(af.dot(x, keys, "C"), "M")
    flat, rng = af.merge(x, ("N", "C"), "B"), af.RandomState(1)
    seeded = rng.state.numpy()
    outputs = [
        af.max(af.log(x + 2), "N"),
        af.prod(x, "N"),
        af.argmin(x, "N"),
        af.sum(x > 0, "N"),
        af.softmax(x, "N"),
        af.random_uniform(x.axes, rng),
        af.dot(weights, keys, "M"),
        af.grad(af.sum(rows * x, ("N", "C")), table),
        af.scatter(table, picks, x, "V", add=True),
        af.scatter(table, picks, x, "V"),
        af.take(x, af.constant([0, 0], "P"), "N"),
        af.grad(af.sum(af.tanh(flat), "B"), x),
        af.concat([x, rows], "C"),
        af.dot(x.astype("float16"), rows.astype("float16"), "N"),
    ]
    sharded, reference = af.executor(outputs, x, picks, shard="N"), af.reference(outputs, x, picks)
    for length in [5] if RANKS == 2 else [2]:
        arrays = normal(1, 4, length), np.array([3, 1, 1, 5, 3], "int32")[:length]
        arrays[0][2, -1] = -3
        found, expected = sharded(*arrays), reference(*arrays)
        assert np.isnan(found[0][2])
        for one, other in zip(found, expected):
            close(one, other, 1e-2 if one.dtype == "float16" else 1e-4)
        same_everywhere(*found)
        rng.state.assign(seeded)
        on_device = sharded.enqueue(*(pyopencl.array.to_device(sharded.device.queue, array) for array in arrays))
        sharded.finish()
        for one, other in zip(on_device, found):
            np.testing.assert_array_equal(one.get(), other)


def embedding():
    """A table that is cut along its features is updated in place."""
    picks, table = af.placeholder({"N": 3}, "int32"), af.variable(normal(0, 20, 5), ("V", "C"))
    loss = af.log(af.sum(af.take(table, picks, "V") ** 2, ("N", "C")))
    updates = {table: table - 0.1 * af.grad(loss, table)}
    step = af.executor([loss], picks, updates=updates, shard="C")
    assert step.plan.rewrites["sparse_updates"] == 1
    follows_one_process(step, af.reference([loss, table], picks, updates=updates), [table], [([4, 9, 4],)] * 3)


def local_slices():
    x = af.placeholder({"N": None, "C": 3})
    outputs = [af.dropout(x - af.mean(x, "N"), 0.5, 0), af.var(x, "N")]
    sharded, reference = af.executor(outputs, x, shard="N", local_slices=True), af.reference(outputs, x)
    cuts = np.cumsum([0, 1, 4, 0, 2][: RANKS + 1])
    whole, own = normal(0, cuts[-1], 3), slice(cuts[RANK], cuts[RANK + 1])
    (centred, variance), expected = sharded(whole[own]), reference(whole)
    close(centred, expected[0][own])
    close(variance, expected[1])

    fixed = af.placeholder({"N": 4})
    with pytest.raises(af.AxisError, match="declares the whole length"):
        af.executor(fixed * 2, fixed, shard="N", local_slices=True)(np.zeros(4))


def refusals():
    x = af.placeholder({"N": 8, "C": 2})
    with pytest.raises(af.Error, match=r"graphs differ between ranks.*on_ranks.py:\d+ on rank 1"):
        af.executor(af.sum(x * (2.0 + RANK), "N"), x, shard="N")
    with pytest.raises(af.AxisError, match='cannot shard "N"'):
        af.executor(af.flip(x, "N"), x, shard="N")
    with pytest.raises(af.Error, match="local_slices= or shard_state= differs"):
        af.executor(x, x, shard="NC"[RANK % 2])


def order():
    """A sort along another axis stays cut, and one along the sharded axis gathers its rows."""
    x, data = af.placeholder({"N": 5, "C": 2500}), normal(0, 5, 2500)
    outputs = [af.sort(x, "C"), *af.top_k(x, 3, "C"), af.median(x, "N")]
    for axis in "NC":
        follows_one_process(af.executor(outputs, x, shard=axis), af.reference(outputs, x), [], [(data,)])


def brief_calls():
    """A result whose last step is an exchange is complete when the call returns."""
    x = af.placeholder({"N": 4, "K": 64})
    f = af.executor(af.sum(x, "K"), x, shard="N")
    for number in range(200):
        np.testing.assert_array_equal(f(np.full((4, 64), number)), np.full(4, 64 * number))


def open_lengths():
    """One program serves a class of lengths, even with a gathered output. A merge with the sharded axis needs more."""
    x, w = af.placeholder({"N": None, "T": None, "C": 8}), af.variable(normal(0, 8, 8), ("C", "K"))
    y = af.softmax(af.dot(x, w, "C"), "T")
    outputs = [y, af.grad(af.mean(y * y, ("N", "T", "K")), w)]
    for wanted, compilations in ((outputs, 2), ([af.merge(y, ("N", "T"), "P")], 4)):
        f = af.executor(wanted, x, shard="N")
        for length in (9, 30, 0, 5, 9):
            for found, expected in zip(f(data := normal(length, 5, length, 8)), af.reference(wanted, x)(data)):
                close(found, expected)
        assert f.compilations == compilations


for name in sys.argv[2:]:
    globals()[name]()
    if RANK == 0:
        print(name, "passed", flush=True)
