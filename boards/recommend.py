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
_GENERAL = ("x86-64", "arm64-dotprod", "arm64", "arm32-dotprod", "arm32")
"""Fastest first within an architecture."""
_GPUS = {r"Mali-G[67]15\b": "valhall4", r"Mali-G([3567]10|57|68|7[78])\b": "valhall3"}


def recommend_cpu_profile(facts: Facts) -> str | None:
    """The fastest built-in profile that the board's CPU can run."""
    named = [name for chip in facts.compatible for name in _CHIPS.get(chip, ())]
    for name in (*named, *_GENERAL):
        profile = load_profile(name)
        if profile.arch == facts.arch and set(profile.cpu_features) <= set(facts.cpu_features):
            return name
    return None


def recommend_gpu_profile(device: VulkanDevice | None) -> str | None:
    if device is None or device.is_software:
        return None
    for pattern, name in _GPUS.items():
        if re.search(pattern, device.name):
            return name
    return "desktop-gpu" if device.subgroup_size == 32 else None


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
