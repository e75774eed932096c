"""The Vulkan drivers of a board, as its runner's `--dump_devices=vulkan` shows them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

DUMP_DEVICES = "--dump_devices=vulkan"
IREE_API = (1, 3)
IREE_RUNTIME_FEATURES = (
    "bufferDeviceAddress",
    "timelineSemaphore",
    "scalarBlockLayout",
    "synchronization2",
)

_HOST_VISIBLE, _HOST_COHERENT, _HOST_CACHED = 2, 4, 8


@dataclass(frozen=True)
class VulkanDevice:
    name: str
    driver: str
    """Its name and version."""
    api: tuple[int, ...]
    is_software: bool
    subgroup_size: int | None
    features: dict[str, bool]
    runner: str = "iree"
    """Who described it: `skd`, or `iree`. They need different things of a device."""
    subgroup_range: tuple[int, int] | None = None
    """The sizes that `skd` can ask for."""
    max_binding_bytes: int | None = None
    binding_alignment: int | None = None
    memory_types: tuple[int, ...] = ()
    """The `VkMemoryPropertyFlags` of each."""

    @property
    def is_usable(self) -> bool:
        """Whether the runner can open it."""
        if self.runner == "skd":
            return self.features["computeQueue"] and self.features["spirv14"]
        has_features = all(self.features.get(name, True) for name in IREE_RUNTIME_FEATURES)
        return self.api >= IREE_API and has_features

    def offers_subgroup_size(self, size: int) -> bool:
        if self.subgroup_range:
            return self.subgroup_range[0] <= size <= self.subgroup_range[1]
        return self.subgroup_size in (None, size)

    @property
    def caches_without_coherence(self) -> bool:
        """Whether it has cached memory, and none of that is coherent."""
        cached = [x for x in self.memory_types if x & _HOST_VISIBLE and x & _HOST_CACHED]
        return bool(cached) and not any(flags & _HOST_COHERENT for flags in cached)


def device_in_use(devices: Sequence[VulkanDevice], subgroup_size: int = 0) -> VulkanDevice | None:
    """The device that the runner takes or, if it can take none, the one that is to blame."""

    def rank(device: VulkanDevice) -> tuple[bool, ...]:
        if device.runner == "iree":
            return (device.is_usable,)
        return not device.is_software, device.is_usable, device.offers_subgroup_size(subgroup_size)

    return max(devices, key=rank, default=None)


def parse_vulkan_devices(dump: str) -> tuple[VulkanDevice, ...]:
    return tuple(_parse_device(block) for block in dump.split("# --device=vulkan://")[1:])


def _parse_device(block: str) -> VulkanDevice:
    fields = dict(re.findall(r"^(\w+): (.*?)\r?$", block, re.MULTILINE))
    listed = f"{fields.get('subgroup', '')} {fields.get('limits', '')}"
    numbers = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)\b", listed)}
    features = re.findall(r"(\w+)=(yes|no)", fields.get("features", ""))
    runner = fields.get("runner", "iree")
    sizes = (numbers["minSubgroupSize"], numbers["maxSubgroupSize"]) if runner == "skd" else None
    return VulkanDevice(
        name=fields.get("name", "unknown"),
        driver=f"{fields.get('driver', '')} {fields.get('driver_info', '')}".strip(),
        api=tuple(int(part) for part in re.findall(r"\d+", fields.get("api", ""))),
        is_software=fields.get("type") == "cpu",
        subgroup_size=numbers.get("size"),
        features={name: answer == "yes" for name, answer in features},
        runner=runner,
        subgroup_range=sizes,
        max_binding_bytes=numbers.get("maxStorageBufferRange"),
        binding_alignment=numbers.get("minStorageBufferOffsetAlignment"),
        memory_types=tuple(int(x, 16) for x in re.findall(r"heap=\d+ flags=(\w+)", block)),
    )
