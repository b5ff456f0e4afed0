"""What to give up when a device cannot run a program as it was compiled."""

from __future__ import annotations

from typing import NamedTuple

from axfuse.graph.errors import DeviceError
from axfuse.runtime.device.group_limit import GroupTooLarge
from axfuse.runtime.launch.footprint import DoesNotFit

RECOVERABLE = (GroupTooLarge, DoesNotFit)  # both are raised before any variable changes
# These passes make tensors beyond the user's.
_WITH_WORKSPACE = frozenset({"winograd", "unfold_channels", "widen_filters", "batch_trips"})


class Concessions(NamedTuple):
    max_group: int
    disabled: frozenset[str] = frozenset()

    def after(self, error: DeviceError) -> Concessions:
        """Those to compile with next. Raises `error` if there is nothing left to give up."""
        if isinstance(error, GroupTooLarge) and error.limit < self.max_group:
            return self._replace(max_group=error.limit)
        if isinstance(error, DoesNotFit) and (costly := _WITH_WORKSPACE.intersection(error.passes) - self.disabled):
            return self._replace(disabled=self.disabled | costly)
        raise error
