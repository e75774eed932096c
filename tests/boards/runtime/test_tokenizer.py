"""The board's tokenizer against the host's, under ASan and UBSan."""

import os
import random
import struct
import subprocess
import sys
import unicodedata
from array import array
from pathlib import Path
from typing import NamedTuple

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from skdeploy.boards.runtime.portable import C_FLAGS, SOURCE_FOLDER, zig_flags
from skdeploy.deploy.text.detokenizer import Detokenizer
from skdeploy.deploy.text.tables import tokenizer_unicode
from skdeploy.deploy.text.tables.tokenizer import compile_tokenizer
from skdeploy.deploy.text.tables.tokenizer_samples import sample_texts
from skdeploy.deploy.text.tokenizer import MAX_CHARACTERS, Tokenizer
from skdeploy.export.errors import SkdeployError
from tests.boards.runtime.library import EFFORT
from tests.support import text_cases
from tests.support.needs import need
from tests.support.tokenizer_kinds import (
    FAMILIES,
    RAW_BYTES,
    byte_level,
    loaded,
    sentence_pieces,
    tokenizer_of,
)

INVALID, NO_MEMORY, DAMAGED, UNSUPPORTED, TOO_LONG = -1, -2, -4, -5, -7
SOURCES = [
    Path(__file__).with_name("tokenizer_checks.c"),
    *(SOURCE_FOLDER / name for name in ("base.c", "text/characters.c", "text/json.c")),
    *SOURCE_FOLDER.glob("text/tokenizer/*.c"),
]


class Failure(NamedTuple):
    status: int
    message: str


class Board:
    """Runs tokenizer_checks.c. A request is its letter with bytes, a text or ids."""

    def __init__(self, command):
        self.command = command

    def replies(self, requests, **environment):
        bodies = [(letter, _as_bytes(body)) for letter, body in requests]
        sent = b"".join(struct.pack("<2I", ord(x), len(body)) + body for x, body in bodies)
        done = subprocess.run(
            self.command, input=sent, capture_output=True, env=os.environ | environment
        )
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        replies, at = [], 0
        for letter, _ in bodies:
            status, size = struct.unpack_from("<2i", done.stdout, at)
            body, at = done.stdout[at + 8 : at + 8 + size], at + 8 + size
            replies.append(Failure(status, body.decode()) if status else _read(letter, body))
        return replies

    def ask(self, tokenizer, requests):
        opened, *replies = self.replies([("T", compile_tokenizer(tokenizer)), *requests])
        assert opened == ""
        return replies

    def check(self, tokenizer, requests):
        for request, reply in zip(requests, self.ask(tokenizer, requests), strict=True):
            if reply != (expected := _on_host(tokenizer, *request)):
                pytest.fail(f"{request!a:.300} gave {reply!a:.300}, not {expected!a:.300}")


def _as_bytes(body):
    if isinstance(body, list):
        return array("i", body).tobytes()
    return body.encode() if isinstance(body, str) else bytes(body)


def _read(letter, body):
    if letter == "s":
        return [piece.decode() for piece in body.split(b"\xff")[:-1]]
    return array("i", body).tolist() if letter in "eE" else body.decode()


def _on_host(tokenizer, letter, body):
    if letter == "s":
        detokenizer = Detokenizer(tokenizer)
        return [*map(detokenizer.add, body), detokenizer.finish()]
    if letter == "d":
        return tokenizer.decode(body)
    return tokenizer.encode(body, add_special_tokens=letter == "E")


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    need("cc", "setarch")
    program = tmp_path_factory.mktemp("tokenizer") / "checks"
    flags = [*C_FLAGS, f"-I{SOURCE_FOLDER}", "-Werror", "-O1", "-fsanitize=address,undefined"]
    flags += ["-fno-sanitize-recover=all", "-Wl,--wrap=calloc,--wrap=realloc,--wrap=mmap64"]
    failing = Path(__file__).with_name("failing_allocations.c")
    subprocess.run(["cc", *flags, *SOURCES, failing, "-o", program], check=True)
    return Board(["setarch", "--addr-no-randomize", program])


