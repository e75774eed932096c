"""Installed from a clone, a wheel or a git URL, it does what the README and the first run say.

The commands are taken from those pages. Only their surroundings are made up: the Hub's cache holds
a tiny model under SmolLM2's name, pip borrows this environment's packages, and the Raspberry Pi is
an emulated one on loopback. The model is built once for this computer, and once for that board.
"""

import json
import os
import shutil
import signal
import sys
import venv
from contextlib import contextmanager
from pathlib import Path
from shlex import quote

import pytest

from tests.support import checkpoints
from tests.support.bundles import shared_file
from tests.support.manual import FIRST_RUN, README, ROOT, Terminal, commands
from tests.support.needs import find_program, need
from tests.support.servers import client, free_port, new_board
from tests.support.targets import matrix

__all__ = ["client", "new_board"]

PACKAGES = ("boards", "configs", "deploy", "export")
PYTHON = quote(sys.executable)
BUNDLE = ".skdeploy/bundle"
FIRST_COMMAND = commands(README)[0]
[SERVE] = [line for line in commands(FIRST_RUN) if line.startswith("skdeploy serve")]
[CURL] = [line for line in commands(FIRST_RUN) if line.startswith("curl")]


def files_in(folder):
    paths = (path for package in PACKAGES for path in (folder / package).rglob("*"))
    kept = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in kept}


def clone(folder):
    """Copies the working tree, because building writes into it."""
    for package in PACKAGES:
        shutil.copytree(
            ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def write_program(path, command):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)


def open_terminal(folder, shared, **settings):
    """Returns a terminal that needs no network, in a folder with these settings."""
    lines = [f"{key} = {value!r}\n" for key, value in ({"max_tokens": 8} | settings).items()]
    (folder / "skdeploy.toml").write_text("".join(lines), encoding="utf-8-sig", newline="\r\n")
    return Terminal(
        folder,
        PATH=f"{folder / 'programs'}:{os.environ['PATH']}",
        # The .pth files of such a folder are ignored, and with them the editable skdeploy.
        PYTHONPATH=":".join(path for path in sys.path if path.endswith("site-packages")),
        HF_HUB_CACHE=shared / "hub",
        HF_HUB_OFFLINE=1,
        PIP_NO_INDEX=1,
        PIP_NO_DEPS=1,
        PIP_NO_BUILD_ISOLATION=0,  # pip reads this one as whether to isolate.
        PIP_NO_CACHE_DIR=1,
        PIP_COMPILE=0,
        PIP_DISABLE_PIP_VERSION_CHECK=1,
    )


def run_first_command(shared):
    repository = shared / "hub" / f"models--{checkpoints.SMOLLM2.replace('/', '--')}"
    commit = "0" * 40
    snapshot = repository / "snapshots" / commit
    checkpoints.write(snapshot, num_hidden_layers=1, max_position_embeddings=128)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    folder = clone(shared / "clone")
    write_program(folder / "programs/python3", PYTHON)
    answer = open_terminal(folder, shared).run(FIRST_COMMAND)
    assert answer.strip()
    shutil.copytree(folder / BUNDLE, shared / "bundle")
    (shared / "answer").write_text(answer)


@pytest.fixture
def shared():
    """Holds a clone in which the README's first command has run, with its bundle and its answer."""
    return shared_file("first-command", run_first_command)


@pytest.fixture
def address(client):
    """Returns a free address, to which curl sends what the manual sends to port 8080."""
    need("curl")
    address = f"127.0.0.1:{free_port()}"
    options = f"connect-to = 127.0.0.1:8080:{address}\nnoproxy = *\nfail\n"
    (client.folder.parent / ".curlrc").write_text(options)
    return address


@contextmanager
def serving(terminal):
    with terminal.start(SERVE) as server:
        try:
            assert server.stdout.readline().startswith("Serving")
            yield
        finally:
            server.send_signal(signal.SIGINT)


def reply_of(response):
    return json.loads(response)["choices"][0]["message"]["content"].strip()


def test_the_commands_of_the_readme_and_the_first_run(shared, client, new_board, address):
    need("ssh")
    board, folder = new_board("cortex-a76"), shared / "clone"
    alias = f"Host raspberrypi.local\nHostName 127.0.0.1\nPort {board.port}\n"
    client.trust(board, f"{alias}UserKnownHostsFile {client.known_hosts}")
    # ssh takes the home folder from the account, not from $HOME.
    write_program(folder / "programs/ssh", f"{find_program('ssh')} -F {quote(str(client.config))}")
    for page in (FIRST_RUN, README):
        first, *rest = commands(page)
        assert first == FIRST_COMMAND
        terminal, printed = open_terminal(folder, shared, listen=address), {}
        for command in rest:
            if command == CURL:
                with serving(terminal):
                    served = reply_of(terminal.run(command))
            elif command != SERVE and "pytest" not in command:  # CI itself runs that one.
                printed[command] = terminal.run(command)
        assert terminal.run("command -v skdeploy").startswith(str(folder))
        assert any(f"is live in {board.home}" in text for text in printed.values())
        [alone] = [text for command, text in printed.items() if command.startswith("ssh")]
        assert served and alone.strip().startswith(served.rstrip("\ufffd"))
        board.wait_until_idle()
        shutil.rmtree(board.home / "skdeploy")
        (folder / ".skdeploy/state.json").unlink()


def wheel_of(source, terminal):
    terminal.run(f"{PYTHON} -m pip wheel {quote(str(source))}")
    return str(next(terminal.folder.glob("*.whl")))


def git_url_of(source, terminal):
    need("git")
    git = f"git -C {quote(str(source))} -c user.name=test -c user.email=test@example.com"
    terminal.run(f"{git} init && {git} add . && {git} commit --no-gpg-sign --no-verify -m Snapshot")
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(
    ("package", "builds"),
    matrix([wheel_of, git_url_of], [True], usually=[(wheel_of, False), (git_url_of, False)]),
)
def test_installed_elsewhere_it_runs_serves_and_packs(package, builds, shared, address, tmp_path):
    source, folder = clone(tmp_path / "source"), tmp_path / "elsewhere"
    venv.create(folder / ".venv")
    terminal = open_terminal(folder, shared, listen=address)
    terminal.run(f".venv/bin/python -m pip install {quote(package(source, terminal))}")
    assert files_in(next(folder.glob(".venv/lib/*/site-packages/skdeploy"))) == files_in(source)
    shutil.rmtree(source)
    terminal.run(". .venv/bin/activate")
    located = terminal.run("python -c 'import skdeploy.deploy as d; print(d.__file__)'")
    assert Path(located.strip()).is_relative_to(folder)

    if not builds:
        shutil.copytree(shared / "bundle", folder / BUNDLE)
    assert terminal.run(FIRST_COMMAND.split(" && ")[-1]) == (shared / "answer").read_text()
    with serving(terminal):
        served = reply_of(terminal.run(CURL))
    terminal.run("skdeploy pack --format tar -o skd.tar")
    terminal.run("mkdir root && tar -xf skd.tar -C root")
    packed = terminal.run("root/usr/bin/skd run Hello --max-tokens 32")
    assert packed.strip() == served != ""
