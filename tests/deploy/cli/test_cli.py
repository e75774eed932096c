"""What every command shares."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest

from skdeploy.deploy.cli import COMMANDS
from tests.support.command import SKDEPLOY, skdeploy


def test_help_lists_every_command_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *SKDEPLOY[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in result.stdout for name in COMMANDS)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert not imported & {"iree.compiler", "paramiko", "huggingface_hub"}


def test_the_version():
    assert skdeploy("--version").stdout.startswith(f"skdeploy {version('skdeploy')} (IREE ")


def test_boards_lists_and_shows(tmp_path):
    assert "\nrpi5 " in skdeploy("boards").stdout
    (tmp_path / "mine.toml").write_text(skdeploy("boards", "rk3588-gpu").stdout)
    shown = json.loads(skdeploy("boards", tmp_path / "mine.toml", "--json").stdout)
    assert shown["gpu"]["subgroup_size"] == 16
    assert "--iree-vulkan-target=valhall3" in shown["flags"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["build", "--board", "rip5"], 1, "Did you mean 'rpi5'?"),
        (["build", "./absent"], 1, "There is no folder ./absent"),
        (["build", "--weights", "q3"], 2, "q3"),
        (["build", "--context", "0"], 2, "--context"),
        (["bench"], 1, "Make one with `skdeploy build`"),
        (["biuld"], 2, "biuld"),
    ],
)
def test_a_mistake_gets_a_message_on_stderr_only(tmp_path, arguments, status, message):
    result = skdeploy(*arguments, cwd=tmp_path, status=status)
    assert message in result.stderr and not result.stdout
    assert not list(tmp_path.iterdir())


def test_debug_shows_the_traceback():
    result = subprocess.run([*SKDEPLOY, "boards", "x", "--debug"], capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" in result.stderr


def test_a_reader_that_has_left_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*SKDEPLOY, "boards"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_progress_on_a_terminal_stays_off_stdout():
    program = (
        "from skdeploy.deploy.cli.common import show_progress\n"
        "with show_progress() as progress:\n"
        "    progress('Reading [model]', 0, 0)\n"
        "    progress('Copying', 5_000_000, 20_000_000)\n"
        "    print('result')"
    )
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while piece := terminal.read(4096):
                shown += piece
        assert process.stdout.read() == b"result\n"
    assert b"Reading [model]" in shown and b"5/20 MB" in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["boards", "~boards-of-mine/pi.toml"], "Did you mean ~/NAME?"),
        (["status", "--device", ""], "'device' is empty"),
        (["status", "--device", "pi@127.0.0.1:/data"], "its folder with --remote-dir"),
        (["status", "--bundle", "absent"], "There is no bundle at absent"),
    ],
)
def test_a_slip_in_a_path_or_a_device_is_named(tmp_path, words, message):
    assert message in skdeploy(*words, cwd=tmp_path, status=1).stderr


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [("run <&-", 1, "The prompt is empty"), ("boards >&-", 0, ""), ("boards x 2>&-", 1, "")],
)
def test_a_closed_stream_is_an_empty_one(tmp_path, line, status, message):
    words = ["sh", "-c", f'"$@" {line}', "sh", *SKDEPLOY]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr if message else not result.stderr


def test_an_error_cannot_command_the_terminal(tmp_path):
    ours, theirs = pty.openpty()
    subprocess.run([*SKDEPLOY, "bench", "--bundle", "a\x1b[2Jb"], cwd=tmp_path, stderr=theirs)
    assert b"/a[2Jb: it has no manifest" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
