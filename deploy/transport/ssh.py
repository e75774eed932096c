"""Commands on a board, over SSH. The board needs `sh` and no SFTP."""

import os
import selectors
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from ...export.errors import SkdeployError
from .base import CHUNK_BYTES, LinkError, Outcome, Process, Transport
from .link import LINK_FAILURES, Link
from .login import PASSWORD_VARIABLE
from .remote_shell import AfterMarker, Batches, as_line, loader
from .ssh_config import resolve_route

_POLL_SECONDS = 0.05
_SECONDS_TO_CLOSE = 5
_PACKET = 1 << 15
_KILLED = 128 + 9


class SshProcess(Process):
    """A shell on a channel of its own, which runs the first line that it is sent."""

    def __init__(self, link: Link, token: str) -> None:
        self._sending = threading.Lock()
        self._link = link
        self._stdout, self._stderr = AfterMarker(token), AfterMarker(token)
        try:
            self._channel = link.execute(loader(token))
        except LINK_FAILURES as error:
            raise self._refused(str(error)) from error

    def send(self, data: bytes) -> bool:
        # Not `sendall`, which spins for ever once the input is closed.
        done = 0
        with self._sending, suppress(*LINK_FAILURES):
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

    def discard_errors(self) -> None:
        if self._channel.recv_stderr_ready():
            self._stderr.filter(self._channel.recv_stderr(CHUNK_BYTES))

    @property
    def is_open(self) -> bool:
        return not (self._channel.closed or self._channel.eof_received)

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
        self._spare: Future[SshProcess] | None = None
        # Opening a channel takes two round trips, so the next one is opened beside the guard's.
        with ThreadPoolExecutor(1) as opener:
            spare = opener.submit(SshProcess, self._link, self.token)
            try:
                self.session  # noqa: B018 (starts the guard, which answers our heartbeats)
            except BaseException:
                self._link.close()
                raise
        self._spare = spare
        assert isinstance(self._guard, SshProcess)
        self._shell = self._guard
        self._batches = Batches(self._shell, self._end_session)
        threading.Thread(target=self._beat, daemon=True).start()

    def start(self, command: str) -> Process:
        with self._turn:
            spare, self._spare = self._spare, None
            if spare and not spare.exception() and spare.result().is_open:
                process = spare.result()
            else:
                process = SshProcess(self._link, self.token)
            process.send(as_line(command))
            return process

    def close(self) -> None:
        # The board also cleans up once the link drops, so there is no need to wait for long.
        deadline = threading.Timer(_SECONDS_TO_CLOSE, self._link.cut, ["it did not close"])
        deadline.start()
        try:
            super().close()
        finally:
            deadline.cancel()
            self._link.close()

    def _run_all(self, commands: Sequence[str]) -> list[Outcome]:
        return self._batches.run(commands)

    def _end_session(self) -> LinkError:
        self._link.cut("the board ended the session")
        return self._link.lost()

    def _beat(self) -> None:
        while self._shell.send(b"\n"):
            if self._link.ended.wait(self._link.host.heartbeat_seconds):
                return
            # Unread answers would fill the channel's window in the end.
            if self._turn.acquire(blocking=False):
                self._shell.discard_errors()
                self._turn.release()
        self._end_session()
