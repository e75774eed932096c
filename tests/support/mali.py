"""lavapipe as a Mali, through the layer in mali_layer.c, which lists its settings."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

from skdeploy.boards.profile import load_profile
from skdeploy.deploy.transport.emulator import EmulatorTransport
from tests.support.needs import find_validation_layer, need

NAME = "Mali-G715"
LAYER, VALIDATION = "VK_LAYER_SKDEPLOY_mali", "VK_LAYER_KHRONOS_validation"

_SYNCHRONIZATION = "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
_RESULTS = {"timeout": 2, "memory": -2, "lost": -4}  # VkResult


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def _manifest():
    need("cc", "vulkan-headers")
    library, manifest = Path(_folder().name, "mali.so"), Path(_folder().name, "mali.json")
    source = Path(__file__).with_name("mali_layer.c")
    subprocess.run(
        ["cc", "-Wall", "-Werror", "-shared", "-fPIC", source, "-o", library], check=True
    )
    layer = {
        "name": LAYER,
        "type": "GLOBAL",
        "library_path": str(library),
        "api_version": "1.3.0",
        "implementation_version": "1",
        "description": "Mali's memory types",
    }
    manifest.write_text(json.dumps({"file_format_version": "1.1.2", "layer": layer}))
    return manifest


def mali(*, layers=(LAYER,), board="valhall4", hazards=True, **settings):
    """The environment in which Vulkan finds a Mali. The first of `layers` is nearest the program.

    The validation layer prints what it finds on stdout. With `hazards` that includes barriers that
    are missing.
    """
    need("lavapipe", *(["validation-layer"] if VALIDATION in layers else []))
    manifests = {LAYER: _manifest(), VALIDATION: find_validation_layer()}
    return EmulatorTransport(load_profile(board)).environment | {
        "VK_INSTANCE_LAYERS": ":".join(layers),
        # Some loaders take the order from here.
        "VK_LAYER_PATH": ":".join(str(manifests[layer]) for layer in layers),
        "VK_LAYER_ENABLES": _SYNCHRONIZATION if hazards else "",
        "NODEVICE_SELECT": "1",
        **{f"MALI_{name}": str(value) for name, value in ({"NAME": NAME} | settings).items()},
    }


def validated_mali(**settings):
    return mali(layers=(VALIDATION, LAYER), **settings)


def failing(call, result, first=1, last=2**31 - 1):
    """The FAIL setting with which those calls of vk`call` time out, lack memory or lose the GPU."""
    return f"{call} {first} {last} {_RESULTS[result]}"


def logged(log, call):
    """What the layer noted of each call of vk`call`."""
    lines = (line.partition(" ") for line in log.read_text().splitlines())
    return [details for name, _, details in lines if name == call]
