"""The recipes in examples/, under the real tools."""

import os
import subprocess
import tarfile
from pathlib import Path

from skdeploy.deploy import Bundle, pack
from tests.support.needs import need
from tests.support.roots import unpack
from tests.support.servers import USER, run
from tests.support.shipping import flip_byte

EXAMPLES = Path(__file__).parents[3] / "examples"
MODULE = "usr/share/skdeploy/language/model.vmfb"


def test_rauc_builds_and_verifies_a_bundle_whose_hook_checks_the_models(old, tmp_path):
    def hook():
        slot = {"RAUC_SLOT_MOUNT_POINT": str(root)}
        return subprocess.run([contents / "hook", "slot-post-install"], env=slot).returncode

    need("rauc", "mksquashfs", "openssl")
    archive = pack(old, tmp_path / "skd.tar", format="tar").path
    certificate, key, bundle = (tmp_path / name for name in ("cert.pem", "key.pem", "skd.raucb"))
    files = ["-keyout", key, "-out", certificate]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", *files)
    run(EXAMPLES / "rauc/make-bundle", archive, certificate, key, bundle)
    contents = tmp_path / "contents"
    assert "post-install" in run("rauc", "info", f"--keyring={certificate}", bundle)
    run("rauc", "extract", f"--keyring={certificate}", bundle, contents)
    assert (contents / "skd.tar").read_bytes() == archive.read_bytes()
    root = unpack(contents / "skd.tar", tmp_path / "slot")
    assert hook() == 0
    flip_byte(root / MODULE)
    assert hook() == 1


def test_ansible_updates_two_boards_without_python(new_board, client, old, new, tmp_path):
    def play(archive):
        command = ["ansible-playbook", "-i", "boards.ini", EXAMPLES / "ansible/deploy.yml"]
        # Without ControlPersist, which would leave a process behind.
        settings = {"ANSIBLE_SSH_ARGS": "-C", "ANSIBLE_HOME": "ansible", "LC_ALL": "C.UTF-8"}
        return subprocess.run(
            [*command, "-e", f"archive={archive.name}"],
            env=os.environ | settings | {"ANSIBLE_REMOTE_TMP": str(tmp_path / "ansible")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    def models(link):
        folders = (root / link / Path(MODULE).parent for root in roots)
        return [Bundle.open(folder).manifest.model for folder in folders]

    need("ansible-playbook", "ssh")
    boards = [new_board("dropbear"), new_board("dropbear")]
    roots = [board.home / "my $models" for board in boards]
    options = f"-F {client.config} -o UserKnownHostsFile={client.known_hosts}"
    Path("boards.ini").write_text(
        "".join(
            f"board{board.port} ansible_host=127.0.0.1 ansible_port={board.port} "
            f"ansible_user={USER} ansible_ssh_common_args='{options}' skd_root='{root}'\n"
            for board, root in zip(boards, roots, strict=True)
        )
    )
    assert not [*boards[0].folder.glob("bin/python*")]
    first, second = (pack(x, tmp_path / f"{x.id}.tar", format="tar").path for x in (old, new))
    for archive in (first, second):
        done = play(archive)
        assert done.returncode == 0, done.stdout + done.stderr
    assert play(second).stdout.count("changed=0") == 2

    flip_byte(unpack(first, tmp_path / "damaged") / MODULE)
    with tarfile.open(first, "w") as archive:
        archive.add(tmp_path / "damaged", ".")
    done = play(first)
    assert done.returncode and "model.vmfb is truncated or damaged" in done.stdout
    assert models("current") == [new.manifest.model] * 2
    assert models("previous") == [old.manifest.model] * 2
    assert all(len([*root.iterdir()]) == 4 for root in roots)