def seeded_requests(tokenizer, count, seed=0):
    """Encodes `count` texts, and decodes a tenth as many, with ids dropped, swapped and unknown."""
    texts, generator = sample_texts(tokenizer, count, seed), random.Random(seed)
    requests = [(generator.choice("eE"), text) for text in texts]
    for text in texts[::10]:
        ids = tokenizer.encode(text)
        for _ in range(generator.randrange(4)):
            at = generator.randint(0, len(ids))
            strays = [generator.randrange(generator.choice([300, 2000, 60_000])) for _ in range(2)]
            ids[at : at + generator.randrange(2)] = strays[: generator.randrange(3)]
        requests += [("d", ids), ("s", ids)]
    return requests


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_hosts_ids_and_text(board, family):
    tokenizer = tokenizer_of(family)
    board.check(tokenizer, seeded_requests(tokenizer, 20_000 * EFFORT))


@pytest.mark.parametrize("name", [name for name in text_cases.FOLDERS if name != "smollm2"])
def test_the_table_follows_the_tokenizers_class_and_settings(board, name, tmp_path):
    tokenizer = Tokenizer(text_cases.write(name, tmp_path))
    texts = [("E", text) for text in text_cases.TEXTS]
    board.check(tokenizer, texts + seeded_requests(tokenizer, 200 * EFFORT))


def with_parts(backend, **parts):
    for name, part in parts.items():
        setattr(backend, name, part)
    return backend


def with_awkward_tokens(backend):
    """Has each mix of flags, tokens that overlap, and tokens of white space."""
    texts = ["<a>", "<a>b", "the", "in", "12", "\n", "  ", "é", "e\u0301x", "'s", " at", "<|", "日"]
    names = ["lstrip", "rstrip", "single_word", "normalized", "special"]
    for index in range(32):
        flags = {name: bool(index >> bit & 1) for bit, name in enumerate(names)}
        text = texts[index // 2] if index % 2 == 0 and index < 26 else f"[{index}]"
        backend.add_tokens([AddedToken(text, **flags)])
    return backend


def metaspace(scheme, split):
    options = {"prepend_scheme": scheme, "split": split}
    backend = with_parts(
        sentence_pieces(),
        normalizer=None,
        pre_tokenizer=pre_tokenizers.Metaspace(**options),
        decoder=decoders.Metaspace(**options),
    )
    return with_awkward_tokens(backend)


def cut_by(pattern, behaviour="isolated", invert=False):
    return byte_level(pre_tokenizers.Split(Regex(pattern), behaviour, invert))


_BEHAVIOURS = ["removed", "isolated", "contiguous", "merged_with_previous", "merged_with_next"]
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{M}]*[\p{Ll}\p{M}]+(?i:'s|'t|'re|'k)?|\p{Lu}+(?:\.|!\??)?"
    r"|[一-龥\u3040-ゟ]{2,}|\d{2}|[+\-/-]\P{L}{1,2}(?!\D)"
)
_NFC_THEN_SPACES = [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
VARIANTS = {
    "added tokens": lambda: with_awkward_tokens(byte_level()),
    "normalised added tokens": lambda: with_awkward_tokens(
        with_parts(sentence_pieces(), normalizer=normalizers.Sequence(_NFC_THEN_SPACES))
    ),
    "lfm2's contractions": lambda: cut_by(r"'(?i:[sdmt]|ll|ve|re)|\p{L}+|\s"),
    "metaspace first": lambda: metaspace("first", False),
    "metaspace always": lambda: metaspace("always", True),
    "metaspace never": lambda: metaspace("never", True),
    "single digits": lambda: with_parts(
        byte_level(),
        pre_tokenizer=pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=True)]
        ),
    ),
    "runs of digits": lambda: byte_level(pre_tokenizers.Digits(False)),
    "cased words": lambda: cut_by(_CASED_WORDS),
    "literal split": lambda: byte_level(pre_tokenizers.Split("..", "merged_with_next")),
    "long replacement": lambda: with_parts(byte_level(), normalizer=normalizers.Replace("..", "!")),
    "whole pieces": lambda: with_parts(
        sentence_pieces(ignore_merges=True), pre_tokenizer=pre_tokenizers.Metaspace()
    ),
    "fused unknowns": lambda: sentence_pieces(RAW_BYTES[:0xE5]),
    "separate unknowns": lambda: sentence_pieces(RAW_BYTES[:0xE5], fuse_unk=False),
    "no fallback": lambda: sentence_pieces(byte_fallback=False),
    "dropped unknowns": lambda: sentence_pieces([], unk_token=None),
    **{
        f"{behaviour}{' inverted' * invert}": lambda x=(behaviour, invert): cut_by(r"\s|th?", *x)
        for behaviour in _BEHAVIOURS
        for invert in (False, True)
    },
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_hosts_ids_and_text(board, name):
    tokenizer = loaded(VARIANTS[name]())
    board.check(tokenizer, seeded_requests(tokenizer, (1500 if "added" in name else 300) * EFFORT))


