"""A checkpoint on disk: its format, training step, training run and hash."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from roboeval.errors import CheckpointError

TORCH_SUFFIXES = (".safetensors", ".pt", ".pth", ".pt2", ".ckpt", ".bin", ".ts", ".jit")
SUFFIXES = (".onnx", *TORCH_SUFFIXES)
DEMO_FOLDER = Path(__file__).parent.parent / "demo"

_STEP_PATTERNS = (
    r"(?:^|[^a-z])steps?[_=-]?(\d+)(?![a-z0-9])",
    r"(?:^|[^a-z0-9])(\d+)[_-]?steps?(?![a-z0-9])",
    r"^(?:(?:model|checkpoint|ckpt|policy|snapshot|iter)[_-]?)?(\d+)$",
)
_STEP_FOLDER = re.compile(r"(?:(?:global_step|step|checkpoint|ckpt)[_=-]?)?(\d+)")
_HOLDERS = ("checkpoints", "checkpoint", "ckpts", "ckpt", "pretrained_model")


@dataclass(frozen=True)
class Server:
    url: str


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    """Absolute."""
    factory: str | None = None
    """For a Python file, the name of what makes the policy."""

    @property
    def reference(self) -> str:
        """What `--ckpt` would be, to mean exactly this."""
        return f"{self.path}:{self.factory}" if self.factory else str(self.path)

    @property
    def backend(self) -> Literal["torch", "onnx", "python"]:
        return "python" if self.factory else "onnx" if self.path.suffix == ".onnx" else "torch"

    @property
    def is_lerobot(self) -> bool:
        settings = self.path.with_name("config.json")
        named = self.path.name == "model.safetensors" and settings.is_file()
        return named and b'"input_features"' in settings.read_bytes()

    @property
    def companions(self) -> list[Path]:
        """The other files that it is made of."""
        patterns = ("config.json", "policy_p*processor*") if self.is_lerobot else ()
        found = [file for pattern in patterns for file in sorted(self.path.parent.glob(pattern))]
        external_data = self.path.with_name(f"{self.path.name}.data")
        return [*found, external_data] if external_data.is_file() else found

    @property
    def is_demo(self) -> bool:
        return self.path.parent == DEMO_FOLDER

    @property
    def step(self) -> int | None:
        """From the file's name, else from a folder that is named for nothing but a step."""
        step = step_in(self.path.stem)
        folder = self.path.parent
        folder = folder.parent if folder.name == "pretrained_model" else folder
        if step is None and folder.parent.name != "runs":
            match = _STEP_FOLDER.fullmatch(folder.name)
            return int(match[1]) if match else None
        return step

    @property
    def name(self) -> str:
        if self.step is not None:
            return f"step{self.step}"
        return self.training_run.name if self.is_lerobot else self.factory or self.path.stem

    @property
    def label(self) -> str:
        return f"demo:{self.name}" if self.is_demo else self.name

    @property
    def training_run(self) -> Path:
        """The nearest folder above that isn't just a holder of checkpoints."""
        for folder in self.path.parents:
            holder = folder.name in _HOLDERS or _STEP_FOLDER.fullmatch(folder.name)
            if not holder or folder.parent.name == "runs":
                return folder
        return self.path.parent

    def sha256(self) -> str:
        return _sha256(self.path)

    @contextmanager
    def unchanged(self) -> Iterator[dict[Path, str]]:
        """The SHA-256 of each of its files, which must stay as they are until the block ends.

        Loading inside the block ties the hashes to the bytes that were loaded.
        """
        self.check_downloaded()
        before = self._file_states()
        try:
            yield {file: _sha256(file) for file in before}
        finally:  # A load that failed on a half-written file has the same cause.
            if self.path.exists() and self._file_states() != before:
                raise CheckpointError(
                    f"{self.path} changed while it was being loaded. Evaluate a copy of it, or "
                    "wait until it has been written."
                )

    def _file_states(self) -> dict[Path, tuple[int, ...]]:
        states = {file: file.stat() for file in (self.path, *self.companions)}
        return {f: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in states.items()}

    def check_downloaded(self) -> None:
        try:
            with self.path.open("rb") as file:
                head = file.read(64)
        except OSError as error:
            raise CheckpointError(f"Can't read {self.path}: {error.strerror}.") from None
        if not head:
            raise CheckpointError(f"{self.path} is empty. Save or copy it again.")
        if head.startswith(b"version https://git-lfs"):
            raise CheckpointError(
                f"{self.path} is a Git LFS pointer, not the weights. Run `git lfs pull`."
            )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def step_in(name: str) -> int | None:
    """83124 for `step83124`, `083124` or `vla_model_step_83124`; None for `epoch_3` or `150k`."""
    matches = (re.search(pattern, name.lower()) for pattern in _STEP_PATTERNS)
    return next((int(match[1]) for match in matches if match), None)
