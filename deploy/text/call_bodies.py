"""Reading the body of a call. Models mix their formats, so any may be inside any marker."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from . import function_gemma

Written = tuple[str, dict[str, Any]]
"""A tool's name and its arguments, not yet checked."""

_NAME_KEYS = ("name", "tool", "tool_name", "function", "action")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "action_input")
_TAGGED = re.compile(r'<function(?:=| name=)"?([^">\n]+)"?>(.*?)</function>\s*', re.DOTALL)
_PARAMETER = re.compile(
    r'\s*(?:<param(?:eter)?(?:=| name=)"?([^">\n]+)"?>\n?(.*?)\n?</param(?:eter)?>'
    r"|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>)\s*",
    re.DOTALL,
)
_NAMED = re.compile(r"([\w.-]+)\s*(?:\[ARGS\])?\s*(\{.*|<arg_key>.*|)", re.DOTALL)
_BETWEEN_VALUES = re.compile(r"[\s,;]*")
_JSON = json.JSONDecoder(strict=False)


def read_calls(body: str) -> list[Written]:
    """Raises ValueError, with the reason, unless the whole text is calls."""
    body = body.strip()
    if re.match(r"call[:\s]", body):
        return [function_gemma.parse_call(body)]
    if body.startswith("<function"):
        return [(x[1], _read_arguments(x[2])) for x in _only_matches(_TAGGED, body)]
    if re.match(r"[\[\s]*\{", body):
        return [call for value in _read_values(body) for call in _calls_in(value)]
    if named := _NAMED.fullmatch(body):
        return [(named[1], _read_arguments(named[2]))]
    return list(_python_calls(body))


def _only_matches(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    at = 0
    while at < len(text):
        if not (found := pattern.match(text, at)):
            raise ValueError(f"expected a whole tag at {text[at : at + 20]!r}")
        yield found
        at = found.end()


def _read_arguments(text: str) -> dict[str, Any]:
    if (text := text.strip()).startswith("{"):
        return _as_arguments(text)
    return {x[1] or x[3]: x[2] if x[1] else x[4] for x in _only_matches(_PARAMETER, text)}


def _read_values(text: str) -> list[Any]:
    if text.startswith("{{"):  # Qwen 2.5's template once showed its example so.
        text = text[1:-1] if text.count("{") == text.count("}") else text[1:]
    values, at = [], 0
    try:
        while at < len(text):
            value, at = _JSON.raw_decode(text, at)
            values.append(value)
            at += len(next(_BETWEEN_VALUES.finditer(text, at))[0])
    except ValueError as error:
        try:
            return [_literal(_parse_python(text, "eval"))]
        except ValueError:
            raise error from None
    return values


def _as_arguments(arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):  # Models trained on OpenAI's logs encode them twice.
        [arguments] = _read_values(arguments.strip() or "{}")
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return arguments


def _calls_in(value: Any) -> list[Written]:
    if isinstance(value, list):
        return [call for item in value for call in _calls_in(item)]
    if not isinstance(value, dict):
        raise ValueError("expected an object with a name")
    for key in ("tool_calls", "tool_call", "function_call", "function"):
        if isinstance(value.get(key), dict | list):
            return _calls_in(value[key])
    name_key = next((key for key in _NAME_KEYS if isinstance(value.get(key), str)), None)
    if name_key is None:
        raise ValueError("expected an object with a name")
    arguments = next((value[key] for key in _ARGUMENT_KEYS if value.get(key) is not None), None)
    if arguments is None and value.keys() - {name_key, "type", "id", *_ARGUMENT_KEYS}:
        raise ValueError("expected `arguments`")
    return [(value[name_key], {} if arguments is None else _as_arguments(arguments))]


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        is_word = node.id in ("true", "false", "null")
        return ast.Constant(json.loads(node.id)) if is_word else node


def _parse_python(text: str, mode: str) -> Any:
    """Only parses: nothing that a model wrote is ever run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode=mode)
    except (SyntaxError, MemoryError) as error:
        raise ValueError("it is in no known form of call") from error


def _literal(node: ast.AST) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(_JsonWords().visit(node))))
    except (ValueError, TypeError) as error:
        raise ValueError("an argument is not a plain value") from error


def _python_calls(text: str) -> Iterator[Written]:
    for statement in _parse_python(text, "exec").body:
        whole = statement.value if isinstance(statement, ast.Expr) else statement
        for call in whole.elts if isinstance(whole, ast.List | ast.Tuple) else [whole]:
            if (
                isinstance(call, ast.Call)
                and ast.unparse(call.func) == "print"
                and len(call.args) == 1
            ):
                call = call.args[0]  # Gemma 3 wraps its calls so.
            if not isinstance(call, ast.Call):
                raise ValueError("it is in no known form of call")
            if call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError("an argument has no name")
            yield ast.unparse(call.func), {str(x.arg): _literal(x.value) for x in call.keywords}
