"""What the commands share: options, progress on stderr, and results on stdout."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...export.progress import Progress
from ..bundles.bundle import Bundle
from .settings import SETTINGS_FILE, STATE_FILE, Settings, remember, unbuilt_keys
from .terminal import harmless
from .terminal import note as note

if TYPE_CHECKING:
    from ..device.deployment import Deployment

BundleOption = Annotated[
    Path | None,
    typer.Option("--bundle", metavar="DIR", help="The bundle. Default: the last one built."),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="DEVICE",
        help="[user@]host[:port], an SSH alias, adb[:SERIAL], local or emulator. "
        "Default: the last push's.",
    ),
]
RemoteDirOption = Annotated[
    str | None,
    typer.Option("--remote-dir", metavar="DIR", help="The folder of releases on the board."),
]
RunnerOption = Annotated[
    str | None,
    typer.Option("--runner", metavar="PATH", help="A runner to use in place of the usual one."),
]
ThreadsOption = Annotated[
    int | None,
    typer.Option("--threads", metavar="N", min=1, help="Default: one for each big core."),
]
AcceptHostKeyOption = Annotated[
    bool, typer.Option("--accept-host-key", help="Trust an unknown host key, but no changed one.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_BYTES_FROM = 1 << 20
"""Totals this large count bytes."""


def for_stdout(text: str) -> str:
    return harmless(text, sys.stdout)


def print_json(value: object) -> None:
    print(json.dumps(value, default=str), flush=True)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, as plain text that is the same in a terminal and in a pipe."""
    cells = [[for_stdout(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def try_to_remember(**values: str | Path | None) -> None:
    """The build or push has succeeded, even if the working folder is read-only."""
    try:
        remember(**values)
    except OSError as error:
        note(
            f"warning: Could not write {STATE_FILE}: {error.strerror}. "
            "Give later commands their --bundle and --device."
        )


def open_bundle(settings: Settings) -> Bundle:
    bundle = Bundle.open(settings.bundle)
    if keys := unbuilt_keys(settings.bundle, bundle.manifest):
        note(
            f"warning: {settings.bundle} was not built with the {' and '.join(keys)} in "
            f"{SETTINGS_FILE}. `skdeploy build` brings it up to date."
        )
    return bundle


def connect_to(settings: Settings, progress: Progress, *, check: bool = True) -> "Deployment":
    """The settings' bundle on their device or, after a rollback, the release that is live."""
    from ..release.connection import connect

    bundle = open_bundle(settings)
    return connect(
        bundle,
        settings.device_for(bundle.manifest.profile),
        remote_dir=settings.remote_dir,
        runner=settings.runner,
        follow_rollback=True,
        check=check,
        progress=progress,
    )


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Report on stderr: a live bar on a terminal, and otherwise a line for each step."""
    if sys.stderr.isatty():
        bar = _Bar()
        try:
            yield bar.update
        finally:
            bar.finish()
        return
    seen: set[str] = set()

    def print_new_step(step: str, done: int, total: int) -> None:
        if step not in seen:
            seen.add(step)
            note(step)

    yield print_new_step


class _Bar:
    """A live line for each step so far."""

    def __init__(self) -> None:
        from rich import console, progress

        self._display = progress.Progress(
            progress.SpinnerColumn(finished_text="✓"),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[amount]}"),
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            redirect_stdout=False,
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._endless: progress.TaskID | None = None

    def update(self, step: str, done: int, total: int) -> None:
        if step not in self._tasks:
            self._end_endless_step()
            self._display.start()
            label = harmless(step, sys.stderr)
            self._tasks[step] = self._display.add_task(label, total=None, amount="")
        task = self._tasks[step]
        self._endless = None if total else task
        if total:
            self._display.update(task, completed=done, total=total, amount=_amount(done, total))

    def finish(self) -> None:
        if sys.exception() is None:
            self._end_endless_step()
        if self._tasks:
            self._display.stop()

    def _end_endless_step(self) -> None:
        """A step with no total is over when the next begins."""
        if self._endless is not None:
            self._display.update(self._endless, completed=1, total=1)


def _amount(done: int, total: int) -> str:
    if total >= _BYTES_FROM:
        return f"{done / 1e6:.0f}/{total / 1e6:.0f} MB"
    return f"{done}/{total}"
