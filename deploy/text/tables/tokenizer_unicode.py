"""Unicode's tables as `tokenizers` has them, found by probing it.

Python's own are of another version, and the library's parts differ among themselves. A set of
characters here is an integer with a bit for each code point.
"""

import contextlib
import functools
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from platformdirs import user_cache_path
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from .tokenizer_columns import Columns, row_starts, unsupported

POINT_COUNT = 0x110000
EVERY_CHARACTER = (1 << POINT_COUNT) - 1

_PROBES_VERSION = 1
# The rest of Unicode is unassigned or private.
_PROBED = (range(0xD800), range(0xE000, 0x40000), range(0xE0000, 0xE1000))
_UNPROBED_SAMPLES = "\U00040000\U000f0000"
_HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)
_LAST_MARK, _FIRST_MARK = "\u0345", "\u0334"
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000"


def set_of(characters: Iterable[str]) -> int:
    members = np.zeros(POINT_COUNT, bool)
    members[list(map(ord, characters))] = True
    return int.from_bytes(np.packbits(members, bitorder="little").tobytes(), "little")


def edges_of(characters: int) -> list[int]:
    """Returns the code points at which a run of members starts or has ended."""
    changes = (characters ^ characters << 1).to_bytes(POINT_COUNT // 8 + 1, "little")
    bits = np.unpackbits(np.frombuffer(changes, np.uint8), bitorder="little")
    edges: list[int] = np.flatnonzero(bits.view(bool)).tolist()
    return edges


def _remembered(name: str, probe: Callable[[], Any]) -> Any:
    """Keeps a probe's result in the user's cache, or does without if that cannot be written."""
    key = hashlib.sha256(f"{_PROBES_VERSION} {name}".encode()).hexdigest()[:16]
    path = user_cache_path("skdeploy") / "unicode" / tokenizers.__version__ / f"{key}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    result = probe()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            draft.write_text(json.dumps(result))
            draft.replace(path)
    return result


def _probed_characters() -> str:
    return "".join(map(chr, chain(*_PROBED)))


def _probed_set(name: str, members_of: Callable[[str], Iterable[str]]) -> int:
    edges = _remembered(name, lambda: edges_of(set_of(members_of(_probed_characters()))))
    members = np.zeros(POINT_COUNT + 1, bool)
    members[edges] = True
    packed = np.packbits(np.logical_xor.accumulate(members), bitorder="little")
    return int.from_bytes(packed.tobytes(), "little")


@functools.cache
def pattern_class(escape: str) -> int:
    """Returns what an escape such as `\\p{L}` matches in a split pattern."""
    drop_others = normalizers.Replace(Regex(f"[^{escape}]+"), "").normalize_str
    if drop_others(_UNPROBED_SAMPLES):
        raise unsupported(f"{escape} in a split pattern")
    return _probed_set(escape, drop_others)


def _every_second_part(splitter: Any, text: str) -> str:
    return "".join(part for part, _ in splitter.pre_tokenize_str(text)[1::2])


@functools.cache
def digits() -> int:
    splitter = pre_tokenizers.Digits(individual_digits=False)
    return _probed_set("digits", functools.partial(_every_second_part, splitter))


@functools.cache
def punctuation() -> int:
    splitter = pre_tokenizers.Punctuation("contiguous")
    return _probed_set("punctuation", functools.partial(_every_second_part, splitter))


def white_space() -> int:
    """Returns what an added token takes from its sides. Unicode has long left this set alone."""
    return set_of(chain(_WHITE_SPACE, map(chr, range(0x2000, 0x200B))))


@functools.cache
def word_characters() -> int:
    """Returns the characters that keep a `single_word` token beside them from being one."""

    def members_of(characters: str) -> Iterable[str]:
        probe = tokenizers.Tokenizer(models.BPE())
        probe.add_tokens([AddedToken("<>", single_word=True)])
        text = "".join(f"{character}<> " for character in characters)
        apart = {text[start - 1] for start, _ in probe.encode(text).offsets}
        return set(characters) - apart

    return _probed_set("word characters", members_of)


def _normalize_each(normalizer: Any, texts: Iterable[str]) -> list[str]:
    return str(normalizer.normalize_str("\n".join(texts))).split("\n")


def _mark_orders(characters: list[str]) -> dict[str, int]:
    """Numbers the combining classes from 1. NFD shows them by how it sorts marks."""
    nfd = normalizers.NFD()
    framed = _normalize_each(nfd, (_LAST_MARK + x + _FIRST_MARK for x in characters))
    marks = [x for x, text in zip(characters, framed, strict=True) if text[-1] != _FIRST_MARK]
    ordered = nfd.normalize_str("".join(marks))
    orders = {ordered[0]: 1}
    for earlier, later in pairwise(ordered):
        orders[later] = orders[earlier] + (nfd.normalize_str(later + earlier) != later + earlier)
    return orders


def _probe_nfc() -> dict[str, list[int]]:
    characters = [x for x in _probed_characters()[128:] if ord(x) not in _HANGUL_SYLLABLES]
    decomposed = zip(characters, _normalize_each(normalizers.NFD(), characters), strict=True)
    parts = {whole: text for whole, text in decomposed if text != whole}
    orders = _mark_orders([x for x in characters if x not in parts])
    compose = normalizers.NFC().normalize_str
    attached: dict[str, dict[str, str]] = {}
    for whole, text in parts.items():
        if compose(text) == whole:
            attached.setdefault(text[-1], {})[compose(text[:-1])] = whole
    points = sorted({*parts, *orders, *attached})
    decompositions = [parts.get(x, "") for x in points]
    pairs = [sorted(attached.get(x, {}).items()) for x in points]
    return {
        "nfc_points": list(map(ord, points)),
        "nfc_orders": [orders.get(x, 0) for x in points],
        "decomposition_starts": row_starts(decompositions),
        "decompositions": list(map(ord, "".join(decompositions))),
        "composition_starts": row_starts(pairs),
        "composition_firsts": [ord(first) for first, _ in chain(*pairs)],
        "compositions": [ord(whole) for _, whole in chain(*pairs)],
    }


def add_nfc(columns: Columns) -> None:
    for name, numbers in _remembered("nfc", _probe_nfc).items():
        setattr(columns, name, numbers)
