"""`af.executor`: checks its arguments, and makes an executor for one process or for several."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial

from axfuse.graph.computation import Computation
from axfuse.graph.errors import Error
from axfuse.graph.primitives.leaves import Variable
from axfuse.graph.tensor import Tensor
from axfuse.graph.trees import Tree
from axfuse.passes.context import Context
from axfuse.passes.pipeline import check_disabled
from axfuse.runtime.device import devices
from axfuse.runtime.device.devices import Device
from axfuse.runtime.executor import Executor, Settings
from axfuse.runtime.options import CONVOLUTIONS, PRECISIONS
from axfuse.runtime.proofs.targets import proven_target


def executor(
    outputs: Tree,
    *inputs: Tensor,
    updates: Mapping[Variable, Tensor] | None = None,
    device: Device | str | int | None = None,
    precision: str = "fp32",
    disable: Collection[str] = (),
    shard: str | None = None,
    local_slices: bool = False,
    convolution: str = "auto",
    tune: float = 0,
    debug: str | None = None,
    specialize: bool = False,
    shard_state: bool = False,
) -> Executor:
    """Compile `outputs`, a tensor or a tree of them, as a function of the placeholders `inputs`.

    Each call also gives the variables in `updates` their new values; every output and update reads the old ones.
    `precision` other than "fp32" lets contractions round their operands to "tf32", "fp16" or "bf16", and
    "int8" lets those with quantised weights round their other operand to 8 bits, in blocks. `disable` names
    optional passes to turn off. `convolution` forces "direct" or "winograd" wherever it applies. `tune` searches that
    many seconds for faster tiles, for each new set of shapes; later executors on this device use the winners too.
    `debug="nan"` raises at the first op that makes a NaN, and `debug="compare"` at the first kernel or pass that
    differs from the reference. `shard` splits that axis among the ranks that mpiexec started. Each passes and gets
    whole arrays, or with `local_slices` only its own slice. With `shard_state` the ranks also share out the optimiser's
    state and its update. `specialize` compiles for each exact set of shapes, as `tune` and `debug` do;
    otherwise one program serves many lengths.
    """
    make: Callable[..., Executor] = Executor
    if shard is not None:  # first, so that an error on one rank ends them all
        from axfuse.runtime.distributed import sharding

        make, device = partial(sharding.ShardedExecutor, shard, local_slices, shard_state), sharding.own_device(device)
    elif local_slices or shard_state:
        option = "local_slices" if local_slices else "shard_state"
        raise Error(f"{option}=True needs shard=, the axis that is sliced.")
    if precision not in PRECISIONS:
        raise Error(f"precision must be one of {', '.join(PRECISIONS)}, but got {precision!r}.")
    if convolution not in CONVOLUTIONS:
        raise Error(f"convolution must be one of {', '.join(CONVOLUTIONS)}, but got {convolution!r}.")
    computation, chosen = Computation(outputs, inputs, updates), devices.device(device)
    disabled = check_disabled(disable) | ({"winograd"} if convolution == "direct" else set())
    if not isinstance(tune, int | float) or isinstance(tune, bool) or not tune >= 0:
        raise Error(f"tune is a number of seconds from 0 up, but got {tune!r}.")
    disabled |= {"sparse_updates"} if debug else set()
    target = proven_target(chosen, computation.roots, precision)
    context = Context(target, precision, computation.updates.keys(), convolution)
    exact = specialize or bool(debug or tune)
    return make(computation, chosen, Settings(context, disabled, debug, tune, exact))
