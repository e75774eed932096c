"""Carries TCP connections from this computer to a server on the device, over one command's stdin
and stdout. boards/runtime/program/serve/relay.c is the other end, and describes the frames."""

import itertools
import select
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from ...export.errors import SkdeployError
from ..transport import Process
from ..transport.base import Closing

_HEAD = struct.Struct("<IHH")
_OPEN, _DATA, _END, _CLOSE = range(4)
_PIECE_BYTES = 1 << 15
_LOOK_MILLISECONDS = 200
_PATIENCE_SECONDS = 30


def _in_background(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="skdeploy-tunnel", daemon=True)
    thread.start()
    return thread


class Tunnel(Closing):
    """The relay's addresses are in the order of `listeners`. `on_end` is called if it stops."""

    def __init__(
        self, relay: Process, listeners: Sequence[socket.socket], on_end: Callable[[str], None]
    ) -> None:
        self._relay, self._on_end = relay, on_end
        self._sending = threading.Lock()
        self._numbers = itertools.count(1)
        self._inboxes: dict[int, SimpleQueue[bytes]] = {}
        """What the server has sent on each connection. Empty bytes end it."""
        self._has_ended = threading.Event()
        self._stop, self._stopped = socket.socketpair()
        self._acceptor = _in_background(self._accept, listeners)
        _in_background(self._receive)

    def close(self) -> None:
        self._has_ended.set()
        self._stop.close()
        self._acceptor.join()
        self._stopped.close()
        for inbox in list(self._inboxes.values()):
            inbox.put(b"")

    def _send(self, number: int, kind: int, data: bytes = b"") -> None:
        with self._sending, suppress(SkdeployError):  # `_receive` reports a lost link.
            if not self._has_ended.is_set():
                self._relay.send(_HEAD.pack(number, kind, len(data)) + data)

    def _accept(self, listeners: Sequence[socket.socket]) -> None:
        while self._stopped not in (ready := select.select([self._stopped, *listeners], [], [])[0]):
            for listener in ready:
                try:
                    client, _ = listener.accept()
                except OSError:  # It has left already, or we have no file to spare.
                    self._has_ended.wait(_LOOK_MILLISECONDS / 1000)
                    continue
                _in_background(self._carry, client, listeners.index(listener))

    def _carry(self, client: socket.socket, address: int) -> None:
        number, inbox = next(self._numbers), SimpleQueue[bytes]()
        self._inboxes[number] = inbox
        self._send(number, _OPEN, bytes([address]))
        client.settimeout(_PATIENCE_SECONDS)
        writer = _in_background(_write_all, client, inbox)
        with client:
            with suppress(OSError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._read_all(client, number, writer)
            self._send(number, _CLOSE)
            del self._inboxes[number]
            inbox.put(b"")
            writer.join()

    def _read_all(self, client: socket.socket, number: int, writer: threading.Thread) -> None:
        """Returns once the client has hung up, or is silent after the server's last word."""
        watched = select.poll()
        watched.register(client, select.POLLIN)
        has_more = True
        while (is_ready := watched.poll(_LOOK_MILLISECONDS)) or writer.is_alive():
            if not is_ready:
                continue
            if not has_more:
                return
            data = client.recv(_PIECE_BYTES)
            self._send(number, _DATA if data else _END, data)
            if not (has_more := bool(data)):
                # It may still be listening. If it is not, the server's next byte brings an error.
                watched.modify(client, 0)

    def _receive(self) -> None:
        pending, said = bytearray(), b""
        try:
            for printed, errors in self._relay.output():
                pending += printed
                said += errors
                while len(pending) >= _HEAD.size:
                    number, _, size = _HEAD.unpack_from(pending)
                    if len(pending) < _HEAD.size + size:
                        break
                    if inbox := self._inboxes.get(number):
                        inbox.put(bytes(pending[_HEAD.size : _HEAD.size + size]))
                    del pending[: _HEAD.size + size]
            self._on_end(said.decode(errors="replace").strip() or "Its relay stopped.")
        except SkdeployError as error:
            self._on_end(str(error))
        finally:
            self._relay.close()


def _write_all(client: socket.socket, inbox: SimpleQueue[bytes]) -> None:
    with suppress(OSError):
        while data := inbox.get():
            client.sendall(data)
        client.shutdown(socket.SHUT_WR)
