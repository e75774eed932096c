"""Finding reasoning and tool calls in a reply. Nothing in skdeploy executes a call.

The board's text/calls/pieces.c and attempts.c follow the same rules.
"""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from .call_bodies import FRAMES, TAGS, read_calls
from .call_formats import CLOSERS, REASONING
from .call_values import RAW_QUOTES, SPACES
from .schemas import check_arguments
from .tools import Tool, tool_names

Kind = Literal["text", "reasoning", "call"]


def _new_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates take no other length.


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=_new_id, compare=False)


@dataclass(frozen=True)
class MalformedCall:
    """An attempt at a call that is no valid one of an offered tool. It also stays in the text."""

    text: str
    reason: str


@dataclass(frozen=True)
class ParsedReply:
    text: str
    """The reply without its valid calls."""
    calls: tuple[ToolCall, ...] = ()
    malformed: tuple[MalformedCall, ...] = ()
    reasoning: str = ""
    answer: str = ""
    """The text without its reasoning."""


def any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


FENCES = tuple(f"```{language}\n" for language in ("", "json", "python", "tool_code", "tool_call"))
NAMESPACES = ("functions.", "default_api.")
"""What models put before a tool's name."""
NAMING_FIELDS = ("name", "tool", "function", "action", "call", "recipient", "to")
ARGUMENT_OPENERS = (
    "{",
    "```",
    *(frame.after_name for frame in FRAMES if len(frame.after_name) > 1),
    *(tag.key_open for tag in TAGS),
)

_GAP = f"[{SPACES}]*+"
_SPACE = re.compile(_GAP)
_REASONING_TAGS = (*REASONING, *REASONING.values())
_REASONING_TAG = re.compile(any_of(_REASONING_TAGS))
# A quote opens a string only where a value may start, so inches and apostrophes open none.
_STRING = "|".join(
    [
        *(rf"[{{\[(,:=]{_GAP}{x}(?:[^{x}\\\n]|\\.)*{x}" for x in "\"'"),
        *(f"{x}.*?{x}" for x in map(re.escape, RAW_QUOTES)),
    ]
)
_LOOKS_LIKE_A_CALL = re.compile(
    rf'[\[{SPACES}]*+\{{{_GAP}"(?:name|type)"{_GAP}:.*"(?:parameters|arguments)"', re.DOTALL
)


def open_reasoning(before: str) -> str | None:
    """Returns the closer of the reasoning that a text ends inside."""
    tags = _REASONING_TAG.findall(before)
    return REASONING.get(tags[-1]) if tags else None


