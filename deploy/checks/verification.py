"""Comparing a device with the f32 NumPy reference, step by step on the same tokens."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ...boards.protocol import Request
from ...export.arguments import check_argument, checked
from ...export.checkpoint import Checkpoint
from ...export.checkpoint.files import PROCESSOR_TEMPLATE
from ...export.errors import SkdeployError
from ...export.language import LanguageModel, reference_logits
from ...export.models import load_model
from ...export.progress import Progress, silent
from ...export.shapes import Array
from ..bundles.bundle import Manifest, Weights, refuse_if_rebuilt
from ..device.deployment import Deployment
from ..device.selftest import checked_logits, two_stage_choices
from ..text.prompt import Prompter
from ..text.tools import Tool, check_tools

PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Turn on the kitchen light at 7:30, and tell me what 12 times 14 is.",
)
STEPS = 32
MAX_STEPS = 512


@dataclass(frozen=True)
class Thresholds:
    """What the means over all steps must reach."""

    cosine: float
    top1: float
    kl: float


THRESHOLDS: dict[Weights, Thresholds] = {
    "f32": Thresholds(cosine=0.9999, top1=0.95, kl=0.0001),
    "f16": Thresholds(cosine=0.9995, top1=0.9, kl=0.001),
    "bf16": Thresholds(cosine=0.999, top1=0.85, kl=0.005),
    "q8": Thresholds(cosine=0.99, top1=0.75, kl=0.02),
    "q6": Thresholds(cosine=0.97, top1=0.65, kl=0.08),
    "q4": Thresholds(cosine=0.85, top1=0.4, kl=0.6),
}
_STEADY_STEPS = 32
_MOST_HEAD_MISSES = 0.005


@dataclass(frozen=True)
class Comparison:
    label: str
    steps: int
    cosine: float
    """The mean over the steps, as are `top1` and `kl`."""
    min_cosine: float
    top1: float
    kl: float
    """KL(reference ‖ device), in nats."""
    first_divergence: int | None
    """The first step, from 0, at which the reference would have chosen another token."""
    head_misses: int | None = None
    """The steps at which a two-stage head missed the device's best token; None without one."""


@dataclass(frozen=True)
class Verification:
    passed: bool
    failures: list[str]
    weights: Weights
    thresholds: Thresholds
    overall: Comparison
    cases: list[Comparison]


@checked
def verify(
    deployment: Deployment,
    prompts: Sequence[str | Path] = (),
    *,
    model: str | Path | LanguageModel | None = None,
    base: str | Path | None = None,
    steps: int = STEPS,
    raw: bool = False,
    system: str | None = None,
    tools: Sequence[Tool] = (),
    threads: int | None = None,
    progress: Progress = silent,
) -> Verification:
    """Compare the logits of up to `steps` steps after each prompt.

    For a speech bundle the prompts are audio files. `model` is the checkpoint, if it has moved,
    or the model that went into `build_language_model`. `base` is an adapter's, if that has moved.
    From the Hub come the commits that were built, wherever their branches are now.
    """
    manifest = deployment.bundle.manifest
    if manifest.kind == "function":
        raise SkdeployError(
            "A bundle of functions has no tokens to compare. Its self test checks it against "
            "NumPy whenever it is pushed, or first runs on a device."
        )
    if not 1 <= steps <= MAX_STEPS:
        raise SkdeployError(f"verify compares 1 to {MAX_STEPS} steps for each prompt, not {steps}.")
    if manifest.kind != "speech":
        check_argument("prompts", prompts, Sequence[str])
    texts = [str(prompt) for prompt in prompts]
    if manifest.kind == "speech" and isinstance(model, str | Path | None):
        from .speech import compare

        checkpoint = _checkpoint(manifest, model, base, progress)
        runs = compare(
            deployment, checkpoint, texts, steps=steps, threads=threads, progress=progress
        )
        return judge([compare_logits(*run) for run in runs], manifest.weights)
    if isinstance(model, str | Path | None):
        model = load_model(_checkpoint(manifest, model, base, progress))
    prompter = Prompter(deployment.bundle.folder)
    refuse_if_rebuilt(deployment.bundle.folder, deployment.bundle.id)
    encode = partial(prompter.ids, system=system, tools=check_tools(tools), raw=raw)
    cases = _compare_language(deployment, model, texts, steps, encode, threads, progress)
    return judge(list(cases), manifest.weights)


def compare_logits(label: str, reference: Array, device: Array) -> Comparison:
    """Compare two [steps, vocabulary] arrays. Tokens that the reference rules out are skipped."""
    rows = []
    for expected, actual in zip(reference, device, strict=True):
        allowed = np.isfinite(expected)
        p, q = expected[allowed].astype(np.float64), actual[allowed].astype(np.float64)
        log_p, log_q = p - np.logaddexp.reduce(p), q - np.logaddexp.reduce(q)
        cosine = p @ q / max(np.linalg.norm(p) * np.linalg.norm(q), np.finfo(float).tiny)
        rows.append((cosine, p.argmax() == q.argmax(), np.exp(log_p) @ (log_p - log_q)))
    cosines, agreements, divergences = np.array(rows).T
    return Comparison(
        label=label,
        steps=len(rows),
        cosine=float(cosines.mean()),
        min_cosine=float(cosines.min()),
        top1=float(agreements.mean()),
        kl=max(float(divergences.mean()), 0.0),
        first_divergence=None if agreements.all() else int(agreements.argmin()),
    )


