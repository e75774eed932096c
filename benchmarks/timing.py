"""The benchmarks' bundles, and one timed request to a new runner: ids in, ids out."""

import atexit
import re
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

from skdeploy.boards.protocol import GENERATE, NO_STATE, Request
from skdeploy.deploy.bundles.building import build
from skdeploy.deploy.bundles.bundle import MODULE, Bundle
from skdeploy.deploy.device.runners import device_flags
from skdeploy.deploy.device.session import Session
from skdeploy.deploy.release.connection import connect
from tests.support import checkpoints, recurrent_checkpoints

WORK = platformdirs.user_cache_path("skdeploy") / "benchmarks"
FUNCTION_GEMMA, LFM2, QWEN35 = "function-gemma-sized", "lfm2-350m-sized", "qwen3.5-0.8b-sized"
SEEDED = {
    FUNCTION_GEMMA: ("gemma3_text", checkpoints.FUNCTION_GEMMA),
    LFM2: ("lfm2", recurrent_checkpoints.LFM2_350M),
    QWEN35: ("qwen3_5_text", recurrent_checkpoints.QWEN35_800M),
}
"""The family and the config of each checkpoint that has a real model's size and random weights."""

_TOKEN_LINE = re.compile(rb"1xi32=\d+\n")


@dataclass(frozen=True)
class Timing:
    first_token_s: float
    """From the start of the process."""
    prefill_s: float
    """Without loading, except for iree-run-module, which does not report it."""
    step_s: float
    peak_bytes: int


def model_source(model: str) -> str:
    if model not in SEEDED:
        return model
    if not (WORK / model / "config.json").exists():
        family, config = SEEDED[model]
        checkpoints.write(WORK / model, family, **config)
    return str(WORK / model)


def host_bundle(model: str, weights: str, given: Sequence[Path] = ()) -> Bundle:
    """The one of `given` that has these weights, or else a build that later runs reuse."""
    for bundle in map(Bundle.open, given):
        if bundle.manifest.weights == weights:
            return bundle
    output = WORK / f"{Path(model).name}-host-{weights}"
    return build(model_source(model), weights=weights, output=output)


class Ours:
    """The runner that `skdeploy run --device local` would use."""

    def __init__(self, bundle: Bundle, threads: int, runner: str | None = None) -> None:
        self.bundle, self._threads = bundle, threads
        self._deployment = connect(bundle.folder, "local", runner=runner)
        self._deployment.end_runtime()
        atexit.register(self._deployment.close)

    def time(self, depth: int, steps: int) -> Timing:
        if self._deployment.is_resident:
            return self._time_resident(Request(_prompt(depth), steps + 1, ignore_stops=True))
        request = Request(_prompt(depth), _tokens_to_ask(steps), ignore_stops=True)
        command = [
            # The scheduling policy that deploy/transport/invoke.sh asks for.
            *("chrt", "--batch", "0", self._deployment.runner),
            *(f"--module={self.bundle.folder / MODULE}", "--module_mode=mmap"),
            *device_flags(self.bundle.manifest.profile, self._deployment.facts, self._threads),
            *(f"--function={GENERATE}", f"--input={NO_STATE}"),
            *(f"--input={request.words}xi32=@/dev/stdin", "--output=", "--output="),
        ]
        return _time(command, request.encode(), steps)

    def _time_resident(self, request: Request) -> Timing:
        start = time.perf_counter()
        runtime = self._deployment.runtime()
        while runtime.pid is None and not runtime.has_ended:
            time.sleep(0.0005)
        ready = time.perf_counter()
        with Session(self._deployment, threads=self._threads, speculation=False) as session:
            times = [time.perf_counter() for _ in session.run(request)]
            peak = session.peak_memory() or 0
        self._deployment.end_runtime()
        step = (times[-1] - times[0]) / max(len(times) - 1, 1)
        return Timing(times[0] - start, times[0] - ready, step, peak)


def _prompt(depth: int) -> list[int]:
    return np.random.RandomState(depth).randint(256, size=depth).tolist()


def _tokens_to_ask(steps: int) -> int:
    """More than are timed, so that the process is still there when its memory is read."""
    return steps + 16


def _time(command: Sequence[str | Path], request: bytes, steps: int) -> Timing:
    times, others = [], []
    start = time.perf_counter()
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as process:
        with process.stdin:
            process.stdin.write(request)
        for line in process.stdout:
            if _TOKEN_LINE.fullmatch(line):
                times.append(time.perf_counter())
            else:
                others.append(line.decode())
            if len(times) > steps:
                break
        else:
            raise SystemExit(f"{command[0]} stopped early:\n{''.join(others[-12:])}")
        status = Path(f"/proc/{process.pid}/status").read_text()
        process.kill()
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    return Timing(times[0] - start, times[0] - start, (times[-1] - times[0]) / (steps or 1), peak)
