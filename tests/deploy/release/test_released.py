"""What commit af3ba71 stored still runs, and gives the tokens that it gave."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from skdeploy.boards.features import host_arch
from skdeploy.boards.profile import load_profile
from skdeploy.boards.runner import iree_runner
from skdeploy.deploy import Chat, connect, generate, push, rollback, status, transcribe
from skdeploy.deploy.bundles.bundle import FileEntry
from skdeploy.deploy.transport import EmulatorTransport
from tests.support.bundles import tiny_bundle
from tests.support.needs import need
from tests.support.shipping import assert_answers
from tests.support.speech_checkpoints import babble

RELEASED = Path(__file__).parents[2] / "reference/released"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for path in RELEASED.glob("af3ba71-*.tar.xz"):
        subprocess.run(["tar", "-xf", path, "-C", folder, "--no-same-owner"], check=True)
    return folder


def tokens(stored, name):
    return json.loads((stored / "tokens.json").read_text())[name]


@pytest.mark.parametrize(("name", "tool"), [("arm32", "qemu-arm"), ("valhall4", "lavapipe")])
def test_a_language_bundle_runs_and_chats_on_our_runtime(stored, name, tool):
    need(tool)
    with connect(stored / name, "emulator") as deployment:
        assert deployment.runner_protocol and not deployment.is_resident
        assert generate(deployment, "Hello", max_tokens=8).token_ids == tokens(stored, name)
        with Chat(deployment, max_tokens=8) as chat:
            chat.warm()
            assert chat.send("Hello").token_ids == tokens(stored, name)


def test_a_speech_bundle(stored):
    need("qemu-arm")
    with connect(stored / "whisper", "emulator") as deployment:
        heard = transcribe(deployment, babble(8000), max_tokens=8)
    assert heard.token_ids == tokens(stored, "whisper")


def lay_out(stored, root):
    """The board's folder as that release's push left it, with this computer's iree-run-module."""
    index = json.loads((stored / "skdeploy.json").read_text())
    [release] = index["releases"]["language"]
    runner = iree_runner(host_arch())
    release["runner"] |= FileEntry.of(runner).model_dump()
    for file in (*release["bundle_files"], release["runner"]):
        path = root / "files" / file["sha256"] / file["name"]
        path.parent.mkdir(parents=True)
        shutil.copy(runner if file is release["runner"] else stored / "valhall4" / path.name, path)
        path.with_name(f"{path.name}.skdeploy").touch()
    (root / "skdeploy.json").write_text(json.dumps(index))
    return release["id"]


def test_a_board_folder_runs_takes_a_push_and_rolls_back(stored, new_board):
    def assert_is_live():
        with connect(None, board.device) as deployment:
            assert not deployment.runner_protocol
            reply = generate(deployment, "Hello", max_tokens=8)
        assert reply.token_ids == tokens(stored, "valhall4")

    need("lavapipe")
    board = new_board("openssh")
    driver = EmulatorTransport(load_profile("valhall4")).environment
    board.profile.write_text("".join(f"export {key}={value}\n" for key, value in driver.items()))
    old = lay_out(stored, board.home / "skdeploy")
    assert [(each.id, each.faults) for each in status(board.device)] == [(old, ())]
    assert_is_live()
    assert push(tiny_bundle(), board.device).previous == old
    with connect(None, board.device) as deployment:
        assert deployment.is_resident
        assert_answers(deployment)
    assert rollback(board.device).id == old
    assert_is_live()
