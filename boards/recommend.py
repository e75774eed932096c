"""The profile that suits a board."""

import re
from typing import Any

from .drivers import VulkanDevice
from .facts import Facts
from .features import BASELINE
from .profile import format_toml, load_profile

_CHIPS = {
    "brcm,bcm2836": ("rpi2",),
    "brcm,bcm2837": ("rpi3", "rpi2"),
    "brcm,bcm2711": ("rpi4",),
    "brcm,bcm2712": ("rpi5",),
    "rockchip,rk3588": ("rk3588",),
    "rockchip,rk3588s": ("rk3588",),
}
"""Profiles by the device tree's name for the chip."""
_GENERAL = ("x86-64", "arm64-i8mm", "arm64-dotprod", "arm64", "arm32-dotprod", "arm32")
"""Fastest first within an architecture."""
_MALI = {
    "valhall3": (
        "G57 G68 G77 G78 G78AE TNAX LBEX TTRX TBEX TBAX",  # Valhall, 1st and 2nd generation
        "G310 G510 G610 G710 TVAX TGRX LODX TODX",  # Valhall, 3rd generation
    ),
    "valhall4": (
        "G615 G715 LTUX TTUX",  # Valhall, 4th generation
        "G620 G720 G625 G725 G925 G1 LTIX TTIX LKRX TKRX LDRX TDRX IDRX",  # Arm's 5th generation
    ),
}
"""Each profile's GPUs, by product name and by the code name that some libmali builds report.

IREE has no target for the 5th generation, whose subgroups of 16 and dot products suit valhall4.
"""
_MALI_MODEL = re.compile(r"\b(?:MALI|IMMORTALIS)[- ]([A-Z0-9]{2,5})\b")


def recommend_cpu_profile(facts: Facts) -> str | None:
    """The fastest built-in profile that the board's CPU can run."""
    named = [name for chip in facts.compatible for name in _CHIPS.get(chip, ())]
    for name in (*named, *_GENERAL):
        profile = load_profile(name)
        if profile.arch == facts.arch and set(profile.cpu_features) <= set(facts.cpu_features):
            return name
    return None


def recommend_gpu_profile(device: VulkanDevice | None) -> str | None:
    """Returns the built-in profile for a GPU, or None if no profile can run on it."""
    if device is None or device.is_software:
        return None
    match = _MALI_MODEL.search(device.name.upper())
    if match is None:
        return "desktop-gpu" if device.subgroup_size == 32 else None
    if device.subgroup_size not in (16, None):
        return None
    for name, generations in _MALI.items():
        if any(match[1] in models.split() for models in generations):
            return name
    return None


def profile_for(facts: Facts, device: str) -> str | None:
    """The text of a profile for this very board's CPU, or None if no module can run on it."""
    if facts.arch is None or not set(BASELINE[facts.arch]) <= set(facts.cpu_features):
        return None
    values: dict[str, Any] = {"description": facts.model or facts.cpu}
    if base := recommend_cpu_profile(facts):
        values["extends"] = base
    else:
        values |= {"arch": facts.arch, "cpu_features": facts.cpu_features}
    if facts.memory_bytes:
        values["memory_mb"] = facts.memory_bytes >> 20
    if facts.big_cores:
        values["threads"] = len(facts.big_cores)
    return format_toml(values | {"device": device})
