"""Naming the files and folders that roboeval can't run as they are, with the way forward."""

from __future__ import annotations

import itertools
import json
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

_MOST_FILES = 2000
_HEAD_BYTES = 65_536
_OWN_CODE = "load it in a Python function of your own: --ckpt policy.py:load@{path}"
_SERVE = "Serve it with openpi and give --ckpt ws://HOST:PORT, or " + _OWN_CODE
_FROM_TENSORFLOW = "Convert it to ONNX with tf2onnx, or " + _OWN_CODE
_NO_MODEL = "It holds no model, so " + _OWN_CODE


class Kind(NamedTuple):
    """What something is, and what to do about it. `{path}` in the advice stands for it."""

    what: str
    advice: str

    def sentence(self, path: object) -> str:
        """The two, as the text of an error."""
        advice = self.advice.replace("{path}", "FOLDER" if "://" in str(path) else str(path))
        return f"{path} is {self.what}, which roboeval doesn't run as it is. {advice}"


_OPENPI = Kind("an openpi checkpoint", _SERVE)
_ORBAX = Kind("an Orbax checkpoint of a JAX model", _NO_MODEL)
_JAX_PICKLE = Kind("a pickle of a JAX model's parameters", _NO_MODEL)
_MSGPACK = Kind("a msgpack file, as Flax writes", _NO_MODEL)
_SAVED_MODEL = Kind("a TensorFlow SavedModel or graph", _FROM_TENSORFLOW)
_TF_CHECKPOINT = Kind("a TensorFlow checkpoint", _NO_MODEL)
_KERAS = Kind("a Keras model", _FROM_TENSORFLOW)
_TFLITE = Kind("a TensorFlow Lite model", _FROM_TENSORFLOW)
_HDF5 = Kind("an HDF5 file, such as a Keras model or a data set", _FROM_TENSORFLOW)
_GGUF = Kind("a GGUF file", "Give the checkpoint that it was converted from, or " + _OWN_CODE)
_TENSORRT = Kind("a TensorRT engine", "Give the ONNX file that it was built from, or " + _OWN_CODE)
_NUMPY = Kind("a file of NumPy arrays", _NO_MODEL)
_ARCHIVE = Kind("a tar or compressed archive", "Unpack it, and give the checkpoint inside.")
_ZIP = Kind("a zip of other files", "Unpack it, and give the checkpoint inside.")
_PAGE = Kind("a web page", "Download the file itself, or give --ckpt hf://ORG/NAME.")

