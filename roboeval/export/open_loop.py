"""Giving two models the same inputs."""

from __future__ import annotations

from roboeval.errors import ExportError
from roboeval.export.probed_model import ProbedModel
from roboeval.export.subject import NOISE_PREFIX, Subject, is_mask, model_errors
from roboeval.export.verdict import (
    BATCH_SIZES,
    SIDES,
    OutputPair,
    Results,
    Tolerance,
    Verdict,
    judge,
    non_finite,
    without_padding,
)
from roboeval.policy.protocol import Arrays, Backend, Port


def input_names(a: list[str], b: Backend) -> dict[str, str] | None:
    """The second model's name for each input of the first, or None if they can't be matched."""
    own = [name for name in a if not name.startswith(NOISE_PREFIX)]
    if b.info.inputs is None:
        return {name: name for name in own}
    needed = [
        n for n, port in b.info.inputs.items() if port.required and not n.startswith(NOISE_PREFIX)
    ]
    if set(needed) <= set(own) <= b.info.inputs.keys():
        return {name: name for name in own}
    return {own[0]: needed[0]} if len(own) == len(needed) == 1 else None


def compare_outputs(a: Subject, b: Backend, rows: Arrays, tolerance: Tolerance) -> Verdict:
    verdict = Verdict()
    names = _check_inputs(rows, b, verdict)
    if names is None:
        return verdict
    try:
        _compare(a.policy, b, names, rows, tolerance, verdict)
    except ExportError as error:  # A model that can't run is a finding.
        verdict.failures.append(str(error))
    return verdict


def _compare(
    a: Backend,
    b: Backend,
    names: dict[str, str],
    rows: Arrays,
    tolerance: Tolerance,
    verdict: Verdict,
) -> None:
    models = []
    for side, policy, own in zip(SIDES, (a, b), ({n: n for n in names}, names), strict=True):
        with model_errors(f"The {side} model fails"):
            models.append(ProbedModel(policy, own, rows))
    if models[0].noise == models[1].noise:
        verdict.shared_noise = models[0].noise
    else:
        for model in models:
            model.use_own_noise()
    if results := _run_all(models, rows, verdict):
        pairs = _comparable_outputs(models, results, rows, verdict)
        results = without_padding(results, a.spec, rows, verdict)
        for pair in pairs:
            judge(pair, results, tolerance, verdict)


def _check_inputs(rows: Arrays, b: Backend, verdict: Verdict) -> dict[str, str] | None:
    names, ports = input_names(list(rows), b), b.info.inputs or {}
    if names is None:
        verdict.failures.append(f"The inputs differ: {', '.join(rows)} against {', '.join(ports)}.")
        return None
    for ours, theirs in names.items():
        if ours != theirs:
            verdict.notes.append(f"The input '{ours}' is called '{theirs}' in the second.")
        port = ports.get(theirs, Port())
        batch = port.shape[0] if port.shape else None
        given = Port((batch, *rows[ours].shape[1:]), rows[ours].dtype.name)
        if not port.accepts(given):
            verdict.failures.append(f"The input '{ours}' is {given} against {port}.")
    return None if verdict.failures else names


def _run_all(models: list[ProbedModel], rows: Arrays, verdict: Verdict) -> Results:
    fixed = next((model.fixed_batch for model in models if model.fixed_batch), None)
    runs_alone = any(model.policy.spec.stateful and not model.noise for model in models)
    sizes = (fixed,) if fixed else BATCH_SIZES
    if fixed:
        verdict.notes.append(f"A model's batch is fixed at {fixed}, so no other size was tried.")
    results: Results = {}
    for size in sizes:
        outputs = []
        try:
            for side, model in zip(SIDES, models, strict=True):
                with model_errors(f"The {side} model fails on a batch of {size}"):
                    outputs.append(model.run(rows, size))
        except ExportError as error:
            expected = runs_alone and size > 1 and not fixed
            (verdict.notes if expected else verdict.failures).append(str(error))
        else:
            results[size] = outputs
    return results


def _comparable_outputs(
    models: list[ProbedModel], results: Results, rows: Arrays, verdict: Verdict
) -> list[OutputPair]:
    """Those that chance plays no part in. All of them must be finite."""
    (first, second), outputs = models, results[min(results)]
    spec, unshared_noise = first.policy.spec, first.noise != second.noise
    if verdict.shared_noise:
        verdict.notes.append("Both models were given the same sampling noise.")
    with model_errors("The first model fails"):
        random_a = first.random_outputs(rows)
    with model_errors("The second model fails"):
        random_b = second.random_outputs(rows)
    masks = {name: value for name, value in rows.items() if is_mask(name, spec.inputs.get(name))}
    comparable, covers_actions = [], False
    for pair in _pair_outputs(outputs[0], outputs[1], [first.policy, second.policy], verdict):
        if fault := non_finite(pair.name, pair.values(outputs), masks):
            verdict.failures.append(fault)
        steady = pair.a in spec.action.deterministic_output or pair.a.startswith("deterministic_")
        if pair.a in random_a or pair.b in random_b or (unshared_noise and not steady):
            verdict.notes.append(
                f"'{pair.name}' is sampled with noise that can't be shared, so it is left out."
            )
        else:
            comparable.append(pair)
            covers_actions |= steady or pair.a in spec.action.output
    # Beside sampled actions, a value estimate or a version number proves nothing about them.
    samples = random_a or random_b or unshared_noise
    if not (covers_actions if samples else comparable) and not verdict.failures:
        verdict.failures.append("There is no deterministic output to compare.")
    return comparable


def _pair_outputs(
    a: Arrays, b: Arrays, policies: list[Backend], verdict: Verdict
) -> list[OutputPair]:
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
    return [OutputPair(name, pairs[name]) for name in a if name in pairs]
