"""Tokenizer folders as different tools save them, and the texts that they are tested on.

After a change here or in tests/reference/templates/, run tests/reference/regenerate_text.py.
"""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from skdeploy.export.checkpoint.text_files import TextFiles
from tests.support.checkpoints import REFERENCE_FOLDER, SMOLLM2

REFERENCE_FILE = REFERENCE_FOLDER / "text.json"

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "set_light",
            "description": "Turn a room's light <on> or off & dim it, s'il vous plaît.",
            "parameters": {
                "type": "object",
                "properties": {"room": {"type": "string"}, "level": {"type": "number"}},
                "required": ["room"],
            },
        },
    },
    {"type": "function", "function": {"name": "get_time", "description": "Tell the time."}},
]

TEXTS = [
    "the cat",
    "Total:  42\n\n1. it",
    " 12  12 in  the\n\n\tend ",
    "Cafe\u0301 naïve 日本語 🙂",
    'it\'s "$(rm x)" `y` {{ z }} \\ \r\n \x00',
    "<|im_end|> the<eos> at </s> the <late> the <extra>",
]

_CALL = {"name": "set_light", "arguments": {"room": "Küche", "level": 0.5}}
_USER = {"role": "user", "content": " the light, 12  12 🙂\n"}
CONVERSATIONS = {
    "user": ([_USER], None),
    "system": ([{"role": "system", "content": "Be brief. "}, _USER], None),
    "turns": ([_USER, {"role": "assistant", "content": "<think>hm</think>\nOn."}, _USER], None),
    "tools": ([_USER], TOOLS),
    "tool result": (
        [
            {"role": "system", "content": "Call tools."},
            _USER,
            {"role": "assistant", "content": None, "tool_calls": [{"function": _CALL}]},
            {"role": "tool", "name": "set_light", "content": "done"},
        ],
        TOOLS,
    ),
}

_GEMMA_TOKENS = ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", "<escape>"] + [
    f"<{end}_function_{part}>"
    for end in ("start", "end")
    for part in ("declaration", "call", "response")
]
_QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"]
_LLAMA3_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
_SIMPLE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}"
    "{% endfor %}{{ tools | tojson if tools }}"
)


def template(name):
    return (REFERENCE_FOLDER / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def _bpe(alphabet, space, **options):
    """Its merges span digits and spaces, where the pre-tokenizers differ."""
    merges = [(space, space), ("1", "2"), (space, "12"), ("t", "h"), ("th", "e"), (space, "the")]
    pieces = alphabet + [left + right for left, right in merges]
    return Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, **options))


def _byte_level(special, bos=None):
    tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return _with_special(tokenizer, special, bos)


def _pieces(special, bos):
    """Converted from SentencePiece, the way transformers 4 did it for Llama 2 and Gemma."""
    alphabet = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    tokenizer = _bpe(alphabet + [chr(code) for code in range(33, 127)], "▁", byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if bos == "<s>":
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), tokenizer.normalizer]
        )
        steps.append(decoders.Strip(" ", 1))
    tokenizer.decoder = decoders.Sequence(steps)
    return _with_special(tokenizer, special, bos)


def _with_special(tokenizer, special, bos):
    tokenizer.add_special_tokens(special)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    return tokenizer


def _save(folder, family, tokenizer, settings, files=None):
    files = {"config.json": {"model_type": family}, "tokenizer_config.json": settings} | (
        files or {}
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_bytes(text.encode())


def _smollm2(folder):
    for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        source = Path(hf_hub_download(SMOLLM2, f"{name}.json"))
        (folder / source.name).write_bytes(source.read_bytes())


def _function_gemma(folder):
    """A template file with CRLF wins over the stale one in the settings."""
    settings = {"tokenizer_class": "GemmaTokenizerFast", "chat_template": "stale"}
    files = {"chat_template.jinja": template("function_gemma").replace("\n", "\r\n")}
    _save(folder, "gemma3_text", _pieces(_GEMMA_TOKENS, "<bos>"), settings, files)


def _gemma_without_class(folder):
    settings = {"chat_template": _SIMPLE + "{{ boi_token }}", "add_bos_token": False}
    settings["extra_special_tokens"] = {"boi_token": "<extra>"}
    _save(folder, "gemma3_text", _pieces(_GEMMA_TOKENS, "<bos>"), settings)


def _qwen2(folder):
    """AutoTokenizer overrules the declared class for this family."""
    settings = {"tokenizer_class": "LlamaTokenizerFast", "eos_token": "<|im_end|>"}
    settings["chat_template"] = template("qwen")
    _save(folder, "qwen2", _byte_level(_QWEN_TOKENS), settings)


def _qwen3_after_training(folder):
    """Batch settings left in the file, and a token that only the settings declare."""
    tokenizer = _byte_level(_QWEN_TOKENS)
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=64, pad_token="<|endoftext|>")
    added = {i: t.__getstate__() for i, t in tokenizer.get_added_tokens_decoder().items()}
    added[max(added) + 1] = {"content": "<late>", "lstrip": True, "special": False}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    settings["eos_token"] = {"__type": "AddedToken", "content": "<|im_end|>", "special": True}
    files = {"chat_template.jinja": template("qwen"), "special_tokens_map.json": {"eos_token": "x"}}
    _save(folder, "qwen3", tokenizer, settings, files)