def test_special_tokens_can_stay_text(board):
    tokenizer = loaded(with_awkward_tokens(byte_level()), split_special_tokens=True)
    board.check(tokenizer, seeded_requests(tokenizer, 500 * EFFORT))


def test_text_that_opens_with_bos_gets_no_second_one(board):
    texts = ["<bos>", "<bos>a", "<bos><bos>a", "a<bos>", ""]
    board.check(tokenizer_of("gemma"), [(letter, text) for letter in "eE" for text in texts])


def test_nfc_of_every_character_that_it_changes(board):
    characters = list(map(chr, range(0x30000)))
    marks = [x for x in characters if unicodedata.combining(x)]
    changed = [x for x in characters if unicodedata.normalize("NFD", x) != x]
    generator = random.Random(0)
    texts = [
        "".join([x, unicodedata.normalize("NFD", x), *generator.choices(marks, k=2)])
        for x in changed[:: 1 if EFFORT > 1 else 2] + marks
    ]
    texts += ["".join(generator.choices(marks + list("aeoαᄀ가ᅡᆨ"), k=5000))]
    board.check(tokenizer_of("qwen"), [("e", " ".join(texts))])


@pytest.mark.parametrize(
    ("family", "character"),
    [("smollm2", "a"), ("gemma", "a"), ("llama3", " "), ("llama3", "1"), ("qwen", "\u0301\u0323")],
)
def test_a_long_run_of_one_character(board, family, character):
    """Work that grew with the square of the length would not end."""
    size = 1 << (20 if family == "smollm2" or EFFORT > 1 else 17)
    board.check(tokenizer_of(family), [("e", character * (size // len(character.encode())))])


def test_a_pattern_that_backtracks_without_end_is_stopped(board):
    (reply,) = board.ask(loaded(cut_by(r"a*a*a*a*b")), [("e", "a" * 1000)])
    assert reply.status == TOO_LONG and "split pattern takes too long" in reply.message


def test_text_that_is_not_utf8_or_too_long_is_refused(board):
    broken = [b"\xff", b"\x80", b"\xc3", b"\xc0\xaf", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]
    requests = [("e", b"ok " + text) for text in broken] + [("e", "a" * (MAX_CHARACTERS + 1))]
    *invalid, long, unknown = board.ask(tokenizer_of("gemma"), [*requests, ("d", [-1, 2**31 - 1])])
    assert all(x.status == INVALID and "not valid UTF-8 at byte 3" in x.message for x in invalid)
    assert long.status == TOO_LONG and f"limit of {MAX_CHARACTERS} characters" in long.message
    assert unknown == ""


def test_each_allocation_can_fail(board):
    tokenizer = loaded(VARIANTS["normalised added tokens"]())
    text = "the 🙂 a\u0301\u0323 <a> Turn light"
    requests = [("T", compile_tokenizer(tokenizer)), ("E", text), ("s", tokenizer.encode(text))]
    expected, count = board.replies(requests), 0
    while (replies := board.replies(requests, ALLOCATIONS=str(count))) != expected:
        assert replies[-1] == Failure(NO_MEMORY, "out of memory")
        count += 1
    assert count > 10


def damage(table, generator):
    """Half of the faults fall in the first kilobyte, which has the header, settings and steps."""
    if generator.random() < 0.03:
        return table[: generator.randrange(len(table))]
    damaged = bytearray(table)
    for _ in range(generator.choice([1, 2, 20])):
        at = generator.randrange(generator.choice([1024, len(table)]))
        flipped = damaged[at] ^ 1 << generator.randrange(8)
        damaged[at] = generator.choice([0, 255, flipped, flipped, generator.randrange(256)])
    return damaged


@pytest.mark.parametrize("name", ["llama3", "qwen", "moonshine", "normalised added tokens"])
def test_a_damaged_table_never_crashes(board, name):
    tokenizer = tokenizer_of(name) if name in FAMILIES else loaded(VARIANTS[name]())
    table, generator = compile_tokenizer(tokenizer), random.Random(name)
    samples = seeded_requests(tokenizer, 100)
    for _ in range(EFFORT):
        requests = []
        for _ in range(500):
            requests += [("T", damage(table, generator)), *generator.sample(samples, 6)]
        failures = [reply for reply in board.replies(requests) if isinstance(reply, Failure)]
        assert {DAMAGED} <= {x.status for x in failures} <= {DAMAGED, UNSUPPORTED, TOO_LONG}


def test_on_32_bits(tmp_path):
    need("qemu-arm")
    compiler = [sys.executable, "-m", "ziglang", "cc", *zig_flags("armv7"), f"-I{SOURCE_FOLDER}"]
    subprocess.run([*compiler, *SOURCES, "-o", tmp_path / "checks"], check=True)
    for family in ("qwen", "gemma"):
        tokenizer = tokenizer_of(family)
        Board(["qemu-arm", tmp_path / "checks"]).check(tokenizer, seeded_requests(tokenizer, 300))


_BERT = processors.BertProcessing(("a", 1), ("b", 2))
_FIRST = pre_tokenizers.Metaspace(prepend_scheme="first")
_AFTER_BYTES = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(), pre_tokenizers.Digits()])
REFUSED = {
    "a Unigram model": lambda: tokenizers.Tokenizer(models.Unigram([("a", 0.0)])),
    "end_of_word_suffix": lambda: byte_level(end_of_word_suffix="</w>"),
    "normalizer NFKC": lambda: with_parts(byte_level(), normalizer=normalizers.NFKC()),
    "Replace with a regular expression": lambda: with_parts(
        byte_level(), normalizer=normalizers.Replace(Regex(" +"), " ")
    ),
    "pre-tokenizer Whitespace": lambda: byte_level(pre_tokenizers.Whitespace()),
    "Digits after ByteLevel": lambda: with_parts(byte_level(), pre_tokenizer=_AFTER_BYTES),
    "`first` after another step": lambda: with_parts(sentence_pieces(), pre_tokenizer=_FIRST),
    "decoder WordPiece": lambda: with_parts(byte_level(), decoder=decoders.WordPiece()),
    "joins tokens with spaces": lambda: with_parts(byte_level(), decoder=None),
    "post-processor BertProcessing": lambda: with_parts(byte_level(), post_processor=_BERT),
    "can match an empty text": lambda: cut_by("a|b*"),
    "Co} in a split pattern": lambda: cut_by(r"\p{Co}"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_the_board_lacks_is_refused_by_name(cause):
    with pytest.raises(SkdeployError, match=cause):
        compile_tokenizer(loaded(REFUSED[cause]()))


@pytest.mark.parametrize(
    "pattern",
    ["a++", "a+?", "a{2}?", "(ab)+", r"\s+$", ".", r"\w", "a(?=b)", "(?i:ss)", "[a&&b]", "[[a]]"],
)
def test_unknown_pattern_syntax_is_refused(pattern):
    with pytest.raises(SkdeployError, match="split pattern syntax"):
        compile_tokenizer(loaded(cut_by(pattern)))


def test_probing_survives_a_damaged_or_unwritable_cache(tmp_path, monkeypatch):
    probe, expected = tokenizer_unicode.pattern_class.__wrapped__, tokenizer_unicode.white_space()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert probe(r"\s") == expected
    (kept,) = tmp_path.rglob("*.json")
    kept.write_text("[9, ")
    assert probe(r"\s") == expected
    monkeypatch.setenv("XDG_CACHE_HOME", f"{kept}/cache")
    assert probe(r"\s") == expected
