"""Jinja's filters and tests and Python's methods, written in the board's builtins.

A recipe has the parameters of the function that it stands for, and returns a node. So Python binds
keywords and defaults here, and the board's builtins take a fixed list of arguments.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jinja2.filters
import jinja2.tests

from .template_nodes import (
    ARGUMENT,
    CAPTURED,
    NONE,
    Node,
    Op,
    UnsupportedError,
    builtin,
    constant,
    failure,
    literal,
    node,
)

Recipe = Callable[..., Node]

# Jinja's sandbox refuses these when they are called.
_MUTATORS = ("append", "clear", "extend", "insert", "pop", "remove", "setdefault", "sort", "update")


def apply(kind: str, name: str, listed: Sequence[Node], named: Mapping[str, Node]) -> Node:
    """Returns a "filter", "test" or "method" applied to its arguments, the subject first."""
    recipes, on_host = _KINDS[kind]
    if name not in recipes:
        if name in _MUTATORS if on_host is None else name not in on_host:
            return failure(f"there is no {kind} named {name}")
        raise UnsupportedError(f"the {kind} `{name}`")
    try:
        inspect.signature(recipes[name]).bind(*listed, **named)
    except TypeError as error:
        raise UnsupportedError(f"the {kind} `{name}` with these arguments ({error})") from error
    return recipes[name](*listed, **named)


def _plain(name: str, count: int = 1) -> Recipe:
    if count == 2:
        return lambda value, other, /: builtin(name, value, other)
    return lambda value, /: builtin(name, value)


def _on_string(name: str) -> Recipe:
    return lambda value, /: builtin(name, builtin("string", value))


def _lambda(body: Node, *captured: Node) -> Node:
    return node(Op.LAMBDA, body, node(Op.TUPLE, *captured) if captured else NONE)


def _follow(attribute: object, step: Callable[[Node], Node] = constant) -> Node:
    """Returns what a path like "function.name" leads to, from a lambda's argument."""
    path, found = literal(attribute, "an attribute"), ARGUMENT
    parts: list[str | int] = [] if path is None else [path]
    if isinstance(path, str):
        parts = [int(part) if part.isdecimal() else part for part in path.split(".")]
    for part in parts:
        found = step(builtin("[]", found, part))
    return found


def _key(found: Node, case_sensitive: object) -> Node:
    """The lambda that uses this key must capture `case_sensitive`."""
    folded = builtin("ignore case", found)
    if case_sensitive is False:
        return folded
    return node(Op.IF, builtin("[]", CAPTURED, 0), found, folded)


def _by_name(kind: str, subject: Node, listed: Sequence[Node], named: Mapping[str, Node]) -> Node:
    """Returns a lambda's body that applies the filter or test which `listed` starts with."""
    name, count = str(literal(listed[0], f"a {kind}'s name")), len(listed) - 1
    captured = [builtin("[]", CAPTURED, place) for place in range(count + len(named))]
    keywords = dict(zip(named, captured[count:], strict=True))
    return apply(kind, name, [subject, *captured[:count]], keywords)


def _map(value: Node, /, *listed: Node, **named: Node) -> Node:
    if listed:
        body = _by_name("filter", ARGUMENT, listed, named)
        return builtin("map", value, _lambda(body, *listed[1:], *named.values()))
    if named.keys() - {"default"} != {"attribute"}:
        raise UnsupportedError("the filter `map` with these arguments")
    body, default = _follow(named["attribute"]), named.get("default", NONE)
    if default != NONE:
        given = builtin("[]", CAPTURED, 0)
        mended = _follow(named["attribute"], lambda x: builtin("default", x, given, False))
        body = node(Op.IF, builtin("is none", given), body, mended)
    return builtin("map", value, _lambda(body, default))


def _select(keeps: bool, value: Node, attribute: object, /, *listed: Node, **named: Node) -> Node:
    subject = _follow(attribute)
    test = _by_name("test", subject, listed, named) if listed else subject
    body = test if keeps else builtin("not", test)
    return builtin("select", value, _lambda(body, *listed[1:], *named.values()))


def _select_items(keeps: bool, value: Node, /, *listed: Node, **named: Node) -> Node:
    return _select(keeps, value, None, *listed, **named)


def _by_key(name: str) -> Recipe:
    def recipe(value: Node, case_sensitive: object = False, attribute: object = None) -> Node:
        key = _key(_follow(attribute), case_sensitive)
        return builtin(name, value, _lambda(key, constant(case_sensitive)))

    return recipe


def _sort(
    value: Node, reverse: object = False, case_sensitive: object = False, attribute: object = None
) -> Node:
    path = literal(attribute, "an attribute")
    paths = path.split(",") if isinstance(path, str) else [path]
    key = node(Op.LIST, *(_key(_follow(each), case_sensitive) for each in paths))
    return builtin("sort", value, _lambda(key, constant(case_sensitive)), reverse)


