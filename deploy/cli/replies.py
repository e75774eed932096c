"""Showing replies, and the chat on a terminal."""

import re
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from ...export.errors import SkdeployError
from ..language.chat import Chat, ChatFullError, Turn
from ..language.reply import Reply, Result
from ..text.detokenizer import Token
from ..transport.base import LinkError
from .common import for_stdout, note, print_json

_CHAT_HELP = "Ctrl-C stops a reply, /reset starts over, and /exit or Ctrl-D leaves."
_TOOL_HELP = "Give a tool's result as: /tool NAME RESULT"
_COMMAND = re.compile(r"/[a-z?]+")


@dataclass(frozen=True)
class Printer:
    """Puts the reply on stdout, and what is said about it on stderr."""

    streaming: bool
    as_json: bool
    with_tools: bool
    limit: int
    """The model's limit on positions."""

    def show(self, reply: Reply) -> Result:
        with reply:
            for token in reply if self.streaming else ():
                if self.as_json:
                    print_json(_token_fields(token))
                else:
                    print(for_stdout(token.text), end="", flush=True)
            result = reply.result()
        if self.as_json:
            print_json(result_fields(result, with_tools=self.with_tools))
        else:
            self._print_text(result)
        self._comment(result)
        return result

    def _print_text(self, result: Result) -> None:
        if result.text or not result.tool_calls:
            print("" if self.streaming else for_stdout(result.text), flush=True)
        for call in result.tool_calls:
            print_json(asdict(call))

    def _comment(self, result: Result) -> None:
        for warning in result.warnings:
            note(f"warning: {warning}")
        if result.schema_error:
            note(f"error: the reply does not satisfy the schema: {result.schema_error}")
        for call in result.malformed_tool_calls:
            note(f"warning: a malformed tool call was left as text: {call.reason}")
        if result.context_full:
            note(f"The reply was cut off at the model's limit of {self.limit} tokens.")
        elif result.finish_reason == "length":
            note(f"The reply was cut off at {len(result.token_ids)} tokens (--max-tokens).")
        if not self.as_json:
            note(_timings(result))


def _token_fields(token: Token) -> dict[str, Any]:
    fields: dict[str, Any] = {"token_id": token.id, "text": token.text}
    if token.is_reasoning:
        fields["is_reasoning"] = True
    if token.logprob is not None:
        others = [
            {"token_id": x.id, "text": x.text, "logprob": x.logprob} for x in token.alternatives
        ]
        fields |= {"logprob": token.logprob, "alternatives": others}
    return fields


def result_fields(result: Result, *, with_tools: bool) -> dict[str, Any]:
    fields = asdict(result) | {"logprobs": [*map(_token_fields, result.logprobs)]}
    if not with_tools:
        del fields["tool_calls"], fields["malformed_tool_calls"]
    return fields


def _timings(result: Result) -> str:
    cached = f" ({result.cached_tokens} cached)" if result.cached_tokens else ""
    seed = "" if result.seed is None else f", seed {result.seed}"
    speed = f" at {result.decode_tokens_per_s:.1f} tokens/s" if result.decode_tokens_per_s else ""
    return (
        f"[prompt {len(result.prompt_ids)} tokens{cached}, "
        f"first token after {result.first_token_s:.2f} s, "
        f"reply {len(result.token_ids)}{speed}{seed}]"
    )


def converse(chat: Chat, printer: Printer) -> None:
    """Answer each line typed, until the user leaves."""
    with suppress(ImportError):
        import readline  # Gives `input` line editing and history.

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one turn.
    usage = f"{_CHAT_HELP} {_TOOL_HELP}" if printer.with_tools else _CHAT_HELP
    note(usage)
    # Not `Thread.join`, which takes a thread for ended once Ctrl-C has interrupted it.
    is_idle = threading.Event()
    is_idle.set()
    while True:
        if is_idle.is_set():
            is_idle.clear()
            # Leaving does not wait for it: closing the deployment ends its runner.
            threading.Thread(target=_warm, args=[chat, is_idle], daemon=True).start()
        line = _read_line()
        if line is None or line.strip() in ("/exit", "/quit"):
            return
        try:
            is_idle.wait()
            if line.strip() == "/reset":
                chat.reset()
            elif _COMMAND.fullmatch(line.strip()):
                note(usage)
            elif line.strip():
                _answer(chat, printer, line)
        except KeyboardInterrupt:
            note("\nStopped.")


def _warm(chat: Chat, is_idle: threading.Event) -> None:
    try:
        with suppress(SkdeployError):  # The next turn will meet the fault, and report it.
            chat.warm()
    finally:
        is_idle.set()


def _read_line() -> str | None:
    try:
        return _prompt()
    except KeyboardInterrupt:  # It may have been meant for a reply that had just ended.
        note("\nCtrl-C again, or Ctrl-D, leaves.")
        return _prompt()


def _prompt() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ")
        print("> ", end="", file=sys.stderr, flush=True)
        return input()
    except EOFError:
        note("")
        return None


def _answer(chat: Chat, printer: Printer, line: str) -> None:
    try:
        printer.show(chat.stream(_turn(line)))
    except ChatFullError as error:
        note(f"{error} /reset starts over.")
    except LinkError:
        raise
    except SkdeployError as error:  # The conversation so far is worth keeping.
        note(f"error: {error}")


def _turn(line: str) -> Turn:
    words = line.split(maxsplit=2)
    if words[0] != "/tool":
        return line
    if len(words) < 3:
        raise SkdeployError(_TOOL_HELP)
    return {"role": "tool", "name": words[1], "content": words[2]}
