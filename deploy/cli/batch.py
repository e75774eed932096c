"""`skdeploy run --batch`: a request on each line of a file, and a result on each line of stdout."""

import difflib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...export.errors import SkdeployError
from ..device.deployment import Deployment
from ..language.completion import generate
from ..language.options import ReplyOptions
from ..transport.base import LinkError
from .common import note, print_json
from .replies import result_fields

LONGEST_LINE = 16 << 20

_SHARED = ("system", "tools", "max_tokens", "raw", "ignore_eos")
_KEYS = {"prompt", "messages", *_SHARED, *ReplyOptions.__annotations__}


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbers the lines that are not blank. Bytes that are not UTF-8 spoil only their own line."""
    is_empty = True
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            if len(line) == LONGEST_LINE or (number == 1 and "\0" in line):
                raise SkdeployError(f"Line {number} of {path} is not UTF-8 text of under 16 MB.")
            if is_empty and line.strip() in ("[", "{"):
                raise SkdeployError(f"{path} is indented JSON. Write each request on one line.")
            if line.strip():
                is_empty = False
                yield number, line
    if is_empty:
        raise SkdeployError(f"{path} holds no requests.")


def run_batch(deployment: Deployment, path: Path, defaults: Mapping[str, Any]) -> bool:
    """Returns whether every line was answered."""
    count, failed, warned = 0, 0, set[str]()
    for number, line in read_lines(path):
        count, own = count + 1, dict[str, Any]()
        try:
            request = _read_request(line, own)
            prompt = request.pop("prompt")
            has_own_system = request.get("raw") or (
                isinstance(prompt, list) and _opens_with(prompt, "system")
            )
            result = generate(
                deployment,
                prompt,
                **{**defaults, **({"system": None} if has_own_system else {}), **request},
            )
        except LinkError:
            raise
        except SkdeployError as error:
            failed += 1
            note(f"error: {path}, line {number}: {error}")
            print_json({"line": number, "error": str(error), "given": own})
            continue
        print_json({"line": number, **result_fields(result, with_tools=True), "given": own})
        for warning in set(result.warnings) - warned:
            warned.add(warning)
            note(f"warning: {warning}")
    note(f"Answered {count - failed} of {count} requests.")
    return not failed


def _opens_with(messages: list[Any], role: str) -> bool:
    return bool(messages) and isinstance(messages[0], dict) and messages[0].get("role") == role


def _read_request(line: str, own: dict[str, Any]) -> dict[str, Any]:
    """Moves the user's own keys, such as an id or the right answer, to `own`."""
    try:
        given = json.loads(line.encode())
    except (ValueError, RecursionError) as error:
        raise SkdeployError(f"It is not a line of JSON in UTF-8: {error}.") from error
    given = {"prompt": given} if isinstance(given, str) else given
    if not isinstance(given, dict):
        raise SkdeployError('Write a request as {"prompt": "Hello"} or {"messages": [...]}.')
    own |= {key: value for key, value in given.items() if key not in _KEYS}
    request = {key: value for key, value in given.items() if key in _KEYS and value is not None}
    # "tool" is a likely name for the right answer.
    for key in own.keys() - {"tool"}:
        if near := difflib.get_close_matches(key.lower(), _KEYS, 1, 0.85):
            raise SkdeployError(f"Unknown key {key!r}. Did you mean {near[0]!r}?")
    # pandas writes 7.0 for 7 in a column that has a gap.
    request |= {key: int(x) for key, x in request.items() if type(x) is float and x.is_integer()}
    if ("prompt" in request) == ("messages" in request):
        raise SkdeployError("A request needs either a prompt or messages.")
    prompt = request["prompt"] = request.pop("messages", request.get("prompt"))
    # A line of training data ends with the answer, which the model must not see.
    if isinstance(prompt, list) and _opens_with(prompt[-1:], "assistant"):
        own["expected"] = prompt.pop()
    return request
