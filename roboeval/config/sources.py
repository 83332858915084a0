"""Which of the user's Python files a reference depends on, found without running any."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}


def imported_files(where: str) -> set[Path]:
    """What a `file.py` imports, directly or not, or a module and what it imports.

    Installed packages are left out, unless they are editable.
    """
    start = Path(where)
    is_file = where.endswith(".py")
    home = start.parent if is_file else None
    found: set[Path] = set()
    waiting = [start] if is_file else list(_absolute(where, home))
    while waiting:
        if (file := waiting.pop()) in found or not file.is_file():
            continue
        found.add(file)
        for level, name in _imports_in(file.read_bytes()):
            if not level:
                waiting += _absolute(name, home)
            elif level <= len(file.parents):
                waiting += _along(file.parents[level - 1], name)
    return found - {start}


def digest(files: set[Path]) -> str:
    """Of their contents, wherever they lie."""
    hashes = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(hashes)).hexdigest()


@functools.lru_cache(maxsize=4096)
def _imports_in(source: bytes) -> list[tuple[int, str]]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Importing it will say so.
        return []
    found = [(0, each.name) for n in nodes if isinstance(n, ast.Import) for each in n.names]
    return found + [
        (node.level, f"{node.module}.{each.name}" if node.module else each.name)
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for each in node.names
    ]


def _absolute(name: str, home: Path | None) -> Iterator[Path]:
    top = name.partition(".")[0]
    if top == "roboeval" or top in sys.stdlib_module_names or not top.isidentifier():
        return
    for root in filter(None, (home, *_roots_of(top), Path.cwd())):
        if files := [file for file in _along(root, name) if file.is_file()]:
            yield from () if _INSTALLED & set(root.parts) else files
            return


def _roots_of(top: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):  # A module that was put into sys.modules by hand.
        return []
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).parent for place in places if place]


def _along(root: Path, name: str) -> Iterator[Path]:
    """Every file that importing `a.b.c` could run."""
    for part in name.split("."):
        yield root / f"{part}.py"
        root /= part
        yield root / "__init__.py"
