"""The connection under an SSH transport: opening it, and noticing when it is lost."""

import logging
import socket
import subprocess
import threading
from contextlib import suppress

import paramiko

from .base import LinkError
from .host_keys import check_host_key, known_keys, prefer_known_kinds
from .login import log_in
from .ssh_config import Host

# Otherwise paramiko's thread prints a traceback beside each error that we report.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

LINK_FAILURES = (OSError, EOFError, paramiko.SSHException)
_TICK_SECONDS = 0.25
_RETRY_SECONDS = (0, 0.01, 0.02, 0.05, 0.1, 0.1, 0.2, 0.2, 0.3, 0.5)


class _ListeningSocket(socket.socket):
    heard = False

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        data = super().recv(size, flags)
        self.heard = True
        return data


class Link:
    """A logged-in connection to the last host of a route."""

    def __init__(self, route: list[Host], *, accept_host_key: bool, password: str | None) -> None:
        self.host = route[-1]
        self.ended = threading.Event()
        self._cause = "the connection closed"
        self._hops: list[paramiko.Transport] = []
        self._proxy: subprocess.Popen[bytes] | None = None
        self._socket = _ListeningSocket(fileno=self._dial(route[0]).detach())
        try:
            for host in route:
                # The password is the board's: a jump host must not see it.
                self._enter(host, accept_host_key, password if host is route[-1] else None)
        except BaseException:
            self.close()
            raise
        self.connection = self._hops[-1]
        threading.Thread(target=self._watch, name="skdeploy-link", daemon=True).start()

    def execute(self, command: str) -> paramiko.Channel:
        """Start a command that prints and does nothing before it has read from its stdin.

        dropbear 2022.82 to 2024.85 closes a channel that has no command yet whenever another's
        command ends. It may start the command all the same, and aborts if that prints.
        """
        for pause in _RETRY_SECONDS:
            with suppress(paramiko.SSHException):
                return self._execute_once(command)
            if not self.connection.is_active() or self.ended.wait(pause):
                break
        return self._execute_once(command)

    def lost(self) -> LinkError:
        return LinkError(
            f"Lost the link to {self.host.name}: {self._cause}. "
            "Check the board's power and network, then run the command again."
        )

    def cut(self, cause: str) -> None:
        """Wake everything that waits on this link; it then raises `lost()`."""
        if not self.ended.is_set():
            self._cause = cause
            self.ended.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut("it was closed on this side")
        for hop in self._hops:
            with suppress(*LINK_FAILURES):
                hop.close()
        self._socket.close()
        if self._proxy:
            self._proxy.kill()
            self._proxy.wait()

    def _execute_once(self, command: str) -> paramiko.Channel:
        channel = self.connection.open_session()
        channel.exec_command(command)
        return channel

    def _watch(self) -> None:
        # Ticks are counted, not clock time, so that a suspended computer does not blame the board.
        quiet = 0.0
        while not self.ended.wait(_TICK_SECONDS):
            quiet = 0.0 if self._socket.heard else quiet + _TICK_SECONDS
            self._socket.heard = False
            if quiet > self.host.silence_seconds:
                self.cut(f"it has been silent for {self.host.silence_seconds} s")

    def _dial(self, host: Host) -> socket.socket:
        if host.proxy_command:
            ours, theirs = socket.socketpair()
            with theirs:
                command = ["sh", "-c", f"exec {host.proxy_command}"]
                self._proxy = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=theirs.fileno(), start_new_session=True
                )
            return ours
        try:
            opened = socket.create_connection((host.address, host.port), host.connect_seconds)
        except (OSError, UnicodeError) as error:
            raise LinkError(_unreachable(host, error)) from error
        # Requests are small and each waits for its answer, which Nagle's algorithm would delay.
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return opened

    def _enter(self, host: Host, accept_host_key: bool, password: str | None) -> None:
        known = known_keys(host)
        try:
            hop = paramiko.Transport(self._tunnel(host) if self._hops else self._socket)
            self._hops.append(hop)
            hop.banner_timeout = hop.handshake_timeout = host.connect_seconds
            prefer_known_kinds(hop, known)
            hop.start_client(timeout=2 * host.connect_seconds)
            check_host_key(host, hop.get_remote_server_key(), known, accept=accept_host_key)
            log_in(hop, host, password)
        except paramiko.ssh_exception.IncompatiblePeer as error:
            raise LinkError(
                f"The SSH server on {host.name} offers only retired algorithms ({error}). "
                "Give it an ECDSA or Ed25519 host key, or update it."
            ) from error
        except LINK_FAILURES as error:
            raise LinkError(
                f"Lost the link to {host.name} while logging in: {str(error) or 'it closed'}. "
                f"Check that port {host.port} is its SSH server's, and try again."
            ) from error

    def _tunnel(self, host: Host) -> paramiko.Channel:
        try:
            return self._hops[-1].open_channel(
                "direct-tcpip", (host.address, host.port), ("", 0), timeout=host.connect_seconds
            )
        except paramiko.SSHException as error:
            raise LinkError(
                f"The jump host could not reach {host.address} port {host.port}: {error}. "
                "Check the address, and that the jump host allows forwarding."
            ) from error


def _unreachable(host: Host, error: Exception) -> str:
    where = f"Could not connect to {host.address} port {host.port}"
    if isinstance(error, ConnectionRefusedError):
        return f"{where}: connection refused. Check the port, and that an SSH server runs there."
    if isinstance(error, socket.gaierror | UnicodeError):
        return f"{where}: the name is unknown. Check its spelling, or give the board's address."
    return f"{where}: {error}. Check that the board is on, and on this network."
