"""A stand-in for an Android device: real adb and adbd, with mksh and toybox.

adbd gives a shell to anyone, so it and the adb server run in a network namespace of their own. The
`adb` on a test's PATH enters that namespace.
"""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from shlex import join

import pytest

from skdeploy.boards.runtime.zig import run_zig
from skdeploy.deploy.transport.emulator import find_lavapipe
from tests.support.needs import UNPACKED, find_program, need
from tests.support.servers import run, wait_until

SERIAL = "127.0.0.1:7000"
SYSTEMS = [Path(x) for x in os.environ.get("SKDEPLOY_ANDROID_SYSTEMS", "").split(":") if x]
"""Copies of ARM devices' /system, for which no package exists. Their programs run under qemu."""

_HERE = Path(__file__).parent


def _bridge_to_lavapipe(folder, system):
    """Builds both halves of vulkan_bridge.c, and returns the environment that they need."""
    need("lavapipe")
    source, guest = _HERE / "vulkan_bridge.c", folder / "bridge_guest"
    run("cc", "-shared", "-fPIC", "-o", folder / "bridge_host.so", source)
    run_zig(
        "cc", "-target", "aarch64-linux-musl", "-O1", "-DGUEST", "-fPIC", "-c", source, "-o", guest
    )
    libc = system / "lib64/libc.so"
    run_zig("ld.lld", "-shared", "-soname=libvulkan.so", guest, libc, "-o", f"{guest}.so")
    return {
        "VK_DRIVER_FILES": find_lavapipe().resolve(),
        "LP_NATIVE_VECTOR_WIDTH": 512,
        "MESA_SHADER_CACHE_DISABLE": "true",
        "XDG_RUNTIME_DIR": "/data/local/tmp",
    }


def _is_64_bit(system):
    return (system / "bin/sh").read_bytes()[4] == 2


class Android:
    device = f"adb:{SERIAL}"

    def __init__(self, folder, system=None):
        need("adb-tools", "mount-namespace", "cc")
        self.home, self.programs = folder / "home", folder / "bin"
        """Its /data/local/tmp, and the folder with the `adb` that reaches it."""
        self.board = "host" if system is None else "arm64" if _is_64_bit(system) else "arm32"
        """The profile for its CPU."""
        self.home.mkdir()
        self.programs.mkdir()
        tools = (UNPACKED / "adb").resolve()
        run("cc", "-shared", "-fPIC", "-o", folder / "no_vsock.so", _HERE / "no_vsock.c")
        [loader] = tools.glob("lib/*-linux-gnu/ld-linux*")
        [android] = tools.glob("usr/lib/*-linux-gnu/android")
        libraries = f"{loader.parent}:{android}:{android.parent}"
        given = {"folder": folder, "tools": tools, "loader": loader, "libraries": libraries}
        given |= {"system": system or "", "lavapipe": "", "PATH": os.environ["PATH"]}
        environment = {"QEMU_CPU": "cortex-a76" if self.board == "arm64" else "max"}
        if self.board == "arm64":
            environment |= _bridge_to_lavapipe(folder, system)
            given["lavapipe"] = Path(environment["VK_DRIVER_FILES"]).parents[3]
        settings = [f"{name}={value}" for name, value in environment.items()]
        private = ["--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
        with (folder / "log").open("w") as log:
            self._holder = subprocess.Popen(
                ["unshare", *private, "sh", _HERE / "android.sh", *settings],
                env=given,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        assert self._holder.stdout.readline() == b"ready\n", (folder / "log").read_text()
        enter = [
            find_program("nsenter"),
            f"-t{self._holder.pid}",
            "-U",
            "-n",
            "--preserve-credentials",
        ]
        program = [str(loader), "--library-path", libraries, str(tools / "usr/bin/adb")]
        line = join([*enter, "env", "-i", f"HOME={folder}", *program])
        (self.programs / "adb").write_text(f'#!/bin/sh\nexec {line} "$@"\n')
        (self.programs / "adb").chmod(0o755)
        self.connect()
        self.has_bionic_build = int(self.adb("shell", "getprop ro.build.version.sdk")) >= 28

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._holder.communicate()

    def adb(self, *words):
        return run(self.programs / "adb", *words)

    def connect(self, serial=SERIAL):
        self.adb("connect", serial)
        self.adb("-s", serial, "wait-for-device")

    def processes(self):
        """The command line of each process in the device's root, by its id on this computer."""
        found, namespace = {}, Path(f"/proc/{self._holder.pid}/ns/net").readlink()
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "ns/net").readlink() == namespace and (
                    process / "root/no_vsock.so"
                ).exists():
                    found[int(process.name)] = (process / "cmdline").read_text().split("\0")
        return found

    def wait_until_idle(self):
        wait_until(lambda: len(self.processes()) == 1, "only adbd is left on the device")
        assert not list(self.home.glob("skdeploy.*"))

    @contextmanager
    def frozen(self):
        [adbd] = [pid for pid, words in self.processes().items() if "--preload" in words]
        os.kill(adbd, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(adbd, signal.SIGCONT)


@pytest.fixture(scope="module")
def running_android(request, tmp_path_factory):
    with Android(tmp_path_factory.mktemp("android"), getattr(request, "param", None)) as device:
        yield device


@pytest.fixture
def android(running_android, tmp_path, monkeypatch):
    """An empty device, which `adb` reaches. The test fails if it leaves a process on it."""
    monkeypatch.setenv("PATH", f"{running_android.programs}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    yield running_android
    running_android.wait_until_idle()
    for path in running_android.home.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
