"""The command on computers that are not Linux, as far as Python can be made to believe it."""

import json

import pytest

from skdeploy.deploy import Bundle
from tests.support import checkpoints
from tests.support.command import skdeploy
from tests.support.shipping import assert_runs

MAC = """
import os, platform, sys
import huggingface_hub._snapshot_download  # Told of a Mac, its TLS would load Apple's libraries.

def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(arguments[0])

sys.addaudithook(refuse)
platform.system, platform.machine = lambda: "Darwin", lambda: "arm64"
platform.libc_ver = lambda: ("", "")
del os.sched_getaffinity, os.memfd_create, os.posix_fadvise, os.posix_fallocate, os.fdatasync
"""
WINDOWS = """
import sys, typer

sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
sys.platform = "win32"
"""


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    def start_each_python_with(text):
        (tmp_path / "sitecustomize.py").write_text(text)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return start_each_python_with


def test_a_mac_builds_for_a_board_and_pushes_to_it(new_board, pretend, tmp_path):
    board, folder = new_board("dropbear"), tmp_path / "bundle"
    pretend(MAC)
    flags = ["--board=x86-64", "--weights=f32", "-o", folder]
    built = skdeploy("build", checkpoints.tiny("llama"), *flags, cwd=tmp_path)
    assert "checked only on the board: their checker runs only on Linux" in built.stderr
    skdeploy("push", "--bundle", folder, "--device", board.device, cwd=tmp_path)
    assert_runs(Bundle.open(folder), board.device)
    for device in ("local", "emulator"):
        refused = skdeploy("run", "Hi", "--bundle", folder, "--device", device, status=1)
        assert "Bundles do not run on this machine (Darwin, arm64)" in refused.stderr


def test_a_mac_lists_the_boards_and_is_not_taken_for_one(pretend, tmp_path):
    pretend(MAC)
    names = [each["name"] for each in json.loads(skdeploy("boards", "--json").stdout)["boards"]]
    assert "rpi4" in names and "host" not in names
    assert "name the board with --device" in skdeploy("doctor", cwd=tmp_path, status=1).stderr


def test_windows_is_pointed_to_wsl(pretend):
    pretend(WINDOWS)
    assert "in WSL" in skdeploy("build", status=1).stderr
