"""From a prompt or a conversation to token ids."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from ...export.errors import SkdeployError
from .growing import GrowingText
from .template import ChatTemplate, Message
from .tokenizer import Tokenizer
from .tools import Tool, tool_names

# Openings that merge with the template's last token in different ways.
_PROBES = ("a", " 1", "\n?")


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
    ) -> list[int]:
        """With `growing`, text that it has seen is not tokenised again."""
        text = self.template.render(messages, tools)
        if tools and text == self.template.render(messages) and not _names_all(messages, tools):
            raise SkdeployError(
                "This model's chat template ignores tools, so the model would never see them. "
                "Use a model trained for tool calls, such as FunctionGemma or Qwen, or describe "
                "each tool in the system prompt."
            )
        # The template writes BOS itself where the model wants one.
        if growing:
            return growing.encode(text)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def known_ids(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        growing: GrowingText | None = None,
    ) -> list[int]:
        """The ids that the next prompt will start with, whatever the user or a tool says."""
        speakers = [{"role": "user"}]
        if messages and messages[-1].get("tool_calls"):
            speakers.append({"role": "tool", "name": "any"})
        prompts = []
        for speaker, probe in product(speakers, _PROBES):
            with suppress(SkdeployError):  # Some templates allow only a tool's result after a call.
                turn = speaker | {"content": probe}
                prompts.append(self.conversation_ids([*messages, turn], tools, growing))
        if not prompts:
            return []
        return prompts[0][: min(common_length(prompts[0], other) for other in prompts)]


def _names_all(messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
    """Whether the conversation's first message, the system prompt, lists the tools itself."""
    system = messages[0].get("content", "") if messages[0]["role"] == "system" else ""
    return all(name in system for name in tool_names(tools))
