"""Streaming frames into an H.264 file."""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
from fractions import Fraction
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from roboeval.errors import RenderError


def ffmpeg_path() -> str:
    try:
        return str(imageio_ffmpeg.get_ffmpeg_exe())
    except RuntimeError as error:
        raise RenderError(f"{error} Or pass --no-video.") from error


class Encoder:
    """One ffmpeg process. The file gets its name only when it is whole.

    imageio's own writer doesn't look at ffmpeg's exit status, so a full disk would pass unseen.
    """

    def __init__(self, path: Path, size: tuple[int, int], fps: Fraction) -> None:
        self._path, self._partial = path, path.with_name(f".{path.name}.partial")
        self._shape = (size[1], size[0], 3)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        source = f"-f rawvideo -pix_fmt rgb24 -s {size[0]}x{size[1]} -r {fps} -i -"
        # yuv420p needs even sides. The colour matrix is tagged, or players guess it from the size.
        filters = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p -colorspace smpte170m"
        codec = "-c:v libx264 -preset ultrafast -crf 23 -threads 1 -movflags +faststart -f mp4"
        arguments = f"-y -v error -filter_threads 1 {source} {filters} {codec}".split()
        try:
            self._process = subprocess.Popen(
                [ffmpeg_path(), *arguments, self._partial.absolute()],
                stdin=subprocess.PIPE,
                stderr=self._log,
            )
        except OSError as error:
            self._log.close()
            raise RenderError(f"ffmpeg won't start: {error}.") from error

    def write(self, frame: np.ndarray) -> None:
        if frame.shape != self._shape or frame.dtype != np.uint8:
            raise RenderError(
                f"The environment drew a {frame.dtype} frame of shape {frame.shape}, "
                f"where uint8 {self._shape} was asked for."
            )
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(np.ascontiguousarray(frame).data)
        except OSError:
            raise self._failure() from None

    def finish(self) -> None:
        self._process.communicate()
        if self._process.returncode:
            raise self._failure()
        self._partial.replace(self._path)

    def close(self) -> None:
        """Leave no process and no partial file, whether or not the video was finished."""
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._log.close()
        self._partial.unlink(missing_ok=True)

    def _failure(self) -> RenderError:
        status = self._process.wait()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().splitlines()
        reason = said[-1] if said else f"exit status {status}"
        return RenderError(f"ffmpeg failed while writing {self._path}: {reason}")
