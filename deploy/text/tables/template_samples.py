"""Seeded conversations, on which a compiled chat template is compared with Jinja."""

import json
from random import Random
from typing import Any

_PIECES = (
    *("Turn the light on", "What time is it?", "yes", "12", "Küche", "日本語", "🙂", "Straße"),
    *(" ", "  ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "\u2003", "\x1f", "\u200b", "\x7f"),
    *("it's", '"so"', "\\", "<b>&", "{{ 7 * 7 }}", "{% raw %}", "%s", "{0}", "/no_think"),
    *("<think>", "</think>", "<tool_response>", "</tool_response>", "<|im_end|>", "<escape>"),
)
_NUMBERS = (0, 1, -7, 250, 2**40, 0.5, -0.0, 1000.0, 1e-05, 1e16, 0.1 + 0.2)
_TOOL_NAMES = ("set_light", "get_time", "Search", "play.song", "öffnen")
# Some are also the names of a schema's keywords, or of a Python dict's methods.
_KEYS = ("room", "Level", "on", "größe", "_id", "type", "name", "description", "items", "values")
_TYPES = ("string", "string", "number", "integer", "boolean", "array", "object")
_ARGUMENTS = (
    {"enable_thinking": False},
    {"enable_thinking": True},
    {"date_string": "1 Jan 2030", "tools_in_user_message": False},
    {"bos_token": "<start>"},
)


def sample_conversations(count: int, seed: int) -> list[dict[str, Any]]:
    """Returns requests as JSON, each with `messages`, `tools` and the template's `arguments`.

    They have not been through `read_messages` and `check_tools`, which take them all. A template
    may refuse some, for example for the order of their roles.
    """
    random = Random(seed)
    return [_Sampler(random).request() for _ in range(count)]


class _Sampler:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._names = random.sample(_TOOL_NAMES, random.choice((0, 1, 1, 2, 3)))

    def _sometimes(self, chance: float) -> bool:
        return self._random.random() < chance

    def _some_of(self, chance: float, **members: Any) -> dict[str, Any]:
        return {key: value for key, value in members.items() if self._sometimes(chance)}

    def _text(self) -> str:
        return "".join(self._random.choices(_PIECES, k=self._random.choice((0, 1, 2, 3, 6))))

    def _keys(self) -> list[str]:
        return self._random.sample(_KEYS, self._random.randrange(4))

    def _object(self, depth: int = 0) -> dict[str, Any]:
        return {key: self._value(depth + 1) for key in self._keys()}

    def _value(self, depth: int) -> Any:
        kind = self._random.randrange(4 if depth > 2 else 6)
        if kind == 5:
            return self._object(depth)
        if kind == 4:
            return [self._value(depth + 1) for _ in range(self._random.randrange(3))]
        return self._random.choice((*_NUMBERS, True, False, None)) if kind % 2 else self._text()

    def _schema(self, kind: str, depth: int) -> dict[str, Any]:
        def part() -> dict[str, Any]:
            return self._schema(self._random.choice(_TYPES[: 5 if depth > 1 else None]), depth + 1)

        schema = {"type": kind} | self._some_of(0.8 if depth else 0.1, description=self._text())
        if kind == "object":
            keys = self._keys()
            schema["properties"] = {key: part() for key in keys}
            schema |= self._some_of(0.7, required=keys[:2])
        elif kind == "array":
            schema |= self._some_of(0.9, items=part())
        elif kind == "string":
            schema |= self._some_of(0.3, enum=[self._text(), "off"])
        return schema | self._some_of(0.05, nullable=True, default=self._value(3))

    def _tool(self, name: str) -> dict[str, Any]:
        schema = self._schema("object", 0)
        function = {"name": name} | self._some_of(0.95, description=self._text(), parameters=schema)
        if self._sometimes(0.1):
            return {"name": name, "description": self._text(), "input_schema": schema}
        return function if self._sometimes(0.2) else {"type": "function", "function": function}

    def _turn(self, role: str) -> dict[str, Any]:
        if self._sometimes(0.1):
            parts = [{"type": "text", "text": self._text()} for _ in range(2)]
            return {"role": role, "content": parts}
        return {"role": role, "content": self._text()} | self._some_of(0.05, name=None)

    def _answer(self) -> dict[str, Any]:
        if self._sometimes(0.3):
            content = f"<think>\n{self._text()}\n</think>\n\n{self._text()}"
            return {"role": "assistant", "content": content}
        return self._turn("assistant") | self._some_of(0.2, reasoning_content=self._text())

    def _calls_and_results(self) -> list[dict[str, Any]]:
        calls, results = [], []
        for _ in range(self._random.choice((1, 1, 1, 2))):
            name, arguments = self._random.choice(self._names), self._object()
            call_id = f"call{self._random.randrange(10**5):05}"
            result = self._turn("tool") | self._some_of(0.2, content=self._value(1))
            if self._sometimes(0.2):
                calls.append({"name": name, "arguments": arguments})
                results.append(result | self._some_of(0.9, name=name))
                continue
            written = json.dumps(arguments) if self._sometimes(0.7) else arguments
            function = {"name": name, "arguments": written}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append(result | {"tool_call_id": call_id})
        silent = self._some_of(0.6, content=None)
        return [self._answer() | silent | {"tool_calls": calls}, *results]

    def request(self) -> dict[str, Any]:
        messages = []
        if self._sometimes(0.5):
            system = self._turn("developer" if self._sometimes(0.2) else "system")
            messages.append(system | self._some_of(0.1, content=", ".join(self._names)))
        for _ in range(self._random.choice((1, 1, 2, 3))):
            messages.append(self._turn("user"))
            if self._names and self._sometimes(0.5):
                messages += self._calls_and_results()
            messages.append(self._answer())
        if self._sometimes(0.95):
            messages.pop()
        if self._sometimes(0.05):
            self._random.shuffle(messages)
        return {
            "messages": messages,
            "tools": [self._tool(name) for name in self._names],
            "arguments": dict(self._random.choice(_ARGUMENTS)) if self._sometimes(0.3) else {},
        }
