"""Writes the JSON Schemas from the models: `python -m tools.write_schemas`."""

import json
from pathlib import Path

import roboeval
from roboeval.config.suite import SuiteFile
from roboeval.store.episode import Episode
from roboeval.store.manifest import Manifest
from roboeval.store.summary import RolloutSummary

FOLDER = Path(roboeval.__file__).parent / "schemas"
MODELS = {
    "rollout_summary": RolloutSummary,
    "run": Manifest,
    "episode": Episode,
    "config": roboeval.RolloutConfig,
    "suite": SuiteFile,
}


def schema_of(name: str) -> dict:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **MODELS[name].model_json_schema(),
    }


if __name__ == "__main__":
    for name in MODELS:
        (FOLDER / f"{name}.json").write_text(json.dumps(schema_of(name), indent=2) + "\n")
