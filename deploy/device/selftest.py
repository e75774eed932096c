"""The known-answer test: a wrong driver or CPU prints wrong tokens and exits 0."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from shlex import quote

import numpy as np

from ...boards.protocol import Request
from ...export.errors import SkdeployError
from ..bundles.bundle import SHORTLIST, Bundle
from ..bundles.known import ANSWERS, Array, centred, relative_error
from .deployment import Deployment
from .failures import RunnerError
from .listener import Listener
from .runtime import Effort
from .session import Session, run_request, tokens_and_logits

PROBE_TOLERANCE = 0.002
"""Leaves room for a GPU's coarse exp. Truncating where a kernel should round is past it."""

_PROBE, _PROBE_SESSION = "probe", 2**32 - 1
_WORST_MEDIAN_RANK = 1
_TEXT_ANSWERS = "answers.table"


class SelfTestError(SkdeployError):
    """The device ran the module, and got a wrong answer."""


@dataclass(frozen=True)
class Example:
    """The known answer of one function."""

    function: str
    inputs: list[Array]
    outputs: list[Array]
    tolerance: float


def self_test(deployment: Deployment, asked: Callable[[], str] | None = None) -> None:
    """Raise unless the device gives the answers that NumPy gave when the bundle was built.

    `asked` is from `ask_about_text`, if that has shared an earlier round trip.
    """
    text_differences = asked or ask_about_text(deployment)
    with ThreadPoolExecutor(1) as beside:  # So that both share a round trip.
        probed = beside.submit(_probe, deployment) if deployment.is_resident else None
        _TESTS[deployment.bundle.manifest.kind](deployment)
    if finding := probed.result() if probed else _probe(deployment):
        raise _failure(deployment, finding)
    if differences := text_differences().strip():
        raise SelfTestError(
            f"{deployment.transport.name} failed the self test, and would read text wrongly.\n"
            f"{differences}\n`skdeploy status` checks its files, and `skdeploy doctor` the device."
        )


def ask_about_text(deployment: Deployment, *, not_yet: str = "false") -> Callable[[], str]:
    """Queues the check of the board's own tokenizer and template, which only our runtime has.

    If the shell's test `not_yet` holds, the check waits until its answer is wanted.
    """
    if not deployment.is_resident or _TEXT_ANSWERS not in deployment.paths:
        return str
    tables = [path for name, path in deployment.paths.items() if name.endswith(".table")]
    line = deployment.transport.program_line([deployment.runner, "check-text", *tables])
    check = f'(cd {quote(deployment.folder)} && {line}) 2>&1 || echo "It ended with status $?."'
    answer = deployment.transport.ask(f"if {not_yet}; then printf later; else {check}; fi")
    return lambda: deployment.transport.run(check) if answer() == "later" else answer()


def check_answer(deployment: Deployment, expected: Array, actual: Array, tolerance: float) -> None:
    error = relative_error(expected, actual)
    if error > tolerance:
        raise _failure(
            deployment, f"its results are off by {error:.1%}, where {tolerance:.1%} is allowed"
        )


def probe_errors(deployment: Deployment) -> list[float]:
    """Returns the error of each kernel in the module's probe, which boards/probe.py explains."""
    actual, expected, sizes = deployment.call(_PROBE, [])
    ends = np.cumsum(sizes)[:-1]
    return [*map(relative_error, np.split(expected, ends), np.split(actual, ends))]


def _probe(deployment: Deployment) -> str | None:
    """Returns what is wrong with the quantised kernels, if anything is."""
    manifest = deployment.bundle.manifest
    if manifest.kind == "function" or _PROBE not in manifest.entries:
        return None
    if not deployment.is_resident:
        error = max(probe_errors(deployment))
        finding = f"a kernel is off by {error:.1%}, where {PROBE_TOLERANCE:.1%} is allowed"
        return finding if error > PROBE_TOLERANCE else None
    try:
        list(deployment.runtime().run(_PROBE_SESSION, Request([], 0), None, None, Effort()))
    except RunnerError as error:
        if found := re.search("a kernel is off by .* is allowed", str(error)):
            return found[0]
        raise
    return None


