"""Makes a tokenizer.json from vocab.json and merges.txt, which is all that many fine-tunes have."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ..errors import SkdeployError
from .files import MERGES, VOCAB, read_json, read_start

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2, _QWEN2, _WHISPER = "GPT2Tokenizer", "Qwen2Tokenizer", "WhisperTokenizer"
_FAMILY_CLASSES = {"qwen2": _QWEN2, "qwen3": _QWEN2, "whisper": _WHISPER}


def convert_tokenizer(
    paths: Mapping[str, Path], config: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns nothing unless the tokenizer's class says how text is split, as the files do not.

    Added tokens are left to the files that declare them.
    """
    declared = settings.get("tokenizer_class") or _FAMILY_CLASSES.get(config.get("model_type", ""))
    kind = str(declared).removesuffix("Fast")
    adds_tokens = settings.get("add_bos_token") or settings.get("add_eos_token")
    if not {VOCAB, MERGES} <= paths.keys() or kind not in (_GPT2, _QWEN2, _WHISPER) or adds_tokens:
        return {}
    tokenizer = Tokenizer(_read_model(paths[VOCAB], paths[MERGES]))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=kind != _QWEN2
    )
    if kind == _QWEN2:
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), behavior="isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    return dict(json.loads(tokenizer.to_str()))


def _read_model(vocab: Path, merges: Path) -> models.BPE:
    pieces, content = read_json(vocab), read_start(merges)
    try:
        lines = content.decode("utf-8-sig").splitlines()
        pairs = [x.split() for x in lines if x.strip() and not x.startswith("#version")]
        return models.BPE(pieces, [(left, right) for left, right in pairs])
    except Exception as error:  # The library raises nothing narrower.
        raise SkdeployError(
            f"{vocab} and {merges.name} do not make a tokenizer ({error}). Save it again."
        ) from error
