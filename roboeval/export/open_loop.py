"""Giving two models the same inputs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from roboeval.errors import first_line
from roboeval.export.subject import NOISE_PREFIX, Subject, is_mask
from roboeval.export.verdict import (
    BATCH_SIZES,
    SIDES,
    Results,
    Tolerance,
    Verdict,
    judge,
    measure,
    non_finite,
    without_padding,
)
from roboeval.policy.protocol import Arrays, Backend, Port


def input_names(a: list[str], b: Backend) -> dict[str, str] | None:
    """The second model's name for each input of the first, or None if they can't be matched."""
    if b.info.inputs is None:
        return {name: name for name in a}
    needed = [
        n for n, port in b.info.inputs.items() if port.required and not n.startswith(NOISE_PREFIX)
    ]
    own = [name for name in a if not name.startswith(NOISE_PREFIX)]
    if set(needed) <= set(own) <= b.info.inputs.keys():
        return {name: name for name in own}
    return {own[0]: needed[0]} if len(own) == len(needed) == 1 else None


class _Model:
    """One side, fed by the first side's names, and given shared noise where it can take it."""

    def __init__(self, policy: Backend, names: Mapping[str, str], rows: Arrays) -> None:
        self.policy, self._names = policy, names
        policy.wanted = None
        ports = policy.info.inputs or {}
        self.noise = {
            n: tuple(axis or 1 for axis in (p.shape or ())[1:])
            for n, p in ports.items()
            if n.startswith(NOISE_PREFIX)
        }
        if policy.info.backend == "torch":
            from roboeval.export.noise import noise_shapes

            self.noise = dict(noise_shapes(policy, {names[n]: rows[n] for n in names}))  # type: ignore[arg-type]
        self.fixed_batch = next(
            (p.shape[0] for p in ports.values() if p.shape and p.shape[0]), None
        )

    def run(self, rows: Arrays, batch_size: int, seed: int = 0) -> dict[str, np.ndarray]:
        count = len(next(iter(rows.values())))
        feed = {self._names[name]: rows[name] for name in self._names}
        for position, (name, shape) in enumerate(self.noise.items()):
            feed[name] = np.random.default_rng(position).standard_normal(
                (count, *shape), np.float32
            )  # type: ignore[arg-type]
        parts = []
        for start in range(0, count, batch_size):
            self.policy.reset(seed + start)
            parts.append(
                self._predict({n: v[start : start + batch_size].copy() for n, v in feed.items()})
            )
        return {name: np.concatenate([np.atleast_1d(p[name]) for p in parts]) for name in parts[0]}

    def _predict(self, inputs: Arrays) -> Arrays:
        on_device = self.policy.to_device(inputs)
        if not (self.noise and self.policy.info.backend == "torch"):
            return {name: np.array(value) for name, value in self.policy.predict(on_device).items()}
        from roboeval.export.noise import forward_with_noise

        outputs = forward_with_noise(self.policy, on_device)  # type: ignore[arg-type]
        return {name: value.numpy(force=True) for name, value in outputs.items()}

    def random_outputs(self, rows: Arrays) -> set[str]:
        """Those that still depend on randomness of the model's own."""
        few = {name: value[:4] for name, value in rows.items()}
        first, second = (self.run(few, self.fixed_batch or 1, seed) for seed in (0, 100))
        varying = {
            n for n in first if not np.allclose(first[n], second[n], 1e-5, 1e-6, equal_nan=True)
        }
        return varying | set(getattr(self.policy, "random_outputs", ()))


def compare_outputs(a: Subject, b: Backend, rows: Arrays, tolerance: Tolerance) -> Verdict:
    verdict = Verdict()
    names = _check_inputs(rows, b, verdict)
    if names is None:
        return verdict
    models: list[_Model] = []
    try:
        for policy, mapping in ((a.policy, {name: name for name in names}), (b, names)):
            models.append(_Model(policy, mapping, rows))
    except Exception as error:  # A model that can't run is a finding.
        verdict.failures.append(f"The {SIDES[len(models)]} model fails: {first_line(error)}")
        return verdict
    if models[0].noise != models[1].noise:
        for model in models:
            model.noise = {} if model.policy.info.backend == "torch" else model.noise
    results = _run_all(models, rows, verdict)
    if results:
        _measure_all(a, models, results, rows, tolerance, verdict)
    return verdict


