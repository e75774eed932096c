"""Commands on a board, over SSH. The board needs `sh` and no SFTP."""

import os
import selectors
import threading
from collections.abc import Iterator
from contextlib import suppress

from ...export.errors import SkdeployError
from .base import CHUNK_BYTES, SESSION_VARIABLE, Process, Transport
from .link import LINK_FAILURES, Link
from .login import PASSWORD_VARIABLE
from .ssh_config import resolve_route

_POLL_SECONDS = 0.05
_SECONDS_TO_CLOSE = 5
_PACKET = 1 << 15
_KILLED = 128 + 9


class _AfterMarker:
    """Drops what a login banner or a shell profile prints before our command starts."""

    def __init__(self, marker: bytes) -> None:
        self._marker = marker
        self.seen = False
        self.noise = b""

    def filter(self, data: bytes) -> bytes:
        if self.seen:
            return data
        self.noise, marker, rest = (self.noise + data).partition(self._marker)
        self.seen = bool(marker)
        return rest


class SshProcess(Process):
    def __init__(self, link: Link, command: str, token: str) -> None:
        self._link = link
        marker = f"skdeploy-{token}"
        self._stdout = _AfterMarker(f"{marker}\n".encode())
        self._stderr = _AfterMarker(f"{marker}\n".encode())
        # The command travels as the first line of stdin: dropbear limits a command's length, and
        # the login shell may not quote as sh does. A line cut short by the link never runs.
        # The loader is silent until then, as `Link.execute` needs.
        loader = (
            f"exec env {SESSION_VARIABLE}={token} sh -c 'IFS= read -r line || exit; "
            f'echo {marker}; echo {marker} >&2; eval "$(printf %b "$line")"\''
        )
        try:
            self._channel = link.execute(loader)
        except LINK_FAILURES as error:
            raise self._refused(str(error)) from error
        self.send(command.replace("\\", "\\\\").replace("\n", "\\n").encode() + b"\n")

    def send(self, data: bytes) -> bool:
        # Not `sendall`, which spins for ever once the input is closed.
        done = 0
        with suppress(*LINK_FAILURES):
            while done < len(data) and (sent := self._channel.send(data[done : done + _PACKET])):
                done += sent
        return done == len(data)

    def close_input(self) -> None:
        with suppress(*LINK_FAILURES):
            self._channel.shutdown_write()

    def output(self) -> Iterator[tuple[bytes, bytes]]:
        channel = self._channel
        with selectors.PollSelector() as selector:
            selector.register(channel, selectors.EVENT_READ)
            while True:
                ended = channel.eof_received or channel.closed
                printed = channel.recv(CHUNK_BYTES) if channel.recv_ready() else b""
                errors = channel.recv_stderr(CHUNK_BYTES) if channel.recv_stderr_ready() else b""
                if printed or errors:
                    yield self._stdout.filter(printed), self._stderr.filter(errors)
                elif ended:
                    return
                else:
                    # paramiko can lose a wake-up when both streams change at once.
                    selector.select(_POLL_SECONDS)

    def wait(self) -> int:
        status = self._channel.recv_exit_status()
        if status < 0 and self._link_is_down():
            raise self._link.lost()
        if not self._stdout.seen:
            said = (self._stdout.noise + self._stderr.noise).decode(errors="replace").strip()
            raise self._refused(said[-300:])
        # paramiko reports death by a signal as no status at all.
        return status if status >= 0 else _KILLED

    def close(self) -> None:
        with suppress(*LINK_FAILURES):
            self._channel.close()

    def _link_is_down(self) -> bool:
        # paramiko closes a dead connection's channels just before it marks it inactive.
        self._link.connection.join(0.5)
        return not self._link.connection.is_active()

    def _refused(self, said: str) -> SkdeployError:
        if self._link_is_down():
            return self._link.lost()
        return SkdeployError(
            f"{self._link.host.name} let us log in but would not run `sh`: {said}\n"
            "Check that the account has a shell, and no forced command or expired password."
        )


class SshTransport(Transport):
    def __init__(
        self, device: str, *, accept_host_key: bool = False, password: str | None = None
    ) -> None:
        route = resolve_route(device)
        super().__init__(device, silence_seconds=route[-1].silence_seconds)
        password = os.environ.get(PASSWORD_VARIABLE) if password is None else password
        self._link = Link(route, accept_host_key=accept_host_key, password=password)
        try:
            self.session  # noqa: B018 (starts the guard, which answers our heartbeats)
        except BaseException:
            self._link.close()
            raise
        beat = threading.Thread(target=self._beat, args=[self._guard], daemon=True)
        beat.start()

    def start(self, command: str) -> Process:
        with self._turn:
            return SshProcess(self._link, command, self.token)

    def close(self) -> None:
        # The board also cleans up once the link drops, so there is no need to wait for long.
        deadline = threading.Timer(_SECONDS_TO_CLOSE, self._link.cut, ["it did not close"])
        deadline.start()
        try:
            super().close()
        finally:
            deadline.cancel()
            self._link.close()

    def _beat(self, guard: Process) -> None:
        while guard.send(b"\n"):
            if self._link.ended.wait(self._link.host.heartbeat_seconds):
                return
        self._link.cut("the board ended the session")
