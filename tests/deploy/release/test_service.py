"""`serve --install`, on a BusyBox board whose /etc and /run are its own."""

import json
import os
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from skdeploy.deploy import ServerSettings, SkdeployError, install_service, push, uninstall_service
from skdeploy.deploy.release.service_files import INITS
from tests.support.command import skdeploy
from tests.support.needs import find_program, need
from tests.support.servers import free_port, run, wait_until
from tests.support.serving import Endpoint

NOBODY, APP = 65534, 1234
AWKWARD = """/run/my "models" 100% $HOME it's"""


class System:
    def __init__(self, board, holder):
        self.board, self.root = board, Path(f"/proc/{holder.pid}/root")
        self.enter = [find_program("nsenter"), "-t", str(holder.pid), "-m"]

    def shell(self, line):
        path = f"PATH={self.board.folder}/bin"
        return run(*self.enter, "env", path, f"HOME={self.board.home}", "sh", "-c", line)

    def server(self):
        """Returns the id of the server that runs among this board's mounts, or None."""
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_server = (process / "cmdline").read_text().split("\0")[1:2] == ["serve"]
                if is_server and (process / "ns/mnt").samefile(self.root.parent / "ns/mnt"):
                    return int(process.name)
        return None

    def user_of_server(self):
        return int(Path(f"/proc/{self.server()}/status").read_text().split("Uid:")[1].split()[0])


@pytest.fixture
def system(busybox, tmp_path):
    need("root", "mount-namespace")
    etc, programs = tmp_path / "etc", busybox.folder / "bin"
    (etc / "init.d").mkdir(parents=True)
    (etc / "init.d/rcS").write_text('for i in /etc/init.d/S??*; do "$i" start; done\n')
    accounts = {"root": 0, "nobody": NOBODY, "app": APP}
    (etc / "passwd").write_text("".join(f"{x}:x:{y}:{y}::/:/bin/sh\n" for x, y in accounts.items()))
    (etc / "group").write_text("".join(f"{x}:x:{y}:\n" for x, y in accounts.items()))
    (programs / "logger").unlink()
    (programs / "logger").write_text(f"#!/bin/sh\nexec cat >>{tmp_path}/log\n")
    (programs / "logger").chmod(0o755)
    mount = 'mount --bind "$0" /etc && mount -t tmpfs none /run && echo && exec cat'
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", mount, etc], **pipes) as holder:
        assert holder.stdout.readline()
        made = System(busybox, holder)
        busybox.profile.write_text(f"ENTER='{shlex.join(made.enter)}'\n")
        yield made
        made.shell("[ ! -e /etc/init.d/S90skd ] || /etc/init.d/S90skd stop")


def answers(port, key):
    with suppress(OSError):
        return Endpoint(port).request("GET", "/v1/models", Authorization=f"Bearer {key}")[0] == 200


def test_busybox_init_starts_it_unprivileged_restarts_it_and_stops_it(system, old):
    def server_status():
        return json.loads(skdeploy("status", *flags, "--json").stdout)["server"]

    port, flags = free_port(), ["--device", system.board.device, "--remote-dir", AWKWARD]
    push(old, system.board.device, remote_dir=AWKWARD)
    assert server_status() is None
    Path("key").write_text("sk-secret")
    (system.board.folder / "bin/sync").unlink()  # A board may have none.
    skdeploy("serve", *flags, "--install", f"--listen=127.0.0.1:{port}", "--api-key-file=key")
    assert answers(port, "sk-secret") and not answers(port, "wrong")
    assert system.user_of_server() == NOBODY
    assert (system.root / "etc/skd.key").stat().st_mode & 0o777 == 0o600

    crashed = system.server()
    os.kill(crashed, signal.SIGKILL)
    wait_until(lambda: system.server() not in (None, crashed), "init has restarted it")
    wait_until(lambda: answers(port, "sk-secret"), "it answers again")
    expected = {"init": "BusyBox init", "listen": f"127.0.0.1:{port}", "answers": True}
    assert server_status() == expected
    system.shell("/etc/init.d/S90skd stop")
    assert not system.server() and server_status() == expected | {"answers": False}
    system.shell("sh /etc/init.d/rcS")
    wait_until(lambda: answers(port, "sk-secret"), "it answers after a boot")
    assert Path("log").read_text().count("Serving at") == 3

    assert "Removed" in skdeploy("serve", *flags, "--uninstall").stdout
    assert not system.server() and not [*system.root.glob("etc/**/*skd*")]
    assert not uninstall_service(system.board.device, remote_dir=AWKWARD)


def test_without_rights_it_says_what_to_run_and_a_user_s_program_runs_as_that_user(system, old):
    device, folder, port = system.board.device, AWKWARD, free_port()
    push(old, device, remote_dir=folder)
    system.shell(f"chown -R app {shlex.quote(folder)}")
    (system.board.folder / "bin/id").unlink()
    Path("key").write_text("k")
    settings = ServerSettings(listen=f"127.0.0.1:{port}", api_key_file="key")
    with pytest.raises(SkdeployError, match="Only root") as raised:
        install_service(None, device, settings, remote_dir=folder)
    system.shell(str(raised.value).partition("sudo ")[2])
    wait_until(lambda: answers(port, "k"), "it answers")
    assert not (system.root / folder[1:] / "service.skdeploy").exists()
    assert system.user_of_server() == APP

    (system.root / "etc/skd.conf").write_text("listen=127.0.0.1:1\n")
    with pytest.raises(SkdeployError, match="left alone"):
        uninstall_service(device, remote_dir=folder)


@pytest.mark.parametrize("user", [None, "daemon"])
def test_the_unit_passes_systemd_s_own_check(tmp_path, user):
    need("systemd-analyze")
    (tmp_path / "skd.service").write_text(INITS["systemd"].text(f"{AWKWARD}/skd", user))
    check = ["systemd-analyze", "verify", "--man=no", tmp_path / "skd.service"]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0 and "skd" not in done.stderr


def test_the_procd_script_gives_procd_the_program_and_its_user():
    stand_ins = "procd_open_instance() { :; }; procd_close_instance() { :; }\n"
    stand_ins += 'procd_set_param() { printf "%s|" "$@"; }\n'
    script = INITS["procd"].text(f"{AWKWARD}/skd", "app")
    given = run("sh", "-c", f"{stand_ins}{script}start_service")
    assert given.startswith(
        f"command|{AWKWARD}/skd|serve|--settings|/etc/skd.conf|user|app|respawn"
    )


def test_root_does_not_start_what_another_user_can_replace(system, old):
    push(old, system.board.device, remote_dir="/run/shared/models")
    (system.root / "run/shared").chmod(0o775)
    with pytest.raises(SkdeployError, match="another user can change"):
        install_service(
            None,
            system.board.device,
            ServerSettings(listen=f"127.0.0.1:{free_port()}"),
            remote_dir="/run/shared/models",
        )