def _check_inputs(rows: Arrays, b: Backend, verdict: Verdict) -> dict[str, str] | None:
    names, ports = input_names(list(rows), b), b.info.inputs or {}
    if names is None:
        verdict.failures.append(f"The inputs differ: {', '.join(rows)} against {', '.join(ports)}.")
        return None
    for ours, theirs in names.items():
        if ours != theirs:
            verdict.notes.append(f"The input '{ours}' is called '{theirs}' in the second.")
        port = ports.get(theirs, Port())
        given = Port((port.shape and port.shape[0], *rows[ours].shape[1:]), rows[ours].dtype.name)  # type: ignore[arg-type]
        if not port.accepts(given):
            verdict.failures.append(f"The input '{ours}' is {given} against {port}.")
    return None if verdict.failures else names


def _run_all(models: list[_Model], rows: Arrays, verdict: Verdict) -> Results:
    fixed = next((model.fixed_batch for model in models if model.fixed_batch), None)
    alone = any(model.policy.spec.stateful and not model.noise for model in models)
    sizes = (fixed,) if fixed else BATCH_SIZES
    if fixed:
        verdict.notes.append(f"A model's batch is fixed at {fixed}, so no other size was tried.")
    results: Results = {}
    for size in sizes:
        outputs = []
        try:
            for model in models:
                outputs.append(model.run(rows, size))
        except Exception as error:  # A model that can't run is a finding.
            said = (
                f"The {SIDES[len(outputs)]} model fails on a batch of {size}: {first_line(error)}"
            )
            (verdict.notes if alone and size > 1 else verdict.failures).append(said)
        else:
            results[size] = outputs
    return results


def _measure_all(
    a: Subject,
    models: list[_Model],
    results: Results,
    rows: Arrays,
    tolerance: Tolerance,
    verdict: Verdict,
) -> None:
    smallest = results[min(results)]
    pairs = _pair_outputs(smallest[0], smallest[1], [model.policy for model in models], verdict)
    random = [model.random_outputs(rows) for model in models]
    if models[0].noise and models[0].noise == models[1].noise:
        verdict.notes.append("Both models were given the same sampling noise.")
    unshared = models[0].noise != models[1].noise
    masks = {n: v for n, v in rows.items() if is_mask(n, a.policy.spec.inputs.get(n))}
    results = without_padding(results, a.policy.spec, rows, verdict)
    compared, action = False, a.policy.spec.action
    for pair in pairs:
        name = pair[0] if pair[0] == pair[1] else " / ".join(pair)
        values = [outputs[each] for outputs, each in zip(smallest, pair, strict=True)]
        if fault := non_finite(name, values, masks):
            verdict.failures.append(fault)
        steady = pair[0] in action.deterministic_output or pair[0].startswith("deterministic_")
        if pair[0] in random[0] or pair[1] in random[1] or (unshared and not steady):
            verdict.notes.append(
                f"'{name}' is sampled with noise that can't be shared, so it is left out."
            )
            continue
        # Beside sampled actions, a value estimate or a version number proves nothing about them.
        compared |= steady or pair[0] in action.output or not (any(random) or unshared)
        for size, outputs in results.items():
            first, second = (each[key] for each, key in zip(outputs, pair, strict=True))
            verdict.errors.append(measure(name, size, first, second, tolerance))
        judge(name, pair, results, tolerance, verdict)
    if not compared and not verdict.failures:
        verdict.failures.append("There is no deterministic output to compare.")


def _pair_outputs(
    a: Arrays, b: Arrays, policies: list[Backend], verdict: Verdict
) -> list[tuple[str, str]]:
    """By their part in the spec, else by name, else by position."""
    pairs = {name: name for name in a if name in b}
    actions = [policy.spec.action for policy in policies]
    for role in ("output", "deterministic_output"):
        ours, theirs = (getattr(action, role) for action in actions)
        if len(ours) == len(theirs) and set(ours) <= a.keys() and set(theirs) <= b.keys():
            pairs |= zip(ours, theirs, strict=True)
    only_a, only_b = [n for n in a if n not in pairs], [n for n in b if n not in pairs.values()]
    if len(only_a) == len(only_b):
        pairs |= zip(only_a, only_b, strict=True)
    else:
        verdict.failures.append(f"The outputs differ: {', '.join(a)} against {', '.join(b)}.")
    return [(name, pairs[name]) for name in a if name in pairs]
