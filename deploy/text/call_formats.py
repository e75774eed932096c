"""How model families write tool calls and reasoning, in one table.

The parser finds calls by these markers. The runtime gets a row as JSON, and holds a call to it.
"""

from dataclasses import dataclass

ESCAPE, GEMMA4_QUOTE = "<escape>", '<|"|>'


@dataclass(frozen=True)
class Syntax:
    """How an object and its values are written. The defaults are JSON's."""

    object_open: str = "{"
    object_close: str = "}"
    key_open: str = '"'
    key_close: str = '":'
    value_close: str = ""
    comma: str = ","
    string_open: str = '"'
    string_close: str = '"'
    string_end: str = ""
    """If set, strings have no escapes, and cannot hold this."""
    null: str = "null"
    false: str = "false"
    true: str = "true"
    has_spaces: bool = True
    """Whether a space may follow a key or a comma."""
    sorts_keys: bool = False


_JSON = Syntax()
_PYTHON = Syntax(null="None", false="False", true="True")
_KEYWORDS = Syntax("(", ")", "", "=", null="None", false="False", true="True")


def _gemma(quote: str) -> Syntax:
    return Syntax(
        key_open="",
        key_close=":",
        string_open=quote,
        string_close=quote,
        string_end=quote,
        has_spaces=False,
        sorts_keys=True,
    )


def _tags(key_open: str, key_close: str, value_close: str) -> Syntax:
    return Syntax(
        "", "", key_open, key_close, value_close, "", "", "", value_close.strip(), has_spaces=False
    )


@dataclass(frozen=True)
class CallFormat:
    """A call is its strings in the order below, with the name and the arguments among them."""

    name: str
    opener: str
    """Without one, the whole reply is the call."""
    before_name: str
    after_name: str
    after_arguments: str = ""
    closer: str = ""
    """Without one, a call lasts until the next or the reply's end."""
    between_calls: str | None = None
    """None if a reply has one call."""
    arguments: Syntax = _JSON
    values: Syntax = _JSON
    """For what an argument's array or object holds."""

    def frame(self, tool: str) -> str:
        """Returns a call up to its arguments."""
        return self.opener + self.before_name + tool + self.after_name


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = CallFormat(
    "Hermes, Qwen", "<tool_call>", f"\n{_NAME}", _ARGUMENTS, "}\n", "</tool_call>", "\n"
)
LFM2 = CallFormat(
    "LFM2", "<|tool_call_start|>", "[", "", "]", "<|tool_call_end|>", None, _KEYWORDS, _PYTHON
)
GRANITE = CallFormat("Granite", "<|tool_call|>", f"[{_NAME}", _ARGUMENTS, "}]")

FORMATS = (
    HERMES,
    CallFormat(
        "FunctionGemma",
        "<start_function_call>",
        "call:",
        "",
        "",
        "<end_function_call>",
        "",
        _gemma(ESCAPE),
        _gemma(ESCAPE),
    ),
    CallFormat(
        "Gemma 4",
        "<|tool_call>",
        "call:",
        "",
        "",
        "<tool_call|>",
        "",
        _gemma(GEMMA4_QUOTE),
        _gemma(GEMMA4_QUOTE),
    ),
    CallFormat(
        "Qwen3-Coder",
        "<tool_call>",
        "\n<function=",
        ">\n",
        "</function>\n",
        "</tool_call>",
        "\n",
        _tags("<parameter=", ">\n", "\n</parameter>\n"),
    ),
    CallFormat(
        "MiniCPM",
        "<function name=",
        '"',
        '">',
        "",
        "</function>",
        "\n",
        _tags('<param name="', '">', "</param>"),
    ),
    CallFormat("Llama 3.1's tag", "<function=", "", ">", "", "</function>"),
    LFM2,
    GRANITE,
    CallFormat("Mistral", "[TOOL_CALLS]", f"[{_NAME}", _ARGUMENTS, "}]"),
    CallFormat("Mistral's newer", "[TOOL_CALLS]", "", "[ARGS]", between_calls=""),
    CallFormat("Llama 3", "", _NAME, '", "parameters": ', "}"),
)
CLOSERS = {row.opener: row.closer for row in FORMATS if row.opener}

REASONING = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
"""Each opener's closer."""

_TAGS = (
    "<function",
    "<param",
    "</param>",
    "<parameter=",
    "</parameter>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "[ARGS]",
    "<|channel>",
    ESCAPE,
    GEMMA4_QUOTE,
)
MARKERS = frozenset([*CLOSERS, *CLOSERS.values(), *REASONING, *REASONING.values(), *_TAGS])
"""Kept in the text even where a tokenizer calls them special."""
