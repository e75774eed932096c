"""From `[user@]host[:port]` or an alias to where and how to log in, by ~/.ssh/config."""

import getpass
import glob
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paramiko

from ...export.errors import SkdeployError

_DEVICE = re.compile(
    r"(?:ssh://)?(?:(?P<user>[\w.@\\-]+)@)?"
    r"(?:\[(?P<bracketed>[\w:.%-]+)\]|(?P<host>\w[\w.-]*))(?::(?P<port>\d{1,5}))?"
)
_SETTING = re.compile(r"(\w+)(?:\s*=\s*|\s+)(.+)")
_BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|(?!(?<!\S)#).)*""")
_UNKNOWN_CRITERION = re.compile(r"(?i)(^|\s)!?(localnetwork|tagged|command|sessiontype|version)\s")
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_MOST_INCLUDES = 16
_MOST_JUMPS = 8
_DEFAULT_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")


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


class _Config(paramiko.SSHConfig):
    # paramiko expands only some tokens, and in the order of the file's lines; see `_host`.
    TOKENS_BY_CONFIG_KEY = {  # noqa: RUF012
        key: paramiko.SSHConfig.TOKENS_BY_CONFIG_KEY[key] for key in ("hostname", "match-exec")
    }


def resolve_route(device: str) -> list[Host]:
    """The servers to log in to, each through the one before it. The last is the device."""
    path = _config_file()
    try:
        return _route(device, _config_text(path), 0)
    except (OSError, ValueError, paramiko.SSHException) as error:
        raise SkdeployError(f"Could not use {path} for {device}: {error}") from error


def is_alias(device: str) -> bool:
    """Whether a `Host` line has this very name. A file that cannot be read has none."""
    try:
        lines = _config_text(_config_file()).split("\n")
        names = {x for line in lines if line.startswith("host ") for x in shlex.split(line)[1:]}
    except (OSError, ValueError):
        return False
    parts = _DEVICE.fullmatch(device)
    return parts is not None and parts["host"] in names


def _config_file() -> Path:
    return Path.home() / ".ssh" / "config"


def _config_text(path: Path) -> str:
    return "\n".join(_plain_lines(path, path.parent, 0)) if path.is_file() else ""


def _plain_lines(path: Path, folder: Path, depth: int, block: str = "Host *") -> list[str]:
    """The file without what paramiko misreads: Include, trailing comments and newer Matches."""
    if depth > _MOST_INCLUDES:
        raise ValueError(f"{path} includes itself")
    lines = []
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if not (setting := _SETTING.fullmatch(line)):
            raise ValueError(
                f"line {number} of {path.name} is not a keyword and a value in UTF-8: {line[:40]!r}"
            )
        keyword, value = setting[1].lower(), setting[2]
        if keyword != "proxycommand":
            value = _BEFORE_COMMENT.findall(value)[0].strip()
        if keyword == "include":
            # As in OpenSSH, the folder of an unknown ~user holds no files.
            patterns = (folder / os.path.expanduser(word) for word in shlex.split(value))  # noqa: PTH111
            for name in (name for each in patterns for name in sorted(glob.glob(str(each)))):  # noqa: PTH207
                lines += [*_plain_lines(Path(name), folder, depth + 1, block), block]
        elif keyword == "match" and _UNKNOWN_CRITERION.search(value):
            lines.append(block := "Host !*")
        elif keyword in ("host", "match"):
            lines.append(block := f"{keyword} {value}")
        elif keyword in ("hostname", "user"):
            lines.append(f"{keyword} {value}")
        else:
            # paramiko strips a value's outer quotes, even from a list of quoted files.
            lines.append(f'{keyword} "{value}"')
    return lines


def _route(device: str, config: str, depth: int) -> list[Host]:
    if depth > _MOST_JUMPS:
        raise ValueError("its ProxyJump settings form a loop")
    parts = _DEVICE.fullmatch(device)
    if not parts and re.search(":[/~]", device.removeprefix("ssh://")):
        raise SkdeployError(f"{device!r} is not a device. Give its folder with --remote-dir.")
    if not parts or not 0 < int(parts["port"] or 22) < 65536:
        raise SkdeployError(
            f"{device!r} is not a device. Give [user@]host[:port] (an IPv6 address in brackets), "
            "an alias from ~/.ssh/config, `adb`, `local` or `emulator`."
        )
    alias = parts["bracketed"] or parts["host"]
    # The first value wins, so the device's own user and port go before the file.
    given = "".join(f"{key} {parts[key]}\n" for key in ("user", "port") if parts[key])
    options: dict[str, Any] = _Config.from_text(given + config).lookup(alias)
    for later_proxy in [key for key in options if key in ("proxycommand", "proxyjump")][1:]:
        del options[later_proxy]
    host, jumps = _host(device, alias, options)
    if not jumps:
        return [host]
    # As in OpenSSH, only the first hop is reached through jumps of its own.
    later = [_route(jump, config, depth + 1)[-1] for jump in jumps[1:]]
    return [*_route(jumps[0], config, depth + 1), *later, host]


def _host(name: str, alias: str, options: dict[str, Any]) -> tuple[Host, list[str]]:
    """The host, and the devices that its ProxyJump names."""

    def word(keyword: str, default: str = "") -> str:
        return "".join(shlex.split(options.get(keyword, ""))) or default

    def expand(text: str) -> str:
        return re.sub(r"%(.)", lambda token: tokens.get(token[1], token[0]), text)

    def files(*values: str) -> tuple[Path, ...]:
        names = (name for value in values for name in shlex.split(value) if name != "none")
        return tuple(_in_home(os.path.expandvars(expand(name))) for name in names)

    address, port = options["hostname"], _count("Port", word("port", "22"), most=65535)
    user = options.get("user") or getpass.getuser()
    tokens = {"%": "%", "d": str(Path.home()), "h": address, "n": alias, "p": str(port), "r": user}
    heartbeat = _seconds("ServerAliveInterval", word("serveraliveinterval")) or 5
    missed = _count("ServerAliveCountMax", word("serveralivecountmax", "3"), most=10_000)
    known_hosts = files(options.get("userknownhostsfile", "~/.ssh/known_hosts"))
    command = options.get("proxycommand", "none")
    host = Host(
        name=name,
        address=address,
        port=port,
        user=user,
        key_files=files(*options.get("identityfile", _DEFAULT_KEYS)),
        only_key_files=word("identitiesonly").lower() in ("yes", "true"),
        known_as=word("hostkeyalias", address if port == 22 else f"[{address}]:{port}"),
        known_hosts=(known_hosts or (Path(os.devnull),))
        + files(options.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")),
        host_key_checking=word("stricthostkeychecking", "ask").lower(),
        proxy_command=None if command.lower() == "none" else expand(command),
        connect_seconds=_seconds("ConnectTimeout", word("connecttimeout")) or 10,
        heartbeat_seconds=heartbeat,
        silence_seconds=heartbeat * max(2, missed),
    )
    jumps = word("proxyjump", "none")
    return host, [] if jumps.lower() == "none" else expand(jumps).split(",")


def _in_home(name: str) -> Path:
    try:
        return Path(name).expanduser()
    except RuntimeError as error:
        raise ValueError(f"{name} is in the home of an unknown user. Did you mean ~/?") from error


def _count(keyword: str, value: str, *, most: int) -> int:
    if not value.isdecimal() or int(value) > most:
        raise ValueError(f"{keyword} is {value!r}, and must be a number up to {most}")
    return int(value)


def _seconds(keyword: str, value: str) -> int:
    """A time such as `90` or `1m30s`; 0 if there is none."""
    if not re.fullmatch(r"none|(\d+[smhdw])*\d*", value.lower()):
        raise ValueError(f"{keyword} is {value!r}, and must be a time such as 30 or 2m")
    return sum(
        int(count) * _SECONDS[unit] for count, unit in re.findall(r"(\d+)(\D?)", value.lower())
    )
