"""What transformers 5's tokenizer classes do to tokenizer.json.

These classes keep the file's vocabulary, merges and post-processor and replace the rest. The ids
can differ: SmolLM2's file splits off digits, and its class, GPT2Tokenizer, does not.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

Settings = Mapping[str, Any]

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END = "<|endoftext|>"


@dataclass(frozen=True)
class TokenizerClass:
    rebuild: Callable[[Tokenizer, Settings], None]
    default_tokens: Mapping[str, str]


def _reset_bpe(tokenizer: Tokenizer, *, byte_fallback: bool) -> None:
    model = tokenizer.model
    model.dropout = model.unk_token = None
    model.ignore_merges = False
    model.fuse_unk = model.byte_fallback = byte_fallback


def _gpt2(tokenizer: Tokenizer, settings: Settings) -> None:
    _reset_bpe(tokenizer, byte_fallback=False)
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space"))
    )
    tokenizer.decoder = decoders.ByteLevel()


def _qwen2(tokenizer: Tokenizer, settings: Settings) -> None:
    _reset_bpe(tokenizer, byte_fallback=False)
    tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False
    )
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), behavior="isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()


def _piece_decoders() -> list[Any]:
    return [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def _llama(tokenizer: Tokenizer, settings: Settings) -> None:
    _reset_bpe(tokenizer, byte_fallback=True)
    steps, scheme = _piece_decoders(), "never"
    if settings.get("add_prefix_space") is not False:
        steps.append(decoders.Strip(content=" ", left=1))
        scheme = "always" if settings.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)


def _gemma(tokenizer: Tokenizer, settings: Settings) -> None:
    _reset_bpe(tokenizer, byte_fallback=True)
    tokenizer.model.unk_token = token_text(settings.get("unk_token") or "<unk>")
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", behavior="merged_with_previous")
    tokenizer.decoder = decoders.Sequence(_piece_decoders())


_CLASSES = {
    "GPT2Tokenizer": TokenizerClass(
        _gpt2, {"bos_token": _END, "eos_token": _END, "unk_token": _END}
    ),
    "Qwen2Tokenizer": TokenizerClass(
        _qwen2, {"eos_token": _END, "unk_token": _END, "pad_token": _END}
    ),
    "LlamaTokenizer": TokenizerClass(
        _llama, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    ),
    "GemmaTokenizer": TokenizerClass(
        _gemma, {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
    ),
}
_AS_SAVED = TokenizerClass(lambda tokenizer, settings: None, {})
_FAMILY_CLASSES = {
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "qwen3": "Qwen2Tokenizer",
}


def token_text(token: str | Settings) -> str:
    """A special token is saved as its text or as an object with `content`."""
    return token if isinstance(token, str) else str(token["content"])


def choose_class(config: Settings, settings: Settings, tokenizer_json: str) -> TokenizerClass:
    """The class that AutoTokenizer picks, given config.json and tokenizer_config.json."""
    family = config.get("model_type", "")
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = (declared or _FAMILY_CLASSES.get(family, "")).removesuffix("Fast")
    # AutoTokenizer overrules two declarations that are often wrong on the Hub.
    if family == "qwen2":
        name = "Qwen2Tokenizer"
    if name == "LlamaTokenizer" and '"ByteLevel"' in tokenizer_json:
        return _AS_SAVED
    return _CLASSES.get(name, _AS_SAVED)
