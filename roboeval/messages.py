"""Parts of messages: short, helpful, and safe to print."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable


def nearest(name: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(choices), n=1)), None)


def suggest(name: str, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest right one, then all of them."""
    names = list(choices)
    guess = f"Did you mean '{near}'? " if (near := nearest(name, names)) else ""
    shown = names if len(names) <= 40 else [*names[:20], "...", *names[-20:]]
    return f"{guess}Available: {', '.join(shown) or 'none'}."


def listed(items: Iterable[object], most: int = 12) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts if len(texts) <= most else [*texts[:most], "..."])


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def percent_range(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}"


def first_line(error: BaseException, limit: int = 300) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    line = lines[0] if lines else type(error).__name__
    return line if len(line) <= limit else f"{line[:limit]}..."


def printable(text: str) -> str:
    """Without the control characters that could redraw a terminal or break a table's row."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def storable(text: str) -> str:
    """With escapes for what UTF-8 can't hold, such as the stray bytes of a file name."""
    return text.encode(errors="backslashreplace").decode()
