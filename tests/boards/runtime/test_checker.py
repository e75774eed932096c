"""The board checks values against schemas as jsonschema does, or refuses to."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from skdeploy.deploy.text.schemas import parameters_of
from skdeploy.deploy.text.tool_calls import parse_reply
from tests.boards.runtime.library import EFFORT, INVALID, UNSUPPORTED
from tests.boards.runtime.reading import read_on_board
from tests.support import schemas
from tests.support.replies import tagged

NUMBERS = [0, -0.0, 1, 1.0, 2, 3, -4, 0.1, 0.3, 1.5, 2**53, 2**53 + 1, 2.0**53, -(10**18), 1e18]
STRINGS = ["", "a", "ab", "ab\n", "b", "12", "true", " None ", "[1]", "x.y", "on", "é", "🙂🙂"]
PATTERNS = ["", "^a", "b$", "^(a|é)*$", "^.{2}$", "[^a-b]", "^[0-9]+$|x\\.y", "(a?){3}b"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
COUNTS = [f"{end}{x}" for end in ("min", "max") for x in ("Length", "Items", "Properties")]


def any_value(pick, depth=2):
    kind = pick.randrange(5 if depth else 3)
    if kind < 3:
        return pick.choice((NUMBERS, STRINGS, [None, True, False])[kind])
    items = [any_value(pick, depth - 1) for _ in range(pick.randrange(4))]
    return items if kind == 3 else {pick.choice(STRINGS[:5]): item for item in items}


def any_schema(pick, depth=2, references=()):
    """Has the keywords that the grammar leaves to the checker too."""

    def inner():
        return (
            any_schema(pick, depth - 1, references) if pick.random() < 0.9 else pick.random() < 0.5
        )

    def several():
        return [inner() for _ in range(pick.randint(1, 3))]

    def names():
        return pick.sample(STRINGS[:5], pick.randrange(3))

    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers = [
        lambda: {"type": pick.choice([pick.choice(TYPES), pick.sample(TYPES, 3)])},
        lambda: {"enum": [any_value(pick, 1) for _ in range(6)]},
        lambda: {"const": any_value(pick, 1)},
        lambda: {pick.choice(bounds): pick.choice(NUMBERS)},
        lambda: {"multipleOf": pick.choice([2, 3, 0.1, 0.5, 2.0])},
        lambda: {pick.choice(COUNTS): pick.choice([0, 1, 2.0])},
        lambda: {"pattern": pick.choice(PATTERNS), "format": "email"},
        lambda: {"uniqueItems": pick.random() < 0.8},
        lambda: {"required": names()},
        lambda: {"dependentRequired": {key: names() for key in names()}},
        *(lambda x=x: {"$ref": x} for x in references),
    ]
    holders = ["items", "additionalProperties", "propertyNames", "not"]
    makers += [
        lambda: {pick.choice(holders): inner()},
        lambda: {"prefixItems": several(), "items": inner()},
        lambda: {pick.choice(["allOf", "anyOf", "oneOf"]): several()},
        lambda: {key: inner() for key in pick.sample(["if", "then", "else"], 2)},
        lambda: {"contains": inner(), pick.choice(["minContains", "maxContains", "x"]): 2},
        lambda: {pick.choice(["properties", "dependentSchemas"]): {x: inner() for x in names()}},
        lambda: {"patternProperties": {pick.choice(PATTERNS[1:]): inner()}},
    ] * (2 if depth else 0)
    return {k: v for make in pick.sample(makers, pick.randint(1, 3)) for k, v in make().items()}


def compare(cases):
    """Returns how many are valid, and how many the board would not judge."""
    requests = [{"schema": schema, "pieces": [json.dumps(value)]} for schema, value in cases]
    valid = unjudged = 0
    for (schema, value), result in zip(cases, read_on_board(requests), strict=True):
        assert "error" not in result, schema
        if "cannot be checked here" in result.get("schema_error", ""):
            assert not json.dumps(value, ensure_ascii=False).isascii()
            unjudged += 1
            continue
        assert ("parsed" in result) == Draft202012Validator(schema).is_valid(value), (schema, value)
        assert json.dumps(result.get("parsed", value)) == json.dumps(value)
        valid += "parsed" in result
    return valid, unjudged


def test_schemas_of_clients_are_checked_as_by_jsonschema():
    pick = random.Random(0)
    made = [schemas.document(pick) for _ in range(400 * EFFORT)]
    cases = [
        (schema, value)
        for schema, make in made
        for value in (make(), make(), pick.choice(made)[1](), any_value(pick))
    ]
    valid, unjudged = compare(cases)
    assert len(cases) / 2 <= valid < len(cases) * 0.8 and unjudged < len(cases) / 100


def test_every_keyword_is_checked_as_by_jsonschema():
    pick, cases = random.Random(0), []
    for _ in range(500 * EFFORT):
        schema = any_schema(pick, references=["#/$defs/a~1%20b", "#/$defs/c/allOf/1"])
        schema["$defs"] = {"a/ b": any_schema(pick, 1), "c": {"allOf": [{}, any_schema(pick, 0)]}}
        cases += [(schema, any_value(pick)) for _ in range(6)]
    valid, unjudged = compare(cases)
    assert len(cases) / 4 < valid < len(cases) * 0.75 and not unjudged


def loosened(pick, schema):
    """Respells and breaks a schema as the authors of tools do."""
    if isinstance(schema, list):
        return [loosened(pick, each) for each in schema]
    if not isinstance(schema, dict) or "type" not in schema:
        return schema
    faults = [
        {"type": pick.choice(["STRING", "int", "Float", "bool", "tuple", "dict", "any", ["str"]])},
        {"nullable": True},
        {pick.choice(["required", "enum", "items", "minimum", "title", "anyOf"]): True},
        {pick.choice(["minLength", "multipleOf", "properties", "pattern"]): -1},
        {"required": ["a", "a"], "allOf": [], "items": [{}]},
        {"properties": {"a": "string"}, "$defs": {"a": 1}},
    ]
    inner = {key: loosened(pick, x) for key, x in schema.items() if key in ("items", "anyOf")}
    if "properties" in schema:
        inner["properties"] = {key: loosened(pick, x) for key, x in schema["properties"].items()}
    return schema | inner | (pick.choice(faults) if pick.random() < 0.5 else {})


def test_a_tool_is_mended_and_its_arguments_are_typed_as_on_the_host():
    pick, requests = random.Random(0), []
    for _ in range(120 * EFFORT):
        schema, make = schemas.generate(pick, 1)
        parameters = {"type": "dict", "properties": {"a": loosened(pick, schema)}}
        tools = [{"function": {"name": "f", "parameters": parameters}}]
        values = [make(), json.dumps(make()), str(make()), any_value(pick)]
        calls = [tagged(json.dumps({"name": "f", "arguments": {"a": x}})) for x in values]
        requests.append({"tools": tools, "tool_choice": "required", "pieces": calls})
    for request, result in zip(requests, read_on_board(requests), strict=True):
        tools = request["tools"]
        assert json.loads(result["reply_form"])["tools"] == {"f": parameters_of(tools[0])}
        if not any("cannot be checked here" in call["reason"] for call in result["malformed"]):
            expected = [x.arguments for x in parse_reply("".join(request["pieces"]), tools).calls]
            assert json.dumps([x["arguments"] for x in result["calls"]]) == json.dumps(expected)


def test_what_cannot_be_checked_is_refused_by_name():
    refused = [
        {"unevaluatedProperties": False},
        {"unevaluatedItems": False},
        {"$dynamicRef": "#a"},
        {"$id": "inner"},
        {"pattern": "(?=a)"},
        {"patternProperties": {"\\p{L}": {}}},
        *({"$ref": x} for x in ["other.json", "#a", "#/$defs/a", "#/properties", "#/x/y"]),
    ]
    outer = [{"properties": {"a": each}, "x": {"y": {}}} for each in refused]
    tools = [{"tools": [{"function": {"name": "f", "parameters": each}}]} for each in outer]
    results = read_on_board([*({"schema": each} for each in outer), *tools])
    for [keyword], result in zip(refused * 2, results, strict=True):
        assert result["status"] == UNSUPPORTED and f"`{keyword}`" in result["error"]
    assert "the tool f" in results[-1]["error"]
    for result in read_on_board([{"schema": {"type": "str"}}, {"schema": {"anyOf": [1]}}]):
        assert result["status"] == INVALID and "not valid JSON Schema" in result["error"]


_TWICE = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}


@pytest.mark.parametrize(
    ("schema", "answer", "reason"),
    [
        ({"properties": {"on": {"type": "boolean"}}}, '{"on": 1}', "on: the value does not"),
        ({}, "[1e999]", "too large"),
        ({}, "[1] and so on", "not valid JSON"),
        ({"$ref": "#"}, "1", "limit of 256"),
        (
            {"$defs": _TWICE | {"40": {}}, "$ref": "#/$defs/0"},
            f'"{"a" * 9999}"',
            "limit of 20000000",
        ),
        ({"not": {"pattern": "\\w"}}, '"é"', "cannot be checked here"),
        ({"pattern": "[^\\s]"}, '"\\u001c"', "cannot be checked here"),
        ({"not": {"pattern": "."}}, '"\\r"', "cannot be checked here"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_answer_without_a_value_says_why(schema, answer, reason):
    request = {"schema": schema, "pieces": [answer]}
    whole, cut = read_on_board([request, request | {"is_cut": True}])
    assert "parsed" not in whole and reason in whole["schema_error"]
    assert "cut off" in cut["schema_error"]


def test_any_json_may_be_given_as_a_schema():
    pick, requests = random.Random(0), []

    def damaged(value):
        if pick.random() < 0.05:
            return pick.choice([any_value(pick), "#", "#/properties/a", "#/%", "#/items/~"])
        if isinstance(value, dict):
            return {key: damaged(each) for key, each in value.items()}
        return [damaged(each) for each in value] if isinstance(value, list) else value

    for _ in range(500 * EFFORT):
        schema, value = damaged(any_schema(pick, references=["#"])), any_value(pick)
        tools = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
        requests.append({"schema": schema, "pieces": [json.dumps(value)]})
        requests.append({"tools": tools, "pieces": [f"f(a={value!r})"]})
    statuses = {result.get("status") for result in read_on_board(requests)}
    assert statuses == {None, INVALID, UNSUPPORTED}
