"""Whole files or none, and JSON with one-line errors."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from roboeval.config.base import Model, describe_faults
from roboeval.errors import RunFolderError
from roboeval.store.zips import DAMAGE


class Record(BaseModel):
    """The base of what is stored. Strict JSON has no NaN or infinity."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes its name only once it is written."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise RunFolderError(f"Can't write {path}: {error.strerror}.") from error


def write_record(path: Path, record: Record) -> None:
    with atomic(path) as file:
        file.write(record.model_dump_json(indent=2).encode() + b"\n")


def read_json(path: Traversable) -> Any:
    try:
        return from_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise RunFolderError(f"Can't read {path}: {error.strerror or 'it is missing'}.") from None
    except DAMAGE as error:
        raise RunFolderError(f"{path} is damaged: {error}.") from None
    except UnicodeDecodeError:
        raise RunFolderError(f"{path} isn't UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise RunFolderError(f"{path} is truncated or isn't JSON: {error}.") from None


def parse_record(model: type[Model], data: Any, origin: object) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        fault = describe_faults(error, most=1)
        raise RunFolderError(f"{origin} can't be read: {fault}") from None


def read_record(model: type[Model], path: Traversable) -> Model:
    return parse_record(model, read_json(path), path)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
