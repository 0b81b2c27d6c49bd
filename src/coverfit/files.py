"""Writing a file whole or not at all, and one writer at a time."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """An open binary file that takes the place of `path` once the block ends without an error.

    Until then, and after any failure or interrupt, an existing file stays as it was. Other threads and
    processes that write to `path` wait for the block to end.
    """
    from filelock import FileLock  # it takes a while to import, and prediction does not need it

    target = check_writable(path)
    # Every write of a file uses the same names, so it clears what a killed one has left.
    stem = f".{target.name[:40]}.{zlib.crc32(os.fsencode(target.name)):08x}"
    draft, lock = target.with_name(f"{stem}.part"), target.with_name(f"{stem}.lock")
    with FileLock(lock):
        try:
            draft.unlink(missing_ok=True)
            with draft.open("xb") as file:  # unlike `tempfile`, a plain open follows the user's umask
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OSError(
                    f"Cannot write {path}: {os.strerror(error.errno)}. Make room, or write elsewhere."
                ) from error
            raise
        finally:
            draft.unlink(missing_ok=True)
            # A waiting writer sees that its lock file is gone, and makes a new one. Windows refuses this
            # while the lock is held, and filelock removes the file there.
            with suppress(OSError):
                lock.unlink()


def check_writable(path: str | os.PathLike[str]) -> Path:
    """The real file behind `path`. Raises now the `OSError` that writing would raise after long work."""
    # A link is written through, and a rename is atomic only within the real file's own folder.
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file inside it.")
    if os.path.exists(path) and not target.is_file():
        raise OSError(f"Cannot write {path}: it is a device or a pipe. Name an ordinary file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}. Create it first.")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the file is read-only. Choose another name.")
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise type(error)(f"Cannot write {path}: {error.strerror}. Choose another folder.") from error
    return target
