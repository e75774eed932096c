"""`skdeploy run`: answer a prompt, chat, or transcribe."""

import fcntl
import io
import json
import sys
import termios
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ...export.errors import SkdeployError
from ..bundles.bundle import DEFAULT_BUNDLE, Bundle
from ..device.deployment import Deployment
from ..device.runtime import DEFAULT_DISK_MB
from ..language.chat import Chat
from ..language.completion import stream as stream_reply
from ..language.preferences import Preferences
from ..language.question import prompter_of
from ..language.reply import DEFAULT_MAX_TOKENS
from ..release.connection import connect
from ..text.schemas import schema_text
from ..text.tokenizer import MAX_CHARACTERS
from ..text.tools import load_tools, read_json_file
from ..transport import NO_PUSH
from .batch import read_lines, run_batch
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

_AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".m4a", ".raw", ".pcm")


def command(
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="[PROMPT]",
            help="Default: piped stdin, or a chat on a terminal. With --audio: names and spellings "
            "for Whisper to prefer.",
        ),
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
    tool_choice: Annotated[
        str | None,
        typer.Option(
            metavar="CHOICE",
            help="Hold calls to their schemas: auto, none, required or a tool's name.",
        ),
    ] = None,
    schema: Annotated[
        Path | None,
        typer.Option("--schema", metavar="FILE", help="A JSON Schema that the reply must satisfy."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="Sample. Default: 0, which is greedy.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Sample from the K likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(metavar="P", help="Sample from the likeliest tokens that add up to P."),
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(
            metavar="P", help="Sample from tokens at least P times as likely as the best."
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeats a sampled reply.")] = None,
    repetition_penalty: Annotated[
        float | None,
        typer.Option(metavar="R", help="Divides the logits of tokens seen. Default: the model's."),
    ] = None,
    presence_penalty: Annotated[
        float | None, typer.Option(metavar="X", help="Taken off the logits of tokens made.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, typer.Option(metavar="X", help="The same, for each time that they were.")
    ] = None,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="End the reply before this text. May be repeated."),
    ] = None,
    logprobs: Annotated[
        int | None,
        typer.Option(metavar="N", help="With --json: log-probabilities, and N alternatives."),
    ] = None,
    begin: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The reply's own first words.")
    ] = None,
    think: Annotated[
        bool | None, typer.Option("--think/--no-think", help="Set the template's enable_thinking.")
    ] = None,
    template_arg: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A variable of the chat template."),
    ] = None,
    drop_oldest: Annotated[
        bool | None,
        typer.Option(
            "--drop-oldest/--keep-oldest", help="Let a full chat forget its oldest turns."
        ),
    ] = None,
    batch: Annotated[
        Path | None,
        typer.Option(metavar="FILE.jsonl", help="Answer each line's request, as a line of JSON."),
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
    recordings: Annotated[
        list[str] | None,
        typer.Option(
            "--audio",
            metavar="FILE|-",
            help="Transcribe this, with a speech bundle. May be repeated.",
        ),
    ] = None,
    format: Annotated[
        Literal["text", "srt", "vtt"], typer.Option(help="For audio: text, or timed subtitles.")
    ] = "text",
    language: Annotated[
        str | None,
        typer.Option(metavar="CODE", help="Whisper: the spoken language. Default: detect it."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Answer a prompt, chat, or transcribe audio."""
    subtitles = None if format == "text" else format
    preferences = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "stop": stop or None,
        "logprobs": logprobs,
        "think": think,
        "tool_choice": tool_choice,
        "schema": schema,
        "template_args": dict(map(_read_template_arg, template_arg)) if template_arg else None,
    }
    if batch:
        _refuse_with(
            "--batch", {"a prompt": prompt, "--stream": stream, "--audio": recordings or None}
        )
    elif logprobs is not None and not as_json:
        raise typer.BadParameter("--logprobs needs --json.")
    if recordings:
        _check_recordings(recordings, prompt, None if as_json else subtitles)
        others = {"--raw": raw, "--ignore-eos": ignore_eos, "--begin": begin}
        others |= {f"--{key.replace('_', '-')}": x is not None for key, x in preferences.items()}
        _refuse_with("--audio", others | {"--system": system, "--tools": tools})
    elif language or subtitles:
        raise typer.BadParameter(f"--{'language' if language else 'format'} needs --audio.")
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
        tools=tools,
        language=language,
        drop_oldest=drop_oldest,
        **preferences,
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the locale cannot.
    if recordings:
        _transcribe(
            settings, recordings, prompt=prompt, subtitles=subtitles, stream=stream, as_json=as_json
        )
        return

    tool_list = load_tools(settings.tools) if settings.tools and not raw else []
    asked = settings.model_dump(include=set(Preferences.model_fields), exclude_none=True)
    asked |= {"begin": begin, "schema": _load_schema(settings.schema_file)}
    if batch:
        next(read_lines(batch), None)  # A missing file should not wait for the board.
    text = None if batch else _choose_prompt(prompt, raw=raw)
    built = None if _is_left_to_the_board(settings) else open_or_build(settings)
    options: dict[str, Any] = {
        "system": None if raw else settings.system,
        "tools": tool_list,
        "max_tokens": DEFAULT_MAX_TOKENS if settings.max_tokens is None else settings.max_tokens,
        "ignore_eos": ignore_eos,
        "threads": settings.threads,
        "prefix_cache_mb": prefix_cache_mb,
        "speculation": settings.speculation,
        **asked,
    }
    streaming = stream or (text is None and not as_json)
    with _connect(built, "language", settings) as deployment:
        live = deployment.bundle  # After a rollback it is not the one that was built last.
        printer = Printer(streaming, as_json, bool(tool_list), live.manifest.max_positions)
        if batch:
            raise typer.Exit(0 if run_batch(deployment, batch, options | {"raw": raw}) else 1)
        if text is None:
            with Chat(deployment, drop_oldest=settings.drop_oldest, **options) as chat:
                converse(chat, printer)
            return
        reply = stream_reply(deployment, text, raw=raw, **options)
        if not raw and not prompter_of(live).template.exists:
            note("This model has no chat template, so it continues the prompt as plain text.")
        if printer.show(reply).schema_error:
            raise typer.Exit(1)


def _read_template_arg(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name.isidentifier() and equals):
        raise typer.BadParameter(f"--template-arg takes NAME=VALUE, not {text!r}.")
    with suppress(ValueError):
        return name, json.loads({"True": "true", "False": "false"}.get(value, value))
    return name, value


def _load_schema(path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    schema = read_json_file(path, "schema")
    if not isinstance(schema, dict):
        raise SkdeployError(f"The schema file {path} must hold a JSON object.")
    try:
        schema_text(schema)
    except SkdeployError as error:
        raise SkdeployError(f"{path}: {error}") from error
    return schema


def _refuse_with(flag: str, others: dict[str, object]) -> None:
    for name, value in others.items():
        if value not in (None, False):
            raise typer.BadParameter(f"{flag} cannot be combined with {name}.")


def _names_recording(prompt: str) -> bool:
    with suppress(OSError):  # It is too long for a name.
        if Path(prompt).exists() and not Path(prompt).is_dir():
            return True
    return prompt == "-" or prompt.lower().endswith(_AUDIO_SUFFIXES)


def _check_recordings(recordings: list[str], prompt: str | None, subtitles: str | None) -> None:
    # `--audio a.wav b.wav` must not take the second file for a prompt.
    if prompt and _names_recording(prompt):
        raise typer.BadParameter(
            f"The prompt {prompt!r} names a file. Put --audio before each recording."
        )
    if subtitles and recordings[1:]:
        raise typer.BadParameter(
            f"--format {subtitles} takes one --audio, since subtitles are for one recording."
        )
    if recordings.count("-") > 1:
        raise typer.BadParameter("stdin can be read only once, but `--audio -` is repeated.")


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


def _transcribe(settings: Settings, recordings: list[str], **options: Any) -> None:
    from .transcribe import run_audio  # Text runs need not load the audio libraries.

    options |= settings.model_dump(include={"language", "max_tokens", "threads"})
    bundle = None if _is_left_to_the_board(settings) else open_bundle(settings)
    with _connect(bundle, "speech", settings) as deployment:
        if not run_audio(deployment, recordings, **options):
            raise typer.Exit(1)
