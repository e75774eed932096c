"""Is this the server that we met before?

paramiko's own reader fails on marker lines and ignores wildcards, so known_hosts is read here.
"""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import paramiko

from ...export.errors import SkdeployError
from .ssh_config import Host
from .terminal import confirm


@dataclass(frozen=True)
class KnownKey:
    kind: str
    base64: str
    revoked: bool
    file: Path
    line: int


def known_keys(host: Host) -> list[KnownKey]:
    keys = []
    for file in filter(Path.is_file, host.known_hosts):
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        for number, line in enumerate(text.splitlines(), 1):
            fields = line.split()
            marker = fields.pop(0) if fields and fields[0].startswith("@") else None
            if len(fields) >= 3 and marker != "@cert-authority" and _names(fields[0], host):
                keys.append(KnownKey(fields[1], fields[2], marker == "@revoked", file, number))
    return keys


def _names(patterns: str, host: Host) -> bool:
    name = host.known_as.lower()
    if patterns.startswith("|1|"):
        with suppress(ValueError, AssertionError):
            return paramiko.HostKeys.hash_host(name, patterns) == patterns
    matching = [
        pattern
        for pattern in patterns.lower().split(",")
        if re.fullmatch(
            re.escape(pattern.lstrip("!")).replace(r"\*", ".*").replace(r"\?", "."), name
        )
    ]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def prefer_known_kinds(connection: paramiko.Transport, known: list[KnownKey]) -> None:
    """A server has several keys; ask for one that we can check."""
    kinds = {key.kind for key in known}
    if "ssh-rsa" in kinds:
        kinds |= {"rsa-sha2-512", "rsa-sha2-256"}
    options = connection.get_security_options()
    options.key_types = sorted(options.key_types, key=lambda kind: kind not in kinds)


def check_host_key(host: Host, key: paramiko.PKey, known: list[KnownKey], *, accept: bool) -> None:
    """Refuse a changed key. Record a new one if `accept`, the configuration or the user says so."""
    same = [entry for entry in known if entry.base64 == key.get_base64()]
    shown = f"{key.get_name()} {key.fingerprint}"
    if revoked := next((entry for entry in same if entry.revoked), None):
        raise SkdeployError(
            f"The host key of {host.name} ({shown}) is revoked in {revoked.file}:{revoked.line}. "
            "Give the board a new one."
        )
    if same:
        return
    if old := next((entry for entry in known if not entry.revoked), None):
        forget = shlex.join(["ssh-keygen", "-f", str(old.file), "-R", host.known_as])
        raise SkdeployError(
            f"The host key of {host.name} has changed: {shown} is not the one in "
            f"{old.file}:{old.line}. Someone may be intercepting the connection. "
            f"If you reinstalled the board, forget the old key:\n  {forget}"
        )
    accept = accept or host.host_key_checking in ("accept-new", "no", "off", "false")
    may_ask = host.host_key_checking not in ("yes", "true")
    if not (accept or (may_ask and confirm(f"{host.name} is new. Trust its host key {shown}?"))):
        raise SkdeployError(
            f"The host key of {host.name} is unknown ({shown}). If that is the board's key, "
            "confirm it on a terminal, or run `skdeploy push` or `doctor` with --accept-host-key."
        )
    _record(host, key)


def _record(host: Host, key: paramiko.PKey) -> None:
    file = host.known_hosts[0]
    try:
        file.parent.mkdir(mode=0o700, exist_ok=True)
        unfinished = file.is_file() and file.read_bytes()[-1:] not in (b"", b"\n")
        with file.open("a", encoding="utf-8") as stream:
            line = f"{host.known_as.lower()} {key.get_name()} {key.get_base64()}\n"
            stream.write("\n" + line if unfinished else line)
    except OSError as error:
        raise SkdeployError(
            f"Could not record the host key in {file}: {error.strerror}. Make it writable."
        ) from error
