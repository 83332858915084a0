"""What an export was made from, and whether that is still what the config asks for."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path

from roboeval.config.layers import flattened
from roboeval.config.policy import PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.user_code import source_hashes

log = logging.getLogger(__name__)

SOURCE_HASH_KEY = "roboeval_source_sha256"
RECIPE_KEY = "roboeval_recipe"


def recipe(spec: PolicySpec) -> set[str]:
    """A hash of each thing but the weights file that a spec builds its torch model from."""
    named = {"factory": (spec.factory or "").rpartition(":")[2], "weights": spec.weights}
    parts = [
        *filter(None, source_hashes(spec.factory).values()),
        *flattened(spec.factory_kwargs, "argument ").items(),
        *((key, value) for key, value in named.items() if value),
    ]
    texts = (json.dumps(part, default=str) for part in parts)
    return {hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts}


def warn_if_built_otherwise(path: Path, metadata: Mapping[str, str], config: RolloutConfig) -> None:
    """Warn if an export that is about to run wasn't built as the config would build the model."""
    if RECIPE_KEY in metadata and not recipe(config.policy) <= {*metadata[RECIPE_KEY].split()}:
        log.warning(
            "The model's code or settings have changed since %s was exported, and it runs as "
            "it was then. Export it again, or run the torch weights.",
            path.name,
        )
