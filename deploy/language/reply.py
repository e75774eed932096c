"""A model's reply: tokens while it is being made, and a result at the end."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from ...boards.protocol import Request
from ...export.errors import SkdeployError
from ..bundles.bundle import Bundle
from ..device.runtime import Reuse, Step
from ..device.session import Session, check_request
from ..text.detokenizer import Alternative, Detokenizer, Token
from ..text.schemas import read_value
from ..text.streaming import SettledText, StopStrings
from ..text.tool_calls import MalformedCall, ParsedReply, ToolCall, parse_reply
from ..text.tools import tool_names
from ..transport.base import Closing
from .question import Question, prompter_of

DEFAULT_MAX_TOKENS = 512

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
    reasoning: str = ""
    """What the model wrote while reasoning, without its tags. It is part of `text`."""
    answer: str = ""
    """The rest of `text`."""
    parsed: Any = None
    """With a schema: the answer's value, or the pydantic model's instance."""
    schema_error: str | None = None
    """Why there is no such value."""
    logprobs: list[Token] = field(default_factory=list)
    """With `logprobs`: every token."""
    seed: int | None = None
    """The seed that repeats a sampled reply."""
    steps: int = 0
    """The device's steps: fewer than the tokens, where speculation succeeded."""
    warnings: list[str] = field(default_factory=list)


class Reply(Closing):
    """Iterate over it for tokens as the device makes them. Closing it stops the device."""

    def __init__(
        self,
        bundle: Bundle,
        session: Session,
        question: Question,
        *,
        max_tokens: int | None,
        ignore_eos: bool,
        reuse: Reuse,
        after: Callable[[Result | None], None],
    ) -> None:
        """`after` gets the result, or None if the run failed."""
        max_tokens = DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens
        if not hasattr(max_tokens, "__index__") or max_tokens < 1:
            raise SkdeployError(f"max_tokens must be at least 1, not {max_tokens!r}.")
        if ignore_eos and question.rules.reply_form:
            raise SkdeployError("A schema or a tool choice ends a reply, so it cannot ignore_eos.")
        check_request(bundle, Request(question.ids, 1))
        self._question = question
        self._room = max(bundle.manifest.max_positions - len(question.ids), 1)
        self._max_tokens = min(max_tokens, self._room)
        self._ignore_eos = ignore_eos
        self._stop_ids = () if ignore_eos else bundle.manifest.stop_ids
        self._tokenizer = prompter_of(bundle).tokenizer
        # Some decoders drop the space that a text starts with, and a begun reply has started.
        begun = question.ids[-1:] if question.options.begin else []
        self._detokenizer = Detokenizer(self._tokenizer, begun)
        self._stops = StopStrings(question.options.stop or ())
        self._settled = SettledText(
            tool_names(question.tools), question.awaited, question.holds_value
        )
        self._made: list[Token] = []
        self._pieces: list[str] = []
        self._seconds: list[float] = []
        self._last = Step(0, 0, None)
        self._finish: FinishReason = "interrupted"
        self._failed = False
        self._final: Result | None = None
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
        request = Request(self._question.ids, self._max_tokens, ignore_stops=self._ignore_eos)
        try:
            with closing(session.run(request, reuse=reuse, rules=self._question.rules)) as steps:
                for step in steps:
                    self._seconds.append(time.perf_counter() - start)
                    self._made.append(self._add(step))
                    if self._stops.has_stopped:
                        steps.close()
                    yield self._made[-1]
        except Exception:
            self._failed = True
            raise
        finally:
            after(None if self._failed else self._result())

    def _add(self, step: Step) -> Token:
        self._last, was_reasoning = step, self._settled.awaited is not None
        if step.token in self._stop_ids or step.finish == "stop":
            self._finish = "stop"
        elif len(self._made) + 1 == self._max_tokens:
            self._finish = "length"
        is_last = self._finish != "interrupted"
        piece = "" if step.token in self._stop_ids else self._detokenizer.add(step.token)
        piece = self._stops.add(
            piece + self._detokenizer.finish() if is_last else piece, is_last=is_last
        )
        self._pieces.append(piece if self._made else (self._question.options.begin or "") + piece)
        shown = self._settled.add(self._pieces[-1])
        if self._stops.has_stopped:
            self._finish = "stop"
        if self._finish != "interrupted":
            shown = self._parsed.text[sum(len(token.text) for token in self._made) :]
        is_reasoning = was_reasoning or self._settled.awaited is not None
        if self._question.rules.logprobs is None:
            return Token(step.token, shown, is_reasoning)
        others = (Alternative(x, self._tokenizer.decode([x]), y) for x, y in step.alternatives)
        return Token(step.token, shown, is_reasoning, step.logprob, tuple(others))

    @cached_property
    def _parsed(self) -> ParsedReply:
        """It is read only once the reply has ended, and keeps its calls' ids."""
        text = "".join(self._pieces)
        if self._finish == "interrupted":
            text += self._stops.add("", is_last=True)
        question = self._question
        return parse_reply(text, question.tools, question.awaited, question.holds_value)

    def _value(self) -> dict[str, Any]:
        schema = self._question.options.reply_schema
        if schema is None or self._parsed.calls:
            return {}
        if self._finish != "stop":
            return {"schema_error": "the reply was cut off before it was complete"}
        try:
            return {"parsed": read_value(self._parsed.answer, schema)}
        except (ValueError, RecursionError) as error:
            return {"schema_error": str(error)}

    def _result(self) -> Result:
        if self._final:
            return self._final
        parsed, seconds, question = self._parsed, self._seconds, self._question
        decoding = seconds[-1] - seconds[0] if seconds else 0
        computed = len(question.ids) - self._last.cached
        self._final = Result(
            prompt_ids=question.ids,
            token_ids=[token.id for token in self._made],
            text=parsed.text,
            finish_reason=self._finish,
            context_full=self._finish == "length" and self._max_tokens == self._room,
            cached_tokens=self._last.cached,
            first_token_s=seconds[0] if seconds else None,
            prefill_tokens_per_s=computed / seconds[0] if seconds else None,
            decode_tokens_per_s=(len(seconds) - 1) / decoding if decoding else None,
            tool_calls=list(parsed.calls),
            malformed_tool_calls=list(parsed.malformed),
            reasoning=parsed.reasoning,
            answer=parsed.answer,
            logprobs=[] if question.rules.logprobs is None else self._made,
            seed=question.rules.seed if question.rules.temperature else None,
            steps=self._last.steps or len(self._made),
            warnings=question.warnings,
            **self._value(),
        )
        return self._final
