"""A policy and an environment, loaded once and ready for any episode."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from roboeval.config.env import EnvSpec
from roboeval.config.policy import PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.engine import preflight, threads
from roboeval.engine.driver import drive
from roboeval.engine.episode import Calls, Controller, run_steps
from roboeval.engine.filming import LiveFilm, check_filming
from roboeval.engine.process import leaving_as_found, opened_env
from roboeval.engine.resolution import resolved
from roboeval.engine.schedule import Schedule, delay_in_steps
from roboeval.engine.seeds import Stream, derived_seed, seed_globals
from roboeval.engine.trace import Trace
from roboeval.errors import ConfigError
from roboeval.policy.actions import ActionDecoder
from roboeval.policy.base import Model
from roboeval.policy.fit import fit_inputs, raise_any, rate_mismatches
from roboeval.policy.formats import open_policy
from roboeval.policy.inputs import Feeder
from roboeval.sim.clock import control_rate
from roboeval.sim.env import Env, Replayable, as_flag
from roboeval.sim.hold import Hold
from roboeval.sim.loading import check_frames
from roboeval.sim.mujoco.simulation import check_stable, reset_env, start_hash, unwatched_data
from roboeval.sim.perturb import check_perturbation, perturbed
from roboeval.store import layout
from roboeval.store.episode import Episode


class Rig:
    """Making one checks everything that can be checked. `config` is then fully resolved."""

    def __init__(self, source: object, config: RolloutConfig) -> None:
        config = threads.with_counts(config, threads.usable_cores())
        count = config.threads or 1
        with ExitStack() as stack:
            stack.enter_context(leaving_as_found())
            self.threads = stack.enter_context(threads.capped(count))
            if isinstance(source, Model):  # Its owner will close it.
                self.policy = source
            else:
                self.policy = stack.enter_context(closing(open_policy(source, config)))
            self.threads[self.policy.info.backend] = count
            name = _env_name(config, self.policy)
            self.env = stack.enter_context(opened_env(name, config.env_kwargs))
            preflight.check_cameras(config.filmed, self.env.spec)
            self.policy.spec = _fitted_inputs(self.policy, self.env.spec)
            self._check_frames(self.env)
            self.warm_up = preflight.warm_up(self.policy, self.env, config)
            rate = control_rate(self.env, self.warm_up.step_length, config.control_hz)
            self.env_spec = self.env.spec.model_copy(update={"control_hz": rate})
            raise_any(rate_mismatches(self.policy.spec, self.env_spec))
            config = config.model_copy(update={"env": name})
            self.config = resolved(config, self.policy.spec, self.env, rate, self.warm_up.call_ms)
            check_perturbation(self.env, config.perturb, self.policy.spec)
            check_filming(self.env, self.config)
            self._idle_envs = [self.env]
            self._cleanup = stack.pop_all()

    def run(
        self, run_folder: Path, indices: Iterable[int], on_episode: Callable[[Episode], None]
    ) -> None:
        episodes = (self.episode(run_folder, index, on_episode) for index in indices)
        drive(self.policy, episodes, self.config.batch_size)

    def episode(self, run_folder: Path, index: int, on_episode: Callable[[Episode], None]) -> Calls:
        config = self.config
        env = self._idle_envs.pop() if self._idle_envs else self._another_env()
        folder = layout.fresh_episode_folder(run_folder, index)
        trace, failure = Trace(index, config, self.warm_up.gives_success), None
        with closing(LiveFilm(env, folder, config)) as film:
            try:
                seen = self._start(env, trace, film)
                controller = self._controller(env, trace.seed)
                trace.hold = controller.hold
                yield from run_steps(seen, controller, trace, config)
            except (Exception, SystemExit) as error:  # The episode's status; the run goes on.
                failure = error
            film.finish()
            on_episode(trace.save(folder, self.env_spec, failure))
            film.raise_any_failure()
        self._idle_envs.append(env)

    def close(self) -> None:
        self._cleanup.close()
        vars(self).pop("policy", None)  # The workers need its memory.

    def _another_env(self) -> Env:
        env = self._cleanup.enter_context(opened_env(self.config.env or "", self.config.env_kwargs))
        self._check_frames(env)
        return env

    def _check_frames(self, env: Env) -> None:
        check_frames(env, Feeder(self.policy.spec, env.spec, seed=0).needs(0).views)

    def _controller(self, env: Env, seed: int) -> Controller:
        config = self.config
        delay = delay_in_steps(float(config.latency_ms), self.env_spec.control_hz)
        blocking = config.latency_mode == "blocking"
        return Controller(
            Feeder(config.policy, env.spec, derived_seed(seed, Stream.INPUT_NOISE)),
            ActionDecoder(config.policy, env.spec, derived_seed(seed, Stream.SAMPLING)),
            Schedule(config.action_steps or 1, delay, blocking, config.ensemble_decay),
            Hold(env, config.hold if delay else None),
        )

    def _start(self, env: Env, trace: Trace, film: LiveFilm) -> Env:
        """Reset everything, and return the environment as the policy is to meet it."""
        seed_globals(trace.seed)
        self.policy.reset(derived_seed(trace.seed, Stream.POLICY))
        trace.success_at_reset = as_flag(getattr(reset_env(env, trace.seed), "success", None))
        trace.start_hash = start_hash(env)
        config, chance = self.config, derived_seed(trace.seed, Stream.PERTURBATION)
        seen = perturbed(env, config.perturb, config.policy.cameras, chance)
        if isinstance(env, Replayable):
            trace.record_states(env)
        else:
            trace.after_step.append(film.after_step)
        for data in unwatched_data(env):
            trace.after_step.append(partial(check_stable, data.warning.number))
        return seen


def _fitted_inputs(policy: Model, env: EnvSpec) -> PolicySpec:
    """The control rate is checked later, once a step has been measured."""
    any_rate = env.model_copy(update={"control_hz": policy.spec.control_hz or env.control_hz})
    with suppress(ConfigError):
        return fit_inputs(policy.spec, policy.info, any_rate)
    return fit_inputs(policy.spec, policy.info, env)  # Its error lists the declared rate too.


def _env_name(config: RolloutConfig, policy: Model) -> str:
    if name := config.env or policy.spec.env:
        return name
    raise ConfigError(
        "The checkpoint doesn't say which environment it is for. Give --env: "
        "demo-transfer, a Gymnasium id or file.py:Class."
    )
