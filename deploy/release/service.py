"""Installs a board's server as a service that starts at boot, and removes it."""

from dataclasses import dataclass
from shlex import quote

from ...export.arguments import checked
from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from ..transport import NO_PUSH, CommandError, Transport, open_transport
from .releases import PROGRAM, Store
from .server_settings import ServerSettings
from .service_files import (
    INITS,
    KEY,
    PACKED_PROGRAM,
    PACKED_UNIT,
    SETTINGS,
    UNPRIVILEGED,
    Init,
    settings_text,
)
from .serving import Bundles, open_bundles, served_releases

_MARK = "# Written by `skdeploy serve --install`, which replaces it."
_STAGE = "service.skdeploy"
_START_SECONDS = 30


@dataclass(frozen=True)
class ServiceStatus:
    init: str
    """systemd, procd or BusyBox init."""
    listen: str
    answers: bool


@checked
def install_service(
    bundles: Bundles,
    device: str,
    settings: ServerSettings | None = None,
    *,
    remote_dir: str | None = None,
    accept_host_key: bool = False,
    password: str | None = None,
    progress: Progress = silent,
) -> ServiceStatus:
    """Has the board serve its live releases at its own `settings.listen`, now and at every boot.

    Any `bundles` must be among those releases. It needs root, or `sudo` without a password.
    Otherwise it raises an error that gives the command to run on the board.
    """
    settings = settings or ServerSettings()
    addresses, key, options = settings.addresses(), settings.read_key(), settings.other_options()
    if not all(address.port for address in addresses):
        raise SkdeployError("A service needs a port that clients know, and 0 is any port.")
    opened = open_bundles(bundles)
    with _open_board(device, accept_host_key, password) as transport:
        store = Store(transport, remote_dir)
        kinds = [release.kind for release in served_releases(store, opened)]
        if settings.wyoming and "speech" not in kinds:
            raise SkdeployError(f"--wyoming needs a speech model, and {store} has none. Push one.")
        name, program = _init_of(transport), f"{store.root}/{PROGRAM}"
        init, user = INITS[name], _owner_of(store)
        _refuse_foreign_files(transport, init)
        options += zip(("listen", "wyoming"), map(str, addresses), strict=False)
        options += [("api-key-file", KEY)] if key else []
        options += [("allow-keyless", "true")] if settings.allow_keyless else []
        options += [] if user else [("user", UNPRIVILEGED)]
        files = {
            SETTINGS: (f"{settings_text(options)}{_MARK}\n".encode(), "644"),
            init.path: (f"{init.text(program, user)}{_MARK}\n".encode(), _mode_of(init)),
        }
        steps = [f"if [ -e {init.path} ]; then {init.stop}; fi", f"rm -f {KEY}"]
        files |= {KEY: (key + b"\n", "600")} if key else {}
        for path, (_, mode) in files.items():
            staged = path.rpartition("/")[2]
            steps.append(
                f"cp {staged} {path}.part; chmod {mode} {path}.part; mv {path}.part {path}"
            )
        steps += [f"chown {quote(user)} {KEY}"] if key and user else []
        progress(f"Installing the server for {name} on {device}", 0, 0)
        # A process that has this connection's environment ends with the connection.
        start = f'(cd / && env -i PATH="$PATH:/sbin:/usr/sbin" sh -c {quote(init.start)})'
        steps += ["if type sync >/dev/null 2>&1; then sync; fi", "umask 022", start]
        _run_as_root(store, steps, files)
        found = _status(store, tries=_START_SECONDS)
        if not (found and found.answers):
            raise SkdeployError(
                f"The server is installed on {device}, but does not answer at {addresses[0]}. "
                f"`{init.log}` there says why."
            )
        return found


@checked
def uninstall_service(
    device: str,
    *,
    remote_dir: str | None = None,
    accept_host_key: bool = False,
    password: str | None = None,
) -> bool:
    """Stops the server, and removes what `install_service` wrote. False if there was none."""
    with _open_board(device, accept_host_key, password) as transport:
        init = INITS[_init_of(transport)]
        _refuse_foreign_files(transport, init)
        if not transport.run(f"ls {init.path} {SETTINGS} 2>/dev/null; true"):
            return False
        stop = f"if [ -e {init.path} ]; then {init.stop}; fi"
        _run_as_root(
            Store(transport, remote_dir), [stop, f"rm -f {init.path} {SETTINGS} {KEY}"], {}
        )
        return True


def service_status(store: Store) -> ServiceStatus | None:
    """Returns None if the board has no server installed."""
    return _status(store, tries=1)


