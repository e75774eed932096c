"""Small tokenizers for the tiny checkpoints. Each spells any text, byte by byte if it must."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIAL_TOKENS = ["<pad>", "<bos>", "<eos>", "<|im_start|>", "<|im_end|>"]
BOS, EOS, END_OF_TURN = 1, 2, 4

CHAT_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_PAIRS = ["th", "in", "er", "an", "on", "re", "at", "st", "ou", "or", "it", "is"]


def write_tokenizer(folder, *, byte_level):
    """Write Qwen's kind of tokenizer (byte-level, no BOS), or Gemma's (byte fallback, BOS)."""
    tokenizer = _byte_level() if byte_level else _byte_fallback()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": None if byte_level else "<bos>",
        "eos_token": "<|im_end|>",
        "pad_token": "<pad>",
        "unk_token": None,
    }
    if byte_level:
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    else:
        settings["chat_template"] = CHAT_TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def _bpe(alphabet, space, **options):
    merges = [(space, letter) for letter in "taw"] + [tuple(pair) for pair in _PAIRS]
    pieces = SPECIAL_TOKENS + alphabet + [left + right for left, right in merges]
    return Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, **options))


def _byte_level():
    """276 tokens."""
    tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _byte_fallback():
    """371 tokens."""
    raw_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    printable = [chr(code) for code in range(33, 127)]
    tokenizer = _bpe([*raw_bytes, "▁", *printable], "▁", byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", BOS)]
    )
    return tokenizer
