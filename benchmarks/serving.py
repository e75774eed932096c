"""`skd serve` under load and across pushes, what it adds to a first token, and its idle CPU.

    python -m benchmarks.serving [soak] [latency] [idle]

`soak` pushes two tiny models in turn to a dropbear on loopback. Exits with 1 if a target is missed.
"""

import http.client
import json
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.targets import Row, run_parts
from benchmarks.timing import host_bundle
from skdeploy.boards.features import host_arch
from skdeploy.boards.runtime.portable import portable_runner
from skdeploy.deploy import connect, generate, push
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from tests.support.bundles import tiny_bundle
from tests.support.servers import Client, start_board
from tests.support.serving import CHAT, Endpoint, chat_body, post, started

CLIENTS, REQUESTS, PUSHES, TOKENS = 16, 10_000, 20, 12
PROMPTS = [f"Question {number}: " + "why? " * (number % 7) for number in range(40)]
IDLE_SECONDS = 10


def own_kilobytes(server: Endpoint) -> int:
    """Without mapped files, whose pages come and go with the release."""
    return int(
        re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
    )


def answer_of(link: http.client.HTTPConnection, prompt: str, stream: bool) -> tuple[str, str]:
    link.request("POST", CHAT, chat_body(prompt, max_tokens=TOKENS, stream=stream))
    body = link.getresponse().read()
    if not stream:
        reply = json.loads(body)
        return reply["system_fingerprint"], reply["choices"][0]["message"]["content"]
    chunks = [json.loads(event[6:]) for event in body.split(b"\n\n")[:-2]]
    [release] = {chunk["system_fingerprint"] for chunk in chunks}
    return release, "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def soak() -> Iterator[Row]:
    def client(seed: int) -> Counter[str]:
        seeded, outcomes = random.Random(seed), Counter[str]()
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as link:
            for number in range(REQUESTS // CLIENTS):
                # Paced, so that every push falls among requests.
                while number * PUSHES > (len(sizes) + 1) * (REQUESTS // CLIENTS):
                    time.sleep(0.005)
                prompt, stream = seeded.choice(PROMPTS), seeded.random() < 0.5
                if number % 10 == 0:
                    with server.connect() as leaving:
                        leaving.sendall(
                            post(CHAT, chat_body(prompt, stream=stream, ignore_eos=True))
                        )
                        time.sleep(seeded.random() / 50)
                    outcomes["hung up"] += 1
                    continue
                try:
                    release, text = answer_of(link, prompt, stream)
                    outcomes["right" if text == expected[release, prompt] else "wrong"] += 1
                except (OSError, KeyError, ValueError, http.client.HTTPException):
                    outcomes["lost"] += 1
                    link.close()
                time.sleep(seeded.random() / 10)
        return outcomes

    bundles, expected, sizes = [tiny_bundle("llama"), tiny_bundle("gemma3_text")], {}, []
    for bundle in bundles:
        with connect(bundle) as deployment:
            for prompt in PROMPTS:
                expected[bundle.id, prompt] = generate(deployment, prompt, max_tokens=TOKENS).text
    with tempfile.TemporaryDirectory() as folder, start_board("dropbear", Path(folder)) as board:
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ["HOME"] = f"{folder}/client"
        Client(Path(folder, "client")).trust(board)
        push(bundles[0], board.device)
        words = [board.home / "skdeploy/skd", "serve", "--listen=127.0.0.1:0", "--threads=1"]
        with started(words, []) as server, ThreadPoolExecutor(CLIENTS) as pool:
            running = pool.map(client, range(CLIENTS))
            for number in range(1, PUSHES + 1):
                push(bundles[number % 2], board.device)
                while server.metric("requests_total") < (number - 0.5) * REQUESTS / PUSHES:
                    time.sleep(0.2)
                sizes.append(own_kilobytes(server))
            outcomes, loads = sum(running, Counter[str]()), server.metric("model_loads_total")
    bad = outcomes["wrong"] + outcomes["lost"]
    name = f"Wrong or lost of {outcomes.total():,}, with {outcomes['hung up']:,} hang-ups"
    yield Row(name, str(bad), "0", not bad)
    yield Row("Releases loaded", f"{loads:.0f}", str(PUSHES + 1), loads == PUSHES + 1)
    early, late = max(sizes[2:8]), max(sizes[-6:])
    yield Row(
        "Own memory, early and late", f"{early:,} and {late:,} kB", "+1 MB", late < early + 1000
    )


def smollm2_server():
    folder = host_bundle(DEFAULT_MODEL, "q8").folder
    words = [portable_runner(host_arch()), "serve", f"--bundle={folder}", "--listen=127.0.0.1:0"]
    return folder, started([*words, "--threads=1"], [])


def latency() -> Iterator[Row]:
    """A whole reply of one token over HTTP, less libskd's own time to that token in `skd run`."""
    (folder, running), waits, own = smollm2_server(), [], []
    batch = [
        portable_runner(host_arch()),
        "run",
        f"--bundle={folder}",
        "--threads=1",
        "--batch=/dev/stdin",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    body = chat_body("Hello", max_tokens=1)
    with running as server, subprocess.Popen(batch, **pipes) as alone:
        link = http.client.HTTPConnection("127.0.0.1", server.port)
        for _ in range(300):
            start = time.perf_counter()
            link.request("POST", CHAT, body)
            link.getresponse().read()
            waits.append(time.perf_counter() - start)
            alone.stdin.write(body + b"\n")
            alone.stdin.flush()
            own.append(json.loads(alone.stdout.readline())["first_token_s"])
        alone.stdin.close()
    added = statistics.median(waits) - statistics.median(own)
    name = f"Added to a first token of {statistics.median(own) * 1000:.1f} ms"
    yield Row(name, f"{added * 1000:.2f} ms", "2 ms", added < 0.002)


def idle() -> Iterator[Row]:
    def nanoseconds() -> int:
        tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)

    with smollm2_server()[1] as server, server.connect():
        server.request("POST", CHAT, chat_body("Hello", max_tokens=4))
        time.sleep(1)
        before = nanoseconds()
        time.sleep(IDLE_SECONDS)
        used = (nanoseconds() - before) / 1e6
    yield Row(
        f"CPU in {IDLE_SECONDS} s with an idle connection", f"{used:.1f} ms", "1 ms", used < 1
    )


if __name__ == "__main__":
    raise SystemExit(run_parts(__doc__, [soak, latency, idle]))
