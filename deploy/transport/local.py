"""Commands on this computer."""

import os
import selectors
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from .base import CHUNK_BYTES, SESSION_VARIABLE, Process, Transport

_SECONDS_TO_END = 2


class ChildProcess(Process):
    """A program on this computer. `environment` adds to our own."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        # A session of its own keeps the terminal's Ctrl-C away: the caller decides what ends.
        self._child = subprocess.Popen(
            words,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
        assert self._child.stdin and self._child.stdout and self._child.stderr
        self._stdin = self._child.stdin
        self._outputs = (self._child.stdout, self._child.stderr)

    def send(self, data: bytes) -> bool:
        rest = memoryview(data)
        with suppress(BrokenPipeError):
            while rest and not self._stdin.closed:
                rest = rest[os.write(self._stdin.fileno(), rest) :]
        return not rest

    def close_input(self) -> None:
        self._stdin.close()

    def output(self) -> Iterator[tuple[bytes, bytes]]:
        with selectors.PollSelector() as selector:
            for stream in self._outputs:
                selector.register(stream, selectors.EVENT_READ)
            while selector.get_map():
                for key, _ in selector.select():
                    if not (data := os.read(key.fd, CHUNK_BYTES)):
                        selector.unregister(key.fileobj)
                    elif key.fileobj is self._outputs[0]:
                        yield data, b""
                    else:
                        yield b"", data

    def wait(self) -> int:
        status = self._child.wait()
        return status if status >= 0 else 128 - status

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        for stream in (self._stdin, *self._outputs):
            stream.close()
        try:
            self._child.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()


class LocalTransport(Transport):
    def __init__(self, name: str = "local") -> None:
        super().__init__(name)

    def start(self, command: str) -> Process:
        return ChildProcess(
            ["sh", "-c", command], self.environment | {SESSION_VARIABLE: self.token}
        )
