"""One prompt, one reply."""

from collections.abc import Sequence
from typing import Unpack

from ...export.arguments import checked
from ...export.errors import SkdeployError
from ..device.deployment import Deployment
from ..device.runtime import DEFAULT_DISK_MB
from ..device.session import Session
from ..text.messages import read_messages
from ..text.prompt import opening
from ..text.template import Message
from ..text.tools import Tool, check_tools
from .options import ReplyOptions, read_options
from .question import ask, leading_system, offered, prompter_of, reuse_for
from .reply import DEFAULT_MAX_TOKENS, Reply, Result


@checked
def stream(
    deployment: Deployment,
    prompt: str | Sequence[Message],
    *,
    system: str | None = None,
    tools: Sequence[Tool] = (),
    raw: bool = False,
    max_tokens: int | None = DEFAULT_MAX_TOKENS,
    ignore_eos: bool = False,
    threads: int | None = None,
    prefix_cache_mb: float | None = DEFAULT_DISK_MB,
    speculation: bool = True,
    **options: Unpack[ReplyOptions],
) -> Reply:
    """The reply to a prompt or a conversation, token by token.

    The device starts at the first token asked for. Without `options`, decoding is greedy.

    The system prompt and tools are computed once and kept on the device for later runs, in at
    most `prefix_cache_mb` of its disk; with 0 or None they are kept only in memory.
    `speculation` changes only the speed.
    """
    prompter, chosen = prompter_of(deployment.bundle), read_options(options)
    tools, begin, known = offered(check_tools(tools), chosen), chosen.begin or "", []
    is_plain = raw or not (prompter.template.exists or tools or system is not None)
    if is_plain and isinstance(prompt, str):
        text, ids = prompt, prompter.ids(prompt + begin, system=system, tools=tools, raw=True)
    elif raw:
        raise SkdeployError("Messages go through the chat template, which `raw` skips.")
    else:
        messages = [*opening(system), *read_messages(prompt)]
        text = prompter.render(messages, tools, chosen.arguments)
        ids = prompter.encode(text + begin)
        if (shared := leading_system(messages)) or tools:
            known = prompter.known_ids(shared, tools, None, chosen.arguments)
    question = ask(deployment, text, ids, tools, chosen)
    session = Session(deployment, threads=threads, speculation=speculation)
    return Reply(
        deployment.bundle,
        session,
        question,
        max_tokens=max_tokens,
        ignore_eos=ignore_eos,
        reuse=reuse_for(ids[:-1], known, prefix_cache_mb),
        after=lambda result: session.close(),
    )


def generate(
    deployment: Deployment,
    prompt: str | Sequence[Message],
    *,
    system: str | None = None,
    tools: Sequence[Tool] = (),
    raw: bool = False,
    max_tokens: int | None = DEFAULT_MAX_TOKENS,
    ignore_eos: bool = False,
    threads: int | None = None,
    prefix_cache_mb: float | None = DEFAULT_DISK_MB,
    speculation: bool = True,
    **options: Unpack[ReplyOptions],
) -> Result:
    """The whole reply to a prompt. The arguments are those of `stream`."""
    with stream(
        deployment,
        prompt,
        system=system,
        tools=tools,
        raw=raw,
        max_tokens=max_tokens,
        ignore_eos=ignore_eos,
        threads=threads,
        prefix_cache_mb=prefix_cache_mb,
        speculation=speculation,
        **options,
    ) as reply:
        return reply.result()
