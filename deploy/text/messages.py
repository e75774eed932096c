"""Conversations as callers write them, OpenAI's way too, and as chat templates take them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ...export.errors import SkdeployError
from .call_formats import HERMES
from .template import Message
from .tools import Tool

_SHAPE = 'a string, or messages like {"role": "user", "content": "Hello"}'

TOOL_PROMPT = """\
You can call these functions:
{tools}

To call one, answer in this form:
<tool_call>
{{"name": "<function name>", "arguments": {{<its arguments>}}}}
</tool_call>"""


def read_messages(turn: object, earlier: Sequence[Message] = ()) -> list[Message]:
    """Returns a prompt, a message or a list of them in transformers' format."""
    if isinstance(turn, str):
        return [{"role": "user", "content": turn}]
    given = [turn] if isinstance(turn, Mapping) else turn
    if not isinstance(given, Sequence) or not given:
        raise SkdeployError(f"The prompt must be {_SHAPE}.")
    names: dict[object, str] = {}
    for message in (
        earlier if any(isinstance(x, Mapping) and "tool_call_id" in x for x in given) else ()
    ):
        names |= _names_by_id(message)
    messages = []
    for number, each in enumerate(given, 1):
        try:
            messages.append(_read_message(each, names))
            names |= _names_by_id(messages[-1])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SkdeployError(
                f"Message {number} is not valid ({error}). Give {_SHAPE}."
            ) from error
    return messages


def _names_by_id(message: Message) -> dict[object, str]:
    calls = message.get("tool_calls") or ()
    return {x["id"]: x["function"]["name"] for x in calls if x.get("id") is not None}


def _read_message(given: Any, names: Mapping[object, str]) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError("it has no role")
    message, content = dict(given), given.get("content")
    is_parts = isinstance(content, list) and all(
        isinstance(x, Mapping) and "type" in x for x in content
    )
    if is_parts and (message["role"] != "tool" or all("text" in x for x in message["content"])):
        if others := [part["type"] for part in message["content"] if "text" not in part]:
            raise ValueError(f"its content has a part of type {others[0]}, and only text is taken")
        message["content"] = "".join(part["text"] for part in message["content"])
    elif content is None and message.get("tool_calls"):
        message["content"] = ""
    elif not isinstance(content, str) and message["role"] != "tool":  # A result may be an object.
        raise ValueError("its content is not text")
    if message.get("tool_calls"):
        message["tool_calls"] = [_read_call(call) for call in message["tool_calls"]]
    if message.get("tool_call_id") in names:
        message.setdefault("name", names[message["tool_call_id"]])
    return message


def _read_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    if "function" not in call:
        return {"type": "function", "function": call}
    arguments = call["function"].get("arguments")
    if not isinstance(arguments, str):
        return call
    return {**call, "function": {**call["function"], "arguments": json.loads(arguments or "{}")}}


def with_tool_prompt(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Writes the tools, their calls and their results as plain turns."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    prompt, turns = TOOL_PROMPT.format(tools=listed), [_as_plain_turn(x) for x in messages]
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": prompt}, *turns]
    return [{"role": "system", "content": f"{turns[0]['content']}\n\n{prompt}"}, *turns[1:]]


def _as_plain_turn(message: Message) -> Message:
    content = message.get("content") or ""
    if message["role"] == "tool":
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
    calls = [
        HERMES.frame(call["name"])
        + json.dumps(call.get("arguments", {}), ensure_ascii=False)
        + HERMES.after_arguments
        + HERMES.closer
        for call in (each["function"] for each in message.get("tool_calls") or ())
    ]
    return {"role": message["role"], "content": "\n".join(filter(None, [content, *calls]))}
