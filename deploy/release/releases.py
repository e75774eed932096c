"""The releases on a board.

    REMOTE_DIR/skdeploy.json            the index: each kind's releases, the live one first
               skd                      the last runtime pushed; it finds releases by the index
               skd.skdeploy             marks it as ours to replace
               files/SHA256/NAME        a file, shared by every release that has it
               files/SHA256/NAME.part   its unfinished upload
               files/SHA256/NAME.skdeploy   marks both as ours to delete
               claims/PID.TOKEN.WHAT.skdeploy   a connection's lock, or a file that it is using
               cache/                   what runs keep

A release goes live by one rename of the index. There are no links, so any file system will do.
"""

import hashlib
import json
import random
import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from shlex import join, quote
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from ...boards.facts import Facts, facts_script, parse_facts
from ...export.arguments import checked
from ...export.errors import SkdeployError
from ..transport import CommandError, LinkError, Transport
from ..transport.base import script

DEFAULT_REMOTE_DIR = "~/skdeploy"
INDEX = "skdeploy.json"
LAYOUT = 1
RUNNER = "runner"
PROGRAM = "skd"

_STORED_PATH = re.compile(r"files/[0-9a-f]{64}/[^/]+")
_LOCK = "lock"
_LOCK_TRIES = 8


class StoredFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    name: Annotated[str, Field(pattern=r"^\w[\w.+-]*(/\w[\w.+-]*)*$")]
    size: int
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

    @property
    def path(self) -> str:
        return f"files/{self.sha256}/{PurePosixPath(self.name).name}"


class Release(BaseModel):
    """A bundle on a board, and the runner that it was checked with."""

    model_config = ConfigDict(frozen=True, extra="allow")

    id: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]
    """The bundle's."""
    kind: str
    model: str
    board: str
    weights: str
    pushed_at: str
    bundle_files: tuple[StoredFile, ...]
    runner: StoredFile | str
    """A file that `push` brought, or a program of the board's own."""
    runner_choice: str | None = None
    """What the user asked for."""
    runner_protocol: int = 0
    """The version of `skd connect` that the runner speaks; 0 if it is not our runtime."""
    runner_is_standalone: bool = False
    """Whether the runner has `run` and `check`, so that `PROGRAM` can hand the release to it."""

    @property
    def standalone_runner(self) -> StoredFile | None:
        is_ours = self.runner_is_standalone
        return self.runner if is_ours and isinstance(self.runner, StoredFile) else None

    @property
    def files(self) -> tuple[StoredFile, ...]:
        brought = (self.runner,) if isinstance(self.runner, StoredFile) else ()
        return self.bundle_files + brought


class Index(BaseModel):
    model_config = ConfigDict(extra="allow")

    layout: int
    releases: dict[str, list[Release]]
    """By kind, so that a speech model and a language model are live side by side."""
    rolled_back: dict[str, list[str]] = {}
    """By kind, the releases left by `rollback` since the last push."""

    @property
    def files(self) -> list[StoredFile]:
        every = (release for history in self.releases.values() for release in history)
        return [file for release in every for file in release.files]


class FileState(NamedTuple):
    state: str
    """ok, missing, truncated or damaged."""
    uploaded: int
    """The bytes of an unfinished upload."""


