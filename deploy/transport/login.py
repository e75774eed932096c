"""Logging in: no password, key files, the agent, then a password."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import paramiko
from paramiko.pkey import UnknownKeyType

from ...export.errors import SkdeployError
from .ssh_config import Host
from .terminal import ask_secret

PASSWORD_VARIABLE = "SKDEPLOY_PASSWORD"
_PASSWORD_TRIES = 3

Attempt = tuple[str, Callable[[], object]]
"""What is tried, in words, and the call that tries it."""


def log_in(connection: paramiko.Transport, host: Host, password: str | None) -> None:
    allowed = ["publickey", "password"]
    try:
        # Both servers let an account with an empty password in this way, if they allow it at all.
        connection.auth_none(host.user)
        return
    except paramiko.BadAuthenticationType as refusal:
        allowed = refusal.allowed_types
    except paramiko.AuthenticationException as refusal:
        _raise_if_unanswered(connection, refusal, [])
    tried: list[str] = []
    with _agent_keys() as agent_keys:
        for what, attempt in _attempts(connection, host, allowed, agent_keys, password):
            tried.append(what)
            try:
                attempt()
            except paramiko.SSHException as refusal:
                _raise_if_unanswered(connection, refusal, tried)
            if connection.is_authenticated():
                return
    remedy = f"Check the user name, and add your key with `ssh-copy-id {host.user}@{host.address}`"
    if allowed != ["publickey"]:
        remedy += f", or give the password on a terminal or in ${PASSWORD_VARIABLE}"
    raise SkdeployError(
        f"{host.name} refused the login as {host.user} (authentication failed). "
        f"Tried: {', '.join(dict.fromkeys(tried)) or 'nothing, as no key was found'}. {remedy}."
    )


@contextmanager
def _agent_keys() -> Iterator[Sequence[paramiko.PKey]]:
    """paramiko raises for an agent that hangs up, as a stale forwarded one does; ssh goes on."""
    try:
        agent = paramiko.Agent()
    except (OSError, UnicodeError, paramiko.SSHException):
        agent = None
    if agent is None:
        yield ()
        return
    with closing(agent):
        yield agent.get_keys()


def _raise_if_unanswered(
    connection: paramiko.Transport, refusal: Exception, tried: list[str]
) -> None:
    """paramiko reports a dead or silent link as one more refusal."""
    if "timeout" in str(refusal):
        raise TimeoutError("it stopped answering") from refusal
    if not connection.is_active():
        # A server hangs up after a few wrong keys, which an agent may hold many of.
        hint = f" after {len(tried)} tries (IdentitiesOnly limits them)" if tried[2:] else ""
        raise EOFError(f"it closed{hint}") from refusal


def _attempts(
    connection: paramiko.Transport,
    host: Host,
    allowed: list[str],
    agent_keys: Sequence[paramiko.PKey],
    password: str | None,
) -> Iterator[Attempt]:
    if "publickey" in allowed:
        for what, key in _keys(host, agent_keys):
            if key is None:
                yield what, lambda: None
                continue
            yield what, partial(connection.auth_publickey, host.user, key)
            # paramiko offers a key's certificate in its place, and few boards know the signer.
            if key.public_blob:
                key.public_blob = None
                yield what, partial(connection.auth_publickey, host.user, key)
    if {"password", "keyboard-interactive"} & set(allowed):
        for secret in _passwords(host, password):
            what = "a password" if secret else "an empty password"
            yield what, partial(connection.auth_password, host.user, secret)


def _keys(
    host: Host, agent_keys: Sequence[paramiko.PKey]
) -> Iterator[tuple[str, paramiko.PKey | None]]:
    """Keys that need no passphrase come first, as the agent may hold the others."""
    locked = []
    for file in filter(Path.is_file, host.key_files):
        if key := _load_key(file, None):
            yield str(file), key
        elif file.suffix != ".pub":
            locked.append(file)
    public = (file.with_name(file.name.removesuffix(".pub") + ".pub") for file in host.key_files)
    named = " ".join(file.read_text(errors="replace") for file in public if file.is_file())
    # A server allows only a few tries, so the agent's copies of the named keys go first.
    for held in sorted(agent_keys, key=lambda key: key.get_base64() not in named):
        if held.get_base64() in named or not host.only_key_files:
            yield "the agent's keys", held
    for file in locked:
        passphrase = ask_secret(f"Passphrase for {file}: ")
        key = _load_key(file, passphrase.encode()) if passphrase else None
        yield str(file) if key else f"{file} (locked or unreadable; `ssh-add` it)", key


def _load_key(file: Path, passphrase: bytes | None) -> paramiko.PKey | None:
    # The second argument changed its name in paramiko 5. A locked key raises TypeError.
    # The stubs ask for a str, but it goes on to `cryptography`, which takes only bytes.
    with suppress(OSError, TypeError, ValueError, paramiko.SSHException, UnknownKeyType):
        return paramiko.PKey.from_path(file, passphrase)  # type: ignore[arg-type]
    return None


def _passwords(host: Host, password: str | None) -> Iterator[str]:
    if password is not None:
        yield password
        return
    for _ in range(_PASSWORD_TRIES):
        typed = ask_secret(f"{host.user}@{host.address}'s password: ")
        yield typed or ""
        if typed is None:
            return