def _status(store: Store, *, tries: int) -> ServiceStatus | None:
    paths = [*((name, init.path) for name, init in INITS.items()), ("systemd", PACKED_UNIT)]
    installed = (f"{INITS[x].is_present} && [ -e {y} ] && echo {quote(x)}\n" for x, y in paths)
    names = store.transport.ask(f"{''.join(installed)}true")
    listen = store.transport.ask(f"sed -n 's/^ *listen *= *//p' {SETTINGS} 2>/dev/null; true")
    answer = store.transport.ask(
        f"skd={quote(f'{store.root}/{PROGRAM}')} tries={tries}\n"
        f'[ -e {SETTINGS} ] || exit 0\n[ -e "$skd.skdeploy" ] || skd={PACKED_PROGRAM}\n'
        f'until "$skd" health --settings {SETTINGS} 2>/dev/null || [ $((tries -= 1)) = 0 ]; do\n'
        "sleep 1; done"
    )
    if not names():
        return None
    return ServiceStatus(names().splitlines()[0], listen().strip(), bool(answer()))


def _open_board(device: str, accept_host_key: bool, password: str | None) -> Transport:
    if device in NO_PUSH:
        raise SkdeployError(
            f"A service is for a board, and not `{device}`. Name one with --device."
        )
    return open_transport(device, accept_host_key=accept_host_key, password=password)


def _init_of(transport: Transport) -> str:
    tests = "".join(f"{x.is_present} && echo {quote(name)}\n" for name, x in INITS.items())
    if found := transport.run(f"{tests}true").splitlines():
        return found[0]
    if Store(transport).ask_facts()().libc == "android":
        raise SkdeployError(
            "Android starts only the services in its system image, for which there is `skdeploy "
            "pack --libc android`. Without --install, `skdeploy serve` serves while it runs."
        )
    raise SkdeployError(
        f"{transport.name} has no init that we know: {', '.join(INITS)}. "
        "Have its own start `skd serve`, which stays in the foreground."
    )


def _mode_of(init: Init) -> str:
    return "644" if init.path.endswith(".service") else "755"


def _owner_of(store: Store) -> str | None:
    """Returns who can replace the program, or None if only root can."""
    # BusyBox's `ls` cuts long names short, so the name comes from the number.
    listing = store.transport.run(
        f"cd -P {quote(store.root)} && [ -e {PROGRAM}.skdeploy ] || exit 0\n"
        "set -- $(ls -ldn .)\n"
        'grep "^[^:]*:[^:]*:$3:" /etc/passwd | head -n 1 | grep . || echo $3\n'
        f'ls -ldn {PROGRAM} .; while [ "$PWD" != / ] && cd ..; do ls -ldn .; done'
    )
    if not listing:
        raise SkdeployError(f"{store}/{PROGRAM} is not skdeploy's. Remove it, and push again.")
    account, *lines = listing.splitlines()
    entries = [(mode, owner) for mode, _, owner, *_ in map(str.split, lines)]
    if entries[1][1] != "0":
        return account.partition(":")[0]
    if any(owner != "0" or ("w" in mode[4:] and mode[9] != "t") for mode, owner in entries):
        raise SkdeployError(
            f"Root owns {store}, but another user can change it or a folder above it, and so what "
            "root would start. Push as that user, or to another --remote-dir."
        )
    return None


def _refuse_foreign_files(transport: Transport, init: Init) -> None:
    found = transport.run(
        f"for path in {init.path} {SETTINGS}; do "
        f'[ ! -e "$path" ] || grep -qF {quote(_MARK)} "$path" || echo "$path"; done\n'
        f"[ -e {SETTINGS} ] || [ ! -e {KEY} ] || echo {KEY}"
    )
    if found:
        raise SkdeployError(
            f"{found.split()[0]} on {transport.name} is from a package or an image, or your own, "
            "so it was left alone. Change or remove it there."
        )


def _run_as_root(store: Store, steps: list[str], files: dict[str, tuple[bytes, str]]) -> None:
    """Leaves a script and its files in a private folder, which the script removes."""
    transport, folder = store.transport, f"{store.root}/{_STAGE}"
    transport.run(f"rm -rf {quote(folder)} && mkdir -p -m 700 {quote(folder)}")
    for path, (content, _) in files.items():
        transport.write(f"{folder}/{path.rpartition('/')[2]}", content)
    opening = ["set -e", "umask 077", f"cd {quote(folder)}"]
    lines = [*opening, *steps, "cd /", f"rm -r {quote(folder)}", ""]
    transport.write(f"{folder}/apply", "\n".join(lines).encode())
    command = f"sh {quote(folder)}/apply"
    try:
        lacks_rights = transport.run(
            f'if [ "$(id -u)" = 0 ]; then {command} >&2; '
            f"elif sudo -n true 2>/dev/null; then sudo -n {command} >&2; else echo lacking; fi"
        )
    except CommandError:
        transport.run(f"rm -rf {quote(folder)}")
        raise
    if lacks_rights:
        raise SkdeployError(
            f"Only root can change the services of {transport.name}. All is ready, so run this "
            f"there:\n  sudo {command}"
        )
