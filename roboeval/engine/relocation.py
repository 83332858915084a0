"""Finding the files that a run names, after they have moved together with its folder."""

from __future__ import annotations

import copy
from pathlib import Path

from roboeval.config.layers import Layer
from roboeval.policy.checkpoint import DEMO_FOLDER
from roboeval.store.files import sha256_of
from roboeval.store.layout import checkpoint_folder
from roboeval.store.manifest import Manifest
from roboeval.user_code import file_in, names_a_file


def stored_config(manifest: Manifest, folder: Path) -> Layer:
    """The config of the run that is now in `folder`."""
    config, code = copy.deepcopy(manifest.config), manifest.provenance.code_sha256
    for section, key, sha256 in (
        (config, "ckpt", manifest.checkpoint.sha256),
        (config, "env", code.get("env")),
        (config["policy"], "factory", code.get("policy.factory")),
    ):
        if sha256:
            section[key] = _followed(section[key], sha256, folder)
    return config


def _followed(reference: str, sha256: str, folder: Path) -> str:
    """Only a file with the same content is taken for the one that is gone."""
    gone = file_in(reference) if names_a_file(reference) else Path(reference)
    if gone.exists():
        return reference
    tails = [Path(*gone.parts[start:]) for start in range(1, len(gone.parts))]
    tails.append(Path(checkpoint_folder(sha256), gone.name))  # As `restore` leaves it.
    for root in (*folder.resolve().parents, DEMO_FOLDER):
        for file in (root / tail for tail in tails):
            if file.is_file() and sha256_of(file) == sha256:
                return reference.replace(str(gone), str(file), 1)
    return reference
