"""The known-answer test: a wrong driver or CPU prints wrong tokens and exits 0."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...boards.protocol import Request
from ...export.errors import SkdeployError
from ..bundles.bundle import Bundle
from .decoding import run_request
from .deployment import Deployment

ANSWERS = "answers.npz"

# Not export.shapes.Array: every run imports this module, and that one loads ml_dtypes.
Array = NDArray[Any]


class SelfTestError(SkdeployError):
    """The device ran the module, and got a wrong answer."""


@dataclass(frozen=True)
class Example:
    """The known answer of one function."""

    function: str
    inputs: list[Array]
    outputs: list[Array]
    tolerance: float


def self_test(deployment: Deployment) -> None:
    """Raise unless the device gives the answers that NumPy gave when the bundle was built."""
    kind = deployment.bundle.manifest.kind
    if kind == "language":
        _test_language(deployment)
    elif kind == "speech":
        from ..checks import speech as trust

        trust.self_test(deployment)
    else:
        _test_functions(deployment)


def check_answer(deployment: Deployment, expected: Array, actual: Array, tolerance: float) -> None:
    error = relative_error(expected, actual)
    if error > tolerance:
        raise _failure(
            deployment, f"its results are off by {error:.0%}, where {tolerance:.0%} is allowed"
        )


def relative_error(expected: Array, actual: Array) -> float:
    """The difference's length over the expected values' length; infinite for a NaN in `actual`.

    Values that are not finite in `expected` are left out.
    """
    if expected.shape != actual.shape:
        return np.inf
    known = np.isfinite(expected)
    wanted, got = expected[known].astype(np.float64), actual[known].astype(np.float64)
    if not np.isfinite(got).all():
        return np.inf
    # The floor keeps rounding noise around zero from counting as a large error.
    length = max(float(np.linalg.norm(wanted)), 1e-3 * max(wanted.size, 1) ** 0.5)
    return float(np.linalg.norm(got - wanted)) / length


def centred(logits: Array) -> Array:
    """A shift of a whole row changes no token, and a large one would hide errors that do."""
    shifted: Array = logits - logits.mean(-1, keepdims=True)
    return shifted


def tokens_and_logits(
    deployment: Deployment, request: Request, *, threads: int | None = None
) -> tuple[list[int], Array]:
    """Run a request that asks for logits, and check the device's own argmax against them."""
    path = f"{deployment.scratch_dir}/logits.npy"
    tokens = list(run_request(deployment, request, logits_out=path, threads=threads))
    logits = np.load(io.BytesIO(deployment.read(path)))[: len(tokens)]
    if not tokens or tokens != logits.argmax(-1).tolist():
        raise _failure(deployment, "the tokens that it chose are not those with the largest logits")
    return tokens, logits


def _test_language(deployment: Deployment) -> None:
    with np.load(deployment.bundle.folder / ANSWERS) as stored:
        answers = dict(stored)
    forced = answers["forced"].tolist()
    steps = len(forced) + 1
    request = Request(
        answers["prompt"].tolist(), steps, forced=forced, ignore_stops=True, logit_rows=steps
    )
    _, logits = tokens_and_logits(deployment, request)
    check_answer(deployment, answers["logits"], centred(logits), float(answers["tolerance"]))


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


def _failure(deployment: Deployment, finding: str) -> SelfTestError:
    profile = deployment.bundle.manifest.profile
    suspect = (
        f"The Vulkan driver is the usual cause: {profile.name} needs subgroup size "
        f"{profile.gpu.subgroup_size}, and a recent driver."
        if profile.gpu
        else "Suspect a runner of your own, the profile's compiler_flags, or failing hardware."
    )
    return SelfTestError(
        f"{deployment.transport.name} failed the self test, and would give wrong results: "
        f"{finding}.\n{suspect} `skdeploy doctor` examines the device."
    )
