"""From `[user@]host[:port]` or an alias to where and how to log in, by ~/.ssh/config."""

import getpass
import glob
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import paramiko

from ...export.errors import SkdeployError

_DEVICE = re.compile(
    r"(?:ssh://)?(?:(?P<user>[\w.@\\-]+)@)?"
    r"(?:\[(?P<bracketed>[\w:.%-]+)\]|(?P<host>\w[\w.-]*))(?::(?P<port>\d{1,5}))?"
)
_KEYWORD = re.compile(r"\s*(\w+)[\s=]+(.*)")
_MOST_INCLUDES = 16
_MOST_JUMPS = 8
_DEFAULT_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa")


@dataclass(frozen=True)
class Host:
    """One SSH server, and how to log in to it."""

    name: str
    """As the user wrote it."""
    address: str
    port: int
    user: str
    key_files: tuple[Path, ...]
    only_key_files: bool
    known_as: str
    """Its name in known_hosts."""
    known_hosts: tuple[Path, ...]
    """A new key goes into the first."""
    host_key_checking: str
    proxy_command: str | None
    connect_seconds: int
    heartbeat_seconds: int
    silence_seconds: int
    """How long it may say nothing before the link counts as lost."""


def resolve_route(device: str) -> list[Host]:
    """The servers to log in to, each through the one before it. The last is the device."""
    path = Path.home() / ".ssh" / "config"
    try:
        text = _with_includes(path, path.parent, 0) if path.is_file() else ""
        return _route(device, text, 0)
    except (OSError, ValueError, paramiko.SSHException) as error:
        raise SkdeployError(f"Could not use {path} for {device}: {error}") from error


def _with_includes(path: Path, folder: Path, depth: int, block: str = "Host *") -> str:
    """The file's text with each Include expanded, which paramiko does not do."""
    if depth > _MOST_INCLUDES:
        raise ValueError(f"{path} includes itself")
    lines = []
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        setting = _KEYWORD.fullmatch(line)
        keyword = setting[1].lower() if setting else ""
        if keyword in ("host", "match"):
            block = line
        if not setting or keyword != "include":
            lines.append(line)
            continue
        for pattern in shlex.split(setting[2], comments=True):
            for name in sorted(glob.glob(str(folder / Path(pattern).expanduser()))):  # noqa: PTH207
                lines += [_with_includes(Path(name), folder, depth + 1, block), block]
    return "\n".join(lines)


def _route(device: str, config: str, depth: int) -> list[Host]:
    if depth > _MOST_JUMPS:
        raise ValueError("its ProxyJump settings form a loop")
    parts = _DEVICE.fullmatch(device)
    if not parts or not 0 < int(parts["port"] or 22) < 65536:
        raise SkdeployError(
            f"{device!r} is not a device. Give [user@]host[:port] (an IPv6 address in brackets), "
            "an alias from ~/.ssh/config, `local` or `emulator`."
        )
    alias = parts["bracketed"] or parts["host"]
    # The first value wins, so the device's own user and port go before the file.
    given = "".join(f"{key} {parts[key]}\n" for key in ("user", "port") if parts[key])
    options = paramiko.SSHConfig.from_text(given + config).lookup(alias)
    host = _host(device, options)
    jumps = options.get("proxyjump", "none")
    if jumps.lower() == "none":
        return [host]
    first, *others = (jump.strip() for jump in jumps.split(","))
    # As in OpenSSH, only the first hop is reached through jumps of its own.
    later = [_route(jump, config, depth + 1)[-1] for jump in others]
    return [*_route(first, config, depth + 1), *later, host]


def _host(name: str, options: paramiko.SSHConfigDict) -> Host:
    folder = Path.home() / ".ssh"
    address, port = options["hostname"], int(options.get("port", 22))
    key_files = options.get("identityfile") or [str(folder / key) for key in _DEFAULT_KEYS]
    known_hosts = [
        *shlex.split(options.get("userknownhostsfile", "~/.ssh/known_hosts")),
        *shlex.split(options.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")),
    ]
    heartbeat = int(options.get("serveraliveinterval", 0)) or 5
    return Host(
        name=name,
        address=address,
        port=port,
        user=options.get("user") or getpass.getuser(),
        key_files=tuple(Path(file).expanduser() for file in key_files),
        only_key_files=options.get("identitiesonly", "no").lower() == "yes",
        known_as=options.get("hostkeyalias") or (address if port == 22 else f"[{address}]:{port}"),
        known_hosts=tuple(Path(file).expanduser() for file in known_hosts),
        host_key_checking=options.get("stricthostkeychecking", "ask").lower(),
        proxy_command=options.get("proxycommand"),
        connect_seconds=int(options.get("connecttimeout", 10)),
        heartbeat_seconds=heartbeat,
        silence_seconds=heartbeat * max(2, int(options.get("serveralivecountmax", 3))),
    )
