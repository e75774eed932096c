"""How commands reach a board's `sh`, over SSH and adb alike."""

import secrets
from collections.abc import Callable, Sequence
from shlex import quote

from .base import SESSION_VARIABLE, LinkError, Outcome, Process


def loader(token: str) -> str:
    """Returns the command that starts a shell, which prints a marker and runs one `as_line`.

    The script travels on stdin because dropbear and adb limit a command's length, and the login
    shell may not quote as sh does. A line cut short by the link never runs. The shell is silent
    until then, as `Link.execute` needs.
    """
    marker = f"skdeploy-{token}"
    return (
        f"exec env {SESSION_VARIABLE}={token} sh -c 'IFS= read -r line || exit; "
        f'echo {marker}; echo {marker} >&2; eval "$(printf %b "$line")"\''
    )


def as_line(command: str) -> bytes:
    """Escapes a script for `printf %b`."""
    return (
        command.replace("\\", "\\\\").replace("\n", "\\n").encode(errors="surrogateescape") + b"\n"
    )


class AfterMarker:
    """Drops what a login banner or a shell profile prints before our command starts."""

    def __init__(self, token: str) -> None:
        self._marker = f"skdeploy-{token}\n".encode()
        self.seen = False
        self.noise = b""

    def filter(self, data: bytes) -> bytes:
        if self.seen:
            return data
        self.noise, marker, rest = (self.noise + data).partition(self._marker)
        self.seen = bool(marker)
        return rest


class Batches:
    """Has the guard run short commands, in one round trip where a new shell would take three."""

    def __init__(self, guard: Process, on_end: Callable[[], LinkError]) -> None:
        self._shell, self._on_end = guard, on_end
        self._unfinished: tuple[bytearray, bytes] | None = None

    def run(self, commands: Sequence[str]) -> list[Outcome]:
        """A marker follows each command's output, and another its status and errors."""
        self._read_answer()  # One that was interrupted would mix its output with ours.
        marker = f"<{secrets.token_hex(12)}>"
        each = (
            """each() { said=$(printf %s "$1" | sh -c 'eval "$(cat)"' 2>&1 >&3 3>&-); """
            f'printf "{marker}%s %s{marker}" "$?" "$said"; }} 3>&1'
        )
        lines = [
            each,
            *(f"each {quote(command)}" for command in commands),
            f"echo '{marker}{marker}.'",
        ]
        self._shell.send(as_line("\n".join(lines)))
        self._unfinished = (bytearray(), f"{marker}{marker}.\n".encode())
        parts = self._read_answer().split(marker.encode())
        endings = (part.partition(b" ") for part in parts[1::2])
        return [
            Outcome(int(status), printed, errors)
            for _, printed, (status, _, errors) in zip(commands, parts[::2], endings, strict=False)
        ]

    def _read_answer(self) -> bytes:
        if self._unfinished is None:
            return b""
        answer, ending = self._unfinished
        for printed, _ in self._shell.output():
            answer += printed
            if answer.endswith(ending):
                self._unfinished = None
                return bytes(answer)
        self._shell.wait()
        raise self._on_end()
