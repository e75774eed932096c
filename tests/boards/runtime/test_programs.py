"""Choosing, compiling and keeping a runner."""

import struct

import pytest

from skdeploy.boards.runner import choose_runner, iree_runner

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
    program = choose_runner(arch, "cpu", glibc=glibc, has_libstdcxx=has_libstdcxx).read_bytes()
    assert struct.unpack_from("<H", program, 18) == (ELF_MACHINES[arch],)
    assert b"skd: " in program and b"/lib/ld-" not in program
    linked = choose_runner(arch, "vulkan", glibc=glibc, has_libstdcxx=has_libstdcxx).read_bytes()
    assert (b"/lib/ld-linux" if glibc else b"/lib/ld-musl") in linked


def test_any_other_board_gets_irees():
    chosen = choose_runner("aarch64", "cpu", glibc=(2, 27), has_libstdcxx=True)
    assert chosen == iree_runner("aarch64")
