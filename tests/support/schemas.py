"""Seeded JSON Schemas of the keywords that the runtime enforces, each with instances."""

import json

TEXTS = ["", "a", "hall", "é\n", '"\\', "日本🙂", "a b/c"]
KEYS = ["a", "ab", "room", "é", "a b", 'q"', "on"]
PATTERNS = {
    "^[a-c]{2,4}$": ["ab", "cccc"],
    r"^\d+(-\w\w?)*$": ["7", "12-a_-b"],
    r"^(on|off)$|x\.y": ["on", 'a"x.y\n'],
    '^[^a-z]?é+"$': ['é"', '日éé"'],
    r"(a*)*\s$": [" ", "baa\t"],
}


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def generate(pick, depth=3):
    """Returns a schema, and a function that gives a valid instance in its order of keys."""
    kinds = [_integer, _number, _string, _pattern, _enum, _scalars, _unique]
    return pick.choice(
        kinds + [_array, _object, _object, _any_of, _all_of, _map] * 2 * (depth > 0)
    )(pick, depth - 1)


def document(pick):
    """Some are recursive, as pydantic writes them."""
    schema, make = generate(pick)
    if pick.random() < 0.8:
        return schema, make
    node = {"$ref": "#/$defs/a~1node"}
    properties = {"value": schema, "next": {"anyOf": [node, {"type": "null"}]}}
    definition = {"type": "object", "properties": properties, "required": ["value", "next"]}

    def chain():
        return {"value": make(), "next": chain() if pick.random() < 0.5 else None}

    return {"$defs": {"a/node": definition}, **node}, chain


def _some(pick, keywords):
    return {key: value for key, value in keywords.items() if pick.random() < 0.6}


def _bounds(pick, low, high, step):
    lower = pick.choice([{"minimum": low}, {"exclusiveMinimum": low - step}])
    return _some(pick, lower | pick.choice([{"maximum": high}, {"exclusiveMaximum": high + step}]))


def _integer(pick, depth):
    low = pick.choice([-1000, -12, -1, 0, 1, 9, 95, 10**17])
    high = low + pick.choice([0, 1, 7, 160, 20_000])
    return {"type": "integer", **_bounds(pick, low, high, 1)}, lambda: pick.choice(
        [low, high, pick.randint(low, high)]
    )


def _number(pick, depth):
    low = pick.choice([-100.5, -0.25, 0, 0.125, 3, 99.75])
    high = low + pick.choice([0, 0.0625, 1, 300])
    inner = [low, high, min(high, max(low, round(pick.uniform(low, high), 3)))]
    return {"type": "number", **_bounds(pick, low, high, 0.5)}, lambda: pick.choice(inner)


def _string(pick, depth):
    text = pick.choice(TEXTS)
    lengths = {"minLength": pick.randint(0, len(text)), "maxLength": len(text) + pick.randrange(3)}
    return {"type": "string", **_some(pick, lengths | {"format": "entity_id"})}, lambda: text


def _pattern(pick, depth):
    pattern = pick.choice(list(PATTERNS))
    return {"type": "string", "pattern": pattern}, lambda: pick.choice(PATTERNS[pattern])


def _enum(pick, depth):
    values = pick.sample([*TEXTS, 10, 100, -2.5, None, True], pick.randint(1, 5))
    if pick.random() < 0.3:
        return {"const": values[0]}, lambda: values[0]
    return {"enum": [*values, "too long a text"], "maxLength": 6}, lambda: pick.choice(values)


def _scalars(pick, depth):
    return {"type": ["boolean", "null", "number"]}, lambda: pick.choice(
        [True, False, None, 1e-7, -3e20]
    )


def _unique(pick, depth):
    values, least = pick.sample(TEXTS, 3), pick.randrange(4)
    schema = {"type": "array", "items": {"enum": values}, "uniqueItems": True, "minItems": least}
    return schema, lambda: pick.sample(values, pick.randint(least, 3))


def _array(pick, depth):
    prefix, (items, make) = (
        [generate(pick, depth) for _ in range(pick.choice([0, 0, 2]))],
        generate(pick, depth),
    )
    least, most = sorted(pick.choices(range(4), k=2))
    schema = {"type": "array", "items": items, **_some(pick, {"minItems": least, "maxItems": most})}
    makers = [*(each for _, each in prefix), make, make, make]
    schema |= {"prefixItems": [each for each, _ in prefix]} if prefix else {}
    return schema, lambda: [each() for each in makers[: pick.randint(least, most)]]


def _object(pick, depth):
    members = {key: generate(pick, depth) for key in pick.sample(KEYS, pick.randrange(4))}
    required = [key for key in members if pick.random() < 0.5]
    schema = {"type": "object", "properties": {key: x for key, (x, _) in members.items()}}
    schema |= {"required": required, **_some(pick, {"additionalProperties": False})}
    needed = list(required)
    if len(members) > 1 and pick.random() < 0.4:  # As Home Assistant asks for one of several.
        schema["anyOf"] = [{"required": [key]} for key in members]
        needed.append(pick.choice(list(members)))
    return schema, lambda: {
        k: x() for k, (_, x) in members.items() if k in needed or pick.random() < 0.5
    }


def _map(pick, depth):
    values, make = generate(pick, depth)
    schema = {
        "type": "object",
        "properties": {"a": {"type": "null"}},
        "additionalProperties": values,
    }
    return (
        schema,
        lambda: {"a": None} | {key: make() for key in pick.sample(KEYS[1:], pick.randrange(3))},
    )


def _any_of(pick, depth):
    branches = [generate(pick, depth) for _ in range(pick.randint(1, 3))]
    return {"anyOf": [each for each, _ in branches]}, lambda: pick.choice(branches)[1]()


def _all_of(pick, depth):
    schema, make = generate(pick, depth)
    return {"allOf": [{}, schema, {"maxItems": 3}], "title": "All"}, make
