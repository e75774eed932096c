"""Writes released/af3ba71-*.tar.xz: what that release stored, and the tokens that it gave.

Run it in a checkout of that commit, with that skdeploy installed and lavapipe at hand:

    pytest path/to/regenerate_released.py
"""

import json
import shutil
import tarfile
from pathlib import Path

from skdeploy.deploy import build, connect, generate, push, transcribe
from skdeploy.deploy.transport.emulator import EmulatorTransport
from tests.support import checkpoints, speech_checkpoints
from tests.support.servers import client, new_board

__all__ = ["client", "new_board"]

FOLDER = Path(__file__).with_name("released")
ARCHIVES = {
    "language": ["arm32", "valhall4", "skdeploy.json", "tokens.json"],
    "speech": ["whisper"],
}


def anonymous(bundle):
    bundle.manifest.model_copy(update={"source": "tiny"}).write(bundle.folder)
    return bundle.folder


def without_owner(member):
    return member.replace(uname="", gname="", deep=False)


def test_write(new_board, tmp_path):
    stored, tokens = tmp_path / "stored", {}
    model = checkpoints.write(tmp_path / "tiny", num_hidden_layers=1)
    for board in ("arm32", "valhall4"):
        with connect(anonymous(build(model, board, output=stored / board)), "emulator") as device:
            tokens[board] = generate(device, "Hello", max_tokens=8).token_ids
            profile = device.bundle.manifest.profile
    whisper = build(speech_checkpoints.tiny("whisper"), "arm32", output=stored / "whisper")
    with connect(anonymous(whisper), "emulator") as device:
        sound = speech_checkpoints.babble(8000)
        tokens["whisper"] = transcribe(device, sound, max_tokens=8).token_ids
    (stored / "tokens.json").write_text(json.dumps(tokens))

    board = new_board("openssh")
    driver = EmulatorTransport(profile).environment
    board.profile.write_text("".join(f"export {key}={value}\n" for key, value in driver.items()))
    push(stored / "valhall4", board.device)
    shutil.copy(board.home / "skdeploy/skdeploy.json", stored)
    for kind, names in ARCHIVES.items():
        with tarfile.open(FOLDER / f"af3ba71-{kind}.tar.xz", "w:xz") as archive:
            for name in names:
                archive.add(stored / name, name, filter=without_owner)
