"""Real SSH servers on loopback that stand in for boards.

Each has throw-away keys and its own account, through nss_wrapper, so that the machine's accounts
and ~/.ssh are neither read nor written. The fixtures are at the end.
"""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from platformdirs import user_cache_path

from skdeploy.boards.runtime.portable import zig_flags
from tests.support.needs import find_nss_wrapper, find_program, need

USER = "pi"
PASSWORD = "raspberry"
_PASSWORD_HASH = "$5$skdeploy$BHngWQMQZ6zuAFWKVrf8.mcfuYxwt37zhm2VIOKyEZ5"
_RUNNER_FLAGS = {"--module_mode=mmap", "--protocol=1"}
_ARCHES = {"qemu-arm": "armv7", "qemu-aarch64": "aarch64"}


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def make_key(path, kind="ed25519", passphrase=""):
    run("ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-C", "test", "-f", path)
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, what, seconds=60):
    """The limit is generous, and only stops a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return result


class Board:
    """A server, with one account whose key is `key`."""

    def __init__(self, folder, password_hash=_PASSWORD_HASH):
        self.folder = folder
        self.home = folder / "home"
        self.port = free_port()
        self.device = f"{USER}@127.0.0.1:{self.port}"
        self.key = make_key(folder / "user_key")
        self.profile = self.home / ".bashrc"
        """Sourced before every command."""
        (self.home / ".ssh").mkdir(parents=True, mode=0o700)
        self.home.chmod(0o700)
        self.authorized_keys = self.home / ".ssh/authorized_keys"
        shutil.copy(folder / "user_key.pub", self.authorized_keys)
        self.authorized_keys.chmod(0o600)
        self.profile.touch()
        self._server = subprocess.Popen(
            self._command(),
            env=self._accounts(password_hash),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(self._is_listening, "the server listens")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.terminate()
        self._server.wait()

    def processes(self):
        """The command line of each process that logins have started, by its id."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if f"HOME={self.home}".encode() in (process / "environ").read_bytes().split(b"\0"):
                    found[int(process.name)] = (process / "cmdline").read_text().split("\0")
        return found

    def runners(self):
        return [pid for pid, words in self.processes().items() if _RUNNER_FLAGS & set(words)]

    def wait_until_idle(self):
        wait_until(lambda: not self.processes(), "no process is left on the board")

    def _accounts(self, password_hash):
        user, group = os.getuid(), os.getgid()
        tables = {
            "PASSWD": f"{USER}:x:{user}:{group}::{self.home}:{self.shell}\n"
            "sshd:x:65533:65533::/run/sshd:/bin/false\n",
            "SHADOW": f"{USER}:{password_hash}:19000:0:99999:7:::\n",
            "GROUP": f"{USER}:x:{group}:\n",
        }
        environment = {"LD_PRELOAD": str(find_nss_wrapper())}
        for name, text in tables.items():
            (self.folder / name).write_text(text)
            environment[f"NSS_WRAPPER_{name}"] = str(self.folder / name)
        return environment

    def _is_listening(self):
        assert self._server.poll() is None, "the server did not start"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


class OpenSsh(Board):
    shell = "/bin/bash"

    def __init__(self, folder, forwards=False, **options):
        self._forwards = forwards
        super().__init__(folder, **options)

    def _command(self):
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        (self.folder / "banner").write_text("Authorised users only.\n")
        options = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "Banner": self.folder / "banner",
            "PidFile": "none",
            "DisableForwarding": "no" if self._forwards else "yes",
            "StrictModes": "no",
            "PermitRootLogin": "yes",
            "PermitEmptyPasswords": "yes",
            "KbdInteractiveAuthentication": "no",
        }
        keys = [make_key(self.folder / f"host_{kind}", kind) for kind in ("ed25519", "ecdsa")]
        flags = [f"-o{name}={value}" for name, value in options.items()]
        return [find_program("sshd"), "-De", "-f/dev/null", *(f"-h{key}" for key in keys), *flags]


