"""Checks a public function's arguments against its annotations, so that a mistake is named."""

import functools
import inspect
import math
import os
import reprlib
from collections import abc
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import IO, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from .errors import SkdeployError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_LISTS = (abc.Sequence, abc.Collection)
_WORDS: dict[object, str] = {
    NoneType: "None",
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    Path: "a path",
    IO: "a stream",
    abc.Iterable: "an iterable",
    abc.Mapping: "a dict",
    abc.Callable: "a function",
    **dict.fromkeys(_LISTS, "a list"),
}
_PLURALS = {str: "strings", int: "numbers", str | Path: "strings or paths"}
_TRUE_WORDS = ("1", "true", "yes", "on")
_UNLIMITED = 2**31 - 1


class ArgumentError(SkdeployError, TypeError):
    """An argument has the wrong type."""


def checked(function: abc.Callable[_Parameters, _Result]) -> abc.Callable[_Parameters, _Result]:
    """Refuses arguments of the wrong type. What Python's own functions would take is taken."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError:
            return function(*arguments, **keywords)  # Python's message names the function.
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.annotation is parameter.empty or parameter.kind == parameter.VAR_KEYWORD:
                continue
            if value is None and _takes_none_for_default(parameter):
                value = parameter.default
            bound.arguments[name] = check_argument(name, value, parameter.annotation)
        return function(*bound.args, **bound.kwargs)

    return wrapper


def _takes_none_for_default(parameter: inspect.Parameter) -> bool:
    """Options and lists do. A device, a board or a model that is None is more likely a slip."""
    if parameter.default is parameter.empty:
        return False
    is_option = parameter.kind == parameter.KEYWORD_ONLY or parameter.default == ()
    return is_option and not any(_fits(None, x) for x in _alternatives(parameter.annotation))


def check_argument(name: str, value: object, annotation: object) -> object:
    """Returns the value, with 2.0 as 2 where a whole number is wanted."""
    kinds = _alternatives(annotation)
    if int in kinds and isinstance(value, float) and (value.is_integer() or value == math.inf):
        return _UNLIMITED if value == math.inf else int(value)
    if any(_fits(value, kind) for kind in kinds):
        return value
    # Released versions took these two, though no annotation said so.
    if name == "password" and isinstance(value, bytes):
        return value
    if name == "remote_dir" and isinstance(value, os.PathLike):
        return os.fspath(value)
    # A flag may come from the environment. Only text that Python takes for what it says will do.
    if bool in kinds and isinstance(value, str) and value.lower() in ("", *_TRUE_WORDS):
        return bool(value)
    wanted = " or ".join(dict.fromkeys(map(_describe, kinds)))
    given = type(value).__name__ if name == "password" else reprlib.repr(value)
    raise ArgumentError(f"{name} must be {wanted}, not {given}.")


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _fits(value: object, kind: Any) -> bool:
    origin = get_origin(kind) or kind
    if origin is Literal:
        return isinstance(value, str)  # The function's own message lists the choices.
    if origin is bool:
        return value is None or hasattr(value, "__bool__")  # The text "false" would be true.
    if origin is int:
        return hasattr(type(value), "__index__")
    if origin is float:
        return isinstance(value, Real) and not math.isnan(value)
    if origin is Path:
        return isinstance(value, os.PathLike)
    if origin is IO:
        return hasattr(value, "read")
    if origin in _LISTS:
        # A string would be taken letter by letter. An iterator's items cannot be looked at.
        if isinstance(value, str | bytes) or not isinstance(value, abc.Iterable):
            return False
        items = _alternatives(*get_args(kind))
        if not (isinstance(value, abc.Collection) and {str, int} & {*items}):
            return True  # Messages and tools have checks of their own, which say more.
        return all(any(_fits(each, item) for item in items) for each in value)
    if getattr(origin, "_is_protocol", False):
        return any(hasattr(value, name) for name in vars(origin) if not name.startswith("_"))
    return not isinstance(origin, type) or isinstance(value, origin)


def _describe(kind: Any) -> str:
    origin = get_origin(kind) or kind
    if origin is Literal:
        return f"one of {', '.join(get_args(kind))}"
    if origin in _LISTS and (plural := _PLURALS.get(get_args(kind)[0])):
        return f"a list of {plural}"
    name = str(getattr(origin, "__name__", origin))
    if name == "Graph":  # By name, since text runs need not load the tracer.
        return "the graph that trace gives"
    return _WORDS.get(origin) or f"{'an' if name[0] in 'AEIOU' else 'a'} {name}"
