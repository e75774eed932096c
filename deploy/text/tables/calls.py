"""The markers and forms of reasoning and tool calls, as the board's text/calls/ reads them."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ....export.errors import SkdeployError
from .. import call_bodies, call_values, tool_calls
from ..call_formats import CLOSERS, REASONING
from ..prompt import Prompter

_PROBE = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Does nothing.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer", "description": "A number."}},
            "required": ["a"],
        },
    },
}


def call_settings(prompter: Prompter) -> dict[str, Any]:
    """Returns lists of texts, and the model's own `format` if its template takes tools at all."""
    lists = {
        "markers": [*REASONING, *REASONING.values(), *CLOSERS],
        "reasoning_closers": REASONING.values(),
        "call_closers": CLOSERS.values(),
        "mentioned_openers": filter(prompter.template.mentions, REASONING),
        "raw_quotes": call_values.RAW_QUOTES,
        **{
            f"{name}_words": [word for word, x in call_values.WORDS.items() if x is value]
            for name, value in [("null", None), ("false", False), ("true", True)]
        },
        "frames": [text for frame in call_bodies.FRAMES for text in frame],
        "tags": [text for tag in call_bodies.TAGS for text in tag],
        "wrappers": call_bodies.WRAPPERS,
        "holding_keys": call_bodies.HOLDING_KEYS,
        "name_keys": call_bodies.NAME_KEYS,
        "argument_keys": call_bodies.ARGUMENT_KEYS,
        "ignored_keys": call_bodies.IGNORED_KEYS,
        "fences": tool_calls.FENCES,
        "namespaces": tool_calls.NAMESPACES,
        "naming_fields": tool_calls.NAMING_FIELDS,
        "argument_openers": tool_calls.ARGUMENT_OPENERS,
    }
    settings: dict[str, Any] = {name: list(texts) for name, texts in lists.items()}
    with suppress(SkdeployError):
        row = asdict(prompter.call_format([_PROBE]))
        settings["format"] = {key: value for key, value in row.items() if value is not None}
    return settings
