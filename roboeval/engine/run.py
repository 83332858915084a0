"""One whole run, from the request to the finished folder."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

from roboeval.config.layers import ConfigSource
from roboeval.cuda import release_cached_memory
from roboeval.engine import curves
from roboeval.engine.folder import RunFolder, open_run_folder
from roboeval.engine.plan import Trial
from roboeval.engine.preflight import Prepared
from roboeval.engine.progress import Progress
from roboeval.engine.repeatability import Opening, openings
from roboeval.engine.request import make_request
from roboeval.engine.resume import Intake, remaining
from roboeval.engine.videos import VideoQueue
from roboeval.engine.workers.processes import Workers
from roboeval.engine.workers.resources import video_workers
from roboeval.store.episode import Episode
from roboeval.store.run import Run


class Executor(Protocol):
    """What runs a plan's episodes: an `Evaluator` in this process, or a `WorkerPool` of them."""

    def run(self, trials: Sequence[Trial], folder: Path) -> Generator[Episode, None, None]:
        """Run the trials, and yield each episode once it is saved in the run's `folder`."""

    def check_repeatable(self, recorded: Sequence[Opening]) -> list[str]:
        """Step through the start of finished episodes again, and return any warnings."""


def rollout(ckpt: object = None, *, config: ConfigSource = None, **options: Any) -> Run:
    """Evaluate a policy, write a run folder and return the results.

    Args:
        ckpt: a checkpoint's name or path, a live `nn.Module`, or a `Policy`.
        config: a YAML file, a mapping or a `RolloutConfig`.
        options: keys of `RolloutConfig`, such as `episodes=20`. They win over `config`.

    An episode that fails is part of the results. Bad input raises a `RoboevalError` before any
    folder is made.
    """
    request = make_request(ckpt, config, options, may_shard=True)
    curves.check_request(request)
    with Workers() as workers, workers.prepare(request) as prepared:
        run = carry_out(prepared, workers)
    curves.log_run(run, request)
    return run


def carry_out(prepared: Prepared, workers: Workers) -> Run:
    """Open the run's folder, run the episodes and record the videos that it lacks, and summarise.

    However the run ends, the folder is left with a summary of the episodes that it holds.
    """
    with open_run_folder(prepared) as folder:
        to_run, to_record = remaining(prepared.plan, folder.path)
        intake = Intake(folder.path, to_run)
        try:
            _fill(folder, prepared, workers, to_run, to_record, intake)
        except BaseException:
            workers.end()  # Nothing may write to the folder while it is summarised.
            raise
        finally:
            folder.warn(*intake.close())
            folder.note_nodes(workers.node_provenance)
            folder.note_shared_calls(workers.shared_calls)
    return folder.run


def _fill(
    folder: RunFolder,
    prepared: Prepared,
    workers: Workers,
    trials: Sequence[Trial],
    lacking_video: Sequence[Trial],
    intake: Intake,
) -> None:
    plan = prepared.plan
    executor: Executor
    if prepared.evaluator and not plan.uses_workers:
        executor, spare = prepared.evaluator, video_workers(plan)
        pool = workers.pool(plan, spare) if spare else None
    else:
        if prepared.evaluator:
            prepared.evaluator.close()  # The workers load their own, and need the memory.
            release_cached_memory()
        executor = pool = workers.pool(plan, plan.counts.workers)

    videos = VideoQueue(plan, folder.path, pool, trials, lacking_video)
    progress = Progress(len(trials), videos.expected, names_tasks=bool(plan.config.suite))
    with closing(progress):
        episodes = []
        with folder.timing("episodes"), closing(executor.run(trials, intake.folder)) as running:
            for episode in map(intake.take, running):
                episodes.append(episode)
                progress.episode_done(episode)
                videos.offer(episode)
                progress.expect_videos(videos.expected)
                progress.videos_done(videos.done())
            for recorded in openings(plan, folder.path, episodes):
                folder.warn(*executor.check_repeatable(recorded))
        with folder.timing("video"), closing(videos.finish()) as finishing:
            progress.videos_done(finishing)
