"""The Vulkan drivers of a board, as `iree-run-module --dump_devices=vulkan` shows them."""

import re
from dataclasses import dataclass

DUMP_DEVICES = "--dump_devices=vulkan"


@dataclass(frozen=True)
class VulkanDevice:
    name: str
    driver: str
    """Its name and version."""
    api: tuple[int, ...]
    is_software: bool
    subgroup_size: int | None
    features: dict[str, bool]


def parse_vulkan_devices(dump: str) -> tuple[VulkanDevice, ...]:
    """The devices in the runner's order; it uses the first."""
    return tuple(_parse_device(block) for block in dump.split("# --device=vulkan://")[1:])


def _parse_device(block: str) -> VulkanDevice:
    fields = dict(re.findall(r"^(\w+): (.*?)\r?$", block, re.MULTILINE))
    subgroup = re.match(r"size=(\d+)", fields.get("subgroup", ""))
    features = re.findall(r"(\w+)=(yes|no)", fields.get("features", ""))
    return VulkanDevice(
        name=fields.get("name", "unknown"),
        driver=f"{fields.get('driver', '')} {fields.get('driver_info', '')}".strip(),
        api=tuple(int(part) for part in re.findall(r"\d+", fields.get("api", ""))),
        is_software=fields.get("type") == "cpu",
        subgroup_size=int(subgroup[1]) if subgroup else None,
        features={name: answer == "yes" for name, answer in features},
    )