class Dropbear(Board):
    """Its commands find only BusyBox on their PATH."""

    shell = "/bin/sh"

    def _command(self):
        programs = self.folder / "bin"
        programs.mkdir()
        run(find_program("busybox"), "--install", "-s", programs)
        settings = {"PATH": programs, **self._prepare(programs)}
        exports = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in settings.items())
        login = f'export {exports}; . ~/.bashrc; exec $ENTER sh -c "$SSH_ORIGINAL_COMMAND"'
        key, banner = self.folder / "host_key", self.folder / "banner"
        run(find_program("dropbearkey"), "-t", "ed25519", "-f", key)
        banner.write_text("Welcome to Buildroot\n")
        files = ["-r", key, "-b", banner, "-P", self.folder / "pid"]
        return [find_program("dropbear"), "-FEBjk", f"-p127.0.0.1:{self.port}", *files, "-c", login]

    def _prepare(self, programs):
        return {}

    @contextmanager
    def mounted(self, options):
        """A tmpfs that only this board's commands see: its path there, and its path here."""
        need("mount-namespace")
        point = self.folder / "disk"
        point.mkdir(exist_ok=True)
        mount = f"mount -t tmpfs -o {options} none {shlex.quote(str(point))} && echo && exec cat"
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout.readline()
            enter = f"{find_program('nsenter')} -t {holder.pid} -U -m --preserve-credentials"
            self.profile.write_text(f"ENTER='{enter}'\n")
            yield str(point), Path(f"/proc/{holder.pid}/root{point}")
            self.profile.write_text("")


class ArmDropbear(Dropbear):
    """ARM programs run under qemu there. BusyBox is this machine's, but for an ARM `od`."""

    def __init__(self, folder, qemu, cpu):
        self._qemu, self._cpu = qemu, cpu
        super().__init__(folder)

    def _prepare(self, programs):
        sources, shim = Path(__file__).parent, self.folder / "foreign_exec.so"
        run("cc", "-shared", "-fPIC", "-o", shim, sources / "foreign_exec.c")
        (programs / "od").unlink()
        # With the runner's flags, zig reuses the C library that it built for the runner.
        zig = [sys.executable, "-m", "ziglang", "cc", *zig_flags(_ARCHES[self._qemu])]
        run(*zig, "-o", programs / "od", sources / "od.c")
        return {"LD_PRELOAD": shim, "BOARD_QEMU": find_program(self._qemu), "QEMU_CPU": self._cpu}


def start_board(kind, folder, **options):
    """`kind` is openssh, dropbear, or the CPU of an emulated dropbear board."""
    need("nss-wrapper", "ssh-keygen", "sshd" if kind == "openssh" else "dropbear")
    if kind == "openssh":
        return OpenSsh(folder, **options)
    need("busybox")
    if kind == "dropbear":
        return Dropbear(folder, **options)
    qemu = "qemu-arm" if kind in ("cortex-a7", "cortex-a9") else "qemu-aarch64"
    need(qemu, "cc")
    return ArmDropbear(folder, qemu, kind)


class Client:
    """The user's ~/.ssh, in a temporary home."""

    def __init__(self, home):
        self.folder = home / ".ssh"
        self.folder.mkdir(parents=True)
        self.config = self.folder / "config"
        self.known_hosts = self.folder / "known_hosts"
        self.configure("")

    def configure(self, text):
        # A busy test machine must not look like a silent link.
        defaults = "GlobalKnownHostsFile /dev/null\nConnectTimeout 60\nServerAliveCountMax 12\n"
        self.config.write_text(f"{text}\nHost *\n{defaults}")

    def trust(self, board, extra=""):
        self.configure(f"{extra}\nIdentityFile {board.key}\nStrictHostKeyChecking accept-new")


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(user_cache_path()))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.delenv("SKDEPLOY_PASSWORD", raising=False)
    monkeypatch.chdir(tmp_path)
    return Client(tmp_path / "home")


@pytest.fixture
def new_board(client, tmp_path_factory):
    """Starts boards that the client trusts. The test fails if it leaves a process on one."""
    boards = []

    def start(kind, **options):
        boards.append(start_board(kind, tmp_path_factory.mktemp("board"), **options))
        client.trust(boards[-1], "".join(f"IdentityFile {board.key}\n" for board in boards[:-1]))
        return boards[-1]

    yield start
    for board in boards:
        with board:
            board.wait_until_idle()


@pytest.fixture(params=["openssh", "dropbear"])
def board(request, new_board):
    return new_board(request.param)
