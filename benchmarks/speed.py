"""skdeploy beside three peers, in alternation, and beside the memory's bandwidth.

    python -m benchmarks.speed [--model MODEL] [--rounds N]

MODEL may be function-gemma-sized, lfm2-350m-sized or qwen3.5-0.8b-sized, whose weights are random.
Give the last two `--peer llama.cpp --only q8`.

The first run makes every engine's models. All are then dropped from the page cache, loaded and
warmed up, and each peer gets its fastest setting for a row. Exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks import prompts
from benchmarks.peer_files import files_of, peer_model
from benchmarks.peers import SETTINGS, Peer
from benchmarks.timing import FUNCTION_GEMMA, LFM2, QWEN35, SEEDED, WORK, host_bundle, model_source
from skdeploy.boards.protocol import Request
from skdeploy.deploy import Deployment, connect
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL, MODULE
from skdeploy.deploy.device.runtime import Reuse
from skdeploy.deploy.device.session import Session
from skdeploy.deploy.language.question import prompter_of
from skdeploy.export.checkpoint import Checkpoint

OURS = "skdeploy"
REPLY_TOKENS = 96
PEER_STEPS = 24
"""A peer's step takes the same time whatever the text, so fewer of them are timed."""
TUNING_TOKENS = 128
WARMING_STEPS = 3


@dataclass(frozen=True)
class Task:
    name: str
    weights: str
    asks: Sequence[str]
    depth: int = 0
    """A document goes before the prompt, to make it this long."""
    is_prefill: bool = False


TASKS = [
    Task("q8 decode of new text", "q8", prompts.NEW_TEXT),
    Task("q4 decode of new text", "q4", prompts.NEW_TEXT),
    Task("q8 decode at position 1,000", "q8", prompts.NEW_TEXT, 1000),
    Task("q8 decode while editing", "q8", prompts.EDITING),
    Task("q8 prefill of 512", "q8", prompts.NEW_TEXT, 512, is_prefill=True),
    Task("q4 prefill of 512", "q4", prompts.NEW_TEXT, 512, is_prefill=True),
]
TARGETS = {
    DEFAULT_MODEL: [1.35, 1.9, 1.5, 3, 1.5, 1.5],
    "HuggingFaceTB/SmolLM2-360M-Instruct": [1.2, 1.5, 1.3, 3, 1.5, 1.5],
    FUNCTION_GEMMA: [2, 2.5, 2, None, 1.5, 1.5],
    LFM2: [1],
    QWEN35: [1],
}


class Row:
    """One task at one count of threads. Times are seconds for each token."""

    def __init__(
        self,
        task: Task,
        threads: int,
        deployment: Deployment,
        peers: Sequence[Peer],
        speculation: bool,
    ) -> None:
        self.task, self.threads, self._peers = task, threads, peers
        self._prompter = prompter_of(deployment.bundle)
        self._session = Session(deployment, threads=threads, speculation=speculation)
        self._warming = Session(deployment, threads=threads, speculation=False)
        self._is_random = not speculation
        self.times: dict[str, list[float]] = {name: [] for name in (OURS, *(x.name for x in peers))}
        self.settings = {peer.name: self._best_setting(peer) for peer in peers}
        self._ours(self._ids(-1), 4)

    def _ids(self, number: int) -> list[int]:
        ask = self.task.asks[number % len(self.task.asks)]
        if not self.task.depth:
            return self._prompter.ids(ask)
        ids = self._prompter.ids(f"{prompts.GPL.read_text()[:6000]}\n\nLeave that aside. {ask}")
        tail = len(self._prompter.ids(ask)) if self._is_random else 32
        return ids[: self.task.depth - tail] + ids[-tail:]

    def _best_setting(self, peer: Peer) -> dict[str, bool]:
        ids = self._ids(-1)[:TUNING_TOKENS] if self.task.is_prefill else self._ids(-1)
        settings = SETTINGS[peer.name]
        if self.task.depth and not self.task.is_prefill:  # Each would need the long prompt.
            short = best_setting(peer, tuple(ids[:8]), self.threads, 6, tuple(range(len(settings))))
            chosen = [n for n, x in enumerate(settings) if x.get("repack") == short.get("repack")]
            return best_setting(peer, tuple(ids), self.threads, 6, tuple(chosen))
        ids, steps = (ids, 0) if self.task.is_prefill else (ids[:8], 6)
        return best_setting(peer, tuple(ids), self.threads, steps, tuple(range(len(settings))))

    def _ours(self, ids: list[int], tokens: int) -> float:
        start = time.perf_counter()
        if self.task.is_prefill:
            list(self._session.run(Request(ids, 1)))
            return (time.perf_counter() - start) / len(ids)
        request = Request(ids, tokens, ignore_stops=self._is_random)
        reuse = Reuse(stable=max(len(ids) - 100, 0))
        times = [time.perf_counter() for _ in self._session.run(request, reuse=reuse)]
        return (times[-1] - times[0]) / (len(times) - 1)

    def run(self, number: int) -> None:
        ids, steps = self._ids(number), 0 if self.task.is_prefill else PEER_STEPS
        # A virtual machine may take back the pages of an engine that waits for its turn.
        list(self._warming.run(Request(ids[:8], WARMING_STEPS, ignore_stops=True)))
        self.times[OURS].append(self._ours(ids, PEER_STEPS if self._is_random else REPLY_TOKENS))
        for peer in self._peers:
            time_peer(peer, ids[:8], self.threads, WARMING_STEPS, self.settings[peer.name])
            taken = time_peer(peer, ids, self.threads, steps, self.settings[peer.name])
            self.times[peer.name].append(taken if steps else taken / len(ids))

    @property
    def medians(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.times.items()}

    @property
    def ratio(self) -> float:
        medians = self.medians
        return min(medians[peer.name] for peer in self._peers) / medians[OURS]


