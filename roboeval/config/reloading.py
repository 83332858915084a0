"""Keeping a long-lived process, such as a notebook, from running code that has been edited."""

from __future__ import annotations

import inspect
import logging
import sys
from pathlib import Path

from roboeval.messages import listed

log = logging.getLogger(__name__)

_as_imported: dict[Path, bytes] = {}
_callers_own: set[Path] = set()
"""Importing these again would break the caller's own `isinstance` checks and pickles."""


def forget_if_edited(files: set[Path]) -> None:
    """Call it before importing `files`. All go together, as any may hold another's values."""
    now = {file: file.read_bytes() for file in files}
    if new := files - _as_imported.keys():
        _callers_own.update(_loaded(new).values())
    edited = {file for file in files if _as_imported.setdefault(file, now[file]) != now[file]}
    if stale := edited & _callers_own:
        log.warning(
            "%s changed after your program imported it, so the old code may run. Restart Python.",
            listed(sorted(stale)),
        )
    if ours := edited - _callers_own:
        for name in _loaded(files - _callers_own):
            del sys.modules[name]
        _as_imported.update({file: now[file] for file in ours})


def _loaded(files: set[Path]) -> dict[str, Path]:
    by_text = {str(file): file for file in files}
    # Not getattr, which would wake the lazy modules of other libraries.
    return {
        name: by_text[text]
        for name, module in list(sys.modules.items())
        if (text := inspect.getattr_static(module, "__file__", None)) in by_text
    }
