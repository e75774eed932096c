"""`skdeploy run`: answer a prompt, chat, or transcribe."""

import fcntl
import io
import sys
import termios
from pathlib import Path
from typing import Annotated, Any

import typer

from ...export.errors import SkdeployError
from ..bundles.bundle import DEFAULT_BUNDLE, Bundle
from ..device.deployment import Deployment
from ..device.runtime import DEFAULT_DISK_MB
from ..language.chat import Chat
from ..language.completion import stream as stream_reply
from ..language.reply import DEFAULT_MAX_TOKENS, prompter_of
from ..release.connection import connect
from ..text.tokenizer import MAX_CHARACTERS
from ..text.tools import load_tools
from ..transport import NO_PUSH
from .build import open_or_build
from .common import (
    BundleOption,
    DeviceOption,
    JsonOption,
    RemoteDirOption,
    RunnerOption,
    ThreadsOption,
    note,
    open_bundle,
    show_progress,
)
from .replies import Printer, converse
from .settings import LOCAL, Settings, load_settings


def command(
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="[PROMPT]", help="Default: piped stdin, or a chat on a terminal."),
    ] = None,
    stream: Annotated[bool, typer.Option("--stream", help="Print tokens as they come.")] = False,
    bundle: BundleOption = None,
    device: DeviceOption = None,
    remote_dir: RemoteDirOption = None,
    runner: RunnerOption = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help=f"The longest reply. Default: {DEFAULT_MAX_TOKENS}."),
    ] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go past stop tokens.")] = False,
    threads: ThreadsOption = None,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="JSON schemas of tools to offer the model.")
    ] = None,
    prefix_cache_mb: Annotated[
        int,
        typer.Option(
            metavar="MB", min=0, help="Disk on the device for system prompts and tools; 0 for none."
        ),
    ] = DEFAULT_DISK_MB,
    speculation: Annotated[
        bool | None,
        typer.Option(
            "--speculation/--no-speculation",
            help="Check guessed tokens several at a time. The reply is the same. Default: yes.",
        ),
    ] = None,
    audio: Annotated[
        str | None, typer.Option(metavar="FILE|-", help="Transcribe this, with a speech bundle.")
    ] = None,
    language: Annotated[
        str | None,
        typer.Option(metavar="CODE", help="Whisper: the spoken language. Default: detect it."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Answer a prompt, chat, or transcribe audio."""
    if audio is not None:
        others = {"a prompt": prompt, "--raw": raw, "--ignore-eos": ignore_eos}
        _refuse_with("--audio", others | {"--system": system, "--tools": tools})
    elif language:
        raise typer.BadParameter("--language needs --audio.")
    if raw:
        _refuse_with("--raw", {"--system": system, "--tools": tools})
    settings = load_settings(
        bundle=bundle,
        device=device,
        remote_dir=remote_dir,
        runner=runner,
        threads=threads,
        max_tokens=max_tokens,
        system=system,
        speculation=speculation,
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the locale cannot.
    if audio is not None:
        _transcribe(settings, audio, language, stream=stream, as_json=as_json)
        return

    tool_list = load_tools(tools) if tools else []
    text = _choose_prompt(prompt, raw=raw)
    built = None if _is_left_to_the_board(settings) else open_or_build(settings)
    options: dict[str, Any] = {
        "system": None if raw else settings.system,
        "tools": tool_list,
        "max_tokens": DEFAULT_MAX_TOKENS if settings.max_tokens is None else settings.max_tokens,
        "ignore_eos": ignore_eos,
        "threads": settings.threads,
        "prefix_cache_mb": prefix_cache_mb,
        "speculation": settings.speculation,
    }
    streaming = stream or (text is None and not as_json)
    with _connect(built, "language", settings) as deployment:
        live = deployment.bundle  # After a rollback it is not the one that was built last.
        printer = Printer(streaming, as_json, bool(tool_list), live.manifest.max_positions)
        if text is None:
            with Chat(deployment, **options) as chat:
                converse(chat, printer)
            return
        reply = stream_reply(deployment, text, raw=raw, **options)
        if not raw and not prompter_of(live).template.exists:
            note("This model has no chat template, so it continues the prompt as plain text.")
        printer.show(reply)


def _refuse_with(flag: str, others: dict[str, object]) -> None:
    for name, value in others.items():
        if value not in (None, False):
            raise typer.BadParameter(f"{flag} cannot be combined with {name}.")


def _choose_prompt(argument: str | None, *, raw: bool) -> str | None:
    """The prompt, or None for a chat."""
    if argument is None and sys.stdin.isatty():
        if raw:
            raise typer.BadParameter("--raw needs a prompt, because a chat needs the template.")
        return None
    prompt = _read_stdin(raw=raw) if argument is None else argument
    if not prompt:
        raise SkdeployError('The prompt is empty. Give one as `skdeploy run "Hello"` or on stdin.')
    if argument is not None and _has_piped_text():
        note(
            "warning: the text on stdin is not read, because a prompt was given. To use both, "
            "pipe the text and give the instruction as --system."
        )
    return prompt


def _has_piped_text() -> bool:
    """Reads nothing, since stdin may belong to the script that calls us, and never waits."""
    try:
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except (AttributeError, OSError):  # It is closed, or is /dev/null.
        return False


def _read_stdin(*, raw: bool) -> str:
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read(MAX_CHARACTERS + 2)
    except UnicodeError as error:
        raise SkdeployError(
            "The prompt on stdin is not UTF-8 text. Convert it, for example with `iconv`."
        ) from error
    # `echo hi | skdeploy run` should equal `skdeploy run hi`; raw text is taken as it is.
    return text if raw else text.removesuffix("\n")


def _is_left_to_the_board(settings: Settings) -> bool:
    """Whether a board is named, and there is no bundle here to compare its live release with."""
    is_board = settings.device is not None and settings.device not in NO_PUSH
    return is_board and settings.bundle == DEFAULT_BUNDLE and not settings.bundle.exists()


def _connect(bundle: Bundle | None, kind: str, settings: Settings) -> Deployment:
    device = settings.device_for(bundle.manifest.profile) if bundle else str(settings.device)
    with show_progress() as progress:
        deployment = connect(
            bundle,
            device,
            kind=kind,
            remote_dir=settings.remote_dir,
            runner=settings.runner,
            follow_rollback=True,
            progress=progress,
        )
    manifest = deployment.bundle.manifest
    where = {LOCAL: "this computer", "emulator": "the emulator"}.get(device, device)
    note(f"Running {manifest.model} on {where} ({manifest.profile.name}, {manifest.weights}).")
    if device != "emulator":
        for warning in deployment.warnings:
            note(f"warning: {warning}")
    return deployment


def _transcribe(
    settings: Settings, audio: str, language: str | None, *, stream: bool, as_json: bool
) -> None:
    from .transcribe import run_audio  # Text runs need not load the audio libraries.

    bundle = None if _is_left_to_the_board(settings) else open_bundle(settings)
    with _connect(bundle, "speech", settings) as deployment:
        run_audio(
            deployment,
            audio,
            language=language,
            stream=stream,
            as_json=as_json,
            max_tokens=settings.max_tokens,
            threads=settings.threads,
        )