class Store:
    """A board's folder of releases."""

    @checked
    def __init__(self, transport: Transport, remote_dir: str | None = None) -> None:
        folder = remote_dir or DEFAULT_REMOTE_DIR
        if not folder.isprintable():
            raise SkdeployError(f"--remote-dir {folder!r} holds a control character. Remove it.")
        self.transport = transport
        relative = re.sub(r"^~(/+|$)", "", folder)
        self.root = str(PurePosixPath(transport.session.start_dir, relative))

    def __str__(self) -> str:
        return f"{self.transport.name}:{self.root}"

    def path(self, file: StoredFile) -> str:
        return f"{self.root}/{file.path}"

    def read_index(self) -> Index:
        return self.ask_index()()

    def ask_index(self) -> Callable[[], Index]:
        """Like every `ask_` method, this queues its command: see `Transport.ask`."""
        path = quote(f"{self.root}/{INDEX}")
        answer = self.transport.ask(f"if [ -e {path} ]; then echo found; cat {path}; fi")
        return lambda: self._parse_index(answer())

    def ask_facts(self) -> Callable[[], Facts]:
        answer = self.transport.ask(facts_script(self.root))
        return lambda: parse_facts(answer())

    def _parse_index(self, text: str) -> Index:
        if not text:
            return Index(layout=LAYOUT, releases={})
        try:
            values = json.loads(text.removeprefix("found"))
            if values["layout"] > LAYOUT:
                raise SkdeployError(
                    f"{self} has layout version {values['layout']}, from a later skdeploy. "
                    "Upgrade skdeploy, or choose another --remote-dir."
                )
            return Index.model_validate(values)
        except (ValueError, KeyError, TypeError) as error:
            raise SkdeployError(
                f"{self}/{INDEX} is damaged, or is not skdeploy's. "
                "Remove it and push again, or choose another --remote-dir."
            ) from error

    def write_index(self, index: Index, *, is_switch: bool = True) -> None:
        self.ask_write_index(index, is_switch=is_switch)()

    def ask_write_index(
        self, index: Index, program: StoredFile | None = None, *, is_switch: bool = True
    ) -> Callable[[], bool]:
        """First installs `program` as `PROGRAM`. The answer is False if the name is taken."""
        text = index.model_dump_json(indent=1)
        checksum = hashlib.sha256(text.encode()).hexdigest()
        answer = self._ask(
            ["flush_folders"],
            *([["install_program", program.path, program.sha256, PROGRAM]] if program else []),
            ["put", f"./{INDEX}", text],
            ["commit", f"./{INDEX}", checksum, "644"],
        )

        def confirm() -> bool:
            try:
                lines = answer()
            except (CommandError, LinkError) as error:
                if not is_switch:
                    raise
                raise type(error)(f"{error}\n{self._what_became_of(index)}") from error
            if "ok" not in lines:
                raise SkdeployError(f"{self}/{INDEX} did not arrive whole. Run the command again.")
            return "foreign" not in lines

        return confirm

    def _what_became_of(self, index: Index) -> str:
        """A command can fail after its rename."""
        try:
            is_written = self.read_index() == index
        except SkdeployError:
            return "The switch may have taken effect. `skdeploy status` shows what is live."
        if is_written:
            return "The switch took effect, but a power cut may undo it."
        return "The live release is unchanged."

    def ask_states(
        self, files: Sequence[StoredFile], depth: Literal["quick", "full"]
    ) -> Callable[[], list[FileState]]:
        """`quick` hashes only the files that were written to since they were last hashed."""
        answer = self._ask(*(["inspect", x.path, x.sha256, str(x.size), depth] for x in files))
        return lambda: [FileState(state, int(size)) for state, size in map(str.split, answer())]

    def ask_faults(
        self, files: Sequence[StoredFile], depth: Literal["quick", "full"]
    ) -> Callable[[], list[str]]:
        states = self.ask_states(files, depth)
        return lambda: [
            f"{file.name} is {state}"
            for file, (state, _) in zip(files, states(), strict=True)
            if state != "ok"
        ]

    def upload(
        self, file: StoredFile, source: Path, offset: int, on_sent: Callable[[int], None]
    ) -> bool:
        """Send `source` from `offset` on. False, with nothing kept, if the result is not `file`."""
        part = f"{self.path(file)}.part"
        self._call(["prepare", file.path])
        try:
            self.transport.write(part, source, offset=offset, on_sent=on_sent)
        except CommandError:
            # A full disk must not stay full.
            self._call(["rm", "-f", part])
            raise
        mode = "755" if file.name == RUNNER else "644"
        return bool(self._call(["commit", file.path, file.sha256, mode]))

    def ask_lock(self) -> Callable[[], bool]:
        """Tries once to keep other pushes and rollbacks out until this connection ends."""
        made = self.transport.ask(f"mkdir -p {quote(self.root + '/claims')}")
        ours = self._claim_name(_LOCK)
        claims = self._ask(["claim", ours], ["live_claims"])

        def is_locked() -> bool:
            made()
            # Each side claims, then looks for a rival; if both see one, both step back.
            if [name for name in claims() if name.endswith(f".{_LOCK}.skdeploy")] == [ours]:
                return True
            self._call(["rm", "-f", f"claims/{ours}"])
            return False

        return is_locked

    def lock(self) -> None:
        """Keep other pushes and rollbacks out until this connection ends."""
        for _ in range(_LOCK_TRIES):
            if self.ask_lock()():
                return
            time.sleep(random.uniform(0.05, 0.4))
        raise SkdeployError(
            f"Another push or rollback to {self} is in progress. Try again when it has ended; "
            "one that lost its link gives way within two minutes."
        )

    def hold(self, files: Iterable[StoredFile]) -> None:
        """Queues a command that keeps `files` from being pruned until this connection ends."""
        # Its failure does not matter: nobody can prune a read-only folder either.
        self._ask(*(["claim", self._claim_name(file.sha256)] for file in files))

    def ask_contents(self) -> Callable[[], list[str]]:
        return self._ask(["stored"], ["live_claims"])

    def prune(self, keep: Iterable[StoredFile], contents: list[str] | None = None) -> None:
        """Delete each file of ours that is neither in `keep` nor in use."""
        lines = self.ask_contents()() if contents is None else contents
        held = {line.split(".")[2] for line in lines if not line.startswith("files/")}
        unused = set(filter(_STORED_PATH.fullmatch, lines)) - {file.path for file in keep}
        if doomed := [path for path in unused if path.split("/")[1] not in held]:
            self._call(*(["discard", path] for path in doomed))

    def _claim_name(self, what: str) -> str:
        return f"{self.transport.session.guard_pid}.{self.transport.token}.{what}.skdeploy"

    def _call(self, *calls: list[str]) -> list[str]:
        return self._ask(*calls)()

    def _ask(self, *calls: list[str]) -> Callable[[], list[str]]:
        library = script("store", root=self.root, scratch=self.transport.session.scratch_dir)
        answer = self.transport.ask("\n".join([library, *map(join, calls)]))
        return lambda: answer().splitlines()
