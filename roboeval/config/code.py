"""References to the user's code: `package.module:name` or `path/to/file.py:name`."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from roboeval.config.reloading import file_modules, up_to_date
from roboeval.config.sources import digest, hash_of, imported_files, is_installed
from roboeval.errors import ConfigError, RoboevalError, UserCodeError
from roboeval.messages import first_line, suggest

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
