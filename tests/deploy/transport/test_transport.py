import os
import random
import shlex
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partialmethod
from pathlib import Path

import paramiko
import pytest

from skdeploy.deploy.device.invocation import Invocation
from skdeploy.deploy.transport import CommandError, LinkError, open_transport
from skdeploy.deploy.transport.base import script
from skdeploy.export.errors import SkdeployError
from tests.support.proxy import Proxy
from tests.support.servers import USER, wait_until


@pytest.fixture(params=["local", "openssh", "dropbear"])
def device(request, new_board):
    return "local" if request.param == "local" else new_board(request.param).device


def test_any_text_and_any_bytes_arrive_unchanged(device, tmp_path):
    seeded = random.Random(0)
    pieces = [*"'\"\\ \n\t$`%*é😀;&|", "$(false)", "\\n", "\\c", "\\0101", "%s"]
    texts = ["".join(seeded.choices(pieces, k=seeded.choice([1, 9, 40]))) for _ in range(12)]
    data = seeded.randbytes(3_000_000)
    path = str(tmp_path / "it's a $(file)")
    with open_transport(device) as transport:
        for text in [*texts, "longer than dropbear allows a command to be " * 300]:
            assert transport.run(f"printf %s {shlex.quote(text)}") == text
        transport.write(path, data[:1000])
        transport.write(path, data, offset=1000)
        assert Path(path).read_bytes() == data
        assert transport.read(path) == data


def test_an_upload_outlasts_the_renewal_of_its_keys(board, tmp_path, monkeypatch):
    """paramiko renews them after 512 MiB, which a large model passes."""
    monkeypatch.setattr(paramiko.Packetizer, "REKEY_BYTES", 1 << 20)
    data = random.Random(0).randbytes(8_000_000)
    with open_transport(board.device) as transport:
        transport.write(str(tmp_path / "large"), data)
    assert (tmp_path / "large").read_bytes() == data


def test_a_failure_says_what_the_command_said(device, tmp_path):
    with open_transport(device) as transport:
        with pytest.raises(CommandError, match="no good"):
            transport.run("echo no good >&2; exit 3")
        with pytest.raises(CommandError, match=r"Could not write .*/absent/file"):
            transport.write(f"{tmp_path}/absent/file", bytes(8_000_000))
        with pytest.raises(CommandError, match="disk is full"):
            transport.write("/dev/full", bytes(8_000_000))
        with pytest.raises(CommandError, match="status 137"):
            transport.run("kill -9 $$")
        assert transport.run("echo still here") == "still here\n"


def test_output_streams_before_the_command_ends(device):
    with open_transport(device) as transport, transport.start("echo ready >&2; cat") as process:
        output = process.output()
        assert next(errors for _, errors in output if errors) == b"ready\n"
        process.send(b"ping")
        assert next(printed for printed, _ in output if printed) == b"ping"


def test_closing_ends_what_was_started_and_removes_the_scratch_folder(device):
    with open_transport(device) as transport:
        scratch = Path(transport.session.scratch_dir)
        transport.write(f"{scratch}/state", b"x")
        pid = transport.run("sleep 600 >/dev/null 2>&1 & echo $!").strip()
        command_line = Path("/proc", pid, "cmdline")
        wait_until(lambda: command_line.read_bytes().startswith(b"sleep"), "it has started")
    assert not scratch.exists()
    wait_until(lambda: not (command_line.exists() and command_line.read_bytes()), "it has ended")


def test_commands_start_while_others_end(device):
    """dropbear closes a channel that has no command yet whenever another's command ends."""

    def echo(number):
        return int(transport.run(f"echo {number}"))

    with open_transport(device) as transport, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(echo, range(120))) == list(range(120))


def test_a_noisy_shell_profile_is_ignored(board):
    board.profile.write_text("echo Welcome; printf 'no newline'; echo '=== token ===' >&2\n")
    with (
        open_transport(board.device) as transport,
        transport.start("echo a; echo b >&2") as process,
    ):
        printed, errors = map(b"".join, zip(*process.output(), strict=True))
    assert (printed, errors) == (b"a\n", b"b\n")


def test_an_account_that_runs_no_shell_is_explained(board):
    board.profile.write_text("echo Your password has expired.; exit 1\n")
    with pytest.raises(SkdeployError, match="would not run `sh`: Your password has expired"):
        open_transport(board.device)


