"""A line on the terminal for work that takes long, and whose length nobody knows beforehand."""

from __future__ import annotations

import sys
import threading
import time
from typing import Self

PATIENCE = 2.0  # seconds before anything is shown
_TICK = 0.25


class Progress:
    """Shows `stage` and the time so far. A thread keeps the line current while the driver's compiler runs."""

    def __init__(self, title: str, stage: str) -> None:
        self.stage, self._title = stage, title
        self._done = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True)

    def __enter__(self) -> Self:
        if sys.stderr is not None and sys.stderr.isatty():
            self._painter.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        if self._painter.is_alive():
            self._painter.join()

    def _paint(self) -> None:
        started = time.monotonic()
        if self._done.wait(PATIENCE):
            return
        from tqdm import tqdm  # a quick start does without it

        with tqdm(bar_format="{desc}", leave=False) as line:
            while not self._done.is_set():
                line.set_description_str(f"{self._title}: {self.stage} ({time.monotonic() - started:.0f} s)")
                self._done.wait(_TICK)
