"""The narrow interface to a device: run a shell command and stream it; write a file."""

import io
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from shlex import join, quote
from typing import NamedTuple, Self

from ...export.errors import SkdeployError

SESSION_VARIABLE = "SKDEPLOY_SESSION"
CHUNK_BYTES = 1 << 18


class LinkError(SkdeployError):
    """The device could not be reached, or stopped answering."""


class CommandError(SkdeployError):
    """A command on the device failed."""


@cache
def _script_text(name: str) -> str:
    lines = resources.files(__package__).joinpath(f"{name}.sh").read_text("utf-8").splitlines()
    return "\n".join(line.strip() for line in lines if not line.lstrip().startswith("#"))


def script(name: str, **variables: object) -> str:
    """The shell script `name`.sh from this folder, with `variables` set."""
    assignments = "".join(f"{key}={quote(str(value))}\n" for key, value in variables.items())
    return assignments + _script_text(name)


class Closing(ABC):
    """Something that a `with` block closes."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Process(Closing):
    """A running command. Closing it closes its stdin and stops listening."""

    @abstractmethod
    def send(self, data: bytes) -> bool:
        """Write to its stdin. False if it no longer reads; `wait` then tells why."""

    @abstractmethod
    def close_input(self) -> None: ...

    @abstractmethod
    def output(self) -> Iterator[tuple[bytes, bytes]]:
        """What it prints on stdout and on stderr, as it comes, until it closes both."""

    @abstractmethod
    def wait(self) -> int:
        """Its exit status, once `output` has ended."""


@dataclass(frozen=True)
class Session:
    """What the device keeps for one connection, and removes when that ends, however it ends."""

    guard_pid: int
    scratch_dir: str
    start_dir: str
    """Where commands start: the login folder of a board."""


class Outcome(NamedTuple):
    """What a finished command left."""

    status: int
    printed: bytes
    errors: bytes


class Transport(Closing):
    """A way to run `sh` commands on a device. Nothing that they start outlives it."""

    def __init__(self, name: str, *, silence_seconds: int = 0) -> None:
        self.name = name
        self.token = secrets.token_hex(12)
        self.launcher: list[str] = []
        """The words that go before a program built for the device."""
        self.environment: dict[str, str] = {}
        """What emulation adds to the environment of every command."""
        self._silence_seconds = silence_seconds
        self._guard: Process | None = None
        self._session: Session | None = None
        self._session_lock = threading.Lock()
        self._turn = threading.RLock()
        """Held through a short command: dropbear may hang up if one ends as another starts."""
        self._queued: list[tuple[str, list[Outcome]]] = []

    @abstractmethod
    def start(self, command: str) -> Process:
        """Start `command` in `sh`, with `token` in its environment as `SESSION_VARIABLE`."""

    def program_line(self, command: Sequence[str]) -> str:
        """The shell words that run a program built for the device."""
        return join([*self.launcher, *command])

    def run(self, command: str) -> str:
        """What `command` prints on stdout. Raises `CommandError` if it fails."""
        return self.ask(command)()

    def ask(self, command: str) -> Callable[[], str]:
        """Queues `command`, and returns a function that gives its output as `run` would.

        All queued commands run, in order and in one round trip, when any output is first needed.
        """
        answer = self._queue(command)
        return lambda: answer().decode(errors="replace")

    def flush(self) -> None:
        """Runs the queued commands now."""
        with self._turn:
            queued, self._queued = self._queued, []
            if queued:
                outcomes = self._run_all([command for command, _ in queued])
                for (_, result), outcome in zip(queued, outcomes, strict=True):
                    result.append(outcome)

    def read(self, path: str) -> bytes:
        return self._queue(f"cat {quote(path)}")()

    def write(
        self,
        path: str,
        source: bytes | Path,
        *,
        offset: int = 0,
        on_sent: Callable[[int], None] = lambda position: None,
    ) -> None:
        """Write `source` to `path`, whose first `offset` bytes are already there."""
        watched = f"{self.session.scratch_dir}/upload"  # See guard.sh.
        announce = f"printf %s {quote(path)} >{quote(watched)}"
        with (
            self._turn,
            source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as stream,
            self.start(f"{announce}; cat {'>>' if offset else '>'}{quote(path)}") as process,
        ):
            stream.seek(offset)
            while (chunk := stream.read(CHUNK_BYTES)) and process.send(chunk):
                on_sent(stream.tell())
            process.close_input()
            self._output_of(_finish(process), f"Could not write {path}")

    def remove_at_end(self, path: str) -> None:
        """Have the device delete the file at `path` when this connection ends, however it ends."""
        self.run(f"printf '%s\\n' {quote(path)} >>{quote(self.session.scratch_dir)}/claims")

    @property
    def session(self) -> Session:
        with self._session_lock:
            if self._session is None:
                self._session = self._start_guard()
            return self._session

    def close(self) -> None:
        guard, self._guard = self._guard, None
        if guard is None:
            return
        with guard, suppress(LinkError):
            guard.send(b"end\n")
            for _ in guard.output():
                pass

    def _queue(self, command: str) -> Callable[[], bytes]:
        result: list[Outcome] = []
        with self._turn:
            self._queued.append((command, result))

        def answer() -> bytes:
            if not result:
                self.flush()
            if not result:
                raise LinkError(f"A command on {self.name} was cut short. Run it again.")
            return self._output_of(result[0], "A command failed")

        return answer

    def _run_all(self, commands: Sequence[str]) -> list[Outcome]:
        outcomes = []
        for command in commands:
            with self.start(f"exec </dev/null\n{command}") as process:
                outcomes.append(_finish(process))
        return outcomes

    def _output_of(self, outcome: Outcome, failure: str) -> bytes:
        if status := outcome.status:
            said = outcome.errors.decode(errors="replace").strip()
            if "No space left" in said or "quota exceeded" in said:
                said = "the disk is full. Free some space, or choose another --remote-dir."
            raise CommandError(f"{failure} on {self.name}: {said or f'exit status {status}'}")
        return outcome.printed

    def _start_guard(self) -> Session:
        self._guard = self.start(script("guard", silence=self._silence_seconds))
        greeting = b""
        for printed, _ in self._guard.output():
            greeting += printed
            if greeting.count(b"\n") >= 3:
                pid, scratch_dir, start_dir = greeting.decode(errors="replace").split("\n")[:3]
                return Session(int(pid), scratch_dir, start_dir)
        self._guard.wait()
        raise SkdeployError(
            f"No temporary folder can be made on {self.name}. "
            "Make one of /dev/shm, /tmp and the home folder writable."
        )


def _finish(process: Process) -> Outcome:
    pieces = list(process.output())
    printed, errors = (b"".join(piece[stream] for piece in pieces) for stream in range(2))
    return Outcome(process.wait(), printed, errors)
