"""Normalisation statistics that are kept in a file beside the weights."""

from __future__ import annotations

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from roboeval.config.layers import flattened
from roboeval.errors import CheckpointError, RoboevalError
from roboeval.messages import first_line, suggest

_ARRAY_BUILDERS = ("_reconstruct", "ndarray", "dtype", "scalar", "_frombuffer")


class _ArraysOnly(pickle.Unpickler):
    """Can build NumPy arrays and nothing else, so the file needs no trust."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.replace("numpy.core", "numpy._core")
        numpy = package in ("numpy", "numpy._core.multiarray", "numpy._core.numeric")
        plain = (module, name) in (("collections", "OrderedDict"), ("_codecs", "encode"))
        if plain or (numpy and name in _ARRAY_BUILDERS):
            return super().find_class(package, name)
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only arrays are read")


def read_statistics(path: Path) -> dict[str, Any]:
    """By dotted key."""
    try:
        with path.open("rb") as file:
            if path.suffix == ".json":
                content = json.load(file)
            elif path.suffix == ".npz":
                content = dict(np.load(file, allow_pickle=False))
            elif path.suffix in (".pkl", ".pickle"):
                content = _ArraysOnly(file).load()
            else:
                raise CheckpointError(f"{path}: statistics must be a .pkl, .npz or .json file.")
        return flattened(content)
    except RoboevalError:
        raise
    except Exception as error:  # A damaged file can raise nearly anything.
        raise CheckpointError(f"Can't read the statistics {path}: {first_line(error)}") from None


def with_numbers(spec: Any, statistics: Mapping[str, Any], origin: str) -> Any:
    """A dumped spec, with each statistic that is given by name replaced by its numbers."""
    if isinstance(spec, list | tuple):
        return [with_numbers(each, statistics, origin) for each in spec]
    if not isinstance(spec, dict):
        return spec
    nested = {key for key in spec if key not in ("factory_kwargs", "constant")}
    filled = {k: with_numbers(v, statistics, origin) if k in nested else v for k, v in spec.items()}
    for key, name in (filled.get("normalize") or {}).items():
        if isinstance(name, str):
            if name not in statistics:
                raise CheckpointError(f"{origin} has no '{name}'. {suggest(name, statistics)}")
            filled["normalize"][key] = statistics[name]
    return filled
