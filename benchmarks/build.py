"""The time and peak memory of `skdeploy build`, and the time of building again unchanged.

    python -m benchmarks.build [--model MODEL] [--board NAME]... [--weights FORMAT]

The download is left out. Memory is the resident size of the command and the compiler together.
Exits with 1 if a build takes over a minute or 1.5 GB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from skdeploy.export.checkpoint import Checkpoint

MOST_SECONDS = 60
MOST_BYTES = 1.5e9
SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def resident_bytes(session: int) -> int:
    """Of all the processes in a session. Pages that they share count once for each."""
    pages = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if int(fields[3]) == session:
                pages += int(fields[21])
    return pages * os.sysconf("SC_PAGE_SIZE")


def measure(arguments: list[str], folder: str) -> Cost:
    command = [sys.executable, "-m", "skdeploy.deploy.cli", "build", *arguments]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, start_new_session=True
    ) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(SAMPLE_SECONDS)
    _, status, usage = ended
    if status:
        sys.exit("The build failed.")
    # The kernel's figure is one process's, but misses no peak between two samples.
    peak = max(peak, usage.ru_maxrss * 1024)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--board", action="append", help="Default: host, rpi5 and valhall4.")
    parser.add_argument("--weights", default="q8")
    options = parser.parse_args()
    checkpoint = Checkpoint.open(options.model).folder.absolute()
    print("| Board | Weights | Build, s | CPU, s | Peak memory, MB | Unchanged, s |")
    print("|---|---|---|---|---|---|")
    met = True
    for board in options.board or ["host", "rpi5", "valhall4"]:
        profile = str(Path(board).absolute()) if Path(board).is_file() else board
        arguments = [str(checkpoint), "--board", profile, "--weights", options.weights]
        with tempfile.TemporaryDirectory() as folder:
            first, again = measure(arguments, folder), measure(arguments, folder)
        print(
            f"| {board} | {options.weights} | {first.seconds:.1f} | {first.cpu_seconds:.1f} "
            f"| {first.peak_bytes / 1e6:.0f} | {again.seconds:.1f} |",
            flush=True,
        )
        met &= first.seconds < MOST_SECONDS and first.peak_bytes < MOST_BYTES
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
