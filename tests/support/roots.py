"""Unpacks what `pack` wrote, and runs `skd` with nothing else around it."""

import subprocess
from pathlib import Path

from tests.support.needs import find_program, need
from tests.support.servers import run


def unpack(archive, root):
    root.mkdir()
    run("tar", "--no-same-owner", "-xf", archive, "-C", root)
    return root


def run_alone(root, *arguments, stdin=b"", qemu=None):
    """Runs /usr/bin/skd in `root`: read-only, and with no privilege, network or environment."""
    need("mount-namespace")
    enter = [find_program("unshare"), "--user", f"--root={root}"]
    if qemu:
        need(qemu, "cc")
        shim = root.with_name("enter_root.so")
        run("cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("enter_root.c"))
        enter = [f"NEW_ROOT={root}", f"LD_PRELOAD={shim}", find_program(qemu), "-cpu", "cortex-a7"]
    isolate = ["unshare", "--map-root-user", "--mount", "--net"]
    mount = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec env -i "$@"'
    done = subprocess.run(
        [*isolate, "sh", "-c", mount, root, *enter, "/usr/bin/skd", *arguments],
        input=stdin,
        capture_output=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()
