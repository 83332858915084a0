"""Packing runs into one ordinary zip, checking it, and unpacking it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from roboeval.errors import DamagedArchiveError, RunFolderError, first_line
from roboeval.store import layout
from roboeval.store.files import DAMAGE, is_plain, open_archive, sha256_of
from roboeval.store.foreign import DESCRIPTIONS, EVAL_INFO
from roboeval.store.layout import LOCK, writing_all
from roboeval.store.manifest import read_manifest
from roboeval.store.run import Run, load_runs

log = logging.getLogger(__name__)

CHECKSUMS = "SHA256SUMS"
CHUNK = 1 << 20


@dataclass(frozen=True)
class Packed:
    """How many files an archive took, and how many originals were then removed."""

    files: int
    removed: int


def runs_to_archive(paths: Iterable[Path], older_than_days: float | None) -> list[Run]:
    """The runs at or beneath these paths, each once, that began long enough ago."""
    runs = list({run.path: run for path in paths for run in load_runs(path)}.values())
    if older_than_days is None:
        return runs
    now = datetime.now(UTC)
    old = [run for run in runs if (now - run.started_at).total_seconds() > older_than_days * 86_400]
    if not old:
        raise RunFolderError(f"None of those runs is older than {older_than_days:g} days.")
    return old


def archive(
    runs: Sequence[Run], out: Path, *, videos: bool, checkpoints: bool, remove: bool
) -> Packed:
    """Pack runs into the zip `out`, holding their locks so that none can be resumed meanwhile.

    With `remove`, originals go only once the archive has been read back from the disk.
    """
    out = Path(os.path.abspath(out))
    folders = _named_folders(runs, out, remove)
    resumable = _resumable_folders(runs)
    with writing_all([folder for folder in resumable if remove or os.access(folder, os.W_OK)]):
        if remove:
            _check_ended(resumable)
        originals = {
            f"{name}/{file.relative_to(folder).as_posix()}": file
            for name, folder in folders.items()
            for file in _files_in(folder)
            if videos or file.suffix != ".mp4"
        }
        extras = dict(_checkpoint_files(runs)) if checkpoints else {}
        _write(out, originals | extras)
        removed = _remove_files(originals, verify(out)) if remove else 0
    if remove:
        _remove_empty_folders(folders.values())
    return Packed(len(originals | extras), removed)


def _resumable_folders(runs: Sequence[Run]) -> list[Path]:
    """The folders with the runs' `run.json`. For a single episode, that is the one above."""
    return sorted({Path(str(run.files.folder)).resolve() for run in runs if run.manifest})


def _check_ended(folders: Iterable[Path]) -> None:
    for folder in folders:
        if read_manifest(folder).status == "running":  # Read anew, now that it can't change.
            raise RunFolderError(
                f"{folder} is still being written elsewhere, or was killed. "
                "Finish it with --resume, or archive it without --remove."
            )


def _named_folders(runs: Sequence[Run], out: Path, remove: bool) -> dict[str, Path]:
    if out.suffix.lower() != ".zip":
        raise RunFolderError(f"An archive's name must end in .zip, unlike {out}.")
    folders = []
    for run in runs:
        if not os.path.exists(run.path):
            raise RunFolderError(f"{run.path} is already in an archive.")
        if run.status == "running":
            raise RunFolderError(f"{run.path} is still being written. Wait until it ends.")
        folder = (run.path if run.path.is_dir() else run.path.parent).resolve()
        if not run.path.is_dir() and run.path.name != EVAL_INFO:
            raise RunFolderError(f"{run.path} is a file. Name the run's folder.")
        if out.resolve().is_relative_to(folder):
            raise RunFolderError(f"The archive can't be written inside the run {folder}.")
        if run.manifest is None and remove:
            _check_only_results(folder)
        folders.append(folder)
    folders = list(dict.fromkeys(folders))
    if len({folder.name for folder in folders}) == len(folders):
        return {folder.name: folder for folder in folders}
    common = os.path.commonpath([folder.parent for folder in folders])
    return {folder.relative_to(common).as_posix(): folder for folder in folders}


def _check_only_results(folder: Path) -> None:
    """With no run.json, a stray summary can make any folder look like a run."""
    usual = layout.SUMMARY, EVAL_INFO, DESCRIPTIONS, "videos", "report.html", ".DS_Store"
    for path in sorted(folder.iterdir()):
        results = path.name in usual
        if not (results or path.suffix == ".mp4" or layout.EPISODE_FOLDER.fullmatch(path.name)):
            raise RunFolderError(
                f"{folder} holds more than results, such as {path.name}. Archive it without "
                "--remove, or move the results to a folder of their own."
            )


