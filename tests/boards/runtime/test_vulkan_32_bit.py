"""The 32-bit builds that load a Vulkan driver, each started by its C library's own loader."""

import os
import re
import subprocess

import pytest

from skdeploy.boards.features import host_arch
from skdeploy.boards.protocol import GENERATE, Request
from skdeploy.boards.runtime.portable import compile_with_zig, portable_runner, zig_flags
from skdeploy.deploy.bundles.bundle import MODULE
from tests.boards.runtime.library import ZIG_UNOPTIMISED
from tests.boards.runtime.programs import refused
from tests.boards.runtime.test_models import request_flags, tokens_of
from tests.support import checkpoints
from tests.support.bundles import tiny_bundle
from tests.support.needs import UNPACKED, need


def through_loader(root, triple, loader):
    folders = [root / "lib" / triple, root / "usr/lib" / triple]
    return [folders[0] / loader, "--library-path", ":".join(map(str, folders))]


def generate(command, board, driver="/absent"):
    """The finished run, and the tokens that transformers gave."""
    case = checkpoints.reference("llama")[0]
    request = Request(case.prompt_ids, len(case.token_ids), ignore_stops=True)
    flags = [f"--module={tiny_bundle(board=board).folder / MODULE}", f"--function={GENERATE}"]
    environment = {"VK_DRIVER_FILES": str(driver), "LP_NATIVE_VECTOR_WIDTH": "512"}
    done = subprocess.run(
        [*command, *flags, *request_flags(request)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    return done, case.token_ids


@pytest.mark.parametrize(
    ("libc", "triple", "loader", "message"),
    [
        ("glibc", "arm-linux-gnueabihf", "ld-linux-armhf.so.3", "libvulkan finds no driver"),
        # Debian has no libvulkan for musl.
        ("musl", "arm-linux-musleabihf", "libc.so", "cannot load libvulkan.so.1: .*No such file"),
    ],
    ids=["glibc", "musl"],
)
def test_the_arm_builds_start_and_look_for_a_driver(libc, triple, loader, message):
    need("qemu-arm", "armhf-libraries")
    start = through_loader(UNPACKED / "armhf", triple, loader)
    command = ["qemu-arm", "-cpu", "cortex-a7", *start, portable_runner("armv7", libc=libc)]
    done, expected = generate(command, "arm32")
    assert tokens_of(done.stderr) == expected, done.stderr
    done, _ = generate(command, "valhall4")
    assert refused(done) and re.search(message, done.stderr), done.stderr


# Only an x86 computer can run a 32-bit lavapipe: ARM's aborts under qemu.
if host_arch() == "x86_64":

    def test_an_i386_build_gives_the_tokens_of_transformers(tmp_path):
        need("i386-lavapipe")
        root, program = UNPACKED / "i386", tmp_path / "skd"
        flags = [x.replace("x86_64", "x86") for x in zig_flags("x86_64", "glibc")]
        compile_with_zig([*flags, *ZIG_UNOPTIMISED], program)
        command = [*through_loader(root, "i386-linux-gnu", "ld-linux.so.2"), program]
        done, expected = generate(command, "valhall4", root / "share/vulkan/icd.d/lvp_icd.json")
        assert (done.returncode, tokens_of(done.stderr)) == (0, expected), done.stderr
