"""Finding reasoning and tool calls in a reply. Nothing in skdeploy executes a call."""

import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .call_bodies import read_calls
from .call_formats import CLOSERS, ESCAPE, REASONING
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


def any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


_MARKER = re.compile(any_of([*CLOSERS, *REASONING, *REASONING.values()]))
_REASONING_TAG = re.compile(any_of([*REASONING, *REASONING.values()]))
_STRING = rf'\\.|"(?:[^"\\\n]|\\.)*+"|{ESCAPE}.*?{ESCAPE}'
"""A string value, inside which a marker is only text."""
FENCE_LANGUAGES = ("", "json", "tool_code", "tool_call")
_FENCED = re.compile(rf"```(?:{'|'.join(FENCE_LANGUAGES)})\n(.*)```", re.DOTALL)
_LOOKS_LIKE_A_CALL = re.compile(
    r'[\[\s]*\{\s*"(?:name|type)"\s*:.*"(?:parameters|arguments)"', re.DOTALL
)


def open_reasoning(before: str) -> str | None:
    """Returns the closer of the reasoning that a text ends inside."""
    tags = _REASONING_TAG.findall(before)
    return REASONING.get(tags[-1]) if tags else None


def parse_reply(reply: str, tools: Sequence[Tool], awaited: str | None = None) -> ParsedReply:
    """Splits a reply. `awaited` is the closer of reasoning that the prompt has opened."""
    pieces, calls, malformed = _pieces(reply, awaited, bool(tools)), [], []
    said = [
        index for index, (kind, piece) in enumerate(pieces) if kind != "reasoning" and piece.strip()
    ]
    kept: list[tuple[Kind, str]] = []
    for index, (kind, piece) in enumerate(pieces):
        try:
            if (
                tools
                and kind != "reasoning"
                and (found := _calls_of(kind, piece, tools, said == [index]))
            ):
                calls += found
                continue
        except (ValueError, RecursionError) as error:
            malformed.append(MalformedCall(piece, str(error)))
        # The line breaks between calls are markup too.
        if piece.strip() or not calls:
            kept.append((kind, piece))
    reasoning = "".join(piece for kind, piece in kept if kind == "reasoning")
    answer = "".join(piece for kind, piece in kept if kind != "reasoning")
    return ParsedReply(
        "".join(piece for _, piece in kept),
        tuple(calls),
        tuple(malformed),
        _REASONING_TAG.sub("", reasoning).strip(),
        answer.lstrip() if reasoning else answer,
    )


def _pieces(reply: str, awaited: str | None, has_tools: bool) -> list[tuple[Kind, str]]:
    pieces: list[tuple[Kind, str]] = []
    start = at = _after(reply, awaited, 0) if awaited else 0
    pieces.append(("reasoning", reply[:start]))
    while found := _MARKER.search(reply, at):
        at = found.end()
        if found[0] in REASONING:
            at = _after(reply, REASONING[found[0]], at)
            pieces += [
                ("text", reply[start : found.start()]),
                ("reasoning", reply[found.start() : at]),
            ]
        elif found[0] in CLOSERS and has_tools:
            at = _end_of_call(reply, found)
            pieces += [("text", reply[start : found.start()]), ("call", reply[found.start() : at])]
        elif found[0] not in CLOSERS and not any(x for kind, x in pieces if kind == "reasoning"):
            pieces = [("reasoning", reply[:at])]  # Something else opened it.
        else:
            continue
        start = at
    return [*pieces, ("text", reply[start:])]


def _after(reply: str, closer: str, start: int) -> int:
    found = reply.find(closer, start)
    return len(reply) if found < 0 else found + len(closer)


def _end_of_call(reply: str, opener: re.Match[str]) -> int:
    """A call ends with its closer; failing that, at the next call, or where reasoning ends."""
    closer, others = CLOSERS[opener[0]], [opener[0], *REASONING.values()]
    landmarks = re.compile(f"{_STRING}|{any_of([closer or opener[0], *others])}", re.DOTALL)
    for found in landmarks.finditer(reply, opener.end()):
        if found[0] == closer:
            return found.end()
        if found[0] in others:
            return found.start()
    return len(reply)


def _calls_of(kind: Kind, piece: str, tools: Sequence[Tool], is_alone: bool) -> list[ToolCall]:
    """Returns nothing for text, and raises ValueError for a failed attempt."""
    if kind == "call":
        if calls := list(_checked(_body(piece), tools)):
            return calls
        raise ValueError("the call is empty")
    is_attempt = _attempt(tool_names(tools)).search(piece) or _LOOKS_LIKE_A_CALL.match(piece)
    if not is_attempt:
        return []
    if is_alone and may_be_unmarked_call(piece.lstrip(), tool_names(tools)):
        fenced = _FENCED.fullmatch(piece.strip())
        return list(_checked(fenced[1] if fenced else piece, tools))
    raise ValueError("the text names a tool as a call would, but is not a call alone")


def _body(call: str) -> str:
    opener = next(_MARKER.finditer(call))[0]
    closer = CLOSERS[opener]
    if not call.endswith(closer):
        raise ValueError(f"the call does not end with {closer}")
    return call if closer == "</function>" else call[len(opener) : len(call) - len(closer)]


def _checked(body: str, tools: Sequence[Tool]) -> Iterator[ToolCall]:
    offered = dict(zip(tool_names(tools), tools, strict=True))
    for name, arguments in read_calls(body):
        name = (
            name
            if name in offered
            else name.removeprefix("functions.").removeprefix("default_api.")
        )
        if name not in offered:
            raise ValueError(f"there is no tool called {name!r}")
        yield ToolCall(name, check_arguments(offered[name], arguments))


def _attempt(names: Sequence[str]) -> re.Pattern[str]:
    """A tool's name before its arguments, or as what some field calls for."""
    name = rf"(?<![\w-])(?:{any_of(names)})(?![\w-])"
    field = r"(?i:name|tool|function|action|call|recipient|to)"
    return re.compile(
        rf"""{name}(?:\(|["']?\s*:?\s*\{{|\[ARGS)|\b{field}["']?\s*[:=>]\s*["']?(?:\w+\.)?{name}|[<:]{name}>"""
    )


def may_be_unmarked_call(start: str, names: Sequence[str]) -> bool:
    """Whether an answer that begins so may be a call without markers."""
    heads = [*(f"```{x}\n" for x in FENCE_LANGUAGES), "{", "[", *(f"{name}(" for name in names)]
    return any(head.startswith(start[: len(head)]) for head in heads)