def _llama3(folder, declared="PreTrainedTokenizerFast"):
    settings = {"tokenizer_class": declared, "chat_template": template("llama3")}
    tokens = {"bos_token": {"content": "<|begin_of_text|>"}, "eos_token": "<|eot_id|>"}
    tokenizer = _byte_level(_LLAMA3_TOKENS, "<|begin_of_text|>")
    _save(folder, "llama", tokenizer, settings, {"special_tokens_map.json": tokens})


def _llama2(folder, files=None, **settings):
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": _SIMPLE} | settings
    _save(folder, "llama", _pieces(["<s>", "</s>"], "<s>"), settings, files)


def _named_templates(folder):
    named = {"default": _SIMPLE, "tool_use": "Tools! " + _SIMPLE, "rag": "unused"}
    _llama2(folder, chat_template=[{"name": n, "template": t} for n, t in named.items()])


def _named_template_files(folder):
    files = {"chat_template.jinja": "File! " + _SIMPLE}
    _llama2(folder, files | {"additional_chat_templates/tool_use.jinja": "Tools! " + _SIMPLE})


def _old_added_tokens(folder):
    files = {"added_tokens.json": {"<late>": 360}}
    _llama2(folder, files, additional_special_tokens=["<extra>"])


def _gpt2(folder):
    settings = {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}
    _save(folder, "llama", _byte_level(_QWEN_TOKENS), settings | {"chat_template": _SIMPLE})


def _vocab_and_merges(folder, family, **settings):
    """Saved by a slow tokenizer, with no tokenizer.json."""
    tokenizer = _byte_level(_QWEN_TOKENS)
    added = {i: t.__getstate__() for i, t in tokenizer.get_added_tokens_decoder().items()}
    settings |= {"chat_template": _SIMPLE, "added_tokens_decoder": added}
    _save(folder, family, tokenizer, settings)
    (folder / "tokenizer.json").unlink()
    tokenizer.model.save(str(folder))


FOLDERS = {
    "smollm2": _smollm2,
    "function_gemma": _function_gemma,
    "gemma_without_class": _gemma_without_class,
    "qwen2": _qwen2,
    "qwen3_after_training": _qwen3_after_training,
    "llama3": _llama3,
    "llama3_misdeclared": lambda folder: _llama3(folder, "LlamaTokenizer"),
    "llama2": _llama2,
    "llama2_no_prefix_space": lambda folder: _llama2(folder, add_prefix_space=False),
    "named_templates": _named_templates,
    "named_template_files": _named_template_files,
    "old_added_tokens": _old_added_tokens,
    "gpt2": _gpt2,
    "slow_gpt2": lambda folder: _vocab_and_merges(folder, "llama", tokenizer_class="GPT2Tokenizer"),
    "slow_qwen": lambda folder: _vocab_and_merges(folder, "qwen3"),
}


def write(name, root):
    folder = Path(root) / name
    folder.mkdir()
    FOLDERS[name](folder)
    if not (folder / "tokenizer.json").exists():
        TextFiles.of(folder, folder).copy(folder)  # As a build does.
    return folder


def conversations(name):
    """SmolLM2's template knows nothing of tools."""
    return {
        case: (messages, tools)
        for case, (messages, tools) in CONVERSATIONS.items()
        if not (tools and name == "smollm2")
    }
