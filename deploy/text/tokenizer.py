"""A checkpoint's tokenizer, as its tokenizer.json and the settings beside that describe it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from ...export.errors import SkdeployError
from .call_formats import MARKERS
from .files import read_settings, read_text
from .tokenizer_classes import Settings, default_tokens, token_text

MAX_CHARACTERS = 2_000_000
"""Longer text is refused before it is tokenised, which would take many seconds."""

_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class Seam(NamedTuple):
    """The start of an added token, in a text and in its ids."""

    character: int
    position: int


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise SkdeployError(
                f"{folder} has no tokenizer.json. Save the model's tokenizer with transformers' "
                "`save_pretrained` and build again."
            )
        source = read_text(path)
        self.settings = _read_tokenizer_settings(folder)
        defaults = default_tokens(read_settings(folder / "config.json"), self.settings, source)
        try:
            self._backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise SkdeployError(f"{path} is not a valid tokenizer: {error}") from error
        # Fine-tuning scripts leave their settings for training in the file.
        self._backend.no_truncation()
        self._backend.no_padding()
        if isinstance(self._backend.model, tokenizers.models.BPE):
            self._backend.model.dropout = None

        named = _named_tokens({**defaults, **self.settings})
        self.special_tokens = {name: token_text(token) for name, token in named.items()}
        """What a chat template may use: `bos_token`, `eos_token` and the like."""
        self._add_tokens(folder, [*named.values(), *_unnamed_tokens(self.settings)])
        self._backend.encode_special_tokens = bool(self.settings.get("split_special_tokens"))
        added = self._backend.get_added_tokens_decoder()
        # A text is split at these before anything else is done to it, whatever surrounds them.
        self._seam_tokens = {
            token_id: token.content
            for token_id, token in added.items()
            if not (token.normalized or token.lstrip or token.single_word)
            and not (token.special and self._backend.encode_special_tokens)
        }
        self.longest_added = max((len(token.content) for token in added.values()), default=0)
        """How many characters after a seam can still decide whether it is one."""
        self._hidden = {
            token_id
            for token_id, token in added.items()
            if token.special and token.content not in MARKERS
        }

    def _add_tokens(self, folder: Path, special: list[str | Settings]) -> None:
        """Add the tokens that only the other files declare, in the order of their ids."""
        declared = self.settings.get("added_tokens_decoder")
        if declared is None:
            special_texts = set(map(token_text, special))
            known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
            declared = {
                token_id: {"content": text, "special": text in special_texts}
                for text, token_id in read_settings(folder / "added_tokens.json").items()
                if text not in known
            }
        self._backend.add_tokens([_added_token(declared[key]) for key in sorted(declared, key=int)])
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        self._backend.add_special_tokens(
            [_added_token(token) for token in special if token_text(token) not in known]
        )

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        if len(text) > MAX_CHARACTERS:
            raise SkdeployError(
                f"The prompt is longer than the limit of {MAX_CHARACTERS:,} characters. Shorten it."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SkdeployError(
                "The prompt is not valid UTF-8 text. Convert it, for example with `iconv`."
            ) from error
        return self._backend.encode(text, add_special_tokens=add_special_tokens)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = self._encode(text, add_special_tokens).ids
        bos = self.special_tokens.get("bos_token")
        if add_special_tokens and bos and ids[:2] == [self._backend.token_to_id(bos)] * 2:
            # Text that already opens with BOS gets no second one.
            return ids[1:] if text.startswith(bos) and not text.startswith(bos * 2) else ids
        return ids

    def encode_with_seams(self, text: str) -> tuple[list[int], list[Seam]]:
        """Returns a text's ids, with none added, and where it can be cut without changing them."""
        encoding = self._encode(text, False)
        ids: list[int] = encoding.ids
        seams = []
        for index, token_id in enumerate(ids):
            if content := self._seam_tokens.get(token_id):
                start, end = encoding.token_to_chars(index) or (0, 0)
                if text[start:end] == content:
                    seams.append(Seam(start, index))
        return ids, seams

    def is_hidden(self, token_id: int) -> bool:
        """Special tokens have no text, except those that mark up a tool call."""
        return token_id in self._hidden

    def piece(self, token_id: int) -> str | None:
        """Returns the vocabulary's own spelling of a token."""
        piece: str | None = self._backend.id_to_token(token_id)
        return piece

    def decode(self, ids: Iterable[int]) -> str:
        shown = [token_id for token_id in ids if not self.is_hidden(token_id)]
        return str(self._backend.decode(shown, skip_special_tokens=False))


def _read_tokenizer_settings(folder: Path) -> dict[str, Any]:
    settings = read_settings(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= read_settings(folder / "special_tokens_map.json")
    if settings.get("sanitize_control_tokens"):
        raise SkdeployError(
            f"{folder / 'tokenizer_config.json'} sets sanitize_control_tokens, which changes the "
            "prompt's ids and is not implemented. Remove it and build again."
        )
    return settings


def _named_tokens(settings: Settings) -> dict[str, str | Settings]:
    extra = settings.get("extra_special_tokens")
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {name: token for name, token in named.items() if token and isinstance(token, str | dict)}


def _unnamed_tokens(settings: Settings) -> list[str | Settings]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return extra if isinstance(extra, list) else []


def _added_token(token: str | Settings) -> tokenizers.AddedToken:
    if isinstance(token, str):
        return tokenizers.AddedToken(token, special=True)
    return tokenizers.AddedToken(**{name: token[name] for name in _TOKEN_FIELDS if name in token})
