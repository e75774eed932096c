"""1,000 pushes that meet a cut link, a full disk or a failing `sync`, at random points.

    python -m benchmarks.pushes [--count N] [--seed N]

Tiny models go to OpenSSH and dropbear on loopback. After each push, the live release must be whole,
give its tokens on the board, and be the one that `push` said. Exits with 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.targets import Row, print_rows
from tests.support.bundles import tiny_bundle
from tests.support.mishaps import TRIALS, Trial
from tests.support.servers import Client, start_board

REPORTS = {"old": "failed", "new": "went live", "either": "said to run `status`"}


def trial(kind: str, server: str, count: int, seed: int) -> Row:
    models = [tiny_bundle("llama"), tiny_bundle("qwen3")]
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    with tempfile.TemporaryDirectory() as folder, start_board(server, Path(folder)) as board:
        os.environ["HOME"] = f"{folder}/client"
        Client(Path(folder, "client")).trust(board)
        verdicts = []
        with Trial(board, kind, models, Path(folder), seed=f"{server} {seed}") as pushes:
            for verdict in pushes.verdicts(count):
                verdicts.append(verdict)
                if verdict.is_lost or verdict.is_misreported or not verdict.is_explained:
                    print(f"Push {len(verdicts)}: {verdict}", file=sys.stderr)
    reports = Counter(verdict.report for verdict in verdicts)
    shares = ", ".join(f"{reports[key]} {words}" for key, words in REPORTS.items() if reports[key])
    bad = [
        sum(verdict.is_lost for verdict in verdicts),
        sum(verdict.is_misreported for verdict in verdicts),
        sum(not verdict.is_explained for verdict in verdicts),
    ]
    name = f"Lost, misreported and unexplained of {count} ({kind}, {server}: {shares})"
    return Row(name, ", ".join(map(str, bad)), "0, 0, 0", not any(bad))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=250, help="pushes in each of the four trials")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    return print_rows(trial(*each, given.count, given.seed) for each in TRIALS)


if __name__ == "__main__":
    sys.exit(main())
