"""The files that start `skd serve` at boot, and again if it stops, under each kind of init.

A program that root owns starts as root, and becomes `nobody` by its settings. One that another
user could replace is started as that user, so that it never has root's rights.
"""

from collections.abc import Callable, Iterable
from shlex import quote
from typing import NamedTuple

SETTINGS = "/etc/skd.conf"
KEY = "/etc/skd.key"
PACKED_PROGRAM, PACKED_UNIT = "/usr/bin/skd", "/usr/lib/systemd/system/skd.service"
UNPRIVILEGED = "nobody"
_ARGUMENTS = f"serve --settings {SETTINGS}"


class Init(NamedTuple):
    path: str
    text: Callable[[str, str | None], str]
    """Takes the program's path, and the user to start it as."""
    is_present: str
    """This and the next two are shell commands."""
    start: str
    stop: str
    log: str


def settings_text(options: Iterable[tuple[str, str]]) -> str:
    lines = "".join(f"{name}={value}\n" for name, value in options)
    return f"# Options of `skd serve`, which `skd serve --help` lists.\n{lines}"


def _command(program: str) -> str:
    return f"{quote(program)} {_ARGUMENTS}"


def _systemd(program: str, user: str | None) -> str:
    # systemd refuses some characters in a program's own path, but none in an argument.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "$": "$$"})
    identity = f"User={user.replace('%', '%%')}\n" if user else ""
    return f"""[Unit]
Description=skd, a server for language and speech models
After=network.target
StartLimitIntervalSec=0

[Service]
ExecStart=/bin/sh -c "exec {_command(program).translate(escapes)}"
{identity}Restart=always
RestartSec=2
NoNewPrivileges=yes
ProtectSystem=full
SyslogIdentifier=skd

[Install]
WantedBy=multi-user.target
"""


def _procd(program: str, user: str | None) -> str:
    identity = f"    procd_set_param user {quote(user)}\n" if user else ""
    return f"""#!/bin/sh /etc/rc.common
USE_PROCD=1
START=90

start_service() {{
    procd_open_instance
    procd_set_param command {_command(program)}
{identity}    procd_set_param respawn 3600 2 0
    procd_set_param stderr 1
    procd_close_instance
}}
"""


def _busybox(program: str, user: str | None) -> str:
    launch = _command(program)
    if user:
        start = f"start-stop-daemon -S -p /dev/null -c {quote(user)} -x {quote(program)}"
        launch = f"{start} -- {_ARGUMENTS}"
    return f"""#!/bin/sh
pidfile=/var/run/skd.pid

# After a power cut the file may name some other process.
is_running() {{
    pid=$(cat $pidfile 2>/dev/null) && grep -q supervise "/proc/$pid/cmdline" 2>/dev/null
}}

case $1 in
start)
    is_running && exit 0
    log=cat
    command -v logger >/dev/null && log="logger -t skd"
    (setsid "$0" supervise </dev/null 2>&1 & echo $! >$pidfile) 2>/dev/null |
        setsid $log >/dev/null 2>&1 &
    is_running || sleep 1
    ;;
supervise)
    trap 'kill $child; wait; exit 0' TERM
    while :; do
        {launch} &
        child=$!
        wait $child
        sleep 2 &
        child=$!
        wait $child
    done
    ;;
stop)
    is_running && kill "$pid"
    while is_running; do sleep 1; done
    rm -f $pidfile
    ;;
restart)
    "$0" stop && "$0" start
    ;;
*)
    echo "Usage: $0 start|stop|restart" >&2
    exit 2
    ;;
esac
"""


INITS = {
    "systemd": Init(
        "/etc/systemd/system/skd.service",
        _systemd,
        is_present="[ -d /run/systemd/system ]",
        start="systemctl daemon-reload && systemctl -q enable skd && systemctl restart skd",
        stop="systemctl -q disable --now skd",
        log="journalctl -u skd",
    ),
    "procd": Init(
        "/etc/init.d/skd",
        _procd,
        is_present="[ -f /etc/rc.common ] && [ -x /sbin/procd ]",
        start="/etc/init.d/skd enable && /etc/init.d/skd restart",
        stop="/etc/init.d/skd stop; /etc/init.d/skd disable",
        log="logread -e skd",
    ),
    "BusyBox init": Init(
        "/etc/init.d/S90skd",
        _busybox,
        is_present="grep -qF 'init.d/S' /etc/init.d/rcS 2>/dev/null",
        start="/etc/init.d/S90skd restart",
        stop="/etc/init.d/S90skd stop",
        log="grep skd /var/log/messages",
    ),
}
