"""The runtime as linked for Android. tests/deploy/release/test_android.py runs it."""

import re

import pytest

from skdeploy.boards.runtime import bionic
from skdeploy.boards.runtime.portable import all_sources, zig_flags
from skdeploy.boards.runtime.zig import compile_objects
from skdeploy.deploy import SkdeployError, pack
from tests.support.bundles import tiny_bundle
from tests.support.roots import unpack
from tests.support.servers import run


def test_a_pack_has_what_androids_linker_demands(tmp_path):
    bundle = tiny_bundle(board="arm64")
    archive = pack(bundle, tmp_path / "skd.tar", format="tar", libc="android").path
    root = unpack(archive, tmp_path / "root")
    assert not (root / "etc").exists()
    program, library = (
        run("readelf", "-Wlhd", root / x) for x in ("usr/bin/skd", "usr/lib/libskd.so")
    )
    assert "interpreter: /system/bin/linker64]" in program and "soname: [libskd.so]" in library
    for headers in (program, library):
        assert re.search(r"Type:\s+DYN", headers) and "TEXTREL" not in headers
        assert " TLS " not in headers  # Older versions read garbage from thread-local variables.
        assert set(re.findall(r"Shared library: \[(.*)\]", headers)) == set(bionic.FUNCTIONS)
        assert set(re.findall(r"LOAD .* (\w+)\n", headers)) == {"0x4000"}
    with pytest.raises(SkdeployError, match="Android cannot install a deb"):
        pack(bundle, tmp_path / "skd.deb", format="deb", libc="android")


def test_32_bit_code_calls_only_what_bionic_has(tmp_path):
    # The objects for Linux name the same functions, and other tests have compiled them.
    flags, program = zig_flags("armv7", "musl"), tmp_path / "skd"
    bionic.link(flags, compile_objects(flags, all_sources(), program), program, "-pie")
    symbols = run("readelf", "-W", "--dyn-syms", program)
    called = set(re.findall(r"GLOBAL .* UND (\w+)", symbols))
    assert {"mmap64", "clock_gettime", "__errno"} <= called
    assert called <= {*" ".join(bionic.FUNCTIONS.values()).split(), *bionic.VARIABLES}
