"""Time to the first token behind an 800-token system prompt, with and without the prefix cache.

    python -m benchmarks.prefix [--model MODEL | --bundle DIR] [--device DEVICE] [--threads N]

Each time runs from the library call to the first token, so it includes tokenising, and without a
chat also starting the runtime and loading any cached file. Exits with 1 if the tokens differ
or the gain is under 10x.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from shlex import quote

from benchmarks.timing import host_bundle
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from skdeploy.deploy.device.deployment import Deployment
from skdeploy.deploy.language.chat import Chat
from skdeploy.deploy.language.completion import stream
from skdeploy.deploy.language.question import prompter_of
from skdeploy.deploy.language.reply import Reply
from skdeploy.deploy.release.connection import connect
from skdeploy.deploy.text.prompt import opening

PREFIX_TOKENS = 800
TARGET = 10
REPLY_TOKENS = 16
PROMPTS = ["Turn the kitchen light on.", "Is the hall door locked?", "Make the attic warmer."]
ROOMS = ["kitchen", "hall", "attic", "garage", "study"]
THINGS = ["light", "door", "heater", "fan", "blind", "alarm", "tap"]


def system_prompt(deployment: Deployment) -> tuple[str, int]:
    """A list of tools that is just long enough, and the tokens in the prefix that it makes."""
    prompter, text = prompter_of(deployment.bundle), "You run a house with these functions."
    words = (
        word
        for number in range(PREFIX_TOKENS)
        for thing, room in [(THINGS[number % len(THINGS)], ROOMS[number % len(ROOMS)])]
        for word in f"\nset_{room}_{thing}(on): switch the {thing} in the {room}.".split(" ")
    )
    while (length := len(prompter.known_ids(opening(text)))) < PREFIX_TOKENS:
        text += f" {next(words)}"
    return text, length


def first_token(start: Callable[[], Reply]) -> tuple[float, list[int]]:
    """Seconds to the first token, and all the tokens."""
    began = time.perf_counter()
    with start() as reply:
        next(iter(reply))
        return time.perf_counter() - began, reply.result().token_ids


def measure(deployment: Deployment, threads: int | None, rounds: int) -> bool:
    system, length = system_prompt(deployment)
    ask = partial(stream, deployment, system=system, max_tokens=REPLY_TOKENS, threads=threads)
    filling, _ = first_token(partial(ask, PROMPTS[0]))
    seconds: dict[str, list[float]] = {"no cache": [], "cached prefix": [], "chat, warm": []}
    same = True
    with Chat(deployment, system=system, max_tokens=REPLY_TOKENS, threads=threads) as chat:
        for prompt in PROMPTS * rounds:
            deployment.end_runtime()  # As on a new connection, which only the disk can help.
            runs = [first_token(partial(ask, prompt, prefix_cache_mb=0))]
            deployment.end_runtime()
            runs.append(first_token(partial(ask, prompt)))
            chat.reset()
            chat.warm()
            time.sleep(0.5)  # The user types.
            runs.append(first_token(partial(chat.stream, prompt)))
            for times, (taken, tokens) in zip(seconds.values(), runs, strict=True):
                times.append(taken)
                same &= tokens == runs[0][1]
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    manifest = deployment.bundle.manifest
    print(f"{manifest.model}, {manifest.weights}, behind a prefix of {length} tokens\n")
    print("| | First token, ms | Sooner |\n|---|--:|--:|")
    for name, median in {"filling the cache": filling, **medians}.items():
        print(f"| {name} | {median * 1e3:.0f} | {medians['no cache'] / median:.1f}× |")
    met = medians["no cache"] >= TARGET * medians["cached prefix"]
    print(f"\n- A cached prefix is {TARGET}× sooner: {'met' if met else 'MISSED'}.")
    print(f"- All three ways give the same tokens: {'met' if same else 'MISSED'}.")
    return met and same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="or function-gemma-sized")
    parser.add_argument("--bundle", type=Path, help="default: the model, built for host at q8")
    parser.add_argument("--device", default="local")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    with connect(options.bundle or host_bundle(options.model, "q8"), options.device) as deployment:
        # A cache of its own starts empty, and evicts nothing of the user's.
        deployment.end_runtime()
        cache_dir = deployment.cache_dir = f"{deployment.cache_dir}/benchmark"
        try:
            met = measure(deployment, options.threads, options.rounds)
        finally:
            deployment.transport.run(f"rm -rf {quote(cache_dir)}")
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
