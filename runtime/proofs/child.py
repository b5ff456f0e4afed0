"""A trial that may end its process runs in a child, and its verdict is cached."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Collection, Sequence

from axfuse.graph.digest import digest
from axfuse.runtime.build import cache

_PATIENCE = 120  # seconds


def verdict_of(module: str, arguments: Sequence[str], verdicts: Collection[str]) -> str | None:
    """The last line that `module` prints, or nothing if that is none of `verdicts`. None if no child can run."""
    entry = digest(cache.source_digest(), module, *arguments) + ".trial"
    if (stored := cache.load(entry)) is not None:
        return stored.decode()
    if getattr(sys, "frozen", False):  # its executable is no Python
        return None
    try:
        command = [sys.executable, "-P", "-m", module, *arguments]
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    verdict = ended.stdout.decode(errors="replace").strip().rpartition("\n")[2]
    if verdict not in verdicts:
        return ""  # not cached, as the cause may pass
    cache.save(entry, verdict.encode())
    return verdict
