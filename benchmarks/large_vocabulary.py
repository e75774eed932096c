"""A seeded tokenizer of Gemma's structure and size, for checkpoints with random weights."""

import json
import random
import re
import string
from pathlib import Path

from benchmarks import prompts

LARGE_VOCABULARY = 262_144


def grow_tokenizer(path: Path, size: int = LARGE_VOCABULARY, text: str = "") -> None:
    """Fills a tiny tokenizer with the words of `text` and the GPL, and then with random ones.

    As in Gemma's, any two tokens that spell a third merge into it.
    """
    saved = json.loads(path.read_bytes())
    vocab, pick = saved["model"]["vocab"], random.Random(0)
    words = re.findall(r"▁?[A-Za-z]+", (text + prompts.GPL.read_text()).replace(" ", "▁"))
    pieces = [*string.ascii_lowercase, "▁"]
    common = (word[:end] for word in words for end in range(2, len(word) + 1))
    while len(vocab) < size:
        piece = next(common, None) or pick.choice(pieces) + pick.choice(string.ascii_lowercase)
        if piece not in vocab and len(piece) <= 16:
            vocab[piece] = len(vocab)
            pieces.append(piece)
    halves = ((x[:at], x[at:]) for x in vocab if x[0] != "<" for at in range(1, len(x)))
    saved["model"]["merges"] = [pair for pair in halves if all(map(vocab.__contains__, pair))]
    path.write_text(json.dumps(saved))
