"""Which of a board's cores to compute on. runtime/os/cores.c has the same rule."""

import re

LITTLE_PARTS = frozenset(
    {
        *(0xC05, 0xC07, 0xD01, 0xD02, 0xD03, 0xD04, 0xD05, 0xD46, 0xD80, 0xD88, 0xD8A),  # Arm's
        *(0x801, 0x803, 0x805),  # Qualcomm's
    }
)
"""The cores that run instructions in order, by their `CPU part` in /proc/cpuinfo."""


def big_cores(cores: tuple[int, ...], cpuinfo: str) -> tuple[int, ...]:
    """Leaves out the little cores of a chip that also has others. Clock speeds play no part."""
    little, core = set(), None
    for key, value in re.findall(r"^(processor|CPU part)\s*: (0x[0-9a-f]+|\d+)$", cpuinfo, re.M):
        if key == "processor":
            core = int(value, 0)
        elif int(value, 16) in LITTLE_PARTS:
            little.add(core)
    return tuple(core for core in cores if core not in little) or cores
