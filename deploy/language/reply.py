"""A model's reply: tokens while it is being made, and a result at the end."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from ...boards.protocol import Request
from ...export.errors import SkdeployError
from ..bundles.bundle import Bundle
from ..device.runtime import Reuse
from ..device.session import Session, check_request
from ..text.detokenizer import Detokenizer, Token
from ..text.prompt import Prompter, common_length
from ..text.tool_calls import MalformedCall, ParsedReply, ToolCall, parse_reply, settled_length
from ..text.tools import Tool, tool_names
from ..transport.base import Closing

DEFAULT_MAX_TOKENS = 512
_WORTH_SHARING = 16
"""Fewer tokens than this are computed about as soon as their file is read."""

FinishReason = Literal["stop", "length", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class Result:
    prompt_ids: list[int]
    token_ids: list[int]
    """Ends with the stop token, if one was made."""
    text: str
    finish_reason: FinishReason
    context_full: bool
    """The reply was cut off by the model's limit on positions."""
    cached_tokens: int
    """How many of the prompt's tokens did not have to be computed."""
    first_token_s: float | None
    prefill_tokens_per_s: float | None
    """Prompt tokens computed, over `first_token_s`."""
    decode_tokens_per_s: float | None
    """None for a reply of one token."""
    tool_calls: list[ToolCall]
    malformed_tool_calls: list[MalformedCall]


@lru_cache(maxsize=2)
def _load_prompter(folder: Path, bundle_id: str) -> Prompter:
    """The id tells a bundle from one that was built later in the same folder."""
    return Prompter(folder)


def prompter_of(bundle: Bundle) -> Prompter:
    if bundle.manifest.kind != "language":
        advice = " Give it a recording with --audio." if bundle.manifest.kind == "speech" else ""
        raise SkdeployError(
            f"{bundle.folder} is a {bundle.manifest.kind} bundle, which takes no text.{advice}"
        )
    return _load_prompter(bundle.folder, bundle.id)


def reuse_for(ids: Sequence[int], opening: Sequence[int], prefix_cache_mb: int) -> Reuse:
    """Lets a prompt use the caches, and keeps that of its opening (system prompt and tools)."""
    shared = common_length(opening, ids)
    return Reuse(shared if shared >= _WORTH_SHARING else 0, max(prefix_cache_mb, 0))


class Reply(Closing):
    """Iterate over it for tokens as the device makes them. Closing it stops the device."""

    def __init__(
        self,
        bundle: Bundle,
        session: Session,
        prompt_ids: list[int],
        *,
        tools: Sequence[Tool],
        max_tokens: int,
        ignore_eos: bool,
        reuse: Reuse,
        after: Callable[[Result | None], None],
    ) -> None:
        """`after` gets the result, or None if the run failed."""
        if max_tokens < 1:
            raise SkdeployError(f"max_tokens must be at least 1, not {max_tokens}.")
        check_request(bundle, Request(prompt_ids, 1))
        self._prompt_ids = prompt_ids
        self._tool_names = tool_names(tools)
        self._room = max(bundle.manifest.max_positions - len(prompt_ids), 1)
        self._max_tokens = min(max_tokens, self._room)
        self._ignore_eos = ignore_eos
        self._stop_ids = () if ignore_eos else bundle.manifest.stop_ids
        self._detokenizer = Detokenizer(prompter_of(bundle).tokenizer)
        self._ids: list[int] = []
        self._seconds: list[float] = []
        self._text = ""
        self._shown = 0
        self._cached = 0
        self._failed = False
        self._tokens = self._run(session, reuse, after)

    def __iter__(self) -> Iterator[Token]:
        return self._tokens

    def close(self) -> None:
        self._tokens.close()

    def result(self) -> Result:
        """Wait for the rest of the reply. After `close`, the part that was made."""
        for _ in self._tokens:
            pass
        if self._failed:
            raise SkdeployError("This reply ended in an error, so it has no result.")
        return self._result()

    def _run(
        self, session: Session, reuse: Reuse, after: Callable[[Result | None], None]
    ) -> Generator[Token, None, None]:
        start = time.perf_counter()
        request = Request(self._prompt_ids, self._max_tokens, ignore_stops=self._ignore_eos)
        try:
            with closing(session.run(request, reuse=reuse)) as steps:
                for step in steps:
                    self._seconds.append(time.perf_counter() - start)
                    self._cached = step.cached
                    yield Token(step.token, self._add(step.token))
        except Exception:
            self._failed = True
            raise
        finally:
            after(None if self._failed else self._result())

    def _add(self, token_id: int) -> str:
        self._ids.append(token_id)
        if token_id not in self._stop_ids:
            self._text += self._detokenizer.add(token_id)
        if self._finish_reason() != "interrupted":
            self._text += self._detokenizer.finish()
            visible = self._parsed().text
        else:
            visible = self._text[: settled_length(self._text)] if self._tool_names else self._text
        piece, self._shown = visible[self._shown :], len(visible)
        return piece

    def _finish_reason(self) -> FinishReason:
        if self._ids and self._ids[-1] in self._stop_ids:
            return "stop"
        return "length" if len(self._ids) == self._max_tokens else "interrupted"

    def _parsed(self) -> ParsedReply:
        if self._tool_names:
            return parse_reply(self._text, self._tool_names)
        return ParsedReply(self._text)

    def _result(self) -> Result:
        parsed, seconds, reason = self._parsed(), self._seconds, self._finish_reason()
        decoding = seconds[-1] - seconds[0] if seconds else 0
        computed = len(self._prompt_ids) - self._cached
        return Result(
            prompt_ids=self._prompt_ids,
            token_ids=self._ids,
            text=parsed.text,
            finish_reason=reason,
            context_full=reason == "length" and self._max_tokens == self._room,
            cached_tokens=self._cached,
            first_token_s=seconds[0] if seconds else None,
            prefill_tokens_per_s=computed / seconds[0] if seconds else None,
            decode_tokens_per_s=(len(seconds) - 1) / decoding if decoding else None,
            tool_calls=list(parsed.calls),
            malformed_tool_calls=list(parsed.malformed),
        )
