"""Reading YAML as people write it."""

from __future__ import annotations

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from roboeval.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number and `010` as ten, and refuses a key that is given twice."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        text = node.value.replace("_", "")
        return int(text) if text.lstrip("+-").isdigit() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)  # type: ignore[type-var]
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?((\d+\.?\d*|\.\d+)[eE][-+]?\d+|\.\d+)$"),
    list("-+.0123456789"),
)


def parse_yaml(text: bytes | str, origin: str) -> Any:
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{origin} is over the limit of {MAX_BYTES:,} bytes for a config.")
    try:
        node = yaml.compose(text, _Loader)
        _refuse_alias_explosion(node)
        return _Loader("").construct_document(node) if node else None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = (error.problem or "").replace("character '\\t'", "a tab (indent with spaces)")
        if isinstance(text, bytes) and "\N{NO-BREAK SPACE}".encode() in text:
            problem += ". It holds no-break spaces, which YAML doesn't take for spaces"
        raise ConfigError(f"{origin}{line} isn't valid YAML: {problem}.") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{origin} isn't UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{origin} can't be read: {error}.") from None


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return parse_yaml(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise ConfigError(f"Can't read the config {path}: {error.strerror}.") from None


def _refuse_alias_explosion(root: yaml.Node | None) -> None:
    pending, count = [root], 0
    while pending:
        node = pending.pop()
        count += 1
        if count + len(pending) > MAX_VALUES:
            raise yaml.YAMLError(f"it holds more than {MAX_VALUES:,} values")
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            pending += [value for _, value in node.value]