def unmarked_heads(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the ways in which a call without markers begins."""
    return (*FENCES, "{", "[", *(name + bracket for name in names for bracket in "({"))


def parse_reply(
    reply: str, tools: Sequence[Tool], awaited: str | None = None, holds_value: bool = False
) -> ParsedReply:
    """Splits a reply. `awaited` is the closer of reasoning that the prompt has opened.

    With `holds_value`, what follows that is marked calls, or else a schema's value. Nothing in a
    value is a tag or a call.
    """
    end = _after(reply, awaited, 0) if awaited else 0
    rest = reply[end:].lstrip(SPACES)
    if holds_value and not rest.startswith(tuple(CLOSERS if tools else ())):
        thought = _REASONING_TAG.sub("", reply[:end]).strip(SPACES)
        return ParsedReply(reply, reasoning=thought, answer=rest if end else reply)
    offered = dict(zip(tool_names(tools), tools, strict=True))
    pieces, attempt = _pieces(reply, awaited, list(offered)), _attempt(offered)
    is_alone = sum(kind != "reasoning" and bool(x.strip(SPACES)) for kind, x in pieces) == 1
    calls, malformed, kept = list[ToolCall](), [], list[tuple[Kind, str]]()
    for kind, piece in pieces:
        try:
            if kind == "call":
                calls += _marked_calls(piece, offered)
                continue
            is_text = kind == "text" and bool(tools)
            if is_text and (attempt.search(piece) or _LOOKS_LIKE_A_CALL.match(piece)):
                calls += _unmarked_calls(piece.strip(SPACES), offered, is_alone)
                continue
        except (ValueError, OverflowError, RecursionError) as error:
            malformed.append(MalformedCall(piece, str(error)))
        # The line breaks between calls are markup too.
        if piece.strip(SPACES) or not calls:
            kept.append((kind, piece))
    reasoning = "".join(piece for kind, piece in kept if kind == "reasoning")
    answer = "".join(piece for kind, piece in kept if kind != "reasoning")
    return ParsedReply(
        "".join(piece for _, piece in kept),
        tuple(calls),
        tuple(malformed),
        _REASONING_TAG.sub("", reasoning).strip(SPACES),
        answer.lstrip(SPACES) if reasoning else answer,
    )


@cache
def _landmarks(markers: tuple[str, ...], skips_strings: bool) -> re.Pattern[str]:
    return re.compile(f"({any_of(markers)})" + f"|{_STRING}" * skips_strings, re.DOTALL)


def _next_marker(
    reply: str, start: int, markers: tuple[str, ...], skips_strings: bool
) -> re.Match[str] | None:
    return next(
        (x for x in _landmarks(markers, skips_strings).finditer(reply, start) if x[1]), None
    )


def _pieces(reply: str, awaited: str | None, names: Sequence[str]) -> list[tuple[Kind, str]]:
    markers, heads = (*_REASONING_TAGS, *(CLOSERS if names else ())), unmarked_heads(names)
    start = at = _after(reply, awaited, 0) if awaited else 0
    pieces: list[tuple[Kind, str]] = [("reasoning", reply[:start])]
    has_reasoned = bool(awaited)
    while True:
        # Inside a string of a bare call, or of any JSON, a marker is only text.
        is_value = reply.startswith(heads, next(_SPACE.finditer(reply, at)).end())
        if not (found := _next_marker(reply, at, markers, is_value)):
            return [*pieces, ("text", reply[start:])]
        at, before = found.end(), found.start()
        if found[0] in CLOSERS:
            at = _end_of_call(reply, found)
            pieces += [("text", reply[start:before]), ("call", reply[before:at])]
        elif found[0] in REASONING:
            at, has_reasoned = _after(reply, REASONING[found[0]], at), True
            pieces += [("text", reply[start:before]), ("reasoning", reply[before:at])]
        elif not has_reasoned:  # Something else opened it.
            pieces, has_reasoned = [("reasoning", reply[:at])], True
        else:
            continue
        start = at


def _after(reply: str, closer: str, start: int) -> int:
    found = reply.find(closer, start)
    return len(reply) if found < 0 else found + len(closer)


def _end_of_call(reply: str, opener: re.Match[str]) -> int:
    """A call ends with its closer; failing that, at the next call, or at a tag of reasoning."""
    closer = CLOSERS[opener[0]]
    markers = (closer or opener[0], opener[0], *_REASONING_TAGS)
    if not (found := _next_marker(reply, opener.end(), markers, True)):
        return len(reply)
    return found.end() if found[0] == closer else found.start()


def _marked_calls(call: str, offered: Mapping[str, Tool]) -> list[ToolCall]:
    opener = max((x for x in CLOSERS if call.startswith(x)), key=len)
    closer = CLOSERS[opener]
    if not call.endswith(closer):
        raise ValueError(f"the call does not end with {closer}")
    if not any(frame.before_name == opener for frame in FRAMES):
        call = call.removeprefix(opener).removesuffix(closer)
    return _checked_calls(call, offered, is_closed=bool(closer))


def _unmarked_calls(text: str, offered: Mapping[str, Tool], is_alone: bool) -> list[ToolCall]:
    if not (is_alone and text.startswith(unmarked_heads(offered))):
        raise ValueError("the text names a tool as a call would, but is not a call alone")
    return _checked_calls(text, offered, is_closed=False)


def _checked_calls(body: str, offered: Mapping[str, Tool], *, is_closed: bool) -> list[ToolCall]:
    body = body.strip(SPACES)
    if fence := next((x for x in FENCES if body.startswith(x) and body.endswith("```")), None):
        body = body[len(fence) : -len("```")]
    calls = []
    for written, arguments in read_calls(body, is_closed=is_closed):
        names = (written.removeprefix(namespace) for namespace in ("", *NAMESPACES))
        if (name := next((x for x in names if x in offered), None)) is None:
            raise ValueError(f"there is no tool called {written[:200]!r}")
        calls.append(ToolCall(name, check_arguments(offered[name], arguments)))
    if not calls:
        raise ValueError("the call is empty")
    return calls


def _attempt(names: Iterable[str]) -> re.Pattern[str]:
    """Matches a tool's name before its arguments, or as the value of a field."""
    name, quote = rf"(?<![\w-])(?:{any_of(names)})(?![\w-])", "[\"']"
    field = f"(?i:{any_of(NAMING_FIELDS)})"
    forms = [
        rf"{name}(?:\(|{quote}?{_GAP}:?{_GAP}(?:{any_of(ARGUMENT_OPENERS)}))",
        rf"{field}{quote}?{_GAP}[:=>]{_GAP}{quote}?(?:\w++\.)?{name}",
        rf"{quote}{_GAP}:{_GAP}{quote}{name}{quote}",
        rf"[<:]{name}>",
    ]
    return re.compile("|".join(forms), re.ASCII)
