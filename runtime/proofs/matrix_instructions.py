"""AMD's and Intel's matrix instructions have to compute known products exactly, and a large one faster than without.

They are tried in a child process, since a compiler that lacks one may end the process. Run as a module, this is that
process. The verdict is cached.
"""

from __future__ import annotations

import sys
import timeit
import warnings
from dataclasses import replace

import numpy as np

from axfuse.graph.binding import BoundGraph
from axfuse.graph.errors import DeviceError
from axfuse.graph.primitives.contraction import dot
from axfuse.graph.primitives.leaves import placeholder
from axfuse.passes.context import Context
from axfuse.runtime.compiler import Compiler
from axfuse.runtime.device.devices import Device, devices
from axfuse.runtime.launch.quantities import Values
from axfuse.runtime.launch.runnable import Runnable
from axfuse.runtime.proofs.child import verdict_of

FASTER, SLOWER, WRONG = VERDICTS = "faster", "no faster", "wrong"
_TIMED_SIDE = 2048
_MARGIN = 0.9


def prove_matrix_instruction(device: Device) -> None:
    """Leaves it in the device's description only if it is right and faster."""
    with device.lock:
        if "matrix_instruction" not in device.proven and (verdict := _verdict(device)) != FASTER:
            if verdict != SLOWER:
                warnings.warn(f"{device.target.matrix_instruction} failed its trial on {device.name}.", stacklevel=5)
            device.target = replace(device.target, matrix_instruction="")
        device.proven.add("matrix_instruction")


def _verdict(device: Device) -> str:
    verdict = verdict_of(__name__, [device.identity, device.target.matrix_instruction], VERDICTS)
    return SLOWER if verdict is None else verdict or WRONG


def trial(device: Device) -> str:
    try:
        if not multiplies_exactly(device):
            return WRONG
    except DeviceError:
        return WRONG
    return FASTER if _seconds(device) < _MARGIN * _seconds(device.imitating(matrix_instruction="")) else SLOWER


def multiplies_exactly(device: Device) -> bool:
    """Small integers are exact. There are several tiles and slices and a part of each, with operands both ways.

    The second time one operand is subnormal, which some matrix units take for zero.
    """
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, (n, 104)).astype(np.float16) for n in (136, 72))
    tiny, large = a.T * np.float16(2**-20), b.T * np.float16(2**10)
    for names, operands, scale in ((("MK", "NK"), (a, b), 1), (("KM", "KN"), (tiny, large), 2**-10)):
        arrays = list(map(np.ascontiguousarray, operands))
        (found,) = _product(device, names, arrays).call(arrays, Values())
        if not np.array_equal(found, scale * (a.astype(np.float32) @ b.T)):
            return False
    return True


def _seconds(device: Device) -> float:
    arrays = [np.full((_TIMED_SIDE, _TIMED_SIDE), 0.1, np.float16)] * 2
    program = _product(device, ("MK", "KN"), arrays)
    return min(timeit.repeat(lambda: program.call(arrays, Values()), number=1, repeat=8))


def _product(device: Device, names: tuple[str, str], arrays: list[np.ndarray]) -> Runnable:
    a, b = (placeholder(dict(zip(axes, array.shape)), "float16") for axes, array in zip(names, arrays))
    return Compiler(BoundGraph([dot(a, b, "K")], [a, b]), Context(device.target)).runnable(device)


if __name__ == "__main__":
    identity, instruction = sys.argv[1:]
    here = next(each for each in devices() if each.identity == identity)
    alone = here.imitating(gpu=True, subgroups=False, half_arithmetic=False, matrix_instruction=instruction)
    print(f"\n{trial(alone)}")
