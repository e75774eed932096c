"""skdeploy beside natively built llama.cpp, in alternation, and beside the memory's bandwidth.

    python -m benchmarks.speed [--model MODEL|function-gemma-sized] [--chart docs/speed.svg]

The first run builds both sides' models, and tries llama.cpp with and without flash attention, and
for short prompts with and without repacked weights. Later runs reuse the fastest setting of each
row, unless given --retune. Exits with 1 if the default model misses a target.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.gguf_peer import compile_c, peer_model
from benchmarks.timing import Ours, Peer, Timing, host_bundle, model_source
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL, MODULE
from skdeploy.export.checkpoint import Checkpoint

SHORT_PROMPT = 8
BANDWIDTH_TARGET = 0.85
SPARE_MEMORY_BYTES = 40e6


@dataclass(frozen=True)
class Task:
    name: str
    weights: str
    depth: int
    steps: int
    seconds: Callable[[Timing], float]
    target: float
    tokens: int | None = 1
    """How many tokens `seconds` is for. None shows the time itself."""
    repeats: int = 1

    def show(self, seconds: float) -> str:
        return f"{self.tokens / seconds:,.0f} tok/s" if self.tokens else f"{seconds * 1e3:.0f} ms"


DECODE = Task("q8 decode", "q8", SHORT_PROMPT, 48, lambda t: t.step_s, 1.5)
DEEP_DECODE = Task("q8 decode at 1,024", "q8", 1024, 32, lambda t: t.step_s, 1.4)
TASKS = [
    DECODE,
    Task("q4 decode", "q4", SHORT_PROMPT, 48, lambda t: t.step_s, 1.8),
    DEEP_DECODE,
    Task("q8 prefill of 512", "q8", 512, 0, lambda t: t.prefill_s, 2, tokens=512),
    Task("q4 prefill of 512", "q4", 512, 0, lambda t: t.prefill_s, 2, tokens=512),
    Task("q8 start to first token", "q8", SHORT_PROMPT, 0, lambda t: t.first_token_s, 3, None, 3),
]


@dataclass
class Row:
    task: Task
    ours: Ours
    peer: Peer
    rounds: list[tuple[Timing, Timing]] = field(default_factory=list)

    def run(self) -> None:
        for _ in range(self.task.repeats):
            request = self.task.depth, self.task.steps
            self.rounds.append((self.ours.time(*request), self.peer.time(*request)))

    @property
    def medians(self) -> list[float]:
        sides = zip(*self.rounds, strict=True)
        return [statistics.median(map(self.task.seconds, side)) for side in sides]

    @property
    def ratio(self) -> float:
        ours, theirs = self.medians
        return theirs / ours


def fastest_peer(model: Path, threads: int, task: Task, *, retune: bool) -> Peer:
    """llama.cpp's best setting for one task, as an earlier run found it unless `retune`."""
    path = model.with_suffix(".settings.json")
    known, key = json.loads(path.read_text()) if path.exists() else {}, f"{task.name}, {threads}"

    def seconds(setting: tuple[bool, bool]) -> float:
        return task.seconds(Peer(model, threads, *setting).time(task.depth, task.steps))

    if retune or key not in known:
        print(f"Finding llama.cpp's best setting: {key} threads", file=sys.stderr)
        # Repacking is made for long prompts, but it can slow the start or a single token.
        repacks = [False, True] if task.depth == SHORT_PROMPT else [True]
        settings = list(product([False, True], repacks))
        known[key] = min(settings * 2, key=seconds)
        path.write_text(json.dumps(known))
    return Peer(model, threads, *known[key])


@cache
def _bandwidth_program() -> Path:
    return compile_c("bandwidth", "-pthread")


