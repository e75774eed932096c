"""The special tokens that transformers' tokenizer classes assume where no file names them.

transformers 5's classes also replace the way in which tokenizer.json splits text. That is not done
here, because the file is what the model was trained with: SmolLM2's splits off digits, and its
class, GPT2Tokenizer, does not.
"""

from collections.abc import Mapping
from typing import Any

Settings = Mapping[str, Any]

_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {f"{x}_token": f"<{x}>" for x in ("bos", "eos", "unk", "pad", "mask")},
}
_FAMILY_CLASSES = {
    "gemma2": "GemmaTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "qwen3": "Qwen2Tokenizer",
}


def token_text(token: str | Settings) -> str:
    """A special token is saved as its text or as an object with `content`."""
    return token if isinstance(token, str) else str(token["content"])


def default_tokens(config: Settings, settings: Settings, tokenizer_json: str) -> Mapping[str, str]:
    """Returns those of the class that AutoTokenizer picks for these three files."""
    family = config.get("model_type", "")
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = (declared or _FAMILY_CLASSES.get(family, "")).removesuffix("Fast")
    # AutoTokenizer overrules two declarations that are often wrong on the Hub.
    if family == "qwen2":
        name = "Qwen2Tokenizer"
    if name == "LlamaTokenizer" and '"ByteLevel"' in tokenizer_json:
        return {}
    return _DEFAULT_TOKENS.get(name, {})
