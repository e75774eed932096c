"""Reading the body of a call. Models mix their formats, so any may be inside any marker.

The board's text/calls/bodies.c follows the same rules, and gets these tables in its bundle.
"""

import re
from typing import Any, NamedTuple

from .call_formats import FORMATS, CallFormat
from .call_values import SPACES, Reader

Written = tuple[str, dict[str, Any]]
"""A tool's name and its arguments, not yet checked."""


class Frame(NamedTuple):
    """What surrounds a name and its arguments, where those are not in one JSON object."""

    before_name: str
    after_name: str = ""
    after_arguments: str = ""


class Tag(NamedTuple):
    """What surrounds one argument whose value is plain text."""

    key_open: str
    key_close: str
    value_open: str
    value_close: str


def _bare(marker: str) -> str:
    """Spaces, the quotes of a name and the brackets of a list are optional in every form."""
    return "" if marker in ("[", "]") else marker.strip(SPACES + '"')


def _frame(row: CallFormat) -> Frame:
    """An opener that is only the start of a tag belongs to the frame, and so does its closer."""
    if row.opener.endswith("="):
        return Frame(row.opener, _bare(row.after_name), row.closer)
    return Frame(_bare(row.before_name), _bare(row.after_name), _bare(row.after_arguments))


# Beside the table's own forms stand those that models write but are never held to.
FRAMES = sorted(
    {*(_frame(row) for row in FORMATS if "{" not in row.before_name), Frame("call "), Frame("")},
    reverse=True,  # A frame comes before any that it begins with.
)
TAGS = [
    *(
        Tag(_bare(x.key_open), _bare(x.key_close), "", _bare(x.value_close))
        for x in (row.arguments for row in FORMATS)
        if x.value_close
    ),
    Tag("<parameter name=", ">", "", "</parameter>"),
    Tag("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
]
WRAPPERS = ("print",)
"""Functions that a Python call may be the argument of, as Gemma 3 writes it."""
HOLDING_KEYS = ("tool_calls", "tool_call", "function_call", "function")
NAME_KEYS = ("name", "tool", "tool_name", "function", "action")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "action_input")
IGNORED_KEYS = ("type", "id")

_NAME = re.compile(r"""[^"'<>(){}\[\],;=\n]*""")
_BETWEEN_CALLS = re.compile(f"[{SPACES},;]*")


def read_calls(body: str, *, is_closed: bool) -> list[Written]:
    """Raises ValueError, with the reason, unless the whole text is calls.

    Unless a closer has ended the body, a name alone is no call: the rest may have been cut off.
    """
    reader, calls, lists = Reader(body), list[Written](), 0
    while reader.match(_BETWEEN_CALLS) or not reader.is_at_end():
        if reader.take("["):
            lists += 1
        elif lists and reader.take("]"):
            lists -= 1
        elif reader.sees("{"):
            calls += _calls_in(reader.value())
        elif not reader.is_at_end():
            calls.append(_framed_call(reader, is_closed))
    if lists:
        raise reader.missing("`]`")
    return calls


def _name(reader: Reader) -> str:
    """Reads a name, in quotes or not. It is empty if there is none."""
    quote = next((x for x in "\"'" if reader.take(x)), "")
    name = reader.match(_NAME).rstrip(SPACES)
    return name if reader.take(quote) else ""


def _framed_call(reader: Reader, is_closed: bool) -> Written:
    start = reader.at
    for wrapper in WRAPPERS:
        is_wrapped = reader.take(wrapper) and reader.take("(")
        if is_wrapped and (name := _name(reader)) and reader.take("("):
            arguments = reader.members("=", ")")
            reader.expect(")")
            return name, arguments
        reader.at = start
    for frame in FRAMES:
        name = _name(reader) if reader.take(frame.before_name) else ""
        if name and reader.take(frame.after_name):
            may_lack = bool(frame.after_arguments) or (is_closed and reader.is_at_end())
            arguments = _arguments(reader, may_lack)
            reader.expect(frame.after_arguments)
            return name, arguments
        reader.at = start
    raise reader.missing("a call")


def _arguments(reader: Reader, may_lack: bool) -> dict[str, Any]:
    if reader.sees("{"):
        return _as_arguments(reader.value())
    if reader.take("("):
        return reader.members("=", ")")
    arguments = {}
    while tag := next((x for x in TAGS if reader.take(x.key_open)), None):
        if not (key := _name(reader)):
            raise reader.missing("a key")
        reader.expect(tag.key_close)
        if tag.value_open:
            reader.expect(tag.value_open)
        arguments[key] = reader.until(tag.value_close).removeprefix("\n").removesuffix("\n")
    if not (arguments or may_lack):
        raise reader.missing("arguments")
    return arguments


def _as_arguments(arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):  # Models trained on OpenAI's logs encode them twice.
        reader = Reader(arguments)
        arguments = {} if reader.is_at_end() else reader.value()
        if not reader.is_at_end():
            raise ValueError("text follows the arguments")
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return arguments


def _calls_in(value: Any) -> list[Written]:
    if isinstance(value, list):
        return [call for item in value for call in _calls_in(item)]
    if not isinstance(value, dict):
        raise ValueError("expected an object with a name")
    name_key = next((key for key in NAME_KEYS if isinstance(value.get(key), str)), None)
    if name_key is None:
        for key in HOLDING_KEYS:
            if isinstance(value.get(key), dict | list):
                return _calls_in(value[key])
        raise ValueError("expected an object with a name")
    arguments = next((value[key] for key in ARGUMENT_KEYS if value.get(key) is not None), None)
    if arguments is None and value.keys() - {name_key, *IGNORED_KEYS, *ARGUMENT_KEYS}:
        raise ValueError("expected `arguments`")
    return [(value[name_key], {} if arguments is None else _as_arguments(arguments))]
