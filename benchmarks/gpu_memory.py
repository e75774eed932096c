"""The memory estimate that `push` checks, beside the runtime's peak on lavapipe.

    python -m benchmarks.gpu_memory [MODEL]...

The peak is that of the known-answer test with no shader compiled yet, which is a bundle's largest.
Exits with 1 if an estimate is below its peak, or over 15% above it.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from benchmarks.timing import WORK
from skdeploy.deploy import build, connect
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from skdeploy.deploy.device.selftest import self_test

MOST_EXCESS = 1.15


def estimate_and_peak(model: str) -> tuple[int, int]:
    bundle = build(model, "valhall4", output=WORK / f"{Path(model).name}-valhall4-q8")
    with connect(bundle, "emulator", check=False) as deployment:
        self_test(deployment)
        status = Path(f"/proc/{deployment.runtime().pid}/status").read_text()
    return bundle.manifest.memory_bytes(), 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL, "openai/whisper-tiny"])
    os.environ["MESA_SHADER_CACHE_DISABLE"] = "true"
    print("| Model | Estimate, MB | Peak, MB | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    for model in parser.parse_args().models:
        estimate, peak = estimate_and_peak(model)
        ratios.append(estimate / peak)
        print(
            f"| {Path(model).name} | {estimate / 1e6:.0f} | {peak / 1e6:.0f} | {ratios[-1]:.2f} |"
        )
    return 0 if all(1 <= ratio <= MOST_EXCESS for ratio in ratios) else 1


if __name__ == "__main__":
    sys.exit(main())
