"""Whether a board can run what a profile builds, and what to do where it cannot."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..export.errors import SkdeployError
from .drivers import VulkanDevice
from .facts import Facts
from .features import BASELINE
from .profile import Gpu, Profile
from .recommend import recommend_cpu_profile

VULKAN_API = (1, 3)
_RUNTIME_FEATURES = (
    "bufferDeviceAddress",
    "timelineSemaphore",
    "scalarBlockLayout",
    "synchronization2",
)
VULKAN_FEATURES = (
    *_RUNTIME_FEATURES,
    "storageBuffer8BitAccess",
    "storageBuffer16BitAccess",
    "shaderInt8",
    "shaderFloat16",
    "shaderIntegerDotProduct",
)
_FEATURE_TITLES = {"neon": "NEON", "vfp4": "VFPv4"}
_OTHER_FOLDER = "Choose another folder with --remote-dir."


@dataclass(frozen=True)
class Problem:
    code: str
    """A stable name, for scripts."""
    message: str
    remedy: str
    fatal: bool = True
    """False for a warning."""

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".rstrip()


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB" if size >= 10**7 else f"{size / 1e6:.1f} MB"


def refuse(problems: Iterable[Problem], device: str, *, advice: str = "") -> None:
    """Raise if any of the problems is fatal."""
    fatal = [f"  {problem}" for problem in problems if problem.fatal]
    if fatal:
        raise SkdeployError(
            "\n".join([f"The bundle cannot run on {device}:", *fatal, advice]).strip()
        )


def check_board(facts: Facts, profile: Profile, *, memory_bytes: int = 0) -> list[Problem]:
    """Check the CPU, the memory that a bundle needs, and that the folder can hold a runner."""
    return [
        *check_programs(facts),
        *check_cpu(facts, profile),
        *check_memory(facts, memory_bytes),
        *check_folder(facts, 0),
    ]


def check_programs(facts: Facts) -> Iterator[Problem]:
    if facts.missing_programs:
        yield Problem(
            "missing-program",
            f"The board has no {', '.join(facts.missing_programs)} on its PATH.",
            "Install coreutils, or a BusyBox with those applets.",
        )


def check_cpu(facts: Facts, profile: Profile | None) -> Iterator[Problem]:
    """With no profile, check that some profile would do."""
    if facts.arch is None:
        yield Problem(
            "unsupported-cpu",
            f"The board runs a {facts.bits}-bit {facts.machine} system.",
            "skdeploy builds for x86-64, 64-bit ARM and ARMv7 only.",
        )
        return
    if profile is not None and profile.backend == "vulkan":
        return  # Its module holds no code for the CPU.
    best = recommend_cpu_profile(facts)
    remedy = f"Build with --board {best or 'FILE'}; `skdeploy doctor` can write a profile."
    lacking = [name for name in BASELINE[facts.arch] if name not in facts.cpu_features]
    if lacking:
        titles = " and ".join(_FEATURE_TITLES[name] for name in lacking if name in _FEATURE_TITLES)
        yield Problem(
            "unsupported-cpu",
            f"The board's CPU ({facts.cpu}) lacks {titles}, and a module would crash on it.",
            "Use a board with NEON and VFPv4: a Cortex-A7 or later.",
        )
    elif profile is not None and profile.arch != facts.arch:
        kernel = (
            f" on an {facts.machine} kernel" if facts.bits == 32 and "64" in facts.machine else ""
        )
        yield Problem(
            "wrong-architecture",
            f"The bundle is for {profile.arch} (profile {profile.name}), but the board runs a "
            f"{facts.bits}-bit {facts.arch} system{kernel}.",
            remedy,
        )
    elif profile is not None:
        missing = [name for name in profile.cpu_features if name not in facts.cpu_features]
        if missing:
            yield Problem(
                "missing-cpu-feature",
                f"The bundle uses {', '.join(missing)} (profile {profile.name}), which the "
                f"board's CPU ({facts.cpu}) lacks.",
                remedy,
            )


def check_memory(facts: Facts, needed: int) -> Iterator[Problem]:
    smaller = "build with --weights q4 or a smaller model."
    if facts.memory_bytes is not None and needed > facts.memory_bytes:
        yield Problem(
            "too-little-memory",
            f"The bundle needs {megabytes(needed)} of memory, and the board has "
            f"{megabytes(facts.memory_bytes)}.",
            smaller.capitalize(),
        )
    elif facts.available_bytes is not None and needed > facts.available_bytes:
        yield Problem(
            "memory-in-use",
            f"The bundle needs {megabytes(needed)} of memory, and only "
            f"{megabytes(facts.available_bytes)} is free, so it may be slow or be killed.",
            f"Stop other programs, or {smaller}",
            fatal=False,
        )


def check_folder(facts: Facts, needed: int) -> Iterator[Problem]:
    folder = facts.folder
    if not folder.writable:
        yield Problem(
            "read-only-folder", f"{folder.path} is read-only for this user.", _OTHER_FOLDER
        )
    if not folder.executable:
        yield Problem(
            "noexec-folder",
            f"{folder.path} is mounted noexec, so the runner cannot start from it.",
            _OTHER_FOLDER,
        )
    if folder.free_bytes is not None and needed > folder.free_bytes:
        yield Problem(
            "disk-full",
            f"The disk is too full: {megabytes(needed)} must be copied, and {folder.path} has "
            f"{megabytes(folder.free_bytes)} free.",
            "Free some space, or choose another folder with --remote-dir.",
        )


def device_in_use(devices: Sequence[VulkanDevice]) -> VulkanDevice | None:
    """IREE takes the first device that its runtime can drive. With none, the first is to blame."""
    usable = (
        device
        for device in devices
        if device.api >= VULKAN_API and all(device.features.get(x, True) for x in _RUNTIME_FEATURES)
    )
    return next(usable, devices[0] if devices else None)


def check_gpu(facts: Facts, devices: Sequence[VulkanDevice], gpu: Gpu | None) -> list[Problem]:
    """Check the device that the runner will use, and say why it passes over any before it."""
    problems = []
    has_hardware = any(not device.is_software for device in devices)
    if facts.gpu_nodes and not any(facts.gpu_nodes.values()) and not has_hardware:
        problems.append(
            Problem(
                "gpu-permission",
                f"This user may not open the GPU's device node {', '.join(facts.gpu_nodes)}.",
                "Add the user to the node's group, usually video or render, and log in again.",
                fatal=not devices,
            )
        )
    if used := device_in_use(devices):
        for skipped in devices[: devices.index(used)]:
            problems += (replace(x, fatal=False) for x in _check_driver(skipped, None, True))
        return [*problems, *_check_driver(used, gpu, has_hardware)]
    missing = Problem(
        "no-vulkan",
        "The runner finds no Vulkan device.",
        "Install the Vulkan loader (libvulkan1) and the GPU's driver, or build for the CPU.",
    )
    return [*problems, missing]


def _check_driver(device: VulkanDevice, gpu: Gpu | None, has_hardware: bool) -> Iterator[Problem]:
    if device.is_software:
        yield Problem(
            "software-driver",
            f"Vulkan runs on a software driver, {device.name}, which is very slow.",
            "Set VK_DRIVER_FILES on the board to the GPU driver's ICD file."
            if has_hardware
            else "Install the GPU's own driver (libmali, or Mesa's PanVK), or build for the CPU.",
            fatal=False,
        )
    if device.api < VULKAN_API:
        yield Problem(
            "old-vulkan",
            f"{device.name} offers Vulkan {'.'.join(map(str, device.api))}; modules need 1.3.",
            "Update the driver. If it is recent, correct api_version in its ICD file, under "
            "/usr/share/vulkan/icd.d: libmali's can be too low.",
        )
        return
    missing = [name for name in VULKAN_FEATURES if device.features.get(name) is False]
    if missing:
        yield Problem(
            "missing-vulkan-feature",
            f"The Vulkan driver ({device.driver}) lacks {', '.join(missing)}.",
            "Update the driver, or build for the CPU.",
        )
    if gpu and device.subgroup_size not in (None, gpu.subgroup_size):
        yield Problem(
            "wrong-subgroup-size",
            f"The bundle is for subgroup size {gpu.subgroup_size} ({gpu.target}), but "
            f"{device.name} has subgroup size {device.subgroup_size} and would give wrong tokens.",
            "Use the driver of the GPU that the profile names, or build for the CPU.",
        )