def judge(cases: list[Comparison], weights: Weights) -> Verification:
    steps = [case.steps for case in cases]
    diverged = [case.first_divergence for case in cases if case.first_divergence is not None]
    misses = [case.head_misses for case in cases if case.head_misses is not None]
    overall = Comparison(
        label="all",
        steps=sum(steps),
        cosine=float(np.average([case.cosine for case in cases], weights=steps)),
        min_cosine=min(case.min_cosine for case in cases),
        top1=float(np.average([case.top1 for case in cases], weights=steps)),
        kl=float(np.average([case.kl for case in cases], weights=steps)),
        first_divergence=min(diverged, default=None),
        head_misses=sum(misses) if misses else None,
    )
    limits = _thresholds(weights, overall.steps)
    failures = []
    # Each test is negated, so that a NaN fails it.
    if not overall.cosine >= limits.cosine:
        failures.append(f"cosine {overall.cosine:.5f} is below {limits.cosine}")
    if not overall.top1 >= limits.top1:
        failures.append(f"top-1 agreement {overall.top1:.0%} is below {limits.top1:.0%}")
    if not overall.kl <= limits.kl:
        failures.append(f"KL {overall.kl:.2g} is above {limits.kl}")
    if sum(misses) > max(1, _MOST_HEAD_MISSES * overall.steps):
        failures.append(
            f"the two-stage head missed {sum(misses)} tokens, so build with --exact-head"
        )
    return Verification(not failures, failures, weights, limits, overall, cases)


def _thresholds(weights: Weights, steps: int) -> Thresholds:
    """A mean over few steps strays further, and one or two near ties would decide its top-1."""
    limits = THRESHOLDS[weights]
    if steps >= _STEADY_STEPS:
        return limits
    slack = (_STEADY_STEPS / steps) ** 0.5
    return Thresholds(round(1 - slack * (1 - limits.cosine), 5), 0, round(slack * limits.kl, 5))


def _checkpoint(
    manifest: Manifest, model: str | Path | None, base: str | Path | None, progress: Progress
) -> Checkpoint:
    source = model or manifest.source
    if not source:
        raise SkdeployError(
            "This bundle was not built from a checkpoint. Call verify(deployment, model=...) "
            "from Python, with the model that went into it."
        )
    base, given = base or manifest.base or None, Path(source).expanduser()
    advice = "name it with --model" + (", and its base with --base." if base else ".")
    is_the_subfolder = given.is_dir() and not (given / manifest.subfolder).is_dir()
    try:
        checkpoint = Checkpoint.open(
            source,
            revision=manifest.commit or None if source == manifest.source else None,
            subfolder=None if is_the_subfolder else manifest.subfolder,
            base=base,
            base_revision=manifest.base_commit or None if base == manifest.base else None,
            progress=progress,
        )
    except SkdeployError as error:
        raise SkdeployError(
            f"{error}\nThe reference needs the bundle's checkpoint. If it has moved, {advice}"
        ) from error
    unread = "" if PROCESSOR_TEMPLATE in manifest.files else PROCESSOR_TEMPLATE  # by older builds
    if checkpoint.fingerprint(without=unread) != manifest.fingerprint:
        raise SkdeployError(
            f"{source} is not the checkpoint that the bundle was built from, or has changed since. "
            f"Build again, or find the original and {advice}"
        )
    return checkpoint


def _compare_language(
    deployment: Deployment,
    model: LanguageModel,
    prompts: Sequence[str],
    steps: int,
    encode: Callable[[str], list[int]],
    threads: int | None,
    progress: Progress,
) -> Iterator[Comparison]:
    """The device picks the tokens, so that the reference needs one pass and not one for each."""
    context = deployment.bundle.manifest.max_positions
    texts = prompts or PROMPTS
    step = "Comparing with the reference"
    for done, text in enumerate(texts):
        progress(step, done, len(texts))
        ids = encode(text)
        if not prompts and len(ids) > context:
            # The user cannot shorten a built-in prompt. Half the context is left for the steps.
            ids = ids[-max(1, context // 2) :]
        count = max(1, min(steps, context - len(ids) + 1))
        request = Request(ids, count, logit_rows=count)
        tokens, logits = checked_logits(deployment, request, threads=threads)
        expected = reference_logits(model, [*ids, *tokens[:-1]], start=len(ids) - 1)
        again = Request(ids, len(tokens), forced=tokens[:-1], ignore_stops=True)
        chosen = two_stage_choices(deployment, again, threads=threads)
        misses = sum(map(operator.ne, chosen, tokens)) if chosen else None
        yield replace(compare_logits(text, expected, logits), head_misses=misses)
    progress(step, len(texts), len(texts))
