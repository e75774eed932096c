"""Outputs of the facts script for boards that we do not have. Constructed, not recorded."""

import re
import struct
from pathlib import Path

from skdeploy.boards.facts import parse_facts

RECORDED = Path(__file__).parents[1] / "boards" / "recorded"
DEBIAN = (RECORDED / "debian-x86_64-busybox.txt").read_text()

V7 = "half thumb fastmult vfp edsp neon vfpv3 tls vfpv4 idiva idivt vfpd32 lpae evtstrm"
V8 = "fp asimd evtstrm crc32 cpuid"
V8_2 = "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp"


def od(data):
    """`od -v -b`."""
    rows = (data[start : start + 16] for start in range(0, len(data), 16))
    return "\n".join(
        f"{16 * index:07o} " + " ".join(f"{byte:03o}" for byte in row)
        for index, row in enumerate(rows)
    )


def elf(bits, machine):
    return od(b"\x7fELF" + bytes([bits // 32, 1, 1]) + bytes(9) + struct.pack("<HH", 2, machine))


def arm(bits, machine, chip, parts, features, hwcap, megabytes=1024):
    """The sections of an ARM board with musl."""
    return {
        "uname": f"Linux 6.1.0 {machine}",
        "model": "Constructed board",
        "compatible": f"vendor,board {chip}",
        "elf": elf(bits, 40 if bits == 32 else 183),
        "auxv": od(struct.pack("<6I" if bits == 32 else "<6Q", 6, 4096, 16, hwcap, 0, 0)),
        "cpuinfo": "".join(
            f"processor\t: {core}\nFeatures\t: {features}\nCPU part\t: {part:#x}\n"
            for core, part in enumerate(parts)
        ),
        "allowed": f"Cpus_allowed_list:\t0-{len(parts) - 1}",
        "meminfo": f"MemTotal: {megabytes << 10} kB\nMemAvailable: {megabytes << 9} kB",
        "libraries x86_64": "",
        "musl": "/lib/ld-musl-arm.so.1",
    }


BOARDS = {
    "debian": {},
    "pi1": arm(32, "armv6l", "brcm,bcm2835", [0xB76], "half thumb fastmult vfp edsp", 0x81D6),
    "pi2": arm(32, "armv7l", "brcm,bcm2836", [0xC07] * 4, V7, 0x3FB0D6),
    "pi4": arm(64, "aarch64", "brcm,bcm2711", [0xD08] * 4, V8, 0x887),
    "pi4-32-bit": arm(32, "aarch64", "brcm,bcm2711", [0xD08] * 4, V8, 0x37B0D6),
    "cortex-a9": arm(32, "armv7l", "fsl,imx6q", [0xC09] * 4, "vfp edsp neon vfpv3", 0x8B0D6),
    # A 32-bit system whose 64-bit kernel is too old to put dot products in AT_HWCAP.
    "tv-box": arm(32, "aarch64", "amlogic,sm1", [0xD05] * 4, V8_2, 0x37B0D6),
    "rk3588": arm(64, "aarch64", "rockchip,rk3588", [0xD05] * 4 + [0xD0B] * 4, V8_2, 0x119FFF)
    | {
        "capacity": "\n".join(
            f"/sys/devices/system/cpu/cpu{core}/cpu_capacity:{capacity}"
            for core, capacity in enumerate([414] * 4 + [1002] * 2 + [1024] * 2)
        ),
        "libraries aarch64": "GNU C Library (Debian GLIBC 2.31-13) stable release version 2.31.\n"
        "/usr/lib/aarch64-linux-gnu/libstdc++.so.6",
        "musl": "",
        "gpu": "n /dev/mali0",
    },
    "riscv": {"uname": "Linux 6.6.0 riscv64", "elf": elf(64, 243)},
}


def output_of(board, **sections):
    output = DEBIAN
    for name, text in (BOARDS[board] | sections).items():
        pattern = rf"(?ms)^@skdeploy {name}\n.*?(?=^@skdeploy )"
        output = re.sub(pattern, f"@skdeploy {name}\n{text}\n".replace("\\", r"\\"), output)
    return output


def facts_of(board, **sections):
    return parse_facts(output_of(board, **sections))
