"""The programs that an executor or a session keeps, and how threads share the work of compiling them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Entry = TypeVar("Entry")
Found = TypeVar("Found")


class Recent(Generic[Entry]):
    """Each key, a class of calls, may have several entries. Those that were used longest ago go first."""

    def __init__(self, too_many: Callable[[list[Entry]], bool]) -> None:
        self._too_many = too_many
        self._entries: dict[Entry, Hashable] = {}  # the one used last comes last
        self._lock = threading.Lock()
        self._making: weakref.WeakValueDictionary[Hashable, threading.RLock] = weakref.WeakValueDictionary()

    def find(self, key: Hashable, serves: Callable[[Entry], Found | None], make: Callable[[], Entry]) -> Found:
        """What `serves` gives for the first entry that it accepts. Only threads that need the same key wait."""
        tried: set[Entry] = set()
        if (found := self._kept(key, serves, tried)) is not None:
            return found
        with self._lock:
            making = self._making.setdefault(key, threading.RLock())
        with making:
            if (found := self._kept(key, serves, tried)) is not None:
                return found
            entry = make()
            with self._lock:
                self._entries[entry] = key
                while len(self._entries) > 1 and self._too_many(list(self._entries)):
                    del self._entries[next(iter(self._entries))]
        found = serves(entry)
        assert found is not None, "a program does not serve the call that it was made for"
        return found

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._entries = {entry: own for entry, own in self._entries.items() if own != key}

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def _kept(self, key: Hashable, serves: Callable[[Entry], Found | None], tried: set[Entry]) -> Found | None:
        with self._lock:
            candidates = [entry for entry, own in self._entries.items() if own == key and entry not in tried]
        for entry in reversed(candidates):
            tried.add(entry)
            if (found := serves(entry)) is not None:
                with self._lock:
                    if entry in self._entries:
                        self._entries[entry] = self._entries.pop(entry)
                return found
        return None
