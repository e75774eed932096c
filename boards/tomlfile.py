"""Reading the TOML files that users write, with errors that name the file and the key."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from ..export.errors import SkdeployError

MAX_BYTES = 1 << 20

Model = TypeVar("Model", bound=BaseModel)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SkdeployError(f"{path} is larger than 1 MB, so it cannot be a settings file.")
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise SkdeployError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SkdeployError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        # The line's repr shows what the eye misses, such as a no-break space.
        at = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1 if at else -1]
        raise SkdeployError(
            f"{path} is not valid TOML: {error}.\nThe line is {line[:100]!r}.\n"
            "Write key = \"text\" with straight quotes, and a path with backslashes in 'single' "
            "ones. The file must be UTF-8."
        ) from error


def validate(model: type[Model], values: Mapping[str, Any], where: object) -> Model:
    """Check `values`, which came from `where`, and report every mistake in them."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        lines = [f"{where}: {_explain(model, detail)}" for detail in error.errors()]
        raise SkdeployError("\n".join(lines)) from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`."""
    return f"Did you mean '{difflib.get_close_matches(word.lower(), list(choices), 1, 0)[0]}'?"


def _explain(model: type[BaseModel], detail: Mapping[str, Any]) -> str:
    key = ".".join(part for part in detail["loc"] if isinstance(part, str))
    match detail["type"]:
        case "extra_forbidden" if (
            len(detail["loc"]) > 1 and detail["loc"][-1] in model.model_fields
        ):
            return f"'{detail['loc'][-1]}' belongs above the line [{detail['loc'][0]}]."
        case "extra_forbidden":
            return f"unknown key '{key}'. {suggest(key, _keys(model))}"
        case "missing":
            return f"'{key}' is missing."
        case "string_too_short":
            return f"'{key}' is empty."
        case "value_error":
            return str(detail["ctx"]["error"])
        case "int_type" | "float_type" | "bool_type" if isinstance(detail["input"], str):
            wanted = {"i": "a whole number", "f": "a number", "b": "true or false"}[
                detail["type"][0]
            ]
            return f"'{key}' is {detail['input']!r}, but should be {wanted}, without quotes."
        case "tuple_type" | "list_type":
            return f"'{key}' is {detail['input']!r}, but should be a list in [brackets]."
    return f"'{key}' is {detail['input']!r}, but {detail['msg'].removeprefix('Input ')}."


def _keys(model: type[BaseModel]) -> list[str]:
    """The model's keys, and those of its tables as `table.key`."""
    keys = [field.alias or name for name, field in model.model_fields.items()]
    for name, field in model.model_fields.items():
        for option in (field.annotation, *get_args(field.annotation)):
            if isinstance(option, type) and issubclass(option, BaseModel):
                keys += [f"{name}.{key}" for key in _keys(option)]
    return keys
