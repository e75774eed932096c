"""How far a good device is from failing the known-answer test, and which planted faults fail it.

    python -m benchmarks.self_test [MODEL] [--board NAME] [--weights FORMAT] [--faults]

Each fault is written into the CPU kernels' source, and the model is built again. A board other than
the host runs in its emulator. Exits with 1 if the good build uses over 60% of a tolerance.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from skdeploy.boards.kernels import launch
from skdeploy.boards.kernels.cpu import attention, formats, project, rows, vectors
from skdeploy.boards.kernels.values import I32, Value
from skdeploy.boards.probe import PROBE
from skdeploy.deploy import Bundle, build, connect
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from skdeploy.deploy.bundles.known import ANSWERS, centred, relative_error
from skdeploy.deploy.device.selftest import PROBE_TOLERANCE, probe_errors
from skdeploy.deploy.device.session import score

MOST_USED = 0.6

_inverse_rms = rows.inverse_rms
FAULTS: dict[str, tuple[ModuleType, str, Callable[..., Value]]] = {
    "activations truncated, not rounded": (formats, "round_to_int", lambda x: x.to(I32)),
    "a norm 1% too large": (rows, "inverse_rms", lambda *given: _inverse_rms(*given) * 1.01),
    "SiLU's exponential 2% too large": (project, "exp", lambda x: vectors.exp(x) * 1.02),
    "attention's scores 5% too large": (attention, "exp", lambda x: vectors.exp(x * 1.05)),
}


class Errors(NamedTuple):
    logits: float
    tolerance: float
    kernel: float
    """That of the worst kernel in the probe, or 0 for a module without one."""

    @property
    def used(self) -> float:
        """The largest share of a tolerance that an error takes. Past 1, the test fails."""
        return max(self.logits / self.tolerance, self.kernel / PROBE_TOLERANCE)

    def __str__(self) -> str:
        return (
            f"logits {self.logits:.2%} of {self.tolerance:.2%}, "
            f"kernels {self.kernel:.4%} of {PROBE_TOLERANCE:.1%}"
        )


@contextmanager
def planted(fault: str) -> Iterator[None]:
    """Makes the kernels that are written meanwhile have the fault, and keeps them out of caches."""
    with patch.object(*FAULTS[fault]), patch.object(launch, "_write", launch._write.__wrapped__):
        yield


def measure(bundle: Bundle) -> Errors:
    """Returns the errors that the known-answer test finds in a language bundle."""
    with (
        connect(bundle, "emulator", check=False) as deployment,
        np.load(bundle.folder / ANSWERS) as answers,
    ):
        logits = score(deployment, answers["prompt"].tolist(), answers["forced"].tolist())
        return Errors(
            relative_error(answers["logits"], centred(logits)),
            float(answers["tolerance"]),
            max(probe_errors(deployment)) if PROBE in bundle.manifest.entries else 0,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--board", default="host")
    parser.add_argument("--weights", default="q8")
    parser.add_argument("--faults", action="store_true")
    given = parser.parse_args()

    def report(name: str) -> Errors:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "bundle")
            errors = measure(build(given.model, given.board, weights=given.weights, output=output))
        print(f"{name}: {errors}: {'fails' if errors.used > 1 else 'passes'}", flush=True)
        return errors

    good = report("no fault")
    for fault in FAULTS if given.faults else ():
        with planted(fault):
            report(fault)
    sys.exit(good.used > MOST_USED)


if __name__ == "__main__":
    main()
