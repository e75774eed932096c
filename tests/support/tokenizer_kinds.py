"""Tokenizers with the structure of each family's, over a small vocabulary.

The merges are learned from uncut text, so that they span the places where a family cuts it, and a
wrong cut changes the ids.
"""

import functools
import json
import tempfile
from collections import Counter
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer

from skdeploy.deploy.text.tables.tokenizer_samples import sample_texts
from skdeploy.deploy.text.tokenizer import Tokenizer
from tests.support import text_cases
from tests.support.speech_checkpoints import WHISPER_TINY
from tests.support.tiny_tokenizers import write_tokenizer

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
RAW_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECE_DECODERS = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def loaded(backend, **settings):
    """Returns the `Tokenizer` of a checkpoint that holds `backend` and these settings."""
    with tempfile.TemporaryDirectory() as folder:
        backend.save(f"{folder}/tokenizer.json")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        return Tokenizer(Path(folder))


@functools.cache
def _corpus():
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), byte_level=True)
        return [*sample_texts(Tokenizer(Path(folder)), 1500, 0), *["a" * 16, " " * 16] * 9]


@functools.cache
def _learned(is_byte_level):
    learner, texts = tokenizers.Tokenizer(BPE()), _corpus()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_byte_level else []
    if is_byte_level:
        learner.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    else:
        rare = {ord(x): None for x, count in Counter("".join(texts)).items() if count < 4}
        texts = [text.translate(rare).replace(" ", "▁") for text in texts]
    trainer = BpeTrainer(vocab_size=1500, show_progress=False, initial_alphabet=alphabet)
    learner.train_from_iterator(texts, trainer)
    model = json.loads(learner.to_str())["model"]
    return list(model["vocab"]), list(map(tuple, model["merges"]))


def _backend(pieces, merges, **options):
    ids = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    return tokenizers.Tokenizer(BPE(ids, merges, **options))


def byte_level(*cuts, **options):
    """Every tenth merge is left out, so that some tokens can only be found whole."""
    pieces, merges = _learned(True)
    backend = _backend(pieces, [x for index, x in enumerate(merges) if index % 10 != 9], **options)
    to_bytes = pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def sentence_pieces(raw_bytes=RAW_BYTES, **options):
    """As in a converted SentencePiece model, any two tokens that spell a third merge into it."""
    pieces = _learned(False)[0]
    known = set(pieces)
    halves = [(piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece))]
    options = {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"} | options
    options = {name: value for name, value in options.items() if value is not None}
    backend = _backend(
        ["<unk>", *raw_bytes, *pieces], [*filter(known.issuperset, halves)], **options
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(PIECE_DECODERS)
    return backend


def _opening_with(backend, bos):
    backend.add_special_tokens([bos])
    return processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
    )


def _smollm2():
    with tempfile.TemporaryDirectory() as folder:
        return Tokenizer(text_cases.write("smollm2", folder))


def _whisper():
    for name in ("config", "tokenizer_config", "tokenizer"):
        path = Path(hf_hub_download(WHISPER_TINY, f"{name}.json"))
    return Tokenizer(path.parent)


def _llama3():
    backend = byte_level(pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated"), ignore_merges=True)
    bos = _opening_with(backend, "<|begin_of_text|>")
    backend.post_processor = processors.Sequence([processors.ByteLevel(), bos])
    backend.add_special_tokens(["<|start_header_id|>", "<|eot_id|>", "<|python_tag|>"])
    return loaded(backend, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>")


def _qwen():
    backend = byte_level(pre_tokenizers.Split(Regex(LLAMA3_WORDS.replace("{1,3}", "")), "isolated"))
    backend.normalizer = normalizers.NFC()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens([AddedToken(x, normalized=False) for x in ("<tool_call>", "<think>")])
    return loaded(backend, tokenizer_class="Qwen2Tokenizer")


def _qwen3_5():
    """Combining marks belong to words."""
    words = LLAMA3_WORDS.replace("{1,3}", "").replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
    words = words.replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
    backend = byte_level(pre_tokenizers.Split(Regex(words), "isolated"))
    backend.normalizer = normalizers.NFC()
    return loaded(backend, tokenizer_class="Qwen2Tokenizer")


def _gemma():
    backend = sentence_pieces()
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.post_processor = _opening_with(backend, "<bos>")
    backend.add_special_tokens(["<start_of_turn>", "<start_function_call>", "<escape>"])
    runs = [character * count for character in "\n▁" for count in range(2, 6)]
    backend.add_tokens([AddedToken(x, normalized=False) for x in ["\n", *runs, "<b>"]])
    return loaded(backend, tokenizer_class="GemmaTokenizer")


def _moonshine():
    backend = sentence_pieces()
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), backend.normalizer])
    backend.decoder = decoders.Sequence([*PIECE_DECODERS, decoders.Strip(" ", 1)])
    backend.post_processor = _opening_with(backend, "<s>")
    backend.add_special_tokens(["<unk>", "</s>", *(f"<<ST_{index}>>" for index in range(12))])
    return loaded(backend)


_FAMILIES = {
    "smollm2": _smollm2,
    "whisper": _whisper,
    "llama3": _llama3,
    "qwen": _qwen,
    "qwen3_5": _qwen3_5,
    "gemma": _gemma,
    "moonshine": _moonshine,
}
FAMILIES = list(_FAMILIES)


@functools.cache
def tokenizer_of(family):
    """SmolLM2's and Whisper's are the real ones."""
    return _FAMILIES[family]()
