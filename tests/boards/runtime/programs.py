"""The runner as it ships and under sanitizers, beside iree-run-module."""

import functools
import os
import subprocess
from pathlib import Path

from skdeploy.boards.features import host_arch
from skdeploy.boards.runner import iree_runner, portable_runner
from skdeploy.boards.runtime.portable import C_FLAGS
from tests.boards.runtime.library import FLAGS, SANITIZER_OPTIONS, installed
from tests.support.bundles import shared_file
from tests.support.needs import need

OURS = ["address", "host", "armv7"]

_SANITIZERS = ("address", "thread")
_QEMU = {"armv7": ("qemu-arm", "cortex-a7"), "aarch64": ("qemu-aarch64", "cortex-a53")}


def _sanitized(name):
    def link(path):
        objects = (installed(name) / "build").glob("**/*.o")
        parts = [part for part in objects if part.name != "libskd.o"]
        failing = Path(__file__).with_name("failing_allocations.c")
        wraps = "-Wl,--wrap=calloc,--wrap=realloc,--wrap=mmap64"
        flags = [*C_FLAGS, *FLAGS[name], wraps]
        subprocess.run(["cc", *flags, *parts, failing, "-lm", "-o", path], check=True)

    program = shared_file(f"skd-{name}", link)
    # Older sanitizers cannot place their shadow memory under a newer kernel's randomisation.
    return ["setarch", "--addr-no-randomize", program]


@functools.cache
def command(runner):
    """`runner` is "iree", a sanitizer, "host", or an architecture with an optional ":CPU"."""
    if runner == "iree":
        return [iree_runner(host_arch())]
    if runner in _SANITIZERS:
        return _sanitized(runner)
    if runner == "host":
        return [portable_runner(host_arch())]
    arch, _, cpu = runner.partition(":")
    qemu, oldest_cpu = _QEMU[arch]
    need(qemu)
    return [qemu, "-cpu", cpu or oldest_cpu, portable_runner(arch)]


def run(runner, module, function, *flags, environment=None, timeout=120, **options):
    return subprocess.run(
        [*command(runner), f"--module={module}", f"--function={function}", *flags],
        env=os.environ | SANITIZER_OPTIONS | (environment or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
        **options,
    )


def refused(done):
    """Whether the runner gave up with a message of its own, and did not crash."""
    return done.returncode == 1 and "skd: " in done.stderr


def refusal(runner, module, function, *flags, **options):
    done = run(runner, module, function, *flags, **options)
    assert refused(done), (done.returncode, done.stderr)
    return done.stderr
