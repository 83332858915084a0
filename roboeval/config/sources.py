"""Which of the user's Python files a reference depends on, found without running any."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.util
import os
import sys
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}


def imported_files(where: str) -> set[Path]:
    """What a `file.py` imports, directly or not, or a module and what it imports.

    Installed packages are left out, unless they are editable.
    """
    start = Path(where)
    is_file = where.endswith(".py")
    home = start.parent if is_file else None
    # Each name is looked up once: a large package repeats its imports thousands of times.
    along = functools.cache(_along)
    root_of = functools.cache(functools.partial(_root_of, home=home))

    def files_of(name: str, root: Path | None = None) -> list[Path]:
        root = root or root_of(name.partition(".")[0])
        return along(root, name) if root else []

    found: set[Path] = set()
    waiting = [start] if is_file else list(files_of(where))
    while waiting:
        if (file := waiting.pop()) in found or not os.path.isfile(file):
            continue
        found.add(file)
        for level, name in _imports_in(file.read_bytes()):
            if level <= len(file.parents):
                waiting += files_of(name, file.parents[level - 1] if level else None)
    return {file.resolve() for file in found - {start}}


def is_installed(path: Path) -> bool:
    return not _INSTALLED.isdisjoint(path.parts)


def hash_of(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if os.path.isfile(file) else None


def digest(files: set[Path]) -> str:
    """Of their contents, wherever they lie."""
    return hashlib.sha256(" ".join(sorted(map(str, map(hash_of, files)))).encode()).hexdigest()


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


def _root_of(top: str, home: Path | None) -> Path | None:
    if top == "roboeval" or top in sys.stdlib_module_names or not top.isidentifier():
        return None
    roots = [root for root in (home, *_roots_of(top), Path.cwd()) if root]
    with_code = (root for root in roots if _along(root, top))
    namespaces = (root for root in roots if (root / top).is_dir())
    root = next(with_code, None) or next(namespaces, None)
    return None if root is None or is_installed(root) else root


def _roots_of(top: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):  # A module that was put into sys.modules by hand.
        return []
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).parent for place in places if place]


def _along(root: Path, name: str) -> list[Path]:
    """Every file that importing `a.b.c` could run."""
    files, stem = [], str(root)
    for part in name.split("."):
        stem = os.path.join(stem, part)
        files += [f"{stem}.py", os.path.join(stem, "__init__.py")]
    return [Path(file) for file in files if os.path.isfile(file)]
