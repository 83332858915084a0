"""Timing whole commands, with every process that they start."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil
from tabulate import tabulate

from tools.benchmarks.marks import BEGUN, DONE

ROOT = Path(__file__).parents[2]
ROBOEVAL = (sys.executable, "-m", "roboeval")
ROLLOUT = (*ROBOEVAL, "rollout", "--out=run")


@dataclass(frozen=True)
class Usage:
    whole_s: float
    peak_mb: float
    """The most resident memory that the command's processes held together."""
    start_up_s: float = 0
    wall_s: float = 0
    cpu_s: float = 0
    """Like `wall_s`, from the start of the first episode to the end of the work."""


def measure(command: Sequence[object], **variables: str) -> Usage:
    """Run it in an empty folder, with Python's bytecode cache on."""
    environ = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    environ |= {"PYTHONPATH": str(ROOT), **variables}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        started, peak, ticks = time.perf_counter(), 0, 0
        process = psutil.Popen(
            [str(part) for part in command], cwd=folder, env=environ, stdout=log, stderr=log
        )
        awaited, marks = [Path(folder, BEGUN), Path(folder, DONE)], []
        while process.poll() is None:
            if awaited and awaited[0].exists():
                awaited.pop(0)
                marks.append(
                    (time.perf_counter(), _total(process, lambda p: sum(p.cpu_times()[:4])))
                )
            if ticks % 30 == 0:
                peak = max(peak, _total(process, lambda p: p.memory_info().rss))
            ticks += 1
            time.sleep(0.01)
        if process.returncode:
            log.seek(0)
            sys.stderr.write(log.read().decode()[-3000:])
            raise subprocess.CalledProcessError(process.returncode, process.args)
    whole = time.perf_counter() - started, peak / 1e6
    if not marks:
        return Usage(*whole)
    (begun, cpu_before), (done, cpu_after) = marks
    return Usage(*whole, begun - started, done - begun, cpu_after - cpu_before)


def interleaved(commands: Mapping[str, Sequence[object]], repeats: int) -> dict[str, Usage]:
    """The median of each command, over rounds that run them all in turn."""
    rounds: dict[str, list[tuple]] = {name: [] for name in commands}
    for number in range(1, repeats + 1):
        for name, command in commands.items():
            usage = measure(command)
            print(f"round {number}, {name}: {usage.wall_s or usage.whole_s:.2f} s", file=sys.stderr)
            rounds[name].append(astuple(usage))
    return {
        name: Usage(*map(statistics.median, zip(*rows, strict=True)))
        for name, rows in rounds.items()
    }


def table(found: Mapping[str, Usage], steps: int) -> str:
    rows = [
        [name, 1000 * each.wall_s / steps, 1000 * each.cpu_s / steps, each.start_up_s, each.peak_mb]
        for name, each in found.items()
    ]
    headers = ["", "wall ms/step", "CPU ms/step", "start-up s", "peak MB"]
    return tabulate(rows, headers, "github", floatfmt=("", ".3g", ".3g", ".1f", ".0f"))


def _total(process: psutil.Process, value: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += value(member)
    return total
