"""Facts about a board: one shell script that changes nothing, and a parser for its output."""

import re
import shlex
import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..export.errors import SkdeployError
from .cores import big_cores, listed_cores, listed_parts
from .features import Arch, arch_of, cpuinfo_words, features_of

_SECTION = re.compile(r"^@skdeploy (.+)\n", re.MULTILINE)
_ELF_MACHINES: dict[tuple[int, int], Arch] = {
    (64, 62): "x86_64",
    (64, 183): "aarch64",
    (32, 40): "armv7",
}
_AT_HWCAP = 16
_HWCAP_BITS: dict[Arch, dict[str, int]] = {
    "x86_64": {},
    "aarch64": {"asimd": 1, "asimdhp": 10, "asimddp": 20},
    "armv7": {"neon": 12, "vfpv4": 16, "idiva": 17, "asimddp": 24},
}


@dataclass(frozen=True)
class Folder:
    """The folder for releases or, until that exists, its nearest parent."""

    path: str
    free_bytes: int | None
    writable: bool
    executable: bool


@dataclass(frozen=True)
class Facts:
    model: str
    """The device tree's name for the board, or ""."""
    compatible: tuple[str, ...]
    """The device tree's names for the board and its chip."""
    kernel: str
    machine: str
    """What `uname -m` says, which may be wider than the userland."""
    arch: Arch | None
    """The userland's, or None if we have no target for it."""
    bits: int
    cpu: str
    cpu_features: tuple[str, ...]
    cores: tuple[int, ...]
    """The ids of the cores that a program may use."""
    big_cores: tuple[int, ...]
    """The same without a big.LITTLE chip's little ones, fastest first."""
    libc: str
    glibc: tuple[int, int] | None
    has_libstdcxx: bool
    memory_bytes: int | None
    available_bytes: int | None
    folder: Folder
    gpu_nodes: dict[str, bool]
    """Each GPU device node, and whether this user may open it."""
    own_runner: str | None
    """An `iree-run-module` on the board's PATH."""
    missing_programs: tuple[str, ...]
    """Those that pushes and runs need. A BusyBox may be built without any of them."""
    has_vulkan: bool = False
    """Whether it has a Vulkan loader or a GPU, which are then worth asking about."""
    android_level: int | None = None
    """Android's API level, if `libc` is android and the device tells it."""


def gather_facts(run: Callable[[str], str], folder: str) -> Facts:
    """Ask a board, through `run`, which runs a shell command there and returns its output."""
    return parse_facts(run(facts_script(folder)))


def facts_script(folder: str) -> str:
    script = Path(__file__).with_suffix(".sh").read_text()
    code = [line for line in script.splitlines() if line and not line.lstrip().startswith("#")]
    return "\n".join([f"folder={shlex.quote(folder)}", *code])


def parse_facts(output: str) -> Facts:
    _, *parts = _SECTION.split(output.replace("\r\n", "\n"))
    sections = defaultdict(str, zip(parts[::2], map(str.strip, parts[1::2]), strict=True))
    if "end" not in sections:
        raise SkdeployError(
            "The board's shell did not run the script that gathers its facts; it needs a POSIX sh. "
            f"It printed: {output.strip()[-200:]!r}"
        )
    kernel, _, machine = _shown(sections["uname"]).rpartition(" ")
    arch, bits = _userland(_octal_bytes(sections["elf"]), machine)
    cores = _allowed_cores(sections["allowed"], sections["cpuinfo"])
    libraries = sections[f"libraries {arch}"]
    glibc = _glibc_version(libraries)
    # A Linux that runs on an Android's kernel may also see its /system.
    other_libc = "android" if sections["android"] else "unknown"
    other_libc = "musl" if "ld-musl" in sections["musl"] else other_libc
    level = re.match(r"level (\d{1,9})\b", sections["android"])
    return Facts(
        model=_shown(sections["android"].partition("\n")[2] or sections["model"]),
        compatible=tuple(sections["compatible"].split()),
        kernel=kernel,
        machine=machine,
        arch=arch,
        bits=bits,
        cpu=_shown(_cpu_name(sections["cpuinfo"])),
        cpu_features=_features(arch, bits, sections) if arch else (),
        cores=cores,
        big_cores=_fastest_first(
            big_cores(cores, sections["cpuinfo"]), sections["capacity"] or sections["frequency"]
        ),
        libc=f"glibc {glibc[0]}.{glibc[1]}" if glibc else other_libc,
        glibc=glibc,
        has_libstdcxx="libstdc++" in libraries,
        memory_bytes=_meminfo(sections["meminfo"], "MemTotal") or None,
        available_bytes=_meminfo(sections["meminfo"], "MemAvailable"),
        folder=_folder(sections),
        gpu_nodes={
            node: may == "y" for may, node in re.findall(r"(?m)^([yn]) (.+)", sections["gpu"])
        },
        own_runner=sections["runner"] or None,
        missing_programs=tuple(sections["missing"].split()),
        has_vulkan=bool(sections["vulkan"] or sections["gpu"]),
        android_level=int(level[1]) if level and not glibc else None,
    )


