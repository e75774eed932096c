"""Which of a board's cores to compute on. runtime/os/cores.c has the same rule."""

import re

LITTLE_PARTS = frozenset(
    {
        *(0xC05, 0xC07, 0xD01, 0xD02, 0xD03, 0xD04, 0xD05, 0xD46, 0xD80, 0xD88, 0xD8A),  # Arm's
        *(0x801, 0x803, 0x805),  # Qualcomm's
    }
)
"""The cores that run instructions in order, by their `CPU part` in /proc/cpuinfo."""


def listed_cores(cpuinfo: str) -> list[int]:
    return [int(core) for core in re.findall(r"^processor\s*: (\d{1,9})\b", cpuinfo, re.M)]


def listed_parts(cpuinfo: str) -> list[int]:
    return [int(x, 16) for x in re.findall(r"^CPU part\s*: (0x[0-9a-f]{1,9})\b", cpuinfo, re.M)]


def big_cores(cores: tuple[int, ...], cpuinfo: str) -> tuple[int, ...]:
    """Leaves out the little cores of a chip that also has others. Clock speeds play no part."""
    listed, parts = listed_cores(cpuinfo), listed_parts(cpuinfo)
    if len(parts) != len(listed):  # Older kernels list all the cores, then the type of only one.
        return cores
    little = {core for core, part in zip(listed, parts, strict=True) if part in LITTLE_PARTS}
    return tuple(core for core in cores if core not in little) or cores
