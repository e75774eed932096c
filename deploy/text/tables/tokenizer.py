"""Compiles a tokenizer into tokenizer.table, from which the board encodes and decodes text.

The source is the tokenizer as `Tokenizer` has set it up, with the tokens that other files add.
"""

import json

from ..tokenizer import Tokenizer
from .tokenizer_columns import Part, Table, optional, unsupported
from .tokenizer_steps import add_steps, parts_of
from .tokenizer_vocabulary import add_alphabet, add_merges, add_texts, add_whole_words

_MOST_TOKENS = 1 << 22


def compile_tokenizer(tokenizer: Tokenizer) -> bytes:
    """Raises a SkdeployError that names any part which the board cannot follow exactly."""
    backend = tokenizer._backend
    description = json.loads(backend.to_str())
    model = description["model"]
    _check_model(model, backend.get_vocab_size(with_added_tokens=False))
    count = 1 + max([0, *model["vocab"].values(), *backend.get_added_tokens_decoder()])
    if count > _MOST_TOKENS:
        raise unsupported(f"ids over {_MOST_TOKENS:,}")

    table = Table()
    add_texts(table, tokenizer, count, description["decoder"])
    add_steps(table, backend, description)
    add_alphabet(table, model)
    add_merges(table, model, count)
    add_whole_words(table, model)
    _add_post_processor(table, description["post_processor"])
    if bos := tokenizer.special_tokens.get("bos_token"):
        table.settings.bos_id = optional(backend.token_to_id(bos))
        table.settings.bos_text = table.add_text(bos)
    return table.to_bytes()


def _check_model(model: Part, size: int) -> None:
    if model["type"] != "BPE":
        raise unsupported(f"a {model['type']} model")
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise unsupported(f"BPE with {option}")
    if len(model["vocab"]) != size:
        raise unsupported("one id for several tokens")


def _add_post_processor(table: Table, processor: Part | None) -> None:
    # ByteLevel only mends offsets.
    parts = [part for part in parts_of(processor, "processors") if part["type"] != "ByteLevel"]
    names = [part["type"] for part in parts]
    if not names:
        return
    if names != ["TemplateProcessing"]:
        raise unsupported(f"the post-processor {' + '.join(names)}")
    sides: list[list[int]] = [[]]
    for item in parts[0]["single"]:
        if "Sequence" in item:
            sides.append([])
        else:
            sides[-1] += parts[0]["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    if len(sides) != 2:
        raise unsupported("a post-processor that does not hold the text exactly once")
    table.columns.first_ids, table.columns.last_ids = sides
