"""Memory and time per token from 512 to 5,120 positions.

    python -m benchmarks.scaling [--model MODEL|function-gemma-sized] [--threads N]

Exits with 1 if memory grows by more than the cache, or time faster than linearly.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks.timing import Ours, host_bundle
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL

DEPTHS = [512, 1024, 2048, 3072, 4096, 5120]
STEPS = 48
MEMORY_TOLERANCE_BYTES = 2e6
# Time may stray this far above the line through the first three depths.
TIME_TOLERANCE = 0.15


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--bundle", type=Path, nargs=1, default=[], help="in place of a q8 build")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    bundle = host_bundle(options.model, "q8", options.bundle)
    ours, per_position = Ours(bundle, options.threads), bundle.manifest.cache_bytes_per_position

    print(f"{Path(options.model).name}, q8, {options.threads} threads\n")
    print("| Position | Prefill, tok/s | Decode, ms a token | Peak MB | Cache MB | The rest, MB |")
    print("|--:|--:|--:|--:|--:|--:|")
    steps, rests = [], []
    for depth in DEPTHS:
        timing = ours.time(depth, STEPS)
        cache = bundle.manifest.cache_fixed_bytes + per_position * (depth + STEPS)
        steps.append(timing.step_s)
        rests.append(timing.peak_bytes - cache)
        print(
            f"| {depth:,} | {depth / timing.prefill_s:,.0f} | {timing.step_s * 1e3:.1f} "
            f"| {timing.peak_bytes / 1e6:.1f} | {cache / 1e6:.1f} | {rests[-1] / 1e6:.1f} |",
            flush=True,
        )
    growth = max(rests) - rests[0]
    excess = steps[-1] / np.polyval(np.polyfit(DEPTHS[:3], steps[:3], 1), DEPTHS[-1]) - 1
    verdicts = {
        f"Memory apart from the cache grows by {growth / 1e6:.1f} MB": (
            growth <= MEMORY_TOLERANCE_BYTES
        ),
        f"A token at {DEPTHS[-1]:,} is {excess:+.0%} from the line through the first three rows": (
            excess <= TIME_TOLERANCE
        ),
    }
    print()
    for claim, met in verdicts.items():
        print(f"- {claim}: {'met' if met else 'MISSED'}.")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
