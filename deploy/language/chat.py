"""A conversation whose KV cache stays on the device."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...export.errors import SkdeployError
from ..device.deployment import Deployment
from ..text.prompt import opening
from ..text.template import Message
from ..text.tools import Tool, check_tools
from ..transport.base import Closing
from .context import Context
from .prefix_cache import DEFAULT_BUDGET_MB
from .reply import DEFAULT_MAX_TOKENS, Reply, Result, prompter_of

Turn = str | Message | Sequence[Message]
"""What the user says, or messages in transformers' format, such as the results of tools."""


class ChatFullError(SkdeployError):
    """The conversation leaves no room for a reply. It is unchanged, and `reset` empties it."""


class Chat(Closing):
    """A multi-turn chat. Each turn's ids are those of the whole conversation rendered anew.

    The arguments are those of `stream`. Use it from one thread, and close it when done.
    """

    def __init__(
        self,
        deployment: Deployment,
        *,
        system: str | None = None,
        tools: Sequence[Tool] = (),
        max_tokens: int = DEFAULT_MAX_TOKENS,
        ignore_eos: bool = False,
        threads: int | None = None,
        prefix_cache_mb: int = DEFAULT_BUDGET_MB,
    ) -> None:
        self._bundle = deployment.bundle
        self._prompter = prompter_of(self._bundle)
        self._tools = check_tools(tools)
        self._opening = opening(system)
        self._max_tokens = max_tokens
        self._ignore_eos = ignore_eos
        # A template that cannot serve this chat should say so before the user has typed.
        self._prompter.conversation_ids([*self._opening, _user("Hello")], self._tools)
        self._opening_to_share = bool(system or tools)
        self._context = Context(
            deployment, keep_turns=True, threads=threads, prefix_cache_mb=prefix_cache_mb
        )
        self._reply: Reply | None = None
        self.messages: list[Message] = list(self._opening)
        """The conversation so far. You may edit it between turns, to drop old ones for example."""

    def stream(self, turn: Turn) -> Reply:
        """The reply to a turn, token by token. What was made of an interrupted reply is kept."""
        self._end_reply()
        messages = [*self.messages, *_as_messages(turn)]
        ids = self._prompter.conversation_ids(messages, self._tools)
        limit = self._bundle.manifest.max_positions
        if len(ids) >= limit:
            raise ChatFullError(
                f"With this turn the chat has {len(ids)} tokens, but the model's limit is {limit}. "
                "Say less, or start a new chat."
            )
        self._reply = Reply(
            self._bundle,
            self._context,
            ids,
            tools=self._tools,
            max_tokens=self._max_tokens,
            ignore_eos=self._ignore_eos,
            before=self._before_reply,
            after=lambda result: self._after_reply(messages, result),
        )
        return self._reply

    def send(self, turn: Turn) -> Result:
        """The whole reply to a turn."""
        with self.stream(turn) as reply:
            return reply.result()

    def warm(self) -> None:
        """Do now all the work that does not depend on the next turn. Call it when idle."""
        self._end_reply()
        self._share_opening()
        known = self._known_ids()
        self._context.catch_up(known)
        self._context.stand_by(known)

    def reset(self) -> None:
        """Forget every turn, but not the system prompt or the tools."""
        self._end_reply()
        self.messages = list(self._opening)

    def close(self) -> None:
        self._end_reply()
        self._context.close()

    def _known_ids(self) -> list[int]:
        return self._prompter.known_ids(self.messages, self._tools)

    def _share_opening(self) -> None:
        if self._opening_to_share:
            self._context.share(self._prompter.known_ids(self._opening, self._tools))
            self._opening_to_share = False

    def _before_reply(self) -> None:
        self._share_opening()
        if not self._bundle.manifest.can_rewind:
            # A reply that the template writes differently makes its state useless. Without a
            # state that ends before the reply, every later turn would start further behind.
            self._context.catch_up(self._known_ids())

    def _after_reply(self, messages: list[Message], result: Result | None) -> None:
        if result is None or not result.token_ids:
            return
        self.messages = [*messages, _assistant(result)]
        with suppress(SkdeployError):  # The reply is whole; the next turn will meet the fault.
            self._context.stand_by(self._known_ids() or [*result.prompt_ids, *result.token_ids])

    def _end_reply(self) -> None:
        reply, self._reply = self._reply, None
        if reply:
            reply.close()


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _assistant(result: Result) -> Message:
    message: dict[str, Any] = {"role": "assistant", "content": result.text}
    if result.tool_calls:
        message["content"] = result.text.rstrip()  # The template writes the break before a call.
        message["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in result.tool_calls
        ]
    return message


def _as_messages(turn: Turn) -> list[Message]:
    if isinstance(turn, str):
        return [_user(turn)]
    return [turn] if isinstance(turn, Mapping) else list(turn)
