"""A conversation whose KV cache stays on the device."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from ...boards.protocol import Request
from ...export.arguments import checked
from ...export.errors import SkdeployError
from ..device.deployment import Deployment
from ..device.runtime import DEFAULT_DISK_MB, Reuse
from ..device.session import Session
from ..text.growing import GrowingText
from ..text.messages import read_messages
from ..text.prompt import common_length, opening
from ..text.template import Message
from ..text.tools import Tool, check_tools
from ..transport.base import Closing
from .options import Options, ReplyOptions, read_options
from .question import ask, leading_system, offered, prompter_of, reuse_for
from .reply import DEFAULT_MAX_TOKENS, Reply, Result

Turn = str | Message | Sequence[Message]
"""What the user says, or messages in transformers' format, such as the results of tools."""


class ChatFullError(SkdeployError):
    """The conversation leaves no room for a reply. It is unchanged, and `reset` empties it."""


class Chat(Closing):
    """A multi-turn chat. Each turn's ids are those of the whole conversation rendered anew.

    The arguments are those of `stream`. With `drop_oldest`, a full chat forgets its oldest turns.
    Use it from one thread, and close it when done.
    """

    @checked
    def __init__(
        self,
        deployment: Deployment,
        *,
        system: str | None = None,
        tools: Sequence[Tool] = (),
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        ignore_eos: bool = False,
        threads: int | None = None,
        prefix_cache_mb: float | None = DEFAULT_DISK_MB,
        speculation: bool = True,
        drop_oldest: bool = False,
        **options: Unpack[ReplyOptions],
    ) -> None:
        self._deployment, self._options, self._drop_oldest = deployment, options, drop_oldest
        self._defaults = read_options(options)
        self._bundle = deployment.bundle
        self._prompter = prompter_of(self._bundle)
        self._growing = GrowingText(self._prompter.tokenizer)
        self._tools = check_tools(tools)
        self._opening = opening(system)
        self._max_tokens = max_tokens
        self._ignore_eos = ignore_eos
        # A template that cannot serve this chat should say so before the user has typed.
        self._render([*self._opening, *read_messages("Hello")], self._defaults)
        self._shared: tuple[list[Message], list[int]] | None = None
        self._prefix_cache_mb = prefix_cache_mb
        self._session = Session(deployment, threads=threads, speculation=speculation)
        self._reply: Reply | None = None
        self.messages: list[Message] = list(self._opening)
        """The conversation so far. You may edit it between turns, to drop old ones for example."""

    def stream(self, turn: Turn, **options: Unpack[ReplyOptions]) -> Reply:
        """The reply to a turn, token by token. What was made of an interrupted reply is kept.

        `options` take the place of the chat's own, for this turn.
        """
        self._end_reply()
        chosen = read_options(self._options | options) if options else self._defaults
        earlier = self._earlier()
        whole = [*earlier, *read_messages(turn, earlier)]
        messages, limit = self._fitted(whole, chosen), self._bundle.manifest.max_positions
        text = self._render(messages, chosen)
        ids = self._prompter.encode(text + (chosen.begin or ""), self._growing)
        if len(ids) >= limit:
            raise ChatFullError(
                f"With this turn the chat has {len(ids)} tokens, but the model's limit is {limit}. "
                "Say less, or start a new chat."
            )
        question = ask(self._deployment, text, ids, offered(self._tools, chosen), chosen)
        if dropped := len(whole) - len(messages):
            question.warnings.append(
                f"The chat was full, and dropped its oldest {dropped} messages."
            )
        self._reply = Reply(
            self._bundle,
            self._session,
            question,
            max_tokens=self._max_tokens,
            ignore_eos=self._ignore_eos,
            reuse=self._reuse(ids, messages),
            after=lambda result: self._after_reply(messages, result),
        )
        return self._reply

    def send(self, turn: Turn, **options: Unpack[ReplyOptions]) -> Result:
        """The whole reply to a turn."""
        with self.stream(turn, **options) as reply:
            return reply.result()

    def warm(self) -> None:
        """Do now all the work that does not depend on the next turn. Call it when idle."""
        self._end_reply()
        earlier = self._earlier()
        known = self._known_ids(earlier)
        if 0 < len(known) < self._bundle.manifest.max_positions:
            list(self._session.run(Request(known, 0), reuse=self._reuse(known, earlier)))

    def reset(self) -> None:
        """Forget every turn, but not the system prompt or the tools."""
        self._end_reply()
        self.messages = list(self._opening)

    def close(self) -> None:
        self._end_reply()
        self._session.close()

    def _earlier(self) -> list[Message]:
        """The caller may have put anything in `messages`, such as another client's history."""
        return read_messages(self.messages) if self.messages else []

    def _render(self, messages: Sequence[Message], options: Options) -> str:
        return self._prompter.render(messages, offered(self._tools, options), options.arguments)

    def _fitted(self, messages: list[Message], options: Options) -> list[Message]:
        """Drops whole turns, and more than it must: what is left has to be computed again."""
        if not self._drop_oldest:
            return messages
        limit, kept = self._bundle.manifest.max_positions, leading_system(messages)
        room = min(self._max_tokens or DEFAULT_MAX_TOKENS, limit // 4)

        def length_from(start: int, growing: GrowingText | None = None) -> int:
            return len(
                self._prompter.encode(self._render(kept + messages[start:], options), growing)
            )

        starts = [at for at, message in enumerate(messages) if message["role"] == "user"]
        if not starts or length_from(len(kept), self._growing) + room <= limit:
            return messages
        fitting = bisect(starts, False, key=lambda at: length_from(at) + room <= limit * 3 // 4)
        return kept + messages[starts[min(fitting, len(starts) - 1)] :]

    def _known_ids(self, messages: Sequence[Message], *, is_growing: bool = True) -> list[int]:
        tools, growing = offered(self._tools, self._defaults), self._growing if is_growing else None
        return self._prompter.known_ids(messages, tools, growing, self._defaults.arguments)

    def _reuse(self, ids: Sequence[int], messages: Sequence[Message]) -> Reuse:
        system = leading_system(messages)
        if self._shared is None or self._shared[0] != system:
            self._shared = (
                system,
                self._known_ids(system, is_growing=False) if system or self._tools else [],
            )
        reuse = reuse_for(ids, self._shared[1], self._prefix_cache_mb)
        if self._bundle.manifest.can_rewind:
            return reuse
        # A reply that the template writes differently makes the state after it useless. Without
        # one that ends before the reply, every later turn would start from the beginning.
        return replace(reuse, stable=common_length(self._known_ids(self._earlier()), ids))

    def _after_reply(self, messages: list[Message], result: Result | None) -> None:
        if result and result.token_ids:
            self.messages = [*messages, _assistant(result)]

    def _end_reply(self) -> None:
        reply, self._reply = self._reply, None
        if reply:
            reply.close()


def _assistant(result: Result) -> Message:
    message: dict[str, Any] = {"role": "assistant", "content": result.text}
    if result.tool_calls:
        message["content"] = result.text.rstrip()  # The template writes the break before a call.
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in result.tool_calls
        ]
    return message
