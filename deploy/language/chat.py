"""A conversation whose KV cache stays on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...boards.protocol import Request
from ...export.errors import SkdeployError
from ..device.deployment import Deployment
from ..device.runtime import DEFAULT_DISK_MB, Reuse
from ..device.session import Session
from ..text.growing import GrowingText
from ..text.prompt import common_length, opening
from ..text.template import Message
from ..text.tools import Tool, check_tools
from ..transport.base import Closing
from .reply import DEFAULT_MAX_TOKENS, Reply, Result, prompter_of, reuse_for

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
        prefix_cache_mb: int = DEFAULT_DISK_MB,
        speculation: bool = True,
    ) -> None:
        self._bundle = deployment.bundle
        self._prompter = prompter_of(self._bundle)
        self._growing = GrowingText(self._prompter.tokenizer)
        self._tools = check_tools(tools)
        self._opening = opening(system)
        self._max_tokens = max_tokens
        self._ignore_eos = ignore_eos
        # A template that cannot serve this chat should say so before the user has typed.
        self._prompter.conversation_ids([*self._opening, _user("Hello")], self._tools)
        self._opening_ids = self._known_ids(self._opening) if system or tools else []
        self._prefix_cache_mb = prefix_cache_mb
        self._session = Session(deployment, threads=threads, speculation=speculation)
        self._reply: Reply | None = None
        self.messages: list[Message] = list(self._opening)
        """The conversation so far. You may edit it between turns, to drop old ones for example."""

    def stream(self, turn: Turn) -> Reply:
        """The reply to a turn, token by token. What was made of an interrupted reply is kept."""
        self._end_reply()
        messages = [*self.messages, *_as_messages(turn)]
        ids = self._prompter.conversation_ids(messages, self._tools, self._growing)
        limit = self._bundle.manifest.max_positions
        if len(ids) >= limit:
            raise ChatFullError(
                f"With this turn the chat has {len(ids)} tokens, but the model's limit is {limit}. "
                "Say less, or start a new chat."
            )
        self._reply = Reply(
            self._bundle,
            self._session,
            ids,
            tools=self._tools,
            max_tokens=self._max_tokens,
            ignore_eos=self._ignore_eos,
            reuse=self._reuse(ids),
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
        known = self._known_ids(self.messages)
        if 0 < len(known) < self._bundle.manifest.max_positions:
            list(self._session.run(Request(known, 0), reuse=self._reuse(known)))

    def reset(self) -> None:
        """Forget every turn, but not the system prompt or the tools."""
        self._end_reply()
        self.messages = list(self._opening)

    def close(self) -> None:
        self._end_reply()
        self._session.close()

    def _known_ids(self, messages: Sequence[Message]) -> list[int]:
        return self._prompter.known_ids(messages, self._tools, self._growing)

    def _reuse(self, ids: Sequence[int]) -> Reuse:
        reuse = reuse_for(ids, self._opening_ids, self._prefix_cache_mb)
        if self._bundle.manifest.can_rewind:
            return reuse
        # A reply that the template writes differently makes the state after it useless. Without
        # one that ends before the reply, every later turn would start from the beginning.
        return replace(reuse, stable=common_length(self._known_ids(self.messages), ids))

    def _after_reply(self, messages: list[Message], result: Result | None) -> None:
        if result and result.token_ids:
            self.messages = [*messages, _assistant(result)]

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
