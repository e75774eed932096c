"""What one resident runtime costs beyond computing: per chat turn, per request and per chat.

    python -m benchmarks.resident [--bundle DIR] [--requests N]

Exits with 1 if a target is missed.
"""

import argparse
import gc
import re
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from benchmarks.timing import host_bundle
from skdeploy.boards.protocol import Request
from skdeploy.deploy import Chat, Deployment, connect, generate, stream
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from skdeploy.deploy.device.runtime import Reuse, Runtime
from skdeploy.deploy.device.session import Session
from tests.support.bundles import tiny_bundle

MOST_OVERHEAD_S = 0.002
MOST_GROWTH_BYTES = 1 << 20
TURNS, CHATS = 40, 50


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def turn_overhead(chat: Chat, idle: Session, text: str) -> tuple[int, float]:
    """Returns the chat's length, and the seconds of a turn that do not compute its new tokens.

    Those are this computer's work before the request leaves, and the round trip of a request whose
    whole prompt is cached.
    """
    sent, run = [], Runtime.run
    with patch.object(Runtime, "run", lambda *all: sent.append(time.perf_counter()) or run(*all)):
        start = time.perf_counter()
        result = chat.send(text)
    request = Request(result.prompt_ids, 0)
    list(idle.run(request, reuse=Reuse()))
    again = time.perf_counter()
    list(idle.run(request, reuse=Reuse()))
    return len(result.prompt_ids), sent[0] - start + time.perf_counter() - again


def turns(deployment: Deployment) -> bool:
    with Chat(deployment, max_tokens=40) as chat, Session(deployment) as idle:
        rows = [
            turn_overhead(chat, idle, f"Tell me a fact about the number {turn}.")
            for turn in range(TURNS)
        ]
    print("| Tokens in the chat | Overhead of a turn, ms |\n|--:|--:|")
    medians = []
    for start in range(0, TURNS, TURNS // 4):
        lengths, seconds = zip(*rows[start : start + TURNS // 4], strict=True)
        medians.append(statistics.median(seconds))
        print(f"| {min(lengths):,} to {max(lengths):,} | {1e3 * medians[-1]:.2f} |")
    met = max(medians) < MOST_OVERHEAD_S
    print(f"\n- A turn costs its new tokens and under 2 ms: {verdict(met)}.")
    return met


def holdings(process: int | str | None) -> tuple[int, int]:
    """Returns a process's resident bytes, and how many descriptors it has open."""
    folder = Path("/proc", str(process))
    resident = re.search(r"VmRSS:\s*(\d+)", (folder / "status").read_text())
    return int(resident[1]) * 1024, len(list((folder / "fd").iterdir()))


def soak(count: int) -> bool:
    """On a tiny model, whose requests are all overhead. Every third is abandoned."""

    def after(requests: int) -> list[tuple[int, int]]:
        for number in range(requests):
            with stream(deployment, f"Request {number}", max_tokens=3, ignore_eos=True) as reply:
                _ = reply.result() if number % 3 else next(iter(reply))
        generate(deployment, "The last", max_tokens=1)
        gc.collect()
        return [holdings(deployment.runtime().pid), holdings("self")]

    with connect(tiny_bundle()) as deployment:
        before, later = after(count // 10), after(count)
    met = True
    for name, (size, files), (new_size, new_files) in zip(
        ("The runtime", "This computer"), before, later, strict=True
    ):
        is_flat = new_size - size < MOST_GROWTH_BYTES and new_files == files
        met &= is_flat
        print(
            f"- {name}, over {count:,} requests: {size / 1e6:.1f} to {new_size / 1e6:.1f} MB, "
            f"{files} to {new_files} descriptors: {verdict(is_flat)}."
        )
    return met


def many_chats(deployment: Deployment) -> bool:
    """All are open at once, and each must then answer as it does alone."""

    def converse(chats: dict[int, Chat]) -> dict[int, list[int]]:
        for number, chat in chats.items():
            chat.send(f"My lucky number is {number}.")
        return {n: chat.send("What is my number?").token_ids for n, chat in chats.items()}

    deployment.end_runtime()
    with ExitStack() as stack:
        chats = {n: stack.enter_context(Chat(deployment, max_tokens=12)) for n in range(CHATS)}
        together = converse(chats)
        size, _ = holdings(deployment.runtime().pid)
    alone = {}
    for number in range(CHATS):
        with Chat(deployment, max_tokens=12) as chat:
            alone |= converse({number: chat})
    met = together == alone
    print(f"- {CHATS} chats in {size / 1e6:.0f} MB answer as each does alone: {verdict(met)}.")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bundle", type=Path, help="default: build the default model for host")
    parser.add_argument("--requests", type=int, default=10_000)
    options = parser.parse_args()
    with connect(options.bundle or host_bundle(DEFAULT_MODEL, "q8")) as deployment:
        results = [turns(deployment), soak(options.requests), many_chats(deployment)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
