"""Writing a file whole or not at all."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """An open binary file that takes the place of `path` once the block ends without an error.

    Until then, and after any failure or interrupt, an existing file stays as it was.
    """
    target, draft, file = _open_draft(path)
    try:
        with file:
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


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now the `OSError` that `replacing` would raise after long work."""
    _, draft, file = _open_draft(path)
    file.close()
    draft.unlink()


def _open_draft(path: str | os.PathLike[str]) -> tuple[Path, Path, BinaryIO]:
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
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.part")
    try:
        # Unlike `tempfile`, a plain open follows the user's umask.
        return target, draft, draft.open("xb")
    except OSError as error:
        raise type(error)(f"Cannot write {path}: {error.strerror}. Choose another folder.") from error
