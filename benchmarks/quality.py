"""How far q8 and q4 bundles are from f32, beside llama.cpp's Q8_0 and Q4_0.

    python -m benchmarks.quality [--model MODEL] [--weights q8|q4] [--text FILE]... [--tokens N]

Each engine is fed the same ids, and its logits after each id are compared with those of the f32
model in NumPy. None of the texts is in the calibration text. Exits with 1 if a target is missed.
"""

import argparse
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.gguf_peer import peer_logits, peer_model, weight_bytes
from benchmarks.timing import host_bundle
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from skdeploy.deploy.checks.verification import Comparison, compare_logits
from skdeploy.deploy.device.session import score
from skdeploy.deploy.release.connection import connect
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from skdeploy.export.shapes import Array

GPL = Path("/usr/share/common-licenses/GPL-3")
TEXTS = [GPL, Path(textwrap.__file__)]
PEER_FORMATS = {"q8": "Q8_0", "q4": "Q4_0"}
LARGEST_Q8_KL = 0.005
LARGEST_Q4_SHARE = 0.75


@dataclass(frozen=True)
class Text:
    name: str
    ids: list[int]
    logits: Array


@dataclass(frozen=True)
class Result:
    label: str
    bytes: int
    comparisons: list[Comparison]

    def mean(self, field: str) -> float:
        values, steps = ([getattr(c, key) for c in self.comparisons] for key in (field, "steps"))
        return float(np.average(values, weights=steps))

    def row(self) -> str:
        each = " | ".join(f"{comparison.kl:.4f}" for comparison in self.comparisons)
        means = f"{self.mean('kl'):.4f} | {self.mean('top1'):.1%}"
        return f"| {self.label} | {self.bytes / 1e6:.1f} | {each} | {means} |"


def read_texts(checkpoint: Checkpoint, paths: Sequence[Path], tokens: int) -> Iterator[Text]:
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    model = load_model(checkpoint)
    for path in paths:
        ids = tokenizer.encode(path.read_text("utf-8")).ids[:tokens]
        yield Text(path.name, ids, reference_logits(model, ids))


def ours(model: str, weights: str, given: Sequence[Path], texts: Sequence[Text]) -> Result:
    bundle = host_bundle(model, weights, given)
    with connect(bundle) as deployment:
        comparisons = [
            compare_logits(text.name, text.logits, score(deployment, text.ids[:1], text.ids[1:]))
            for text in texts
        ]
    return Result(f"skdeploy {weights}", bundle.manifest.weight_bytes, comparisons)


def theirs(checkpoint: Checkpoint, weights: str, texts: Sequence[Text]) -> Result:
    path = peer_model(checkpoint, weights)
    comparisons = [compare_logits(t.name, t.logits, peer_logits(path, t.ids)) for t in texts]
    return Result(f"llama.cpp {PEER_FORMATS[weights]}", weight_bytes(path), comparisons)


def verdicts(results: Mapping[str, tuple[Result, Result]]) -> Iterator[tuple[str, bool]]:
    if "q8" in results:
        kl = results["q8"][0].mean("kl")
        yield f"q8 has a mean KL of {kl:.4f}; the target is {LARGEST_Q8_KL}", kl <= LARGEST_Q8_KL
    if "q4" in results:
        us, peer = results["q4"]
        share, size = us.mean("kl") / peer.mean("kl"), us.bytes / peer.bytes
        yield (
            f"q4 has {share:.0%} of Q4_0's KL in {size:.0%} of its bytes; "
            f"the target is {LARGEST_Q4_SHARE:.0%} in 100%",
            share <= LARGEST_Q4_SHARE and size <= 1,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", choices=PEER_FORMATS, help="default: both")
    parser.add_argument("--bundle", type=Path, action="append", default=[], help="default: build")
    parser.add_argument("--text", type=Path, action="append", help="default: the GPL, and code")
    parser.add_argument("--tokens", type=int, default=1024, help="from the start of each text")
    options = parser.parse_args()
    paths = options.text or TEXTS
    if missing := [path for path in paths if not path.is_file()]:
        parser.error(f"there is no {missing[0]}; name a text with --text")

    checkpoint = Checkpoint.open(options.model)
    texts = list(read_texts(checkpoint, paths, options.tokens))
    columns = " | ".join(f"KL, {text.name} ({len(text.ids)} tokens)" for text in texts)
    print(f"| Weights | MB | {columns} | Mean KL | Top-1 |\n|---{'|--:' * (len(texts) + 3)}|")
    results = {}
    for weights in [options.weights] if options.weights else PEER_FORMATS:
        us = ours(options.model, weights, options.bundle, texts)
        results[weights] = us, theirs(checkpoint, weights, texts)
        print(*(result.row() for result in results[weights]), sep="\n", flush=True)
    print()
    judged = list(verdicts(results))
    for claim, met in judged:
        print(f"- {claim}: {'met' if met else 'MISSED'}.")
    return 0 if all(met for _, met in judged) else 1


if __name__ == "__main__":
    sys.exit(main())