_BY_MAGIC = (
    (0, b"\x89HDF", _HDF5),
    (0, b"GGUF", _GGUF),
    (0, b"ftrt", _TENSORRT),
    (0, b"ptrt", _TENSORRT),
    (0, b"\x93NUMPY", _NUMPY),
    (4, b"TFL3", _TFLITE),
    (257, b"ustar", _ARCHIVE),
    (0, b"\x1f\x8b\x08", _ARCHIVE),
    (0, b"BZh", _ARCHIVE),
    (0, b"\xfd7zXZ", _ARCHIVE),
    (0, b"\x28\xb5\x2f\xfd", _ARCHIVE),
    (0, b"<!DOCTYPE html", _PAGE),
    (0, b"<!doctype html", _PAGE),
)
_BY_SUFFIX = {
    ".pb": _SAVED_MODEL,
    ".data-00000-of-00001": _TF_CHECKPOINT,
    ".keras": _KERAS,
    ".h5": _HDF5,
    ".tflite": _TFLITE,
    ".gguf": _GGUF,
    **dict.fromkeys((".engine", ".trt", ".plan"), _TENSORRT),
    **dict.fromkeys((".msgpack", ".flax"), _MSGPACK),
    **dict.fromkeys((".npz", ".npy"), _NUMPY),
    **dict.fromkeys((".tar", ".tgz", ".gz"), _ARCHIVE),
}
_ORBAX_FILES = {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", "_sharding", ".zarray"}


def describe_file(path: Path, is_pickle: bool) -> str | None:
    """What a file is, if it is of a known kind that no format reads."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if is_pickle:
        of_jax = any(name in head for name in (b"jax._src", b"flax.", b"brax."))
        of_torch = head.startswith(b"PK") or b"torch" in head
        return _JAX_PICKLE.sentence(path) if of_jax and not of_torch else None
    kind = next((kind for at, magic, kind in _BY_MAGIC if head.startswith(magic, at)), None)
    if head.startswith(b"PK"):
        kind = _kind_of_zip(path)
    elif head[1:] and 0x81 <= head[0] <= 0x8F and 0xA1 <= head[1] <= 0xBF:  # A map, then text.
        kind = _MSGPACK
    kind = kind or _BY_SUFFIX.get(path.suffix)
    return kind.sentence(path) if kind else None


def _kind_of_zip(path: Path) -> Kind | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None
    if "model.weights.h5" in names:
        return _KERAS
    return _NUMPY if names and all(name.endswith(".npy") for name in names) else _ZIP


def describe_folder(folder: Path) -> str | None:
    """What a folder with no checkpoint in it is, if its files' names tell."""
    files = itertools.islice(folder.rglob("*"), _MOST_FILES)
    return describe_names(folder, (file for file in files if file.name != "trajectory.npz"))


def describe_names(where: object, files: Iterable[PurePath]) -> str | None:
    """What the folder or repository with these files is, if their names tell."""
    by_name = {file.name: file for file in files}
    if by_name.keys() & _ORBAX_FILES:
        return (_OPENPI if "norm_stats.json" in by_name else _ORBAX).sentence(where)
    if "saved_model.pb" in by_name:
        return _SAVED_MODEL.sentence(where)
    for suffix, kind in _BY_SUFFIX.items():
        if name := next((name for name in by_name if name.endswith(suffix)), None):
            return f"{where} holds no checkpoint. {kind.sentence(by_name[name])}"
    return None


def describe_transformers(folder: Path, where: object) -> str | None:
    """What a folder is, if transformers wrote it."""
    kind = _transformers_model(folder)
    return kind.sentence(where) if kind else None


def _transformers_model(folder: Path) -> Kind | None:
    with suppress(OSError, ValueError, RecursionError):
        settings = json.loads((folder / "config.json").read_bytes())
        if isinstance(settings, dict) and "input_features" not in settings:  # As LeRobot's has.
            if settings.get("model_type") == "openvla":
                return Kind("an OpenVLA model", "It needs its own processor, so " + _OWN_CODE)
            if model_type := settings.get("model_type"):
                what = f"a transformers model of the type {model_type!r:.60}"
                return Kind(what, "It doesn't say how it acts, so " + _OWN_CODE)
    return None


def describe_weights(path: Path, content: object) -> str | None:
    """Which project wrote a file of torch weights that has no model, if its keys tell."""
    if described := describe_transformers(path.parent, path.parent):
        return described
    if path.name == "model.safetensors" and any(path.parent.glob("assets/**/norm_stats.json")):
        return _OPENPI.sentence(path.parent)
    if not isinstance(content, Mapping):
        return None
    model = content.get("model")
    if {"algo_name", "model"} <= content.keys():
        kind = Kind("a robomimic checkpoint", "With its policy_from_checkpoint, " + _OWN_CODE)
    elif isinstance(model, Mapping) and any("a2c_network." in str(key) for key in model):
        advice = "Export its player, with running_mean_std, to ONNX, or " + _OWN_CODE
        kind = Kind("an rl_games checkpoint", advice)
    elif "policy" in content and content.keys() & {"state_preprocessor", "value_preprocessor"}:
        advice = "Export its policy, with state_preprocessor, to ONNX, or " + _OWN_CODE
        kind = Kind("a skrl checkpoint", advice)
    else:
        return None
    return kind.sentence(path)
