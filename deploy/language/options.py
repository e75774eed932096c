"""What a caller may ask of a reply, and the runtime's rules that follow from it."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypedDict

from pydantic import BaseModel, Field

from ...boards.tomlfile import validate
from ...export.errors import SkdeployError
from ..device.runtime import Rules
from ..text.call_formats import REASONING
from ..text.generation import Defaults
from ..text.prompt import Prompter
from ..text.schemas import Schema, parameters_of, schema_text
from ..text.tools import Tool, tool_names
from .preferences import Preferences


class ReplyOptions(TypedDict, total=False):
    """Keyword arguments of `generate`, `stream` and `Chat`. docs/replies.md explains them."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    think: bool | None
    template_args: Mapping[str, Any] | None
    tool_choice: str | None
    begin: str | None
    schema: Schema | None


class Options(Preferences):
    begin: str | None = Field(default=None, pattern=r"^[^\x00]*$")
    reply_schema: dict[str, Any] | type[BaseModel] | None = Field(default=None, alias="schema")

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of the chat template."""
        thinking = {} if self.think is None else {"enable_thinking": self.think}
        return thinking | (self.template_args or {})


def read_options(given: Mapping[str, Any]) -> Options:
    return validate(Options, given, "options")


def rules_for(
    options: Options, prompter: Prompter, tools: Sequence[Tool], awaited: str | None
) -> Rules:
    """`awaited` is the closer of reasoning that the prompt has opened."""
    filters = {
        key: value for key in ("top_k", "top_p", "min_p") if (value := getattr(options, key))
    }
    # A filter would do nothing to a greedy choice, so asking for one asks for sampling.
    temperature = float(bool(filters)) if options.temperature is None else options.temperature
    seed = secrets.randbits(32) if options.seed is None else options.seed
    rules = Rules(
        **({"temperature": temperature, "seed": seed, **filters} if temperature else {}),
        repetition_penalty=options.repetition_penalty or 0
        if options.repetition_penalty != 1
        else 0,
        presence_penalty=options.presence_penalty or 0,
        frequency_penalty=options.frequency_penalty or 0,
        logprobs=options.logprobs,
    )
    schema = None if options.reply_schema is None else schema_text(options.reply_schema)
    form = _call_form(options, prompter, tools)
    if not (schema or form):
        return rules
    opener = next(
        (
            x
            for x, closer in REASONING.items()
            if closer == awaited or prompter.template.mentions(x)
        ),
        "<think>",
    )
    form |= {
        "reasoning_opener": opener,
        "reasoning_closer": awaited or REASONING[opener],
        "is_reasoning": bool(awaited),
    }
    return replace(rules, schema=schema, reply_form=json.dumps(form), begun=options.begin)


def _call_form(options: Options, prompter: Prompter, tools: Sequence[Tool]) -> dict[str, Any]:
    choice, names = options.tool_choice, tool_names(tools)
    has_schema = options.reply_schema is not None
    if choice not in (None, "auto", "none") and not tools:
        raise SkdeployError(f"The tool choice {choice!r} needs tools. Give them with --tools.")
    if choice not in (None, "auto", "none", "required", *names):
        raise SkdeployError(
            f"The tool choice {choice!r} is not auto, none, required or one of {', '.join(names)}."
        )
    if not tools or (choice is None and not has_schema):
        return {}
    format, is_required = prompter.call_format(tools), choice not in (None, "auto")
    if not (is_required or has_schema or format.opener):
        return {}  # Nothing tells such a call from an answer until it is written.
    is_named = is_required and choice != "required"
    return {
        "format": {key: value for key, value in asdict(format).items() if value is not None},
        "tools": {
            x: parameters_of(tool)
            for x, tool in zip(names, tools, strict=True)
            if not is_named or x == choice
        },
        "required": is_required,
        "parallel": format.between_calls is not None and not is_named,
    }


def with_model_defaults(
    rules: Rules, options: Options, model: Defaults, *, can_apply: bool
) -> tuple[Rules, list[str]]:
    """Adds what generation_config.json asks of a greedy decode, and warns of what cannot be."""
    defaults, warnings = dict(model.fields), list(model.warnings)
    if options.repetition_penalty is not None:
        defaults.pop("repetition_penalty", None)
    if can_apply or not defaults:
        return replace(rules, **defaults), warnings
    lost = (
        "The model's generation_config.json sets repetition_penalty or suppress_tokens, "
        "which only our own runtime applies."
    )
    return rules, [*warnings, lost]
