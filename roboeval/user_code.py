"""Importing and hashing the user's code: `package.module:name` or `path/to/file.py:name`."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import logging
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from roboeval.errors import ConfigError, RoboevalError, UserCodeError, first_line, listed, suggest

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parent
_code_folders: set[Path] = set()
_added_paths: dict[str, list[str]] = {}
"""What importing each reference added to `sys.path`."""
_entered_folders: dict[ModuleType, str] = {}
"""The working folder that each module changed to as it was imported."""


def names_a_file(reference: str) -> bool:
    return reference.rpartition(":")[0].endswith(".py")


def file_in(reference: str) -> Path:
    return Path(reference.rpartition(":")[0])


def anchored(reference: str, folder: Path) -> str:
    """Make a reference to a file, or to a module that lies in `folder`, work from anywhere."""
    where, _, name = reference.rpartition(":")
    if names_a_file(reference):
        return f"{os.path.abspath(folder / Path(where).expanduser())}:{name}"
    if where.isidentifier() and name.isidentifier() and (folder / f"{where}.py").is_file():
        return f"{folder / where}.py:{name}"
    return reference


def source_hashes(*references: str | None) -> dict[Path, str | None]:
    """Of each of the user's files that these name or import."""
    files: set[Path] = set()
    for where in (reference.rpartition(":")[0] for reference in references if reference):
        files |= imported_files(where) | ({Path(where)} if where.endswith(".py") else set())
    return {file: hash_of(file) for file in files}


def code_hashes(references: Mapping[str, str | None]) -> dict[str, str]:
    """Under each key the SHA-256 of its file, and under `key.imports` of the user's other code."""
    hashes = {}
    for key, reference in references.items():
        where = (reference or "").rpartition(":")[0]
        if where.endswith(".py") and (sha256 := hash_of(Path(where))):
            hashes[key] = sha256
        if imported := imported_files(where):
            hashes[f"{key}.imports"] = digest(imported)
    return hashes


def load_object(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise ConfigError(f"'{reference}' doesn't name code. Write module:name or file.py:name.")
    module = import_code(where)
    if not hasattr(module, name):
        defined = (
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        )
        raise ConfigError(f"{where} has no '{name}'. {suggest(name, defined)}")
    return getattr(module, name)


def import_code(where: str) -> ModuleType:
    """Import a module or a file. The working folder is searched, as `python -m` would."""
    # A module runs once, but a run undoes its changes to the process, so they are made again.
    sys.path[:0] = [entry for entry in _added_paths.get(where, ()) if entry not in sys.path]
    folder = os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    before = list(sys.path)
    module = _import(where)
    _added_paths.setdefault(where, []).extend(entry for entry in sys.path if entry not in before)
    if os.getcwd() != folder:
        _entered_folders[module] = os.getcwd()
    elif module in _entered_folders:
        os.chdir(_entered_folders[module])
    return module


@contextmanager
def keeping_search_path() -> Iterator[None]:
    """Put `sys.path` back, but for what installed packages added of their own folders."""
    before = list(sys.path)
    try:
        yield
    finally:
        vendored = [each for each in sys.path if each not in before and is_installed(Path(each))]
        sys.path[:] = [*before, *vendored]


def _import(where: str) -> ModuleType:
    if where.endswith(".py") and Path(where).is_relative_to(_PACKAGE):  # A built-in policy.
        return importlib.import_module(
            ".".join(Path(where).relative_to(_PACKAGE.parent).with_suffix("").parts)
        )
    with users_code(f"Importing {where}"):
        if where.endswith(".py"):
            return _import_file(Path(where).absolute())
        try:
            with up_to_date(where):
                return importlib.import_module(where)
        except ModuleNotFoundError as error:
            if not f"{where}.".startswith(f"{error.name}."):
                raise
            raise ConfigError(
                f"There is no module '{where}'. Install it, or name its file as path/to/file.py."
            ) from None


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Mark what is raised inside as the user's, so that its traceback is shown."""
    try:
        yield
    except RoboevalError:
        raise
    except SystemExit as error:
        raise UserCodeError(f"{doing} called sys.exit({error}).") from error
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserCodeError(f"{doing} failed with {cause}") from error


def _prefer(folder: Path) -> None:
    """Let a file's imports find its own neighbours, not another training run's of the same name."""
    neighbours = {path.stem for path in folder.iterdir() if path.suffix in ("", ".py")}
    for name in [name for name in sys.modules if name.partition(".")[0] in neighbours]:
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        homes = {other / name.partition(".")[0] for other in _code_folders - {folder}}
        if any(file.with_suffix("").is_relative_to(home) for home in homes if file.name):
            del sys.modules[name]
    _code_folders.add(folder)
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"There is no file {path}. Paths in a config start at its folder.")
    _prefer(path.parent)
    with up_to_date(str(path)) as imported:
        # Two training runs may each have a model.py, and a notebook may edit one between rollouts.
        identity = hashlib.sha256(os.fsencode(path) + digest({path, *imported}).encode())
        name = f"{path.stem}_{identity.hexdigest()[:8]}"
        if name not in sys.modules:
            _run_as(name, path)
            file_modules.add(name)
    return sys.modules[name]


def _run_as(name: str, path: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:  # From the source, since cached bytecode can miss a quick edit.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise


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
