"""From a prompt or a conversation to token ids."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from ...export.errors import SkdeployError
from .call_formats import FORMATS, HERMES, CallFormat
from .growing import GrowingText
from .messages import with_tool_prompt
from .template import ChatTemplate, Message
from .tokenizer import Tokenizer
from .tools import Tool, refuse_non_json, tool_names

# Openings that merge with the template's last token in different ways.
_PROBES = ("a", " 1", "\n?")
_QUESTION = {"role": "user", "content": "Hello"}


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many ids two sequences start with in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def opening(system: str | None) -> list[Message]:
    """A conversation before its first user turn."""
    return [] if system is None else [{"role": "system", "content": system}]


class Prompter:
    """The tokenizer and chat template in a bundle's or a checkpoint's folder."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer(folder)
        self.template = ChatTemplate(folder, self.tokenizer)
        self._ignores_tools: bool | None = None

    def ids(
        self,
        prompt: str,
        *,
        system: str | None = None,
        tools: Sequence[Tool] = (),
        raw: bool = False,
    ) -> list[int]:
        """One user turn; or plain text to continue, if `raw` or the model has no template."""
        if system is None and not tools:
            if raw or not self.template.exists:
                return self.tokenizer.encode(prompt)
        elif raw:
            raise SkdeployError(
                "A system prompt and tools go through the chat template, which `raw` skips."
            )
        return self.conversation_ids([*opening(system), {"role": "user", "content": prompt}], tools)

    def conversation_ids(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        growing: GrowingText | None = None,
        arguments: Mapping[str, Any] = {},
    ) -> list[int]:
        """With `growing`, text that it has seen is not tokenised again."""
        return self.encode(self.render(messages, tools, arguments), growing)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        arguments: Mapping[str, Any] = {},
    ) -> str:
        """A template that ignores tools gets our own prompt for them, unless the user wrote one."""
        if not self.template.mentions("developer"):
            messages = [
                {**x, "role": "system"} if x["role"] == "developer" else x for x in messages
            ]
        try:
            if tools and self.ignores(tools) and not _names_all(messages, tools):
                return self.template.render(with_tool_prompt(messages, tools), (), arguments)
            return self.template.render(messages, tools, arguments)
        except (SkdeployError, TypeError, ValueError, RecursionError):
            refuse_non_json(tools)
            raise

    def ignores(self, tools: Sequence[Tool]) -> bool:
        if self._ignores_tools is None:
            self._ignores_tools = self.template.render([_QUESTION], tools) == self.template.render(
                [_QUESTION]
            )
        return self._ignores_tools

    def call_format(self, tools: Sequence[Tool]) -> CallFormat:
        """Returns the format in which the template writes a call, or else Hermes's."""
        if self.ignores(tools):
            return replace(HERMES, between_calls=None)  # Such a model would not know when to stop.
        call = {
            "id": "a" * 9,
            "type": "function",
            "function": {"name": "probe", "arguments": {"a": 1}},
        }
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        written = ""
        with suppress(SkdeployError):
            written = "".join(self.template.render([_QUESTION, answer], tools).split())
        return next((x for x in FORMATS if "".join(x.frame("probe").split()) in written), HERMES)

    def encode(self, text: str, growing: GrowingText | None = None) -> list[int]:
        # The template writes BOS itself where the model wants one.
        if growing:
            return growing.encode(text)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def known_ids(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        growing: GrowingText | None = None,
        arguments: Mapping[str, Any] = {},
    ) -> list[int]:
        """The ids that the next prompt will start with, whatever the user or a tool says."""
        speakers = [{"role": "user"}]
        if messages and messages[-1].get("tool_calls"):
            speakers.append({"role": "tool", "name": "any"})
        prompts = []
        for speaker, probe in product(speakers, _PROBES):
            with suppress(SkdeployError):  # Some templates allow only a tool's result after a call.
                turn = speaker | {"content": probe}
                prompts.append(self.conversation_ids([*messages, turn], tools, growing, arguments))
        if not prompts:
            return []
        return prompts[0][: min(common_length(prompts[0], other) for other in prompts)]


def _names_all(messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
    """Whether the conversation's first message, the system prompt, lists the tools itself."""
    system = messages[0].get("content", "") if messages[0]["role"] == "system" else ""
    return all(
        re.search(rf"(?<!\w){re.escape(x)}(?!\w)", system, re.ASCII) for x in tool_names(tools)
    )