def _dictsort(
    value: Node, case_sensitive: object = False, by: object = "key", reverse: object = False
) -> Node:
    place = {"key": 0, "value": 1}.get(str(literal(by, "an order")))
    if place is None:
        return failure("dictsort sorts by key or by value")
    key = _lambda(_key(_follow(place), case_sensitive), constant(case_sensitive))
    return builtin("sort", builtin("items", value), key, reverse)


def _default(value: Node, default_value: object = "", boolean: object = False) -> Node:
    return builtin("default", value, default_value, boolean)


def _join(value: Node, d: object = "", attribute: object = None) -> Node:
    return builtin("join", builtin("str", d), value, _lambda(builtin("str", _follow(attribute))))


def _replace(s: Node, old: Node, new: Node, count: Node = NONE) -> Node:
    texts = (builtin("str", text) for text in (s, old, new))
    return builtin("replace", *texts, -1 if count == NONE else count)


def _to_json(
    value: Node,
    ensure_ascii: object = False,
    indent: object = None,
    *,
    separators: object = None,
    sort_keys: object = False,
) -> Node:
    return builtin("tojson", value, ensure_ascii, indent, separators, sort_keys)


def _same_as(value: Node, other: Node) -> Node:
    tests = {NONE: "is none", constant(True): "is true", constant(False): "is false"}
    if other not in tests:
        raise UnsupportedError("`sameas` with something other than none, true or false")
    return builtin(tests[other], value)


def _has_remainder(remainder: int, value: Node, /, num: object) -> Node:
    return builtin("==", builtin("%", value, num), remainder)


def _strip(name: str) -> Recipe:
    return lambda value, chars=None, /: builtin(name, value, chars)


FILTERS: dict[str, Recipe] = {
    **{name: _plain(name) for name in ("abs", "first", "last", "length", "list", "reverse")},
    **{name: _plain(name) for name in ("safe", "string")},
    **{name: _on_string(name) for name in ("capitalize", "lower", "upper")},
    **{name: _by_key(name) for name in ("max", "min", "unique")},
    "count": _plain("length"),
    "d": _default,
    "default": _default,
    "dictsort": _dictsort,
    "float": lambda value, default=0.0: builtin("float", value, default),
    "indent": lambda s, width=4, first=False, blank=False: builtin(
        "indent", s, width, first, blank
    ),
    "int": lambda value, default=0: builtin("int", value, default),
    "items": _plain("generate items"),
    "join": _join,
    "map": _map,
    "reject": partial(_select_items, False),
    "rejectattr": partial(_select, False),
    "replace": _replace,
    "select": partial(_select_items, True),
    "selectattr": partial(_select, True),
    "sort": _sort,
    "sum": lambda value, attribute=None, start=0: builtin(
        "sum", value, _lambda(_follow(attribute)), start
    ),
    "tojson": _to_json,
    "trim": lambda value, chars=None: builtin("strip", builtin("string", value), chars),
}

_TYPE_TESTS = (
    "boolean callable defined false float integer iterable mapping none number sequence string "
    "true undefined"
)
_COMPARISONS = {
    "==": "== eq equalto",
    "!=": "!= ne",
    "<": "< lt lessthan",
    "<=": "<= le",
    ">": "> gt greaterthan",
    ">=": ">= ge",
    "in": "in",
}
TESTS: dict[str, Recipe] = {
    **{name: _plain(f"is {name}") for name in _TYPE_TESTS.split()},
    **{name: _plain(sign, 2) for sign, names in _COMPARISONS.items() for name in names.split()},
    "divisibleby": partial(_has_remainder, 0),
    "even": lambda value: _has_remainder(0, value, 2),
    "odd": lambda value: _has_remainder(1, value, 2),
    "sameas": _same_as,
}

METHODS: dict[str, Recipe] = {
    **{name: _plain(name) for name in ("capitalize", "lower", "splitlines", "upper")},
    **{name: _plain(name) for name in ("items", "keys", "values")},
    **{name: _plain(name, 2) for name in ("endswith", "find", "startswith")},
    **{name: _strip(name) for name in ("lstrip", "rstrip", "strip")},
    "get": lambda value, key, default=None, /: builtin("get", value, key, default),
    "join": lambda value, items, /: builtin("join", value, items, _lambda(ARGUMENT)),
    "replace": lambda value, old, new, count=-1, /: builtin("replace", value, old, new, count),
    "split": lambda value, /, sep=None, maxsplit=-1: builtin("split", value, sep, maxsplit),
}

_KINDS: dict[str, tuple[Mapping[str, Recipe], Mapping[str, object] | None]] = {
    "filter": (FILTERS, jinja2.filters.FILTERS),
    "test": (TESTS, jinja2.tests.TESTS),
    "method": (METHODS, None),
}
