"""One prompt, one reply."""

from collections.abc import Sequence

from ..device.deployment import Deployment
from ..device.runtime import DEFAULT_DISK_MB
from ..device.session import Session
from ..text.prompt import opening
from ..text.tools import Tool, check_tools
from .reply import DEFAULT_MAX_TOKENS, Reply, Result, prompter_of, reuse_for


def stream(
    deployment: Deployment,
    prompt: str,
    *,
    system: str | None = None,
    tools: Sequence[Tool] = (),
    raw: bool = False,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    ignore_eos: bool = False,
    threads: int | None = None,
    prefix_cache_mb: int = DEFAULT_DISK_MB,
    speculation: bool = True,
) -> Reply:
    """The greedy reply to a prompt, token by token. The device starts at the first one asked for.

    The system prompt and tools are computed once and kept on the device for later runs, in at
    most `prefix_cache_mb` of its disk; with 0 they are kept only in memory.
    `speculation` changes only the speed.
    """
    prompter, tools = prompter_of(deployment.bundle), check_tools(tools)
    ids = prompter.ids(prompt, system=system, tools=tools, raw=raw)
    known = prompter.known_ids(opening(system), tools) if system or tools else []
    session = Session(deployment, threads=threads, speculation=speculation)
    return Reply(
        deployment.bundle,
        session,
        ids,
        tools=tools,
        max_tokens=max_tokens,
        ignore_eos=ignore_eos,
        reuse=reuse_for(ids[:-1], known, prefix_cache_mb),
        after=lambda result: session.close(),
    )


def generate(
    deployment: Deployment,
    prompt: str,
    *,
    system: str | None = None,
    tools: Sequence[Tool] = (),
    raw: bool = False,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    ignore_eos: bool = False,
    threads: int | None = None,
    prefix_cache_mb: int = DEFAULT_DISK_MB,
    speculation: bool = True,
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
    ) as reply:
        return reply.result()
