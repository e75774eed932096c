"""Choosing, compiling and keeping a runner."""

import struct
import sys

import pytest

from skdeploy.boards.runner import choose_runner, iree_runner, portable_runner
from skdeploy.export.errors import SkdeployError
from tests.support.needs import need

pytestmark = pytest.mark.xdist_group("runner")

ELF_MACHINES = {"armv7": 40, "aarch64": 183}


@pytest.mark.parametrize(
    ("arch", "glibc", "has_libstdcxx"),
    [
        ("armv7", (2, 36), True),
        ("aarch64", None, True),
        ("aarch64", (2, 26), True),
        ("aarch64", (2, 36), False),
    ],
    ids=["32-bit", "musl", "old-glibc", "no-libstdc++"],
)
def test_a_board_that_iree_cannot_serve_gets_ours(arch, glibc, has_libstdcxx):
    need("zig")
    program = choose_runner(arch, "cpu", glibc=glibc, has_libstdcxx=has_libstdcxx).read_bytes()
    assert struct.unpack_from("<H", program, 18) == (ELF_MACHINES[arch],)
    assert b"skdeploy-runner" in program and b"/lib/ld-" not in program
    with pytest.raises(SkdeployError, match="Build for the board's CPU"):
        choose_runner(arch, "vulkan", glibc=glibc, has_libstdcxx=has_libstdcxx)


def test_any_other_board_gets_irees():
    chosen = choose_runner("aarch64", "cpu", glibc=(2, 27), has_libstdcxx=True)
    assert chosen == iree_runner("aarch64")


def test_ziglang_is_needed_once_and_the_message_gives_the_command(monkeypatch, tmp_path):
    need("zig")
    compiled = portable_runner("armv7")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert portable_runner("armv7") == compiled
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(SkdeployError, match=r"pip install .*ziglang"):
        portable_runner("armv7")
    assert not list(tmp_path.rglob("skdeploy-runner"))
