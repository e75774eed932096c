"""How far quantised bundles are from f32, and their sizes, beside the peers'.

    python -m benchmarks.quality [--model MODEL] [--weights FORMAT]... [--text FILE]... [--tokens N]

Each engine is fed the same ids, and its logits after each id are compared with those of the f32
model in NumPy. None of the texts is in the calibration text. Exits with 1 if a target is missed.
"""

import argparse
import math
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.peer_files import files_of, peer_model
from benchmarks.peers import SETTINGS, Peer
from benchmarks.prompts import GPL
from benchmarks.timing import host_bundle
from skdeploy.deploy.bundles.bundle import DEFAULT_MODEL
from skdeploy.deploy.checks.verification import Comparison, compare_logits
from skdeploy.deploy.device.session import score
from skdeploy.deploy.release.connection import connect
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from skdeploy.export.shapes import Array

TEXTS = [GPL, Path(textwrap.__file__)]
PEER_FORMATS = ("q8", "q4")
LARGEST_KL = {"q8": 0.005, "q6": 0.02, "q4": math.inf}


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


def theirs(checkpoint: Checkpoint, name: str, weights: str, texts: Sequence[Text]) -> Result:
    peer = Peer(name, peer_model(checkpoint, name, weights))
    comparisons = [compare_logits(t.name, t.logits, peer.call("logits", ids=t.ids)) for t in texts]
    peer.close()
    size = sum(path.stat().st_size for path in files_of(peer.model))
    return Result(f"{name} {weights}", size, comparisons)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", choices=LARGEST_KL, action="append", help="default: all")
    parser.add_argument("--peer", choices=SETTINGS, nargs="*", default=list(SETTINGS))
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
    met = True
    for weights in options.weights or LARGEST_KL:
        us = ours(options.model, weights, options.bundle, texts)
        met &= (is_met := us.mean("kl") <= LARGEST_KL[weights])
        print(us.row() + ("" if is_met else f" MISSED {LARGEST_KL[weights]}"), flush=True)
        for name in options.peer if weights in PEER_FORMATS else []:
            print(theirs(checkpoint, name, weights, texts).row(), flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
