"""Installed as a user installs it, it runs from another folder."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import checkpoints
from tests.support.needs import need
from tests.support.servers import client, new_board

__all__ = ["client", "new_board"]

ROOT = Path(__file__).parents[1]
PACKAGES = ("boards", "configs", "deploy", "export")
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


def run(*command, cwd=None, stdin=""):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=environment, input=stdin, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(folder):
    paths = (path for package in PACKAGES for path in (folder / package).rglob("*"))
    kept = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in kept}


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, because building writes into it."""
    folder = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(requirement, source, prefix):
    """A new environment that borrows this one's dependencies, but not its skdeploy."""
    venv.create(prefix)
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", prefix / "installed", requirement)
    assert files_in(prefix / "installed/skdeploy") == files_in(source)
    shutil.rmtree(source)
    # A folder that a .pth file adds has its own .pth files ignored, the editable install's too.
    site = next(prefix.glob("lib/*/site-packages"))
    (site / "paths.pth").write_text(f"{prefix / 'installed'}\n{sysconfig.get_path('purelib')}\n")
    python = prefix / "bin/python"
    located = run(python, "-c", "import skdeploy.deploy as d; print(d.__file__)", cwd=prefix)
    assert Path(located.strip()).is_relative_to(prefix)
    return python, prefix / "installed/bin/skdeploy"


def test_from_a_wheel_the_three_bare_commands_work_in_a_row(source, tmp_path, new_board):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    command = install(next(tmp_path.glob("*.whl")), source, tmp_path / "venv")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    model = checkpoints.write(tmp_path / "model", num_hidden_layers=1)
    board = new_board("dropbear")
    settings = f"model = '{model}'\ndevice = '{board.device}'\nmax_tokens = 8\n"
    (elsewhere / "skdeploy.toml").write_text(settings, encoding="utf-8-sig", newline="\r\n")
    run(*command, "build", "--board", "host", cwd=elsewhere)
    assert f"is live in {board.home}" in run(*command, "push", cwd=elsewhere)
    streamed = run(*command, "run", "--stream", cwd=elsewhere, stdin="Hello")
    here = json.loads(run(*command, "run", "Hello", "--device=local", "--json", cwd=elsewhere))
    assert streamed.strip() == here["text"].strip() != ""


def test_from_a_git_url(source, tmp_path):
    need("git")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot")
    command = install(f"git+{source.as_uri()}", source, tmp_path / "venv")
    assert json.loads(run(*command, "doctor", "--json", cwd=tmp_path))["runner_accepts_modules"]