def _files_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_symlink():
            raise RunFolderError(f"{path} is a link. Put the real file there, or remove it.")
        if path.is_dir():
            yield from _files_in(path)
        elif path.is_file() and path.name != LOCK:
            yield path


def _checkpoint_files(runs: Sequence[Run]) -> Iterator[tuple[str, Path]]:
    hash_once = functools.cache(sha256_of)  # A sweep's runs share their checkpoints.
    advice = "Drop --include-checkpoint."
    packed: dict[str, str] = {}
    for run in runs:
        record = run.manifest.checkpoint if run.manifest else None
        if record is None or record.path is None or record.sha256 is None:
            raise RunFolderError(f"{run.path} names no checkpoint file. {advice}")
        for path, expected in {record.path: record.sha256, **record.companions}.items():
            file = Path(path)
            if not file.is_file() or hash_once(file) != expected:
                raise RunFolderError(
                    f"{file} is gone or has changed since {run.path.name}. {advice}"
                )
            main, sha256 = record.path, record.sha256
            if record.weights and path != record.path:  # One Python policy may load many.
                main, sha256 = record.weights, record.weights_sha256
            if not file.is_relative_to(folder := Path(main).parent):
                raise RunFolderError(f"{file} is a part of {folder}, but lies outside. {advice}")
            inner = file.relative_to(folder).as_posix()
            name = f"{layout.checkpoint_folder(sha256)}/{inner}"
            if packed.setdefault(name, expected) != expected:
                raise RunFolderError(
                    f"Two checkpoints have the same {Path(main).name}, and differ in "
                    f"{inner}. Archive their runs apart."
                )
            yield name, file


def _write(out: Path, files: dict[str, Path]) -> None:
    if os.path.lexists(out):
        raise RunFolderError(f"{out} already exists. Choose another name.")
    if odd := next((name for name in files if not is_plain(name)), None):
        raise RunFolderError(f"{odd!r} can't be a name in an archive. Rename it.")
    partial = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as stream:
            with zipfile.ZipFile(stream, "w") as packed:
                sums = [f"{_add(packed, name, file)}  {name}\n" for name, file in files.items()]
                packed.writestr(CHECKSUMS, "".join(sums), zipfile.ZIP_DEFLATED)
            stream.flush()
            os.fsync(stream.fileno())
        out.touch(exist_ok=False)  # Claims the name, which a rename alone would take from anyone.
        partial.replace(out)
    except OSError as error:
        raise RunFolderError(f"Can't write {out}: {error}. Nothing was removed.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _add(packed: zipfile.ZipFile, name: str, file: Path) -> str:
    member = zipfile.ZipInfo.from_file(file, name, strict_timestamps=False)
    # Video and floating-point numbers hardly shrink, and deflating them is slow.
    if file.suffix in (".json", ".html", ".yaml", ".txt", ".log"):
        member.compress_type = zipfile.ZIP_DEFLATED
    digest = hashlib.sha256()
    with file.open("rb") as source, packed.open(member, "w") as target:
        while chunk := source.read(CHUNK):
            digest.update(chunk)
            target.write(chunk)
    return digest.hexdigest()


def _remove_files(originals: dict[str, Path], verified: dict[str, str]) -> int:
    unchanged = [file for name, file in originals.items() if sha256_of(file) == verified[name]]
    if len(unchanged) < len(originals):
        changed = min(set(originals.values()) - set(unchanged))
        raise RunFolderError(f"{changed} changed while it was archived. Nothing was removed.")
    for file in unchanged:
        file.unlink()
    return len(unchanged)


def _remove_empty_folders(folders: Iterable[Path]) -> None:
    for folder in folders:
        for inner, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(inner)
        if folder.exists():
            log.warning("%s stays, with the files that the archive doesn't hold.", folder)


def verify(path: Path) -> dict[str, str]:
    """Read every file back, and return the SHA-256 of each."""
    with open_archive(path) as archive:
        sums = _checksums(archive)
        for name, expected in sums.items():
            _copy_checked(archive, name, expected, None)
    return sums


def restore(path: Path, target: Path) -> list[Path]:
    """Unpack an archive, and return its top folders. A file that exists must be the same."""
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
    if unmatched := (names - {CHECKSUMS}) ^ sums.keys():
        name = min(unmatched)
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
