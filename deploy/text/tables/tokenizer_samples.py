"""Seeded texts on which the board's tokenizer is compared with the host's."""

from collections.abc import Callable, Sequence
from random import Random

from ..tokenizer import Tokenizer

_WORDS = [
    *("the", "The", " the", "in", " at", "Turn", " light", "on", "a", "I", "x_y", "HTTPServer"),
    *("'s", "'S", "'t", "'re", "'VE", "'m", "'ll", "'Ll", "'d", "'\u017f", "\u2019s", "'"),
    *("1", "12", "2024", "3.14159", "1,000,000", "\u0663\u0664", "\xb2", "\xbd", "\u2167"),
    *(".", ",", "!?", "...", '{"a": [1]}', "<", "<|", "</", ">", "$", "\\", "\u2581", "\u0120"),
    *(" vi\u1ec7c", "na\xefve", "Cafe\u0301", "\u212b", "s\u0307\u0323", "\u0958", "\u0344"),
    *("\u65e5\u672c\u8a9e", "\ud55c\uae00", "\u1112\u1161\u11ab", "\u043c\u0438\u0440", "\ufffd"),
    *("\U0001f642", "\U0001f468\u200d\U0001f467", "\ufeff", "\x00", "\x1c", "\x7f", "<0x41>"),
]
_SPACES = [" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", " \n ", "\x85", "\xa0", "\u3000"]
_RANGES = [
    (0, 0x7F),
    (0x80, 0x24F),
    (0x300, 0x36F),  # combining marks
    (0x370, 0x1FFF),
    (0x1100, 0x11FF),  # parts of Hangul syllables
    (0x2000, 0x33FF),
    (0x3400, 0xD7FF),
    (0xE000, 0x1FFFF),
    (0x20000, 0x10FFFF),
]


def sample_texts(tokenizer: Tokenizer, count: int, seed: int) -> list[str]:
    """Mixes the tokenizer's own tokens with awkward words, white space and all of Unicode."""
    random = Random(seed)
    backend = tokenizer._backend
    added = [token.content for _, token in sorted(backend.get_added_tokens_decoder().items())]
    named = sorted(tokenizer.special_tokens.values())
    size = backend.get_vocab_size(with_added_tokens=False)

    def one_of(texts: Sequence[str]) -> str:
        return random.choice(texts) if texts else ""

    def characters() -> str:
        first, last = random.choice(_RANGES)
        return "".join(chr(random.randint(first, last)) for _ in range(random.randint(1, 3)))

    def tokens() -> str:
        return tokenizer.decode(random.choices(range(size), k=random.randint(1, 3)))

    weights: dict[Callable[[], str], int] = {
        lambda: one_of(_WORDS): 8,
        lambda: one_of(_SPACES): 6,
        tokens: 6,
        characters: 4,
        lambda: one_of(added): 2,
        lambda: one_of(named): 1,
        lambda: one_of(added)[:-1]: 1,
        lambda: one_of(_WORDS + _SPACES) * random.randint(2, 9): 1,
    }
    makers = [maker for maker, weight in weights.items() for _ in range(weight)]
    return [
        "".join(make() for make in random.choices(makers, k=random.randint(0, 12)))
        for _ in range(count)
    ]
