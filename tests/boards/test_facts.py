import os
import platform
import random
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from skdeploy.boards.checks import check_board, check_cpu, check_folder, refuse
from skdeploy.boards.drivers import parse_vulkan_devices
from skdeploy.boards.facts import Folder, gather_facts, parse_facts
from skdeploy.boards.gpu_checks import check_gpu
from skdeploy.boards.profile import load_profile
from skdeploy.boards.recommend import profile_for, recommend_cpu_profile, recommend_gpu_profile
from skdeploy.export.errors import SkdeployError
from tests.support.constructed_boards import BOARDS, DEBIAN, RECORDED, facts_of, output_of
from tests.support.needs import need

ARM32 = load_profile("arm32")
VALHALL = load_profile("valhall4").gpu


def shell(program="sh", **options):
    def run(command):
        return subprocess.check_output([program, "-c", command], text=True, **options)

    return run


def codes(problems):
    return {problem.code: problem.fatal for problem in problems}


def recorded_devices(name):
    return parse_vulkan_devices((RECORDED / f"{name}.txt").read_text())


def mali(**changes):
    """Constructed from lavapipe's record."""
    (device,) = recorded_devices("lavapipe-subgroup-16")
    return replace(device, **{"name": "Mali-G610", "is_software": False} | changes)


def test_this_machine_as_python_sees_it(tmp_path):
    facts = gather_facts(shell(), str(tmp_path / "not" / "yet"))
    assert facts.arch == platform.machine()
    assert facts.cores == tuple(sorted(os.sched_getaffinity(0)))
    assert facts.libc == os.confstr("CS_GNU_LIBC_VERSION")
    assert facts.memory_bytes == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert facts.cpu_features == load_profile("host").cpu_features
    assert facts.folder.path == str(tmp_path.resolve())
    assert facts.folder.free_bytes == pytest.approx(shutil.disk_usage(tmp_path).free, rel=0.2)
    assert check_board(facts, load_profile("host")) == []


def test_busybox_alone_gives_the_same_facts(tmp_path):
    need("busybox")
    subprocess.run([shutil.which("busybox"), "--install", "-s", tmp_path], check=True)
    small = gather_facts(shell(tmp_path / "sh", env={"PATH": str(tmp_path)}), str(tmp_path))
    full = gather_facts(shell(), str(tmp_path))
    changing = {"available_bytes": 0, "folder": None, "own_runner": None}
    assert replace(small, **changing) == replace(full, **changing)
    assert small.folder.free_bytes and small.folder.writable
    (tmp_path / "sha256sum").unlink()
    smaller = gather_facts(shell(tmp_path / "sh", env={"PATH": str(tmp_path)}), str(tmp_path))
    with pytest.raises(SkdeployError, match="has no sha256sum on its PATH"):
        refuse(check_board(smaller, load_profile("host")), "board")


@pytest.mark.parametrize("name", ["it's here", "$(touch made)", "-rf", "a*"])
def test_a_folder_name_is_only_a_name(tmp_path, name):
    (tmp_path / name).mkdir()
    facts = gather_facts(shell(cwd=tmp_path), f"{name}/below")
    assert facts.folder.path == str(tmp_path.resolve() / name)
    assert list(tmp_path.iterdir()) == [tmp_path / name]


def test_recorded_output():
    facts = parse_facts(DEBIAN)
    assert (facts.arch, facts.bits, facts.cpu, facts.cores) == ("x86_64", 64, "AMD EPYC", (0, 1))
    assert (facts.glibc, facts.has_libstdcxx) == ((2, 36), True)
    assert "avx2" in facts.cpu_features and "avx512f" not in facts.cpu_features
    assert parse_facts("Welcome!\r\n" + DEBIAN.replace("\n", "\r\n")) == facts