def checked_logits(
    deployment: Deployment, request: Request, *, threads: int | None = None
) -> tuple[list[int], Array]:
    """Run a request that asks for logits, and check the device's own argmax against them."""
    with Session(deployment, threads=threads) as session:
        tokens, logits = tokens_and_logits(session.run(request))
    check_choices(deployment, tokens, logits)
    return tokens, logits


def two_stage_choices(
    deployment: Deployment, request: Request, *, threads: int | None = None
) -> list[int]:
    """Returns a request's tokens as a two-stage head chooses them, or none if none would."""
    if SHORTLIST not in deployment.bundle.manifest.details or not deployment.is_resident:
        return []
    return list(run_request(deployment, replace(request, logit_rows=0), threads=threads))


def _test_language(deployment: Deployment) -> None:
    with np.load(deployment.bundle.folder / ANSWERS) as stored:
        answers = dict(stored)
    forced = answers["forced"].tolist()
    steps = len(forced) + 1
    request = Request(
        answers["prompt"].tolist(), steps, forced=forced, ignore_stops=True, logit_rows=steps
    )
    with ThreadPoolExecutor(1) as beside:  # So that both requests share a round trip.
        asked = beside.submit(two_stage_choices, deployment, request)
        _, logits = checked_logits(deployment, request)
    check_answer(deployment, answers["logits"], centred(logits), float(answers["tolerance"]))
    if chosen := asked.result():
        # The ids are no text, so the head may miss. A wrong kernel's choices are far down.
        ranks = (logits > logits[range(steps), chosen][:, None]).sum(1)
        if np.median(ranks) > _WORST_MEDIAN_RANK:
            raise _failure(deployment, "its two-stage head misses the largest logits")


def _test_speech(deployment: Deployment) -> None:
    with np.load(deployment.bundle.folder / ANSWERS) as answers, Listener(deployment) as listener:
        prompt, forced = answers["prompt"].tolist(), answers["forced"].tolist()
        steps = len(forced) + 1
        request = Request(prompt, steps, forced=forced, ignore_stops=True, logit_rows=steps)
        samples = answers["samples"]
        if listener.usage.reach:  # So that the answer depends on the saved state too.
            listener.decode_so_far(samples[: len(samples) * 3 // 4], Request(prompt, 1))
        tokens, logits = listener.score(samples, request)
        check_answer(deployment, answers["logits"], centred(logits), float(answers["tolerance"]))
        check_choices(deployment, tokens, np.where(answers["allowed"], logits, -np.inf))


def check_choices(deployment: Deployment, tokens: list[int], logits: Array) -> None:
    if tokens != logits.argmax(-1).tolist():
        raise _failure(deployment, "the tokens that it chose are not those with the largest logits")


def function_examples(bundle: Bundle) -> list[Example]:
    with np.load(bundle.folder / ANSWERS) as answers:

        def arrays(prefix: str) -> list[Array]:
            count = sum(key.startswith(prefix) for key in answers)
            return [answers[f"{prefix}{index}"] for index in range(count)]

        return [
            Example(name, arrays(f"{name}/input/"), arrays(f"{name}/output/"), float(answers[key]))
            for name in bundle.manifest.entries
            if (key := f"{name}/tolerance") in answers
        ]


def _test_functions(deployment: Deployment) -> None:
    for example in function_examples(deployment.bundle):
        outputs = deployment.call(example.function, example.inputs)
        for expected, actual in zip(example.outputs, outputs, strict=True):
            # Rounding may flip an index or a comparison, on a good device too.
            if expected.dtype.kind == "f":
                check_answer(deployment, expected, actual, example.tolerance)


_TESTS = {"language": _test_language, "speech": _test_speech, "function": _test_functions}


def _failure(deployment: Deployment, finding: str) -> SelfTestError:
    profile = deployment.bundle.manifest.profile
    if cause := deployment.known_cause:
        suspect = cause
    elif profile.gpu:
        suspect = (
            f"The Vulkan driver is the usual cause: {profile.name} needs subgroup size "
            f"{profile.gpu.subgroup_size}, and a recent driver."
        )
    else:
        suspect = "Suspect a runner of your own, the profile's compiler_flags, or failing hardware."
    return SelfTestError(
        f"{deployment.transport.name} failed the self test, and would give wrong results: "
        f"{finding}.\n{suspect} `skdeploy doctor` examines the device."
    )
