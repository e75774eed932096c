"""The static program's malloc."""

import resource
from pathlib import Path

from skdeploy.boards.features import host_arch
from skdeploy.boards.runtime.portable import zig_flags
from skdeploy.boards.runtime.zig import run_zig
from tests.support.servers import run


def test_blocks_keep_their_bytes_and_short_threads_do_not_make_it_grow(tmp_path):
    sources = ["program/heap.c", Path(__file__).with_name("heap_check.c")]
    run_zig("cc", *zig_flags(host_arch()), "-DSKD_OWN_HEAP", *sources, "-o", tmp_path / "check")
    sizes = [int(pages) * resource.getpagesize() for pages in run(tmp_path / "check").split()]
    assert max(sizes[20:]) < max(sizes[:20]) + 1_000_000