def _shown(text: str) -> str:
    """Returns a name that the board gave, without what a terminal would obey."""
    return "".join(filter(str.isprintable, text))


def _octal_bytes(dump: str) -> bytes:
    """Returns the bytes in the output of `od -b`, or none if it is something else."""
    words = [word for line in dump.splitlines() for word in line.split()[1:]]
    is_octal = all(re.fullmatch("[0-3][0-7][0-7]", word) for word in words)
    return bytes(int(word, 8) for word in words) if is_octal else b""


def _userland(header: bytes, machine: str) -> tuple[Arch | None, int]:
    """32-bit systems often run a 64-bit kernel, so a program's ELF header outranks `uname`."""
    if header.startswith((b"\x7fELF\1", b"\x7fELF\2")) and len(header) >= 20:
        bits = 32 * header[4]
        return _ELF_MACHINES.get((bits, int.from_bytes(header[18:20], "little"))), bits
    return arch_of(machine), 64 if "64" in machine else 32


def _features(arch: Arch, bits: int, sections: dict[str, str]) -> tuple[str, ...]:
    """/proc/cpuinfo may be the host's under qemu-user; older kernels hide bits from 32-bit code."""
    vector = _octal_bytes(sections["auxv"])
    entry = struct.Struct("<QQ" if bits == 64 else "<II")
    entries = dict(entry.iter_unpack(vector[: len(vector) - len(vector) % entry.size]))
    hwcap = entries.get(_AT_HWCAP, 0)
    words = {word for word, bit in _HWCAP_BITS[arch].items() if hwcap >> bit & 1}
    # Where AT_HWCAP gives a 64-bit ARM program its features, it is the whole truth about them.
    shown = cpuinfo_words(sections["cpuinfo"])
    if arch == "aarch64" and hwcap:
        shown -= set(_HWCAP_BITS[arch])
    return features_of(arch, words | shown)


_ARM_CORES = {
    0xB76: "ARM1176",
    0xC05: "Cortex-A5",
    0xC07: "Cortex-A7",
    0xC08: "Cortex-A8",
    0xC09: "Cortex-A9",
    0xC0E: "Cortex-A17",
    0xC0F: "Cortex-A15",
    0xD03: "Cortex-A53",
    0xD04: "Cortex-A35",
    0xD05: "Cortex-A55",
    0xD07: "Cortex-A57",
    0xD08: "Cortex-A72",
    0xD09: "Cortex-A73",
    0xD0A: "Cortex-A75",
    0xD0B: "Cortex-A76",
    0xD0D: "Cortex-A77",
    0xD41: "Cortex-A78",
    0xD46: "Cortex-A510",
    0xD47: "Cortex-A710",
    0xD80: "Cortex-A520",
    0xD81: "Cortex-A720",
}


def _cpu_name(cpuinfo: str) -> str:
    names = [_ARM_CORES.get(part, f"ARM part {part:#05x}") for part in listed_parts(cpuinfo)]
    names = names or re.findall(r"^model name\s*: (.+)", cpuinfo, re.MULTILINE)
    return " + ".join(dict.fromkeys(names)) or "unknown"


def _allowed_cores(allowed: str, cpuinfo: str) -> tuple[int, ...]:
    online = list(dict.fromkeys(listed_cores(cpuinfo)))
    listed = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", allowed)
    spans = [(int(low), int(high or low)) for low, high in listed]
    cores = [core for core in online if any(low <= core <= high for low, high in spans)]
    return tuple(cores or online)


def _fastest_first(cores: tuple[int, ...], listing: str) -> tuple[int, ...]:
    found = re.findall(r"/cpu(\d{1,9})/.*:(\d{1,18})", listing)
    speed = {int(core): int(value) for core, value in found}
    return tuple(sorted(cores, key=lambda core: -speed.get(core, 0)))


def _glibc_version(libraries: str) -> tuple[int, int] | None:
    found = re.search(r"^GNU C Library.* version (\d{1,9})\.(\d{1,9})", libraries, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def _meminfo(meminfo: str, key: str) -> int | None:
    found = re.search(rf"^{key}:\s*(\d{{1,15}}) kB", meminfo, re.MULTILINE)
    return int(found[1]) * 1024 if found else None


def _folder(sections: dict[str, str]) -> Folder:
    path = sections["folder"]
    free = re.search(r"\s(\d{1,15})\s+\d+%\s", sections["df"])
    options = _mount_options(path, sections["mounts"])
    return Folder(
        path=path,
        free_bytes=int(free[1]) * 1024 if free else None,
        writable=sections["writable"] == "y" and "ro" not in options,
        executable="noexec" not in options,
    )


def _mount_options(path: str, mounts: str) -> list[str]:
    """The options of the deepest mount above `path`; of two at one point, the later."""
    options: list[str] = []
    depth = 0
    # Linux escapes only spaces, tabs and line breaks, and the source may have no name.
    for place, flags in re.findall(r"(?m)^(?:[^ \n]* )?(/[^ \n]*) [^/ \n]+ ([^ \n]+)", mounts):
        point = PurePosixPath(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), place))
        if PurePosixPath(path).is_relative_to(point) and len(point.parts) >= depth:
            options, depth = flags.split(","), len(point.parts)
    return options