def time_peer(
    peer: Peer, ids: Sequence[int], threads: int, steps: int, setting: dict[str, bool]
) -> float:
    label = "deep" if steps and len(ids) > 900 else "short"
    return peer.call("timed", label=label, ids=list(ids), steps=steps, threads=threads, **setting)


@cache
def best_setting(
    peer: Peer, ids: tuple[int, ...], threads: int, steps: int, choices: tuple[int, ...]
) -> dict[str, bool]:
    """Tries each in turn several times, which also warms them up."""
    settings = [SETTINGS[peer.name][n] for n in choices]
    return min(
        settings * (3 if steps else 2), key=lambda x: time_peer(peer, ids, threads, steps, x)
    )


def forget(paths: Iterable[Path]) -> None:
    """Drops files from the page cache, so that they come back as they would after a boot."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bandwidth(path: Path, threads: int) -> float:
    """Returns the bytes a second at which that many threads can read the file."""
    source, program = Path(__file__).with_name("bandwidth.c"), WORK / "bandwidth"
    subprocess.run(["cc", "-O3", "-march=native", "-pthread", source, "-o", program], check=True)
    return 1e9 * float(subprocess.check_output([program, path, str(threads)]))


def report(rows: Sequence[Row], targets: dict[str, float | None]) -> bool:
    names = list(rows[0].times)
    print(f"| Tokens a second | Threads | {' | '.join(names)} | Ratio | Target | Settings |")
    print(f"|---{'|--:' * (len(names) + 3)}|---|")
    met = True
    for row in rows:
        target = targets.get(row.task.name)
        met &= (is_met := row.ratio >= (target or 0))
        speeds = " | ".join(
            f"{1 / seconds:,.{int(seconds > 0.04)}f}" for seconds in row.medians.values()
        )
        settings = "; ".join(
            "+".join(k for k in x if x[k]) or "plain" for x in row.settings.values()
        )
        verdict = f"{target}×{'' if is_met else ' MISSED'}" if target else ""
        cells = row.task.name, str(row.threads), speeds, f"{row.ratio:.2f}×", verdict, settings
        print(f"| {' | '.join(cells)} |")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--bundle", type=Path, nargs="+", default=[], help="in place of a build")
    parser.add_argument("--peer", choices=SETTINGS, action="append", help="default: all")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    options = parser.parse_args()

    # Random weights repeat themselves, which would flatter speculation.
    speculation = options.model not in SEEDED
    tasks = [
        x for x in TASKS if options.only in x.name and (speculation or x.asks != prompts.EDITING)
    ]
    checkpoint, engines = Checkpoint.open(model_source(options.model)), {}
    with ExitStack() as stack:
        for weights in dict.fromkeys(task.weights for task in tasks):
            bundle = host_bundle(options.model, weights, options.bundle)
            models = {
                name: peer_model(checkpoint, name, weights) for name in options.peer or SETTINGS
            }
            forget(
                [bundle.folder / MODULE, *(x for model in models.values() for x in files_of(model))]
            )
            engines[weights] = (
                stack.enter_context(connect(bundle)),
                [Peer(*each) for each in models.items()],
            )
        rows = [Row(x, n, *engines[x.weights], speculation) for x in tasks for n in options.threads]
        for number in range(options.rounds):
            for row in rows:
                row.run(number)
    print(f"{Path(options.model).name}, medians of {options.rounds} rounds\n")
    met = report(
        rows, dict(zip((x.name for x in TASKS), TARGETS.get(options.model, []), strict=False))
    )
    print()
    for row in rows:
        if row.task.name.endswith("new text"):
            bundle = engines[row.task.weights][0].bundle
            read, limit = (
                bundle.manifest.bytes_per_token,
                bandwidth(bundle.folder / MODULE, row.threads),
            )
            print(
                f"- {row.task.weights}, threads: {row.threads}. A token reads {read / 1e6:.0f} MB: "
                f"{read / row.medians[OURS] / limit:.0%} of the memory's {limit / 1e9:.1f} GB/s."
            )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
