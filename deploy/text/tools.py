"""Tool lists: JSON schemas, checked and put in the form that chat templates take."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...export.arguments import checked
from ...export.errors import SkdeployError

Tool = Mapping[str, Any]
"""`{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`"""

MAX_FILE_BYTES = 1 << 20

_EXAMPLE = '{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}'
# What MCP servers and Anthropic's API call `parameters`.
_PARAMETER_KEYS = ("inputSchema", "input_schema")


def read_json_file(path: str | Path, kind: str) -> Any:
    """Returns what a user's file holds, or None if it is empty."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SkdeployError(f"Cannot read the {kind} file {path}: {error.strerror}.") from error
    if len(data) > MAX_FILE_BYTES:
        raise SkdeployError(f"The {kind} file {path} is larger than the limit of 1 MB.")
    try:
        return json.loads(data) if data.strip() else None
    except UnicodeError as error:
        raise SkdeployError(f"The {kind} file {path} is not UTF-8. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise SkdeployError(
            f"The {kind} file {path} is not valid JSON: {error}. "
            "JSON allows no comments, trailing commas or Markdown fences."
        ) from error


@checked
def load_tools(path: str | Path) -> list[Tool]:
    """Read a JSON file that holds a list of tools, one tool, or `{"tools": [...]}`."""
    content = read_json_file(path, "tool")
    if isinstance(content, dict):
        content = content.get("tools", [content])
    if not isinstance(content, list) or not content:
        raise SkdeployError(f"The tool file {path} must hold a list of tools like {_EXAMPLE}.")
    return check_tools(content, source=str(path))


def check_tools(tools: Sequence[object], *, source: str = "the tool list") -> list[Tool]:
    """Wrap bare function schemas; tools that are already wrapped stay exactly as they are."""
    wrapped = [_check(tool, f"Tool {number} in {source}") for number, tool in enumerate(tools, 1)]
    for name, count in Counter(tool_names(wrapped)).items():
        if count > 1:
            raise SkdeployError(f"Two tools in {source} are called {name!r}. Rename one.")
    return wrapped


def refuse_non_json(tools: Sequence[Tool]) -> None:
    """Explains a failed prompt. Until then a tool may hold anything, such as its own function."""
    for name, tool in zip(tool_names(tools), tools, strict=True):
        try:
            json.dumps(tool)
        except (TypeError, ValueError, RecursionError) as error:
            raise SkdeployError(f"Tool {name} holds a value that JSON cannot: {error}.") from error


def tool_names(tools: Sequence[Tool]) -> list[str]:
    return [tool["function"]["name"] for tool in tools]


def _check(tool: object, where: str) -> Tool:
    if not isinstance(tool, Mapping):
        raise SkdeployError(f"{where} is not an object. Write it as {_EXAMPLE}.")
    if "function" not in tool:
        bare = {"parameters" if key in _PARAMETER_KEYS else key: tool[key] for key in tool}
        bare.pop("type", None)
        tool = {"type": "function", "function": bare}
    function: Any = tool["function"]
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or not name.strip():
        raise SkdeployError(f"{where} has no name. Write it as {_EXAMPLE}.")
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, Mapping) or not isinstance(
        parameters.get("properties", {}), Mapping
    ):
        raise SkdeployError(
            f"{where} ({name}): `parameters` must be a JSON schema like "
            '{"type": "object", "properties": {"room": {"type": "string"}}}.'
        )
    return tool
