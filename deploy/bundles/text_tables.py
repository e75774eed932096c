"""The tables with which a board takes text on its own, checked against the host's text.

A part that cannot be compiled, or that differs, is recorded as refused. The bundle then still runs
from the host, and `skd` gives the reason to whoever needs that part.
"""

import json
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...boards.runtime.text_checker import text_checker
from ...export.errors import SkdeployError
from ..text.generation import model_defaults
from ..text.prompt import Prompter
from ..text.tables.calls import call_settings
from ..text.tables.template import compile_template
from ..text.tables.tokenizer import compile_tokenizer
from ..text.tokenizer import Tokenizer
from .text_answers import template_answers, tokenizer_answers

REFUSED, UNCHECKED = "refused_on_board", "text_unchecked"
"""Keys of the manifest's `details`: the reason for each refused part, and for a skipped check."""

_VERSION = 1
_CHECKED = {"tokenizer": 400, "template": 60}
_SHIPPED = {"tokenizer": 48, "template": 8}
"""How many answers are compared in the build, and how many of those again on the board."""


def prepare_checker() -> None:
    """Starts to compile the program that checks the tables, so that it is ready before them."""

    def compile_it() -> None:
        with suppress(SkdeployError, OSError):  # The check tries again, and records the failure.
            text_checker()

    threading.Thread(target=compile_it, daemon=True).start()


def write_text_tables(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the tokenizer's table and `settings` to a bundle. Returns the manifest's details."""
    tables = _Tables(folder, dict(settings))
    with tables.part("tokenizer"):
        tables.add_tokenizer(Tokenizer(folder))
    return tables.finish()


def write_language_tables(folder: Path, vocab_size: int) -> dict[str, Any]:
    """The same, with all that a reply to a conversation needs."""
    tables, prompter = _Tables(folder, {}), None
    with tables.part("tokenizer"):
        prompter = Prompter(folder)
        tables.add_tokenizer(prompter.tokenizer)
    if prompter:
        with tables.part("template"):
            answers = partial(template_answers, prompter)
            tables.add("template", compile_template(prompter), answers)
        with tables.part("calls"):
            tables.settings["calls"] = call_settings(prompter)
    with tables.part("generation"):
        defaults, warnings = model_defaults(folder, vocab_size)
        tables.settings["generation"] = defaults | {"warnings": warnings}
    return tables.finish()


class _Tables:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.settings = settings
        self._folder = folder
        self._refused: dict[str, str] = {}
        self._answers: dict[str, list[str]] = {}

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        try:
            yield
        except SkdeployError as error:
            self._refuse(name, str(error))

    def add(self, name: str, table: bytes, answers: Callable[[int], list[str]]) -> None:
        self._answers[name] = answers(_CHECKED[name])
        self._path(name).write_bytes(table)

    def add_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.add("tokenizer", compile_tokenizer(tokenizer), partial(tokenizer_answers, tokenizer))

    def finish(self) -> dict[str, Any]:
        details: dict[str, Any] = {}
        try:
            self._check()
        except (SkdeployError, OSError) as error:
            details[UNCHECKED] = str(error).partition("\n")[0]
        self._write(_SHIPPED)
        return details | ({REFUSED: self._refused} if self._refused else {})

    def _check(self) -> None:
        if not self._write(_CHECKED):
            return
        command = [text_checker(), *sorted(self._folder.glob("*.table"))]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        for line in done.stdout.splitlines():
            name, _, difference = line.decode(errors="replace").partition(": ")
            self._refuse(name, difference)
        if done.returncode:
            for name in list(self._answers):
                self._refuse(name, f"its check ended with status {done.returncode}")

    def _refuse(self, name: str, reason: str) -> None:
        # The folder is a temporary one, and no bundle should depend on where it was built.
        self._refused[name] = reason.replace(str(self._folder), "the bundle")
        self._answers.pop(name, None)
        self._path(name).unlink(missing_ok=True)

    def _write(self, counts: Mapping[str, int]) -> bool:
        """Returns whether there are any answers."""
        settings = {"version": _VERSION, "refused": self._refused, **self.settings}
        self._path("settings").write_text(json.dumps(settings, separators=(",", ":")))
        lines = [x for name, answers in self._answers.items() for x in answers[: counts[name]]]
        self._path("answers").unlink(missing_ok=True)
        if lines:
            self._path("answers").write_text("".join(lines))
        return bool(lines)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.table"
