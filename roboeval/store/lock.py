"""Telling a run that is being written from one whose process has died."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from roboeval.errors import RunFolderError

LOCK = ".lock"
_PATIENCE_S = 0.25  # `is_locked` holds the lock for an instant, which mustn't turn a writer away.
_SPARE_FILES = 256


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Keep other writers out of a folder. The lock is let go however the process ends."""
    if not folder.is_dir():  # filelock would make it again.
        raise RunFolderError(f"{folder} is gone. Was it archived or moved?")
    file = folder.absolute() / LOCK
    lock = FileLock(file, timeout=_PATIENCE_S)
    try:
        lock.acquire()
    except Timeout:
        raise RunFolderError(
            f"{folder} is still being written or archived by another process."
        ) from None
    except OSError as error:
        raise RunFolderError(f"Can't write in {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        # Once released, the file may be the next writer's, and deleting it would let in a third.
        with contextlib.suppress(OSError):
            file.unlink()
        lock.release()


@contextlib.contextmanager
def writing_all(folders: Collection[Path]) -> Iterator[None]:
    """Lock many folders at once. Each lock is an open file, and a shell may allow only 256."""
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":
            import resource

            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            needed = len(folders) + _SPARE_FILES
            if 0 <= soft < needed:  # No limit is -1.
                allowed = needed if hard < 0 else min(needed, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
                held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for folder in folders:
            held.enter_context(writing(folder))
        yield


def is_locked(folder: Path) -> bool:
    if not (folder / LOCK).is_file():
        return False
    try:
        with FileLock(folder / LOCK, timeout=0):
            return False
    except OSError:  # Held, or someone else's, whom we must take at their word.
        return True
