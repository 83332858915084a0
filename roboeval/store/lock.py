"""Telling a run that is being written from one whose process has died."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from roboeval.errors import RunFolderError

LOCK = ".lock"


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """The operating system lets go of this lock however the process ends."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise RunFolderError(f"{folder} is still being written by another process.") from None
    except OSError as error:
        raise RunFolderError(f"Can't write in {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            (folder / LOCK).unlink()


def is_locked(folder: Path) -> bool:
    if not (folder / LOCK).is_file():
        return False
    try:
        with FileLock(folder / LOCK, timeout=0):
            return False
    except OSError:  # Held, or someone else's, whom we must take at their word.
        return True
