"""Our own Vulkan declarations against libvulkan-dev's, as static assertions for each ABI."""

import re
import subprocess
import sys

import pytest

from skdeploy.boards.runtime.portable import SOURCE_FOLDER
from tests.support.needs import VULKAN_HEADERS, need

TYPES = (SOURCE_FOLDER / "hal/vulkan/types.h").read_text()
FUNCTIONS = (SOURCE_FOLDER / "hal/vulkan/functions.h").read_text()
# The two 32-bit ABIs align 64-bit fields differently.
TARGETS = ["x86_64-linux-gnu", "aarch64-linux-gnu", "x86-linux-gnu", "arm-linux-gnueabihf"]
STRUCT = r"typedef struct \{(.*?)\} (\w+);"


def ours(code):
    """`code` with Vulkan's names changed, so that both headers fit into one file."""
    return re.sub(r"\b(?=Vk|VK_|PFN_vk)", "our_", code)


def declared_names(declarations):
    return re.findall(r"(\w+)(?:\[\d+\])?[,;]", declarations)


def same_on_both_sides(types):
    """The expressions that must have one value with our declarations and with the real ones."""
    types = re.sub(r"//.*", "", types)
    yield from re.findall(r"\b(VK_\w+) =", types)
    for body, name in re.findall(STRUCT, types, re.DOTALL):
        yield from (f"sizeof({name})", f"_Alignof({name})")
        for field in declared_names(body.replace("VK_HEAD", "sType, pNext;")):
            if not field.startswith("skipped"):
                yield from (f"offsetof({name}, {field})", f"sizeof((({name} *)0)->{field})")
    for others in re.findall(r"typedef (?!void|struct \{)[^;]*;", types):
        yield from (f"sizeof({name})" for name in declared_names(others))


def complaints(folder, target, types=TYPES, functions=FUNCTIONS):
    need("vulkan-headers")
    # Not all of /usr/include, whose C library is this computer's.
    for name in ("vulkan", "vk_video"):
        (folder / name).symlink_to(VULKAN_HEADERS.with_name(name))
    (folder / "types.h").write_text(ours(types))
    # The list of functions is read with the real types, whose likeness to ours is asserted.
    (folder / "functions.h").write_text(functions)
    lines = [
        *(f'#include "{name}.h"' for name in ("vulkan/vulkan_core", "types", "functions")),
        *(f'_Static_assert({x} == {ours(x)}, "differs: {x}");' for x in same_on_both_sides(types)),
        "#define X(result, name, parameters) _Static_assert("
        '__builtin_types_compatible_p(result (*) parameters, PFN_vk##name), "differs: " #name);',
        "VK_FUNCTIONS(X)",
    ]
    (folder / "check.c").write_text("\n".join(lines) + "\n")
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", target]
    command = [*zig, "-I.", "-w", "-ferror-limit=0", "-c", "check.c"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.stderr if done.returncode else ""


@pytest.mark.parametrize("target", TARGETS)
def test_they_match(tmp_path, target):
    assert not complaints(tmp_path, target)


def test_every_declared_name_is_compared():
    compared = " ".join(same_on_both_sides(TYPES))
    opaque = {"VK_HEAD", *declared_names(re.search(r"typedef void Vk.*", TYPES)[0])}
    declared = {x for x in re.findall(r"\b(?:Vk|VK_)\w+", TYPES) if not x.endswith("_T")}
    assert declared - opaque == set(re.findall(r"\b(?:Vk|VK_)\w+", compared))


def test_mistakes_are_noticed(tmp_path):
    types = TYPES.replace("VK_TIMEOUT = 2", "VK_TIMEOUT = 3")
    types = types.replace("shaderFloat16, shaderInt8", "shaderInt8, shaderFloat16")
    types = types.replace("size_t codeSize", "uint64_t codeSize")
    functions = FUNCTIONS.replace("VkBool32, uint64_t", "VkBool32, size_t")
    said = complaints(tmp_path, "arm-linux-gnueabihf", types, functions)
    for name in ("VK_TIMEOUT", "shaderInt8", "codeSize", "WaitForFences"):
        assert re.search(f"error: .*differs: .*{name}", said), said
