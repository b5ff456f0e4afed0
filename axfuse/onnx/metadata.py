"""What a model says about itself. It is kept in the cache, so that asking for it parses nothing in a later process."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from axfuse.graph.digest import digest
from axfuse.onnx.source import MAIN, ModelFiles
from axfuse.runtime.build import cache


@dataclass(frozen=True)
class ModelMetadata:
    """The fields are those of ONNX Runtime's class of this name."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def remembered_metadata(files: ModelFiles, parse: Callable[[], ModelMetadata]) -> ModelMetadata:
    if MAIN not in files.read:
        return parse()
    name = digest("metadata", cache.source_digest(), files.read[MAIN].digest, files.suffix)
    if (stored := cache.load(name)) is not None:
        return ModelMetadata(**json.loads(stored))
    cache.save(name, json.dumps(asdict(found := parse())).encode())
    return found
