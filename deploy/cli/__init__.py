"""The `skdeploy` command. Each subcommand is the function `command` of the module of its name."""

import functools
import gc
import importlib
import io
import os
import select
import signal
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Annotated, Any, NoReturn

import typer

from ...export.errors import SkdeployError
from .terminal import note

COMMANDS = (
    "build",
    "push",
    "run",
    "serve",
    "pack",
    "export",
    "boards",
    "doctor",
    "verify",
    "bench",
    "status",
    "rollback",
)
_DEBUG = "--debug"


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit: 0 for success, 1 for an error, 2 for wrong usage."""
    if sys.platform == "win32":
        sys.exit("error: skdeploy needs Linux or macOS. On Windows, install and run it in WSL.")
    words, debug = _take_debug(list(sys.argv[1:] if arguments is None else arguments))
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The locale may lack a name's characters.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(ending, _unwind)
    try:
        # Importing only the chosen command keeps start-up short.
        chosen = words[:1] if words and words[0] in COMMANDS else COMMANDS
        _application([] if words == ["--version"] else chosen)(words, prog_name="skdeploy")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if debug:
            raise
        note(f"error: {_describe(error)}")
        sys.exit(1)


def _open_closed_streams() -> None:
    """cron and init may start us without one. It then reads as empty, and takes what is written."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            # It gets the free descriptor, which a socket or a pipe of ours would otherwise take.
            stream = open(os.devnull, mode, errors="replace")  # noqa: PTH123, SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def _take_debug(words: list[str]) -> tuple[list[str], bool]:
    """--debug may stand before or after the command."""
    end = words.index("--") if "--" in words else len(words)
    return [word for word in words[:end] if word != _DEBUG] + words[end:], _DEBUG in words[:end]


def _unwind(number: int, frame: FrameType | None) -> NoReturn:
    """Leave through the `with` blocks, which stop runners and remove partial files."""
    sys.exit(128 + number)


def _describe(error: Exception) -> str:
    if isinstance(error, SkdeployError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, RuntimeError) and "home directory" in str(error):  # from pathlib
        return "A path starts with ~NAME, and that user has no home folder. Did you mean ~/NAME?"
    if isinstance(error, MemoryError):
        return "This machine ran out of memory."
    return (
        f"{type(error).__name__}: {error}\n"
        f"This is a bug in skdeploy. Run again with {_DEBUG} for the traceback."
    )


def _application(commands: Sequence[str]) -> typer.Typer:
    application = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    application.callback()(_options)
    for name in commands:
        application.command(name)(_ending_with_its_reader(_import_command(name)))
    return application


def _import_command(name: str) -> Callable[..., None]:
    """Imports leave no garbage, and looking for some takes a quarter of their time."""
    gc.disable()
    try:
        command: Callable[..., None] = importlib.import_module(f".{name}", __name__).command
    finally:
        gc.freeze()
        gc.enable()
    return command


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"skdeploy {version('skdeploy')} (IREE {version('iree-base-compiler')})")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    debug: Annotated[bool, typer.Option(_DEBUG, help="Show a traceback with an error.")] = False,
) -> None:
    """Put language and speech models on small Linux boards."""


def _ending_with_its_reader(command: Callable[..., None]) -> Callable[..., None]:
    """Make `skdeploy run | head` a success, and any other broken pipe an error."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        try:
            command(**options)
            sys.stdout.flush()
        except BrokenPipeError as error:
            if not _reader_has_left():
                raise SkdeployError("The connection to the device broke.") from error
            # Python flushes stdout once more on its way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    return wrapper


def _reader_has_left() -> bool:
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))