def test_output_that_stops_early_is_refused():
    with pytest.raises(SkdeployError, match="POSIX sh"):
        parse_facts(DEBIAN[: len(DEBIAN) // 2])


def test_a_board_on_which_every_command_is_missing_but_uname():
    names = ["elf", "auxv", "cpuinfo", "allowed", "meminfo", "df", "mounts"]
    facts = parse_facts(output_of("pi2", **dict.fromkeys(names, "")))
    assert (facts.arch, facts.bits, facts.memory_bytes) == ("armv7", 32, None)
    assert facts.folder.free_bytes is None


@pytest.mark.parametrize(
    ("section", "text"),
    [
        ("elf", "od: /proc/self/exe: Permission denied"),
        ("elf", "0000000 177 105 114 106"),
        ("auxv", "0000000 0006 0000 1000 0000"),
        ("mounts", "rootfs\nnone /dev"),
        ("mounts", " / ext4 rw 0 0"),
        ("allowed", "Cpus_allowed_list:\t0-" + "9" * 5000),
    ],
    ids=lambda value: value[:20],
)
def test_odd_output_costs_only_its_own_fact(section, text):
    assert facts_of("pi2", **{section: text}) == facts_of("pi2")


def test_no_output_raises_an_internal_error_or_reaches_the_terminal():
    seeded = random.Random(0)
    odd = ["", "\n", " ", "0", "-1", "0x", "9" * 5000, "\x1b[2J", "\x00", "\ufffd", "\\777", ":"]
    for _ in range(300):
        words = re.split(r"(\s)", output_of(seeded.choice(list(BOARDS))))
        for _ in range(seeded.choice([1, 10, 100])):
            start = seeded.randrange(len(words))
            words[start : start + seeded.choice([1, 1, 8])] = [seeded.choice(odd)]
        facts = parse_facts("".join(words) + "\n@skdeploy end\n")
        assert f"{facts.model}{facts.kernel}{facts.machine}{facts.cpu}".isprintable()
        assert set(facts.big_cores) <= set(facts.cores)
        check_board(facts, ARM32, memory_bytes=1 << 20)
        recommend_cpu_profile(facts)


@pytest.mark.parametrize(
    ("board", "arch", "recommended"),
    [
        ("debian", "x86_64", "x86-64"),
        ("pi1", "armv7", None),
        ("cortex-a9", "armv7", None),
        ("pi2", "armv7", "rpi2"),
        ("pi4", "aarch64", "rpi4"),
        ("pi4-32-bit", "armv7", "arm32"),
        ("tv-box", "armv7", "arm32-dotprod"),
        ("rk3588", "aarch64", "rk3588"),
        ("riscv", None, None),
    ],
)
def test_the_recommended_profile_passes_the_checks(tmp_path, board, arch, recommended):
    facts = facts_of(board)
    assert (facts.arch, recommend_cpu_profile(facts)) == (arch, recommended)
    if recommended is None:
        assert profile_for(facts, "board") is None
        assert codes(check_cpu(facts, None)) == {"unsupported-cpu": True}
        return
    (tmp_path / "mine.toml").write_text(profile_for(facts, 'me@"board"'))
    profile = load_profile(tmp_path / "mine.toml")
    assert (profile.device, profile.threads) == ('me@"board"', len(facts.big_cores))
    assert check_board(facts, profile) == []


def test_big_cores_and_libraries():
    facts = facts_of("rk3588")
    assert facts.cpu == "Cortex-A55 + Cortex-A76"
    assert facts.big_cores == (6, 7, 4, 5)
    assert (facts.libc, facts.has_libstdcxx) == ("glibc 2.31", True)
    assert facts_of("rk3588", allowed="Cpus_allowed_list:\t0-1,5").big_cores == (5,)
    pi = facts_of("pi4")
    assert (pi.big_cores, pi.libc, pi.glibc) == ((0, 1, 2, 3), "musl", None)


@pytest.mark.parametrize(
    ("board", "profile", "message"),
    [
        ("pi4", "arm64-dotprod", r"uses dotprod .*Cortex-A72.* Build with --board rpi4"),
        ("pi4-32-bit", "arm64", r"32-bit armv7 system on an aarch64 kernel.* --board arm32"),
        ("pi2", "arm32-dotprod", r"uses dotprod .* --board rpi2"),
        ("cortex-a9", "arm32", r"\(Cortex-A9\) lacks VFPv4, "),
        ("pi1", "arm32", r"lacks NEON and VFPv4, "),
        ("riscv", "arm64", r"64-bit riscv64"),
    ],
)
def test_the_wrong_cpu_is_refused_with_a_remedy(board, profile, message):
    with pytest.raises(SkdeployError, match=message):
        refuse(check_board(facts_of(board), load_profile(profile)), "board")


def test_memory_and_disk():
    facts, profile = facts_of("pi2"), load_profile("rpi2")
    assert codes(check_board(facts, profile, memory_bytes=400 << 20)) == {}
    assert codes(check_board(facts, profile, memory_bytes=600 << 20)) == {"memory-in-use": False}
    assert codes(check_board(facts, profile, memory_bytes=2 << 30)) == {"too-little-memory": True}
    full = replace(facts, folder=Folder("/data", 1000, True, True))
    assert codes(check_folder(full, 1001)) == {"disk-full": True}


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("/usr", {"read-only-folder": True}),
        ("/mnt/sd card/models", {"noexec-folder": True}),
        ("/mnt/sd cards", {"read-only-folder": True}),
        ("/data", {}),
    ],
)
def test_the_deepest_and_latest_mount_decides(folder, expected):
    mounts = (
        "/dev/root / squashfs ro 0 0\n/dev/a /mnt/sd\\040card vfat rw,noexec 0 0\n"
        "/dev/b /data ext4 ro 0 0\noverlay /data overlay rw 0 0"
    )
    facts = facts_of("pi2", folder=folder, mounts=mounts)
    assert codes(check_board(facts, load_profile("rpi2"))) == expected


