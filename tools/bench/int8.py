"""Contests on networks as ONNX Runtime's own quantisers write them. Both sides run the same file."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from axfuse.tools.bench import peers
from axfuse.tools.bench.networks import NETWORKS, seeded
from axfuse.tools.bench.timing import Contest
from axfuse.tools.bench.workloads import Setting, onnx_file

_CALIBRATION_BATCHES = 4


def write_int8(name: str, batch: int, path: Path) -> None:
    """As ONNX Runtime advises: dynamic quantisation for a transformer, and static QDQ for a convolutional network.

    The weights have 7 bits, since ONNX Runtime's sums saturate on a processor without VNNI otherwise.
    """
    from onnxruntime import quantization

    network, axes = NETWORKS[name]
    samples = [seeded(f"sample {number}", (batch, *axes.values())) for number in range(_CALIBRATION_BATCHES)]
    path.write_bytes(peers.export(peers.TorchModel(network, samples[0]).eval(), samples[0]))
    quantization.quant_pre_process(str(path), str(path))
    weights = {"weight_type": quantization.QuantType.QInt8, "per_channel": True, "reduce_range": True}
    if "T" in axes:
        quantization.quantize_dynamic(path, path, **weights)
    else:
        reader = SimpleNamespace(get_next=partial(next, ({"x": x} for x in samples), None))
        quantization.quantize_static(path, path, reader, activation_type=quantization.QuantType.QUInt8, **weights)


def int8_inference(setting: Setting, name: str, batch: int) -> Contest:
    with tempfile.TemporaryDirectory() as folder:
        write_int8(name, batch, path := Path(folder) / f"{name}.onnx")
        return onnx_file(setting, str(path), (), ())
