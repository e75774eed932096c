"""JSON Schemas: reading them, and checking a reply or a call's arguments against one."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache, reduce
from operator import getitem
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from ...export.errors import SkdeployError
from .tools import MAX_FILE_BYTES, Tool

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

Schema = Mapping[str, Any] | type[BaseModel]

_TYPE_NAMES = {
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
}
_HOLDING_SCHEMAS = ("properties", "$defs", "definitions", "anyOf", "allOf", "oneOf", "prefixItems")
_DEEPEST = 64


def _validator(schema: object) -> "Validator":
    # These take a tenth of a second to import.
    from referencing import Registry

    # With a registry of our own, a $ref to another document is never fetched.
    return _validator_class()(schema, registry=Registry())  # type: ignore[no-any-return]


@cache
def _validator_class() -> Any:
    """Draft 2020-12's, with the two keywords of earlier drafts that it would ignore."""
    from jsonschema import Draft7Validator, Draft202012Validator, validators

    earlier = {
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
        "$recursiveRef": Draft202012Validator.VALIDATORS["$ref"],
    }
    return validators.extend(Draft202012Validator, earlier)  # type: ignore[no-untyped-call]


def _faults_of_schema(schema: object) -> list[Any]:
    kind = _validator_class()
    try:
        return list(kind(kind.META_SCHEMA, format_checker=kind.FORMAT_CHECKER).iter_errors(schema))
    except RecursionError as error:
        raise SkdeployError(f"The schema nests deeper than the limit of {_DEEPEST}.") from error
    except OverflowError as error:
        raise SkdeployError(f"A pattern in the schema cannot be used: {error}.") from error


def _as_json(schema: object, what: str) -> str:
    try:
        text = json.dumps(schema, allow_nan=False, separators=(",", ":"), default=dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise SkdeployError(f"{what} cannot be written as JSON: {error}.") from error
    if len(text) > MAX_FILE_BYTES:
        raise SkdeployError(f"{what} is larger than the limit of 1 MB.")
    return text


def schema_text(schema: Schema) -> str:
    """Returns a valid JSON Schema as the runtime takes it."""
    return _checked(
        _as_json(schema.model_json_schema() if isinstance(schema, type) else schema, "The schema")
    )


@lru_cache(maxsize=8)
def _checked(text: str) -> str:
    schema = json.loads(text)
    # OpenAI's wrappers have no keyword of a schema, and so would allow any reply.
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if faults := _faults_of_schema(schema):
        raise SkdeployError(f"The schema is not valid JSON Schema 2020-12: {_describe(faults[0])}.")
    return _as_json(schema, "The schema")


def _describe(fault: Any) -> str:
    place = "/".join(map(str, fault.absolute_path))
    return f"{place}: {fault.message[:200]}" if place else str(fault.message[:200])


def _check(validator: "Validator", value: object) -> None:
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    json.dumps(value, allow_nan=False)  # Raises for NaN and 1e999, which JSON cannot carry.
    try:
        fault = best_match(validator.iter_errors(value))  # type: ignore[arg-type]
    except Unresolvable as error:
        raise ValueError(f"the schema refers to {error.ref}, which it does not hold") from error
    if fault:
        raise ValueError(_describe(fault))


def read_value(answer: str, schema: Schema) -> Any:
    """Returns an answer's value, or the model's instance. Raises ValueError if it is not valid."""
    if isinstance(schema, type):
        return schema.model_validate_json(answer)
    value = json.loads(answer)
    _check(_validator(json.loads(schema_text(schema))), value)
    return value


def parameters_of(tool: Tool) -> dict[str, Any]:
    """Returns a tool's schema, mended: tools are written for models to read, and loosely."""
    given = tool["function"].get("parameters") or {"properties": {}}
    return _mended(_as_json(given, f"The tool {tool['function']['name']}"))


@lru_cache(maxsize=512)
def _mended(text: str) -> dict[str, Any]:
    schema: dict[str, Any] = json.loads(text)
    with suppress(RecursionError):  # The next line refuses such a schema.
        _respell(schema)
    while faults := _faults_of_schema(schema):
        # Later items and inner parts go first, so that the other paths stay true.
        for *parents, last in sorted({tuple(x.absolute_path) for x in faults}, reverse=True):
            holder: Any = reduce(getitem, parents, schema)
            if parents[-1:] == ["properties"] and holder[last] != {}:
                holder[last] = {}
            else:
                del holder[last]
    return schema


def _respell(schema: object) -> None:
    if not isinstance(schema, dict):
        return
    if isinstance(name := schema.get("type"), str):
        name = _TYPE_NAMES.get(name.lower(), name.lower())
        schema["type"] = (
            [name, "null"] if schema.get("nullable") is True and name != "null" else name
        )
    inner = [schema.get("items"), schema.get("additionalProperties")]
    for held in filter(None, map(schema.get, _HOLDING_SCHEMAS)):
        inner += held.values() if isinstance(held, dict) else held if isinstance(held, list) else []
    for each in inner:
        _respell(each)


def check_arguments(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns them with the schema's types where a model wrote those as strings.

    Raises ValueError if they do not satisfy it.
    """
    schema = parameters_of(tool) if tool["function"].get("parameters") else {}
    validator = _validator(schema)

    def typed(name: str, value: Any) -> Any:
        own = validator.evolve(schema=schema.get("properties", {}).get(name, {}))
        try:
            _check(own, value)
        except ValueError:
            with suppress(ValueError, AttributeError):
                word = value.strip()
                return json.loads(
                    {"True": "true", "False": "false", "None": "null"}.get(word, word)
                )
        return value

    arguments = {name: typed(name, value) for name, value in arguments.items()}
    _check(validator, arguments)
    return arguments
