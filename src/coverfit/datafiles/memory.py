"""How much data may be held in memory at once."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from coverfit.errors import CoverfitError

ASSUMED_MEMORY = 16 * 2**30  # where the system does not say
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
COPIES = 8  # cells, typed columns, features and a learner's own arrays are alive together
BYTES_PER_CELL = 8  # even a cell of one digit becomes a float64
LONGEST_LINE = 10_000_000  # bytes; 500 for each of the most columns, or a detailed map shape in one cell
# A sheet of equal numbers packs under 20 to 1, and one cell without an address, repeated, 500 to 1.
MOST_PACKING, SMALL_BYTES = 300, 10_000_000


def most_bytes() -> int:
    """The largest table that is read whole: an eighth of the memory that the process may use."""
    memory = ASSUMED_MEMORY
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in CONTAINER_LIMITS:
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            memory = min(memory, int(limit))
    if sys.platform != "win32":
        import resource

        caps = (resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        memory = min([memory, *(cap for cap in caps if cap != resource.RLIM_INFINITY)])
    return memory // COPIES


def check_size(name: str, size: int) -> None:
    if size > most_bytes():
        raise CoverfitError(
            f"{name} holds about {size / 1e9:.2g} GB of data, and at most {most_bytes() / 1e9:.2g} GB (an "
            "eighth of memory) is read at once. Use fewer rows or columns, or Parquet files, which are "
            "read in batches where the command allows it."
        )


def check_unpacked(path: Path, size: int) -> None:
    check_size(str(path), size)
    if size > max(SMALL_BYTES, MOST_PACKING * path.stat().st_size):
        raise CoverfitError(
            f"{path} unpacks to over {MOST_PACKING} times its size, which is the limit. Unpack it, or save "
            "it as plain CSV."
        )
