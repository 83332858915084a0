"""`rollout_summary.json`. Its keys and their order are fixed: anything new goes elsewhere."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from pydantic import NonNegativeInt

from roboeval.store import layout
from roboeval.store.files import Record
from roboeval.store.timing import Phases, TimingSummary

_AVERAGED_TIMES = (
    "avg_obs_read_time_ms",
    "avg_preprocess_time_ms",
    "avg_inference_time_ms",
    "avg_env_step_time_ms",
    "avg_total_time_ms",
)


class ArtifactPaths(Record):
    video: str | None = None
    trajectory: str | None = None
    timing: str | None = None


class Artifacts(Record):
    output_dir: str | None = None
    summary_json: str | None = None
    timing_json: str | None = None
    trajectory_npz: str | None = None
    video_mp4: str | None = None
    video_camera_name: str | None = None

    @classmethod
    def found_in(cls, folder: Path, camera: str | None) -> Artifacts:
        def path_of(name: str) -> str | None:
            return str(folder / name) if (folder / name).is_file() else None

        return cls(
            output_dir=str(folder),
            summary_json=str(folder / layout.SUMMARY),
            timing_json=path_of(layout.TIMING),
            trajectory_npz=path_of(layout.TRAJECTORY),
            video_mp4=path_of(layout.video_name(camera)) if camera else None,
            video_camera_name=camera,
        )


class EpisodeSummary(Record):
    inference_fps: float | None
    control_fps: float | None
    avg_obs_read_time_ms: float | None
    avg_preprocess_time_ms: float | None
    avg_inference_time_ms: float | None
    avg_env_step_time_ms: float | None
    avg_total_time_ms: float | None
    num_inferences: NonNegativeInt
    num_model_forwards: NonNegativeInt
    num_steps: NonNegativeInt
    episode_reward: float
    episode_max_reward: float | None
    artifact_paths: ArtifactPaths
    timing_breakdown_ms: Phases
    timing_summary: TimingSummary

    @classmethod
    def of(cls, rewards: np.ndarray, times_ms: np.ndarray, forward: np.ndarray) -> EpisodeSummary:
        timing = TimingSummary.of(times_ms, forward)
        phases = timing.all_steps_ms
        return cls(
            inference_fps=_per_second(phases.inference.mean),
            control_fps=_per_second(phases.loop_total.mean),
            **{key: s.mean for key, (_, s) in zip(_AVERAGED_TIMES, phases, strict=True)},
            num_inferences=timing.model_forward_count,
            num_model_forwards=timing.model_forward_count,
            num_steps=timing.count,
            episode_reward=sum(rewards.tolist()),
            episode_max_reward=max(rewards.tolist(), default=None),
            artifact_paths=ArtifactPaths(),
            timing_breakdown_ms=phases,
            timing_summary=timing,
        )

    def linked_to(self, artifacts: Artifacts) -> EpisodeSummary:
        paths = ArtifactPaths(
            video=artifacts.video_mp4,
            trajectory=artifacts.trajectory_npz,
            timing=artifacts.timing_json or artifacts.summary_json,
        )
        return self.model_copy(update={"artifact_paths": paths})


class RolloutSummary(Record):
    num_episodes: NonNegativeInt
    episode_rewards: list[float]
    episode_max_rewards: list[float | None]
    avg_reward: float | None
    avg_max_reward: float | None
    episodes: list[EpisodeSummary]
    artifact_dir: str | None
    artifacts: Artifacts
    avg_inference_fps: float | None
    avg_control_fps: float | None
    avg_obs_read_time_ms: float | None
    avg_preprocess_time_ms: float | None
    avg_inference_time_ms: float | None
    avg_env_step_time_ms: float | None
    avg_total_time_ms: float | None
    timing_summary: TimingSummary

    @classmethod
    def of(cls, episodes: Sequence[EpisodeSummary], artifacts: Artifacts) -> RolloutSummary:
        def average(key: str) -> float | None:
            return mean_of(getattr(episode, key) for episode in episodes)

        return cls(
            num_episodes=len(episodes),
            episode_rewards=[episode.episode_reward for episode in episodes],
            episode_max_rewards=[episode.episode_max_reward for episode in episodes],
            avg_reward=average("episode_reward"),
            avg_max_reward=average("episode_max_reward"),
            episodes=list(episodes),
            artifact_dir=artifacts.output_dir,
            artifacts=artifacts,
            avg_inference_fps=average("inference_fps"),
            avg_control_fps=average("control_fps"),
            **{key: average(key) for key in _AVERAGED_TIMES},
            timing_summary=TimingSummary.pooled([episode.timing_summary for episode in episodes]),
        )


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _per_second(milliseconds: float | None) -> float | None:
    return 1000 / milliseconds if milliseconds else None
