"""Checking an archive, and unpacking it."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import tempfile
import time
import zipfile
from pathlib import Path
from typing import IO

from roboeval.errors import DamagedArchiveError, RunFolderError
from roboeval.messages import first_line
from roboeval.store.files import sha256_of
from roboeval.store.zips import DAMAGE, open_archive

CHECKSUMS = "SHA256SUMS"
CHUNK = 1 << 20


def verify(path: Path) -> dict[str, str]:
    """Read every file back, and return the SHA-256 of each."""
    with open_archive(path) as archive:
        sums = _checksums(archive)
        for name, expected in sums.items():
            _copy_checked(archive, name, expected, None)
    return sums


def restore(path: Path, target: Path) -> list[Path]:
    """Unpack, and return the top folders. A file that is there already must be the same."""
    target = Path(os.path.abspath(target))
    try:
        with open_archive(path) as archive:
            sums = _checksums(archive)
            absent = [name for name in sums if _is_absent(target, name, sums[name])]
            _unpack(archive, {name: sums[name] for name in absent}, target)
    except OSError as error:
        raise RunFolderError(f"Can't restore {path} into {target}: {error}.") from None
    return [target / top for top in dict.fromkeys(name.partition("/")[0] for name in sums)]


def _is_absent(target: Path, name: str, expected: str) -> bool:
    file = target / name
    if not file.resolve().is_relative_to(target.resolve()):
        raise RunFolderError(f"A link in {target} would lead {name} outside it. Choose another -o.")
    if not os.path.lexists(file):
        return True
    if not file.is_file() or sha256_of(file) != expected:
        raise RunFolderError(f"{file} exists and differs from the archive's. Choose another -o.")
    return False


def _unpack(archive: zipfile.ZipFile, sums: dict[str, str], target: Path) -> None:
    """Nothing takes its place until all has been checked."""
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    needed = sum(archive.getinfo(name).file_size for name in sums)
    if needed > shutil.disk_usage(nearest).free:
        raise RunFolderError(f"{archive.filename} needs {needed:,} bytes, more than {nearest} has.")
    with tempfile.TemporaryDirectory(prefix=".restoring-", dir=nearest) as staging:
        for name, expected in sums.items():
            file = Path(staging, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("xb") as stream:
                _copy_checked(archive, name, expected, stream)
            modified = time.mktime((*archive.getinfo(name).date_time, 0, 0, -1))
            os.utime(file, (modified, modified))
        for name in sums:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            Path(staging, name).rename(target / name)


def _checksums(archive: zipfile.ZipFile) -> dict[str, str]:
    names = {member.filename for member in archive.infolist() if not member.is_dir()}
    if CHECKSUMS not in names:
        raise DamagedArchiveError(f"{archive.filename} has no {CHECKSUMS}, so it can't be checked.")
    try:
        listing = archive.read(CHECKSUMS).decode()
    except (OSError, ValueError, *DAMAGE) as error:
        raise _damaged(archive, CHECKSUMS, first_line(error)) from None
    sums = {name: digest for digest, name in re.findall(r"(?m)^([0-9a-f]{64}) [ *](.+)$", listing)}
    for name in sorted((names - {CHECKSUMS}) ^ sums.keys()):
        raise _damaged(archive, name, "it is missing" if name in sums else "it has no checksum")
    return sums


def _copy_checked(archive: zipfile.ZipFile, name: str, expected: str, to: IO[bytes] | None) -> None:
    digest = hashlib.sha256()
    try:
        with archive.open(name) as source:
            while chunk := source.read(CHUNK):
                digest.update(chunk)
                if to:
                    to.write(chunk)
    except (ValueError, *DAMAGE) as error:
        raise _damaged(archive, name, first_line(error)) from None
    if digest.hexdigest() != expected:
        raise _damaged(archive, name, "its checksum is wrong")


def _damaged(archive: zipfile.ZipFile, name: str, reason: str) -> DamagedArchiveError:
    return DamagedArchiveError(f"{archive.filename} is damaged at {name}: {reason}.")