def bandwidth(row: Row) -> float:
    """Bytes a second, reading the same file with as many threads."""
    command = [_bandwidth_program(), row.ours.bundle.folder / MODULE, str(row.peer.threads)]
    return 1e9 * float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def report(rows: Sequence[Row], limits: dict[int, list[float]]) -> bool:
    verdicts = []

    def verdict(met: bool) -> str:
        verdicts.append(met)
        return "" if met else " MISSED"

    print("| | Threads | skdeploy | llama.cpp | Ratio | Target | llama.cpp's best setting |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for row in rows:
        task, peer = row.task, row.peer
        setting = ["flash attention"] * peer.flash_attention + ["repacked"] * peer.repack
        print(
            f"| {task.name} | {peer.threads} | {' | '.join(map(task.show, row.medians))} "
            f"| {row.ratio:.2f}× | {task.target}×{verdict(row.ratio >= task.target)} "
            f"| {', '.join(setting) or 'plain'} |"
        )
    print()
    for row in rows:
        manifest, threads = row.ours.bundle.manifest, row.peer.threads
        cached = manifest.cache_bytes_per_position * (row.task.depth + row.task.steps / 2)
        if row.task is DECODE:
            limit = statistics.median(limits[threads])
            ours, theirs = ((manifest.bytes_per_token + cached) / each for each in row.medians)
            print(
                f"- Threads: {threads}. Memory reads at {limit / 1e9:.1f} GB/s. q8 decode reaches "
                f"{ours / limit:.0%} of that, and llama.cpp {theirs / limit:.0%}. "
                f"Target: {BANDWIDTH_TARGET:.0%}{verdict(ours / limit >= BANDWIDTH_TARGET)}."
            )
        if row.task is DEEP_DECODE:
            peak = max(ours.peak_bytes for ours, _ in row.rounds)
            spare = peak - manifest.weight_bytes - manifest.cache_fixed_bytes - cached
            print(
                f"- Threads: {threads}. The runner peaks at {peak / 1e6:.0f} MB at position "
                f"{row.task.depth:,}: weights, cache and {spare / 1e6:.0f} MB. "
                f"Target: {SPARE_MEMORY_BYTES / 1e6:.0f} MB{verdict(spare <= SPARE_MEMORY_BYTES)}."
            )
    return all(verdicts)


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9}
    counts = list(dict.fromkeys(row.peer.threads for row in rows))
    size = 1.6 + 3.6 * len(counts), 3.8
    figure, [panels] = plt.subplots(
        1, len(counts), figsize=size, sharex=True, sharey=True, squeeze=False, layout="constrained"
    )
    for panel, threads in zip(panels, counts, strict=True):
        shown = [row for row in rows if row.peer.threads == threads]
        places, medians = np.arange(len(shown)), [row.medians for row in shown]
        ours = panel.barh(places - 0.2, [row.ratio for row in shown], 0.38, color="#1f6fb5")
        theirs = panel.barh(places + 0.2, 1, 0.38, color="#b8bec6")
        pairs = list(zip(shown, medians, strict=True))
        labels = [f"{row.task.show(both[0])}, {row.ratio:.1f}×" for row, both in pairs]
        panel.bar_label(ours, labels, padding=3)
        panel.bar_label(theirs, [row.task.show(both[1]) for row, both in pairs], padding=3)
        panel.set_yticks(places, [row.task.name for row in shown])
        panel.set(title=f"{threads} thread{'s' * (threads > 1)}", xlabel="speed, llama.cpp = 1")
        panel.set(xlim=(0, 1.6 * max(row.ratio for row in rows)), ylim=(len(shown) - 0.4, -0.6))
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend([ours, theirs], ["skdeploy", "llama.cpp"], loc="outside lower center", ncols=2)
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--bundle", type=Path, nargs="+", default=[], help="in place of a build")
    parser.add_argument("--runner", help="iree or portable; default: as `skdeploy run` chooses")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    parser.add_argument("--retune", action="store_true", help="try llama.cpp's settings again")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw; needs matplotlib")
    options = parser.parse_args()

    checkpoint = Checkpoint.open(model_source(options.model))
    tasks = [task for task in TASKS if options.only in task.name]
    formats = {task.weights for task in tasks}
    bundles = {each: host_bundle(options.model, each, options.bundle) for each in formats}
    rows = [
        Row(
            task,
            Ours(bundles[task.weights], threads, options.runner),
            fastest_peer(
                peer_model(checkpoint, task.weights), threads, task, retune=options.retune
            ),
        )
        for task in tasks
        for threads in options.threads
    ]
    limits: dict[int, list[float]] = {threads: [] for threads in options.threads}
    for _, row in product(range(options.rounds), rows):
        if row.task is DECODE:
            limits[row.peer.threads].append(bandwidth(row))
        row.run()
    title = f"{Path(options.model).name}, medians of {options.rounds} rounds"
    print(f"{title}\n")
    met = report(rows, limits)
    if options.chart:
        draw(rows, title, options.chart)
    return 0 if met or options.model != DEFAULT_MODEL else 1


if __name__ == "__main__":
    sys.exit(main())
