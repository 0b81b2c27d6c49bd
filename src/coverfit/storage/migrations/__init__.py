"""Released formats, each turned into the next. No other code knows them."""

from __future__ import annotations

from typing import Any

from coverfit.storage.migrations import format1, format2


def migrated(state: Any, version: int) -> Any:
    """The state of a model file in the current format."""
    for step in [format1.migrated, format2.migrated][version - 1 :]:
        state = step(state)
    return state


def migrated_certificate(state: Any) -> Any:
    """A certificate of any format, such as a `Bound` holds, in the current one."""
    return state if "record" in state else format2.certificate(format1.certificate(state))
