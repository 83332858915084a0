"""Keeping a long-lived process, such as a notebook, from running code that has been edited."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import logging
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from roboeval.config.sources import hash_of, imported_files
from roboeval.messages import listed

log = logging.getLogger(__name__)

_ours: dict[Path, str | None] = {}
"""The hash of each file as it was imported."""
file_modules: set[str] = set()
"""The names under which `file.py` references have been run."""
_callers: dict[Path, tuple[object, str | None]] = {}
"""The module's spec and the hash of each that the caller imported first. Importing those again
would break the caller's own `isinstance` checks and pickles."""


@contextlib.contextmanager
def up_to_date(where: str) -> Iterator[set[Path]]:
    """Import `where` inside this. It gives the user's other files that it imports."""
    files = imported_files(where)
    _forget_if_edited()
    _check_callers(files - _ours.keys())
    _track(files)
    search_path = list(sys.path)
    try:
        yield files
    finally:
        if sys.path != search_path:  # The code has added a folder of its own.
            _track(imported_files(where))


def _track(files: set[Path]) -> None:
    _ours.update({file: hash_of(file) for file in files - _ours.keys() - _callers.keys()})


def _forget_if_edited() -> None:
    edited = [file for file, before in _ours.items() if hash_of(file) != before]
    for file in edited:
        # Python trusts the bytecode of a file that was edited within a second and kept its size.
        with contextlib.suppress(OSError):
            os.remove(importlib.util.cache_from_source(str(file)))
    if edited:
        _forget_all()


def _forget_all() -> None:
    """All go together, as any may hold another's values."""
    for name in (*_loaded(_ours), *file_modules):
        sys.modules.pop(name, None)
    _ours.clear()
    file_modules.clear()


def _check_callers(files: set[Path]) -> None:
    stale = []
    one_name_each = {file: name for name, file in _loaded(files).items()}
    for file, name in one_name_each.items():
        spec = sys.modules[name].__spec__  # Reloading replaces it.
        if file not in _callers or _callers[file][0] is not spec:
            if file in _callers:
                _forget_all()
            _callers[file] = spec, None if _newer_than_bytecode(file) else hash_of(file)
        if _callers[file][1] != hash_of(file):
            stale.append(file)
    if stale:
        log.warning(
            "%s changed after your program imported it, so the old code may run. Restart Python.",
            listed(stale),
        )


def _newer_than_bytecode(file: Path) -> bool:
    bytecode = Path(importlib.util.cache_from_source(str(file)))
    kept = not sys.dont_write_bytecode and os.access(bytecode, os.W_OK)
    return kept and file.stat().st_mtime > bytecode.stat().st_mtime


def _loaded(files: Collection[Path]) -> dict[str, Path]:
    found = {}
    for name, module in list(sys.modules.items()) if files else ():
        # Not getattr, which would wake the lazy modules of other libraries.
        text = inspect.getattr_static(module, "__file__", None)
        if isinstance(text, str) and "site-packages" not in text:
            found[name] = Path(text).resolve()
    return {name: file for name, file in found.items() if file in files}
