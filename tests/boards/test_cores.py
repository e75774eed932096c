"""The choice of cores, in Python and in the runtime's C."""

import random
import subprocess

import pytest

from skdeploy.boards.cores import LITTLE_PARTS, big_cores
from skdeploy.boards.runtime.portable import C_FLAGS, SOURCE_FOLDER
from tests.support.constructed_boards import facts_of
from tests.support.needs import need

A53, A55, A72, A76, A510, A710, X2 = 0xD03, 0xD05, 0xD08, 0xD0B, 0xD46, 0xD47, 0xD48
OLD_KERNEL = "".join(f"processor\t: {core}\n" for core in range(4)) + "CPU part\t: 0xd03\n"
PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "os/threads.h"
int main(int count, char **words) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (int i = 2; i < count; i++) CPU_SET(atoi(words[i]), &cpus);
  cpus = big_cpus(cpus, words[1]);
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) if (CPU_ISSET(cpu, &cpus)) printf("%d ", cpu);
}
"""


def cpuinfo(parts):
    core = "processor\t: {}\nBogoMIPS\t: 48.00\nCPU implementer\t: 0x41\nCPU part\t: {:#05x}\n\n"
    return "".join(core.format(*pair) for pair in enumerate(parts))


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([A55] * 8, range(8)),
        ([A53] * 4 + [A72] * 2, [4, 5]),
        ([A55] * 4 + [A76] * 4, range(4, 8)),
        ([A510] * 4 + [A710] * 3 + [X2], range(4, 8)),
    ],
    ids=["A527", "RK3399", "RK3588", "three-types"],
)
def test_little_cores_are_left_out_only_beside_big_ones(parts, expected):
    assert big_cores(tuple(range(len(parts))), cpuinfo(parts)) == tuple(expected)


def test_eight_cores_of_one_type_at_two_clocks_all_work():
    speeds = enumerate([1_000_000] * 4 + [1_512_000] * 4)
    listing = "\n".join(f"/sys/devices/system/cpu/cpu{core}/x:{speed}" for core, speed in speeds)
    s912 = facts_of("rk3588", cpuinfo=cpuinfo([A53] * 8), capacity="", frequency=listing)
    assert s912.big_cores == (4, 5, 6, 7, 0, 1, 2, 3)


def test_one_type_listed_for_all_cores_leaves_none_out():
    assert big_cores((0, 1, 2, 3), OLD_KERNEL) == (0, 1, 2, 3)


def test_the_runtime_chooses_the_same(tmp_path):
    need("cc")
    program, listing, seeded = tmp_path / "cores", tmp_path / "cpuinfo", random.Random(0)
    sources = ["-xc", "-", SOURCE_FOLDER / "os/cores.c"]
    command = ["cc", *C_FLAGS, f"-I{SOURCE_FOLDER}", *sources, "-o", program]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    every_part = [*range(0x800, 0x806), *range(0xC05, 0xC10), *range(0xD00, 0xD90)]
    boards = [every_part, *(seeded.choices([*LITTLE_PARTS, A76], k=8) for _ in range(40))]
    for parts in boards:
        listing.write_text(cpuinfo(parts))
        allowed = sorted(seeded.sample(range(len(parts)), len(parts) if parts is every_part else 5))
        chosen = subprocess.check_output([program, listing, *map(str, allowed)]).split()
        assert tuple(map(int, chosen)) == big_cores(tuple(allowed), cpuinfo(parts))
    listing.write_text(OLD_KERNEL)
    assert subprocess.check_output([program, listing, *"0123"]) == b"0 1 2 3 "
