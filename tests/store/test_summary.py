"""The summary's schema and arithmetic."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roboeval import rollout
from roboeval.store.summary import PHASES, RolloutSummary, TimingSummary
from tests.support import SLIDER, read_json


def outline(value):
    if isinstance(value, dict):
        return [(key, outline(inner)) for key, inner in value.items()]
    return outline(value[0]) if isinstance(value, list) else None


def test_the_reference_loads_and_writes_back_equal(shared):
    text = (shared / "reference/rollout_summary.json").read_text()
    written = RolloutSummary.model_validate_json(text).model_dump_json()
    assert json.dumps(json.loads(written)) == json.dumps(json.loads(text))


def test_our_summaries_have_the_reference_keys_in_order(shared, seeker):
    run = rollout(seeker, env=SLIDER, episodes=2, no_video=True)
    reference = outline(read_json(shared / "reference/rollout_summary.json"))
    assert outline(read_json(run.path / "rollout_summary.json")) == reference
    assert outline(read_json(run.path / "ep01/rollout_summary.json")) == reference


@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(any),
    seed=st.integers(0, 99),
)
def test_pooling_equals_the_statistics_of_all_steps(lengths, seed):
    rng = np.random.default_rng(seed)
    parts = [rng.exponential(1 + index, (length, 5)) for index, length in enumerate(lengths)]
    forwards = [np.arange(length) % 4 == 0 for length in lengths]
    pooled = TimingSummary.pooled(list(map(TimingSummary.of, parts, forwards)))
    every = np.concatenate(parts)
    cases = {"all_steps_ms": every, "model_forward_steps_ms": every[np.concatenate(forwards)]}
    for group, samples in cases.items():
        for phase, column in zip(PHASES, samples.T, strict=True):
            expected = {name: getattr(np, name)(column) for name in ("mean", "std", "min", "max")}
            assert pooled.model_dump()[group][phase] == pytest.approx(expected, abs=1e-9)
