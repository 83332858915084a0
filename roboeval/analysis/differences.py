"""What else is different between runs, besides their checkpoints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from roboeval.config.base import Role, field_role
from roboeval.config.layers import flattened
from roboeval.config.rollout import RolloutConfig
from roboeval.store.fingerprint import role_of
from roboeval.store.run import Run

_NEVER_THE_SAME = ("ckpt", "provenance.command")
_TIMING_CAUSES = {
    "on different hardware": ("provenance.cpu", "provenance.device", "provenance.gl_renderer"),
    "with different numbers of workers or threads": ("workers", "threads"),
    "with different numbers of videos being drawn beside the loop": (
        "provenance.beside_loop.video_workers",
    ),
}


def settings_of(run: Run) -> dict[str, Any]:
    """A run's config and provenance by dotted key. Empty if it recorded none."""
    if run.manifest is None:
        return {}
    recorded = run.manifest.model_dump(include={"provenance", "control_hz", "timing_method"})
    return flattened(run.manifest.config | recorded)


def evaluation_of(run: Run) -> dict[str, Any]:
    """The settings that say what a policy had to do, and under which conditions."""
    roles = (Role.TASK, Role.CONDITIONS)
    return {k: v for k, v in settings_of(run).items() if field_role(RolloutConfig, k) in roles}


def differing(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The keys whose values aren't the same in every run, each with its value by run.

    A run that recorded nothing has null throughout, which isn't counted as a difference.
    """
    known = [each for each in settings if each]
    keys = dict.fromkeys(key for each in known for key in each if key not in _NEVER_THE_SAME)
    return {
        key: [each.get(key) for each in settings]
        for key in keys
        if any(each.get(key) != known[0].get(key) for each in known)
    }


def same_environment(a: Run, b: Run) -> bool:
    """Whether both name one environment with the same arguments. Its code may have been edited."""
    if a.manifest is None or b.manifest is None:
        return False
    arguments = [each.config["env_kwargs"] for each in (a.manifest, b.manifest)]
    return a.manifest.task == b.manifest.task and arguments[0] == arguments[1]


def same_success_signal(a: Run, b: Run) -> bool:
    """Whether the very same code said what a success is."""
    changed = differing([settings_of(a), settings_of(b)])
    edited = any(_under(key, ["provenance.code_sha256.env"]) for key in changed)
    return same_environment(a, b) and not edited


def differing_tasks(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """The tasks of each run, if other tools' files name different tasks or shares of them."""
    tasks = [Counter({name: each.episodes for name, each in run.tasks.items()}) for run in runs]
    shares = [{name: n / each.total() for name, n in each.items()} for each in tasks if each]
    if all(each == shares[0] for each in shares):
        return {}
    if all(each.keys() == shares[0].keys() for each in shares):
        return {"tasks": [[f"{name} x{n}" for name, n in each.items()] or None for each in tasks]}
    return {"tasks": [list(each) or None for each in tasks]}


def task_changes(keys: Iterable[str]) -> list[str]:
    """The keys, among these, whose change makes it another task."""
    return [key for key in keys if key == "tasks" or role_of(key) is Role.TASK]


def consequences(differences: Mapping[str, list[Any]]) -> list[str]:
    """Warnings about the differences that bear on a score or a timing."""
    warnings = []
    if changed := task_changes(differences):
        warnings.append(
            f"The runs weren't scored on the same task ({', '.join(changed)}), "
            "so a difference may not be the policy's."
        )
    for cause, keys in _TIMING_CAUSES.items():
        # Null is a run that had no use for the thing, such as a renderer.
        if any(
            len({str(v) for v in differences.get(key, ()) if v is not None}) > 1 for key in keys
        ):
            warnings.append(f"Timings were taken {cause}.")
    return warnings


def fixed_factor(value: Any) -> Any:
    """A range whose ends are equal, as one number. Anything else as it is."""
    is_fixed = isinstance(value, list) and len(value) == 2 and value[0] == value[1]
    return value[0] if is_fixed else value


def setting_text(value: Any) -> str:
    """A setting's value as it appears in a label."""
    value = fixed_factor(value)
    return f"{value:g}" if isinstance(value, float) else str(value)


def _under(key: str, roots: Sequence[str]) -> bool:
    return any(key == root or key.startswith(f"{root}.") for root in roots)
