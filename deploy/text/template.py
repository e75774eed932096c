"""Chat templates, found and rendered as transformers does it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...export.errors import SkdeployError
from .files import read_settings, read_text
from .past_calls import keeping_calls
from .tokenizer import Tokenizer
from .tools import Tool

Message = Mapping[str, Any]
"""A turn in transformers' format: `role`, `content`, and maybe `tool_calls` or `name`."""


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._folder = folder
        self._special_tokens = tokenizer.special_tokens
        sources = (
            _from_files(folder)
            or _from_settings(tokenizer.settings)
            or _from_settings(read_settings(folder / "chat_template.json"))  # A processor's.
        )
        self._sources = {name: keeping_calls(source) for name, source in sources.items()}

    @property
    def exists(self) -> bool:
        return bool(self._sources)

    def mentions(self, word: str) -> bool:
        return any(word in source for source in self._sources.values())

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        arguments: Mapping[str, Any] = {},
    ) -> str:
        """The conversation, followed by the opening of the assistant's turn."""
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise SkdeployError(
                f"The model in {self._folder} has no default chat template, so it cannot take a "
                "system prompt, tools or a chat. Give it a plain prompt with --raw, or add "
                "chat_template.jinja to the checkpoint and build again."
            )
        try:
            return _compile(self._sources[name]).render(
                messages=[_without_nulls(message) for message in messages],
                tools=list(tools) or None,
                documents=None,
                add_generation_prompt=True,
                **{**self._special_tokens, **arguments},
            )
        except Exception as error:  # A template is a program and can fail in any way.
            raise SkdeployError(
                f"The chat template in {self._folder} failed on this conversation: {error}"
            ) from error


def _without_nulls(message: Message) -> Message:
    return {key: value for key, value in message.items() if value is not None}


def _from_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    paths.setdefault("default", folder / "chat_template.jinja")
    return {name: read_text(path) for name, path in paths.items() if path.is_file()}


def _from_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    saved = settings.get("chat_template") or {}
    if isinstance(saved, str):
        return {"default": saved}
    if isinstance(saved, list):
        return {entry["name"]: entry["template"] for entry in saved}
    return dict(saved)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and adds nothing to it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **rest: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **rest)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(source)