def test_a_silent_link_is_given_up_at_both_ends(new_board, client):
    board = new_board("openssh")  # test_faults.py silences dropbear.
    client.trust(board, "ServerAliveInterval 1\nServerAliveCountMax 3")
    with Proxy(board) as proxy:
        with open_transport(proxy.device) as transport:
            scratch = Path(transport.session.scratch_dir)
            proxy.fail_after(up=100_000, silent=True)
            with pytest.raises(LinkError, match="silent for 3 s"):
                transport.write(f"{scratch}/big", bytes(30_000_000))
        # The proxy still holds the board's end open, so only the missing heartbeat can tell it.
        board.wait_until_idle()
        assert not scratch.exists()


def test_a_runner_gets_the_batch_scheduling_policy():
    check = "import os; assert os.sched_getscheduler(0) == os.SCHED_BATCH; open('ran', 'x')"
    with open_transport("local") as transport:
        folder = transport.session.scratch_dir
        with Invocation(transport, [sys.executable, "-c", check], folder=folder) as invocation:
            invocation.wait()
        assert Path(folder, "ran").exists()


def test_a_runner_starts_and_stops_with_a_full_temporary_folder(new_board):
    board = new_board("dropbear")
    with board.mounted("size=4k") as (there, here), open_transport(board.device) as transport:
        (here / "log").write_bytes(bytes(4096))
        transport._session = replace(transport.session, scratch_dir=there)
        with Invocation(transport, ["sleep", "0.2"]) as invocation:
            invocation.wait()
        Invocation(transport, ["sleep", "600"]).close()
        assert [path.name for path in here.iterdir()] == ["log"]


def test_a_slow_upload_behind_a_jump_host_is_not_taken_for_silence(new_board, client, monkeypatch):
    """The jump host takes all the data at once, and the heartbeats wait behind it."""
    gateway, board = new_board("openssh", forwards=True), new_board("openssh")
    data, impatient = bytes(1_400_000), lambda name, silence: script(name, silence=1)
    monkeypatch.setattr("skdeploy.deploy.transport.base.script", impatient)
    with Proxy(board, bytes_per_second=200_000) as proxy:
        route = f"Host inner\nHostName 127.0.0.1\nPort {proxy.device.split(':')[1]}\nUser {USER}\n"
        route += f"ServerAliveInterval 1\nProxyJump {gateway.device}\n"
        client.trust(board, f"{route}Host *\nIdentityFile {gateway.key}")
        with open_transport("inner") as transport:
            transport.write("file", data)
    assert (board.home / "file").read_bytes() == data


def test_unread_heartbeats_never_fill_the_channel(new_board, client, monkeypatch):
    """The smallest window stands in for the 121 days that the usual one takes to fill."""
    board = new_board("dropbear")
    client.trust(board, "ServerAliveInterval 1\nServerAliveCountMax 120")
    small = partialmethod(paramiko.Transport.open_session, window_size=1 << 15)
    monkeypatch.setattr(paramiko.Transport, "open_session", small)
    with open_transport(board.device) as transport:
        transport._guard.send(b"\n" * 100_000 + b"touch answered\n")  # A pipe holds 65,536.
        wait_until((board.home / "answered").exists, "every heartbeat is answered")


def processes_of(transport):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if transport.token.encode() in (process / "environ").read_bytes():
                found.append(int(process.name))
    return sorted(found)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_guard_that_is_killed_leaves_its_folder_at_most_until_the_next(device, ending):
    with open_transport(device) as kept:
        kept_folder = kept.session.scratch_dir
        with open_transport(device) as killed:
            guard, folder = killed.session.guard_pid, Path(killed.session.scratch_dir)
            foreign = Path(f"{folder}-of-a-container")
            foreign.mkdir()
            (foreign / "guard").write_text(f"{guard}\nanother machine\n")
            for pid in processes_of(killed) if ending == signal.SIGKILL else [guard]:
                with suppress(ProcessLookupError):
                    os.kill(pid, ending)
            wait_until(lambda: ending == signal.SIGKILL or not folder.exists(), "it has gone")
        wait_until(lambda: not Path(f"/proc/{guard}").exists(), "the guard has ended")
        with open_transport(device) as transport:
            transport.write(f"{kept_folder}/still-there", b"")
        is_foreign_kept = foreign.exists()
        shutil.rmtree(foreign, ignore_errors=True)
        assert is_foreign_kept and not folder.exists()
