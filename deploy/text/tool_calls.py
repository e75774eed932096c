"""Finding tool calls in a reply. Nothing here, or anywhere in skdeploy, executes one."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from . import function_gemma

_Parser = Callable[[str], tuple[str, dict[str, Any]]]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class MalformedCall:
    """Markup that is not a valid call of a declared tool. It also stays in the reply's text."""

    text: str
    reason: str


@dataclass(frozen=True)
class ParsedReply:
    text: str
    """The reply without its valid calls."""
    calls: tuple[ToolCall, ...] = ()
    malformed: tuple[MalformedCall, ...] = ()


def _parse_json_call(text: str) -> tuple[str, dict[str, Any]]:
    call = json.loads(text, strict=False)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("expected an object with a name")
    arguments = call.get("arguments", call.get("parameters"))
    if arguments is None:
        if call.keys() - {"name", "type", "arguments", "parameters"}:
            raise ValueError("expected `arguments`")
        arguments = {}
    if isinstance(arguments, str):  # Models trained on OpenAI's logs encode them twice.
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return call["name"], arguments


@dataclass(frozen=True)
class _Format:
    closer: str
    string: str
    """Matches a string value, inside which a marker is only text."""
    parse: _Parser


_FORMATS = {
    "<tool_call>": _Format("</tool_call>", r'"(?:[^"\\\n]|\\.)*"', _parse_json_call),
    "<start_function_call>": _Format(
        "<end_function_call>",
        f"{function_gemma.ESCAPE}.*?{function_gemma.ESCAPE}",
        function_gemma.parse_call,
    ),
}
_OPENER = re.compile("|".join(_FORMATS))
# Llama 3 has no markers: the whole reply is the call.
_BARE_CALL = re.compile(r'\s*\{\s*"(?:name|type)"\s*:.*"parameters"', re.DOTALL)
# Qwen 3 opens with its reasoning, where it may draft calls that it then decides against.
_REASONING = re.compile(r"\s*<think>.*?(?:</think>|\Z)", re.DOTALL)

MARKERS = frozenset([*_FORMATS, *(f.closer for f in _FORMATS.values()), function_gemma.ESCAPE])
"""Kept in the text even where a tokenizer calls them special."""


def parse_reply(reply: str, names: Collection[str]) -> ParsedReply:
    """Split a reply into its text and its calls of the tools with these names."""
    text, calls, malformed = "", [], []
    for piece, parse in _pieces(reply):
        try:
            if parse:
                calls.append(_check_call(*parse(piece), names))
                continue
        except (ValueError, RecursionError) as error:
            malformed.append(MalformedCall(piece, str(error)))
        # The line breaks between calls are markup too.
        if piece.strip() or not calls:
            text += piece
    return ParsedReply(text, tuple(calls), tuple(malformed))


def settled_length(reply: str) -> int:
    """How much of an unfinished reply is text, whatever follows."""
    if reply.lstrip()[:1] in ("", "{"):
        return 0
    if opener := _OPENER.search(reply, _reasoning_length(reply)):
        return opener.start()
    start = reply.rfind("<")
    may_open = start >= 0 and any(marker.startswith(reply[start:]) for marker in _FORMATS)
    return start if may_open else len(reply)


def _reasoning_length(reply: str) -> int:
    reasoning = _REASONING.match(reply)
    return reasoning.end() if reasoning else 0


def _check_call(name: str, arguments: dict[str, Any], names: Collection[str]) -> ToolCall:
    if name not in names:
        raise ValueError(f"there is no tool called {name!r}")
    json.dumps(arguments, allow_nan=False)  # Raises for NaN and 1e999, which JSON cannot carry.
    return ToolCall(name, arguments)


def _pieces(reply: str) -> list[tuple[str, _Parser | None]]:
    """The reply cut into plain text and calls, each call with its parser."""
    if _BARE_CALL.match(reply):
        return [(reply, _parse_json_call)]
    pieces: list[tuple[str, _Parser | None]] = []
    start = _reasoning_length(reply)
    while opener := _OPENER.search(reply, start):
        end = _end_of_call(reply, opener)
        pieces += [(reply[: opener.start()], None), (reply[opener.start() : end], _parse_marked)]
        reply, start = reply[end:], 0
    return [*pieces, (reply, None)]


def _end_of_call(reply: str, opener: re.Match[str]) -> int:
    """A call ends with its closing marker; failing that, at the next call or the reply's end."""
    form = _FORMATS[opener[0]]
    landmarks = re.compile(f"{form.string}|{form.closer}|{opener[0]}", re.DOTALL)
    for found in landmarks.finditer(reply, opener.end()):
        if found[0] == form.closer:
            return found.end()
        if found[0] == opener[0]:
            return found.start()
    return len(reply)


def _parse_marked(piece: str) -> tuple[str, dict[str, Any]]:
    opener = piece[: piece.index(">") + 1]
    form = _FORMATS[opener]
    if not piece.endswith(form.closer):
        raise ValueError(f"the call does not end with {form.closer}")
    return form.parse(piece[len(opener) : -len(form.closer)])
