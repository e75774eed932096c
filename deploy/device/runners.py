"""Which runner a device gets, and the flags that fit its cores."""

import platform
import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from ...boards.facts import Facts, gather_facts
from ...boards.profile import Profile
from ...boards.runtime.bionic import OLDEST_LEVEL
from ...boards.runtime.portable import OLDEST_GLIBC, Libc, portable_runner
from ...boards.runtime.upstream import can_run_iree_runner, iree_runner
from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from ..bundles.bundle import FileEntry
from ..transport import EmulatorTransport, LocalTransport, Transport
from .runtime import PROTOCOL_VERSION

PORTABLE = "portable"
_MOST_DEFAULT_THREADS = 8
_UNNOTICED_SECONDS = 0.5


class Runner(NamedTuple):
    program: Path | str
    """A `Path` is a file on this computer; a `str` is a program that the device already has."""
    protocol: int = 0
    """The version of `skd connect` that it speaks; 0 if it is not our runtime."""


def pick_runner(
    transport: Transport,
    facts: Facts,
    profile: Profile,
    choice: str | None = None,
    *,
    progress: Progress = silent,
) -> Runner:
    """`choice`, or else the profile's `runner`, is `portable` (the default), `iree` or a path."""
    choice = choice or profile.runner
    if choice not in (None, "iree", PORTABLE):
        return Runner(_named_runner(transport, str(choice)))
    arch = transport.arch if isinstance(transport, EmulatorTransport) else facts.arch
    if arch is None:
        raise SkdeployError(f"There is no runner for {facts.machine}. Name one with --runner.")
    if choice == "iree":
        return Runner(iree_runner(arch, progress=progress))
    libc = linkable_libc(facts)
    # On this computer, linking to its C library saves the minute that compiling musl takes.
    is_native = isinstance(transport, LocalTransport) and not transport.launcher
    if libc or not profile.gpu:
        linked = libc if profile.gpu or is_native or libc == "android" else None
        try:
            return Runner(portable_runner(arch, libc=linked, progress=progress), PROTOCOL_VERSION)
        except OSError as error:
            if is_native and not choice:  # IREE's is installed, and so needs no cache folder.
                return Runner(iree_runner(arch))
            raise SkdeployError(
                f"The runtime cannot be built: {error}. Set XDG_CACHE_HOME to a writable folder."
            ) from error
    if facts.own_runner and not choice:
        return Runner(facts.own_runner)
    raise SkdeployError(
        "A Vulkan bundle needs glibc 2.17 or later, musl, or Android 9 or later, and this board's "
        f"C library is {'an older Android' if facts.android_level else facts.libc}. "
        "Build for its CPU, or name a runner of your own with --runner."
    )


@contextmanager
def compiling_runtime(profile: Profile, choice: str | None, progress: Progress) -> Iterator[None]:
    """Compiles, beside the block, the runtime that a bundle for `profile` will most likely need."""
    if (choice or profile.runner or PORTABLE) != PORTABLE:
        yield
        return
    is_native = profile.arch == platform.machine() and platform.libc_ver()[0] == "glibc"

    def compile_it() -> None:
        # Whoever needs it first tries again, and reports the failure.
        with suppress(SkdeployError, OSError):
            portable_runner(profile.arch, libc="glibc" if profile.gpu or is_native else None)

    compiler = threading.Thread(target=compile_it, daemon=True)
    compiler.start()
    yield
    compiler.join(_UNNOTICED_SECONDS)
    if compiler.is_alive():
        progress(f"Compiling the runtime for {profile.arch} (once)", 0, 0)
        compiler.join()


def linkable_libc(facts: Facts) -> Libc | None:
    """The board's C library, if our runtime can be linked to it and so load `libvulkan`."""
    if facts.glibc:
        return "glibc" if facts.glibc >= OLDEST_GLIBC else None
    if facts.libc == "android":
        return "android" if (facts.android_level or OLDEST_LEVEL) >= OLDEST_LEVEL else None
    return "musl" if facts.libc == "musl" else None


def iree_runner_on(
    transport: Transport, facts: Facts, stored: Mapping[str, str], progress: Progress
) -> str:
    """Returns the path of an `iree-run-module` on a board, which gets one for now if it has none.

    `stored` gives the paths of the programs that were pushed there, by their SHA-256.
    """
    arch = facts.arch or facts.machine
    if not can_run_iree_runner(arch, glibc=facts.glibc, has_libstdcxx=facts.has_libstdcxx):
        if facts.own_runner:
            return facts.own_runner
        raise SkdeployError(
            f"IREE publishes no runner that starts on {transport.name} ({arch}, {facts.libc}): it "
            "needs 64 bits, glibc 2.27 and libstdc++. Leave out --runner, or name one of your own."
        )
    program = iree_runner(arch, progress=progress)
    return stored.get(FileEntry.of(program).sha256) or lend_program(transport, facts, program)


def lend_program(transport: Transport, facts: Facts, program: Path | str) -> str:
    """The path of `program` on the device, to which it is copied for this connection if need be."""
    if isinstance(program, str) or isinstance(transport, LocalTransport):
        return str(program)
    folder = transport.session.scratch_dir
    if not gather_facts(transport.run, folder).folder.executable:
        folder = facts.folder.path
    path = f"{folder}/.skdeploy-runner-{secrets.token_hex(12)}"
    transport.remove_at_end(path)
    transport.write(path, program)
    transport.run(f"chmod 755 {quote(path)}")
    return path


def find_program(transport: Transport, name: str) -> str | None:
    """The absolute path of the program `name` on the device."""
    words = f'"$HOME"/{quote(name[2:])}' if name.startswith("~/") else quote(name)
    found = transport.run(
        f'path=$(command -v {words}) && [ -f "$path" ] && [ -x "$path" ] && '
        'case $path in /*) printf %s "$path" ;; *) printf %s "$PWD/$path" ;; esac; true'
    )
    return found.strip() or None


def _named_runner(transport: Transport, name: str) -> Path | str:
    if program := find_program(transport, name):
        return program
    if (file := Path(name).expanduser()).is_file():
        return file.absolute()
    raise SkdeployError(
        f"The runner {name} is neither a program on {transport.name} nor a file on this computer. "
        "Give its path, `iree` or `portable`."
    )


def device_flags(profile: Profile, facts: Facts, threads: int | None = None) -> list[str]:
    """The runner's flags for where to compute: by default, one thread for each big core."""
    if profile.backend == "vulkan":
        return ["--device=vulkan"]
    threads = threads or profile.threads
    little = [core for core in facts.cores if core not in facts.big_cores]
    default = min(len(facts.big_cores) or 1, _MOST_DEFAULT_THREADS)
    if (threads or default) == 1 and not little:
        # With local-task, IREE's waiting thread spins and takes the core from its one worker.
        return ["--device=local-sync"]
    if little and (threads or default) <= len(facts.cores):
        cores = [*facts.big_cores, *little][: threads or default]
        topology = f"cpu_ids={','.join(map(str, cores))}"
    elif threads is None and facts.arch == "x86_64":
        # The runner then counts physical cores: a second hardware thread only slows a kernel.
        topology = f"max_group_count={default}"
    else:
        topology = f"group_count={threads or default}"
    return ["--device=local-task", f"--task_topology_{topology}"]
