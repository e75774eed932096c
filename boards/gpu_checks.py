"""Whether a board's Vulkan driver can run what a profile builds, and what to do if it cannot."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from .checks import Problem
from .drivers import IREE_API, IREE_RUNTIME_FEATURES, VulkanDevice, device_in_use
from .facts import Facts
from .profile import Gpu

INCOHERENT_MEMORY = "incoherent-memory"
NEWER_DRIVER = (
    "Update the driver (PanVK has integer dot products from Mesa 25.2; libmali g6p0 has none), "
    "or build with --weights f16 or for the CPU."
)

_DOT_PRODUCT = "shaderIntegerDotProduct"
_IREE_FEATURES = (
    *IREE_RUNTIME_FEATURES,
    "storageBuffer8BitAccess",
    "storageBuffer16BitAccess",
    "shaderInt8",
    "shaderFloat16",
    _DOT_PRODUCT,
)
_BINDING_ALIGNMENT = 64
_GET_A_DRIVER = (
    "Install the GPU's own driver, or build for the CPU. For a Mali that is libmali, or Mesa's "
    "PanVK, which has no G57, G68, G77 or G78, and offers a G615, G715 or G1 only with "
    "PAN_I_WANT_A_BROKEN_VULKAN_DRIVER=1."
)


def check_gpu(
    facts: Facts, devices: Sequence[VulkanDevice], gpu: Gpu | None, *, quantised: bool = True
) -> list[Problem]:
    """Check the device that the runner will use, and say why it passes over any GPU before it.

    `quantised` says whether the bundle has kernels for q8 or q4 weights.
    """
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
    used = device_in_use(devices, gpu.subgroup_size if gpu else 0)
    if used is None:
        remedy = f"Install the Vulkan loader, libvulkan1. {_GET_A_DRIVER}"
        if facts.libc == "android":
            remedy = "Android gets its driver only with the firmware. Build for the CPU."
        return [*problems, Problem("no-vulkan", "The runner finds no Vulkan device.", remedy)]
    for skipped in devices[: devices.index(used)]:
        if not skipped.is_software:
            problems += (replace(x, fatal=False) for x in _check_driver(skipped, quantised))
    if used.is_software:
        problems.append(
            Problem(
                "software-driver",
                f"Vulkan runs on a software driver, {used.name}, which is very slow.",
                "Leave out --runner, or set VK_DRIVER_FILES on the board to the GPU's ICD file."
                if has_hardware
                else _GET_A_DRIVER,
                fatal=False,
            )
        )
    problems += _check_driver(used, quantised)
    if gpu and used.is_usable:
        problems += _check_against(used, gpu)
    return problems


def _check_driver(device: VulkanDevice, quantised: bool) -> Iterator[Problem]:
    """Our runtime itself refuses, by name, any rarer feature that a shader needs."""
    is_ours = device.runner == "skd"
    if not device.is_usable if is_ours else device.api < IREE_API:
        needed = "1.2, or 1.1 with VK_KHR_spirv_1_4" if is_ours else "1.3 under iree-run-module"
        yield Problem(
            "old-vulkan",
            f"{device.name} offers Vulkan {'.'.join(map(str, device.api))}; modules need {needed}.",
            "Update the driver. If it is recent, correct api_version in its ICD file, under "
            "/usr/share/vulkan/icd.d: libmali's can be too low.",
        )
        return
    features = ([_DOT_PRODUCT] if quantised else []) if is_ours else _IREE_FEATURES
    if missing := [name for name in features if device.features.get(name) is False]:
        yield Problem(
            "missing-vulkan-feature",
            f"The Vulkan driver ({device.driver or device.name}) lacks {', '.join(missing)}.",
            NEWER_DRIVER if is_ours else "Leave out --runner, update the driver, or use the CPU.",
        )


def _check_against(device: VulkanDevice, gpu: Gpu) -> Iterator[Problem]:
    if not device.offers_subgroup_size(gpu.subgroup_size):
        yield Problem(
            "wrong-subgroup-size",
            f"The bundle is for subgroup size {gpu.subgroup_size} ({gpu.target}), but "
            f"{device.name} has subgroup size {device.subgroup_size} and would give wrong tokens.",
            "Use the driver of the GPU that the profile names, or build for the CPU.",
        )
    if (device.binding_alignment or 0) > _BINDING_ALIGNMENT:
        yield Problem(
            "binding-alignment",
            f"{device.name} binds buffers only at multiples of {device.binding_alignment} bytes, "
            f"and modules need {_BINDING_ALIGNMENT}.",
            "Build for the CPU.",
        )
    if (limit := device.max_binding_bytes) and limit < gpu.max_binding_bytes:
        yield Problem(
            "binding-limit",
            f"The profile lets a shader bind {gpu.max_binding_bytes} bytes, and {device.name} "
            f"only {limit}. A run that needs more stops with an error.",
            f"Set gpu.max_binding_bytes = {limit} in the profile, and build again.",
            fatal=False,
        )
    if device.runner == "iree" and device.caches_without_coherence:
        yield Problem(
            INCOHERENT_MEMORY,
            f"{device.name} has memory that is cached but not coherent. iree-run-module picks it "
            "and never flushes it, so it gives wrong tokens or none.",
            "Push again without --runner and the profile's `runner`: our runtime avoids it.",
            fatal=False,
        )
