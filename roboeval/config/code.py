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

from roboeval.config.reloading import forget_if_edited
from roboeval.config.sources import digest, imported_files
from roboeval.errors import ConfigError, RoboevalError, UserCodeError
from roboeval.messages import first_line, suggest

_code_folders: set[Path] = set()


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


def code_hashes(references: Mapping[str, str | None]) -> dict[str, str]:
    """Under each key the SHA-256 of its file, and under `key.imports` of the user's other code."""
    hashes = {}
    for key, reference in references.items():
        where = (reference or "").rpartition(":")[0]
        if where.endswith(".py") and os.path.isfile(where):
            hashes[key] = hashlib.sha256(Path(where).read_bytes()).hexdigest()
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
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with users_code(f"Importing {where}"):
        if where.endswith(".py"):
            return _import_file(Path(where).absolute())
        forget_if_edited(imported_files(where))
        try:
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
    forget_if_edited(imported := imported_files(str(path)))
    # Two training runs may each have a model.py, and a notebook may edit one between rollouts.
    identity = hashlib.sha256(os.fsencode(path) + digest({path, *imported}).encode())
    name = f"{path.stem}_{identity.hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
