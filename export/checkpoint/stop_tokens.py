"""Collect the stop tokens, which checkpoints spread over several files."""

from pathlib import Path
from typing import Any

from ..errors import SkdeployError
from .files import (
    CONFIG,
    PROCESSOR_TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    read_optional_json,
    read_start,
)
from .text_files import TextFiles

# FunctionGemma and Gemma 4 hand over to the application with these. They are meant to be stop
# tokens, but fine-tuned copies often lose that, and then go on to invent the tool's answer.
_FUNCTION_RESPONSES = ("<start_function_response>", "<|tool_response>")
# A base model that was tuned for chat keeps its own stop token, and would invent the next turn.
_TURN_ENDS = ("<|im_end|>", "<end_of_turn>", "<turn|>", "<|eot_id|>", "<|end|>")


def read_stop_ids(files: TextFiles) -> tuple[int, ...]:
    ids = _declared_ids(files.path(CONFIG)) | _declared_ids(files.path("generation_config.json"))
    names = {
        _declared_name(files.path(TOKENIZER_CONFIG)),
        _declared_name(files.path("special_tokens_map.json")),
        *_FUNCTION_RESPONSES,
        *_turn_ends(files),
    }
    vocabulary = _late_tokens(files) | _vocabulary(files)
    ids |= {vocabulary[name] for name in names if name in vocabulary}
    return tuple(sorted(ids))


def _turn_ends(files: TextFiles) -> list[str]:
    settings = (TOKENIZER_CONFIG, PROCESSOR_TEMPLATE)
    templates = str([files.json(name).get("chat_template") for name in settings]).encode()
    if path := files.paths.get("chat_template.jinja"):
        templates += read_start(path)
    return [name for name in _TURN_ENDS if name.encode() in templates]


def _declared_ids(path: Path) -> set[int]:
    settings = read_optional_json(path)
    declared = settings.get("eos_token_id")
    if declared is None and isinstance(text := settings.get("text_config"), dict):
        declared = text.get("eos_token_id")
    ids = [] if declared is None else declared if isinstance(declared, list) else [declared]
    if not all(type(token) is int for token in ids):
        raise SkdeployError(
            f"{path}: eos_token_id must be a token id or a list of them, not {declared!r}."
        )
    return {token for token in ids if token >= 0}  # Some tools write -1 for "none".


def _declared_name(path: Path) -> str | None:
    token = read_optional_json(path).get("eos_token")
    name = token.get("content") if isinstance(token, dict) else token
    if name is not None and not isinstance(name, str):
        raise SkdeployError(f"{path}: eos_token must be a token's text, not {token!r}.")
    return name


def _late_tokens(files: TextFiles) -> dict[Any, int]:
    """Tokens added for fine-tuning, which a tokenizer.json copied from the base model lacks."""
    declared = files.json(TOKENIZER_CONFIG).get("added_tokens_decoder")
    try:
        if declared is not None:
            return {token["content"]: int(index) for index, token in declared.items()}
        added = files.json("added_tokens.json")
        return {text: int(index) for text, index in added.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SkdeployError(
            f"The added tokens in {files.folder} are damaged. Save the tokenizer again."
        ) from error


def _vocabulary(files: TextFiles) -> dict[Any, int]:
    tokenizer, path = files.tokenizer(), files.path(TOKENIZER)
    try:
        pieces = tokenizer.get("model", {}).get("vocab", {})
        if isinstance(pieces, list):  # Unigram models list [piece, score] in the order of the ids.
            pieces = {piece: index for index, (piece, _) in enumerate(pieces)}
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
        return {**pieces, **added}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SkdeployError(f"{path} is not a tokenizer. Save the tokenizer again.") from error
