"""How much data may be held in memory at once."""

from __future__ import annotations

import os
from pathlib import Path

from coverfit.errors import CoverfitError

ASSUMED_MEMORY = 16 * 2**30  # where the system does not say
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
COPIES = 8  # cells, typed columns, features and a learner's own arrays are alive together


def most_bytes() -> int:
    """The largest table that is read whole: an eighth of the machine's or the container's memory."""
    memory = ASSUMED_MEMORY
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if CONTAINER_LIMIT.exists() and (limit := CONTAINER_LIMIT.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    return memory // COPIES


def check_size(name: str, size: int) -> None:
    if size > most_bytes():
        raise CoverfitError(
            f"{name} holds about {size / 1e9:.2g} GB of data, and at most {most_bytes() / 1e9:.2g} GB (an "
            "eighth of memory) is read at once. Use fewer rows or columns, or Parquet files, which are "
            "read in batches where the command allows it."
        )
