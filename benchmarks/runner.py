"""Our runtime beside iree-run-module, in alternation, on the same bundle.

    python -m benchmarks.runner [--bundle DIR] [--rounds N]

Exits with 1 if ours decodes more slowly by more than the noise.
"""

import argparse
import statistics
import sys
from pathlib import Path

from benchmarks.timing import Ours, Timing, host_bundle
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL, Bundle

PROMPT_TOKENS, STEPS = 8, 64
NOISE = 0.02


def medians(timings: list[Timing]) -> tuple[float, float, float]:
    """Tokens a second, milliseconds to the first token, and peak megabytes."""
    return (
        1 / statistics.median(each.step_s for each in timings),
        1e3 * statistics.median(each.first_token_s for each in timings),
        statistics.median(each.peak_bytes for each in timings) / 1e6,
    )


def compare(bundle: Bundle, threads: int, rounds: int) -> float:
    """Prints a row, and gives our decoding speed over IREE's."""
    runners = [Ours(bundle, threads, name) for name in ("portable", "iree")]
    timings = [[runner.time(PROMPT_TOKENS, STEPS) for runner in runners] for _ in range(rounds)]
    ours, theirs = (medians(list(side)) for side in zip(*timings, strict=True))
    ratio = ours[0] / theirs[0]
    cells = " | ".join(f"{a:.0f} / {b:.0f}" for a, b in zip(ours, theirs, strict=True))
    print(f"| {threads} | {ratio:.2f}× | {cells} |", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bundle", type=Path, help="default: build the default model for host")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    bundle = Bundle.open(options.bundle) if options.bundle else host_bundle(DEFAULT_MODEL, "q8")
    print(f"{bundle.manifest.model}, {bundle.manifest.weights}: skd / iree-run-module\n")
    print("| Threads | Decode ratio | Decode, tok/s | Start to first token, ms | Peak memory, MB |")
    print("|---|---|---|---|---|")
    ratios = [compare(bundle, threads, options.rounds) for threads in (1, 2)]
    sys.exit(0 if min(ratios) >= 1 - NOISE else 1)


if __name__ == "__main__":
    main()
