"""Timing whole commands, with every process that they start."""

from __future__ import annotations

import contextlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ROBOEVAL = (sys.executable, "-m", "roboeval")


@dataclass(frozen=True)
class Usage:
    wall_s: float
    cpu_s: float
    peak_mb: float
    """The most resident memory that the command's processes held together."""


def measure(command: Sequence[object]) -> Usage:
    """Run it in an empty folder, with Python's bytecode cache on."""
    environ = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    environ["PYTHONPATH"] = str(ROOT)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        cpu, started, peak = _children_cpu(), time.perf_counter(), 0
        process = psutil.Popen(
            [str(part) for part in command], cwd=folder, env=environ, stdout=log, stderr=log
        )
        for tick in range(sys.maxsize):
            if process.poll() is not None:
                break
            if tick % 20 == 0:
                peak = max(peak, _resident(process))
            time.sleep(0.01)
        usage = Usage(time.perf_counter() - started, _children_cpu() - cpu, peak / 1e6)
        if process.returncode:
            log.seek(0)
            sys.stderr.write(log.read().decode()[-3000:])
            raise subprocess.CalledProcessError(process.returncode, process.args)
    return usage


def interleaved(commands: Mapping[str, Sequence[object]], repeats: int) -> dict[str, Usage]:
    """The median of each command, over rounds that run them all in turn."""
    rounds = []
    for number in range(1, repeats + 1):
        print(f"round {number} of {repeats}", file=sys.stderr)
        rounds.append({name: astuple(measure(command)) for name, command in commands.items()})
    return {
        name: Usage(*map(statistics.median, zip(*(each[name] for each in rounds), strict=True)))
        for name in commands
    }


@dataclass(frozen=True)
class Cost:
    """A step's cost with start-up apart: a long run less a short one, per extra step."""

    wall_ms: float
    cpu_ms: float
    short: Usage
    long: Usage


def costs(
    contenders: Mapping[str, Callable[[bool], Sequence[object]]], extra_steps: int, repeats: int
) -> dict[str, Cost]:
    """Each contender gives its command for the long run (True) and the short one (False)."""
    commands = {
        f"{name} {long}": make(long) for name, make in contenders.items() for long in (False, True)
    }
    for name in contenders:
        measure(commands[f"{name} False"])  # Fills the bytecode and disk caches.
    usage, found = interleaved(commands, repeats), {}
    for name in contenders:
        short, long = usage[f"{name} False"], usage[f"{name} True"]
        wall, cpu = long.wall_s - short.wall_s, long.cpu_s - short.cpu_s
        found[name] = Cost(1000 * wall / extra_steps, 1000 * cpu / extra_steps, short, long)
    return found


def cost_table(found: Mapping[str, Cost]) -> str:
    from tabulate import tabulate

    rows = [
        [name, cost.wall_ms, cost.cpu_ms, cost.short.wall_s, cost.long.wall_s, cost.long.peak_mb]
        for name, cost in found.items()
    ]
    headers = ["", "wall ms/step", "CPU ms/step", "start-up s", "whole s", "peak MB"]
    return tabulate(rows, headers, "github", floatfmt=("", ".3f", ".3f", ".1f", ".1f", ".0f"))


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _resident(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total