def test_recorded_vulkan_drivers():
    facts = facts_of("debian")
    (device,) = recorded_devices("lavapipe-subgroup-16")
    assert (device.api[:2], device.subgroup_size, device.is_software) == ((1, 4), 16, True)
    assert "Mesa 26.2" in device.driver and device.features["shaderInt8"]
    assert codes(check_gpu(facts, [device], VALHALL)) == {"software-driver": False}
    narrow = check_gpu(facts, recorded_devices("lavapipe-subgroup-8"), VALHALL)
    assert codes(narrow) == {"software-driver": False, "wrong-subgroup-size": True}
    assert codes(check_gpu(facts, recorded_devices("no-vulkan"), VALHALL)) == {"no-vulkan": True}
    assert recommend_gpu_profile(device) is None


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ([mali()], {}),
        ([mali(api=(1, 0, 5))], {"old-vulkan": True}),
        ([mali(features={"shaderInt8": False})], {"missing-vulkan-feature": True}),
        ([mali(api=(1, 2, 0), subgroup_size=8), mali()], {"old-vulkan": False}),
        (
            [mali(api=(1, 0, 5)), mali(is_software=True, subgroup_size=8)],
            {"old-vulkan": False, "software-driver": False, "wrong-subgroup-size": True},
        ),
        ([], {"gpu-permission": True, "no-vulkan": True}),
        ([mali(is_software=True)], {"gpu-permission": False, "software-driver": False}),
    ],
)
def test_constructed_vulkan_drivers(devices, expected):
    problems = check_gpu(facts_of("rk3588"), devices, VALHALL)
    assert codes(problems) == expected
    assert all(problem.remedy for problem in problems)


@pytest.mark.parametrize(
    ("name", "profile"),
    [("Mali-G610", "valhall3"), ("Mali-G715-Immortalis", "valhall4"), ("Mali-G52", None)],
)
def test_gpu_recommendation(name, profile):
    assert recommend_gpu_profile(mali(name=name)) == profile


def test_a_linux_that_sees_an_androids_system_keeps_its_own_c_library():
    output = output_of("pi4").replace("@skdeploy end", "@skdeploy android\nlevel 30\n@skdeploy end")
    assert parse_facts(output).libc == "musl"
    assert parse_facts(output.replace("ld-musl", "")).libc == "android"
