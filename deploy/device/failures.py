"""Why a runner failed, and what to do about it."""

import re

from ...boards.gpu_checks import NEWER_DRIVER
from ...export.errors import SkdeployError

NOT_FINITE = (
    "The model gave logits that are NaN or infinite, so the run was stopped. "
    "Run `skdeploy verify` to compare this device with the reference."
)

_SKD_INVALID, _SKD_TOO_LONG, _SKD_NOT_FINITE = -1, -7, -8
_DOCTOR = "`skdeploy doctor` names the profile that fits."
_INSTRUCTION = f"the CPU lacks an instruction that the bundle uses (SIGILL). {_DOCTOR}"
_MEMORY = "Use a shorter prompt, fewer --max-tokens or --weights q4, or stop other programs."
_DAMAGE = "`skdeploy status` checks the files on a board; build or push again to repair them."
_DEFAULT_RUNNER = "Leave out --runner and the profile's `runner` to get one that matches."

# The first match wins. The patterns are the words of IREE's runtime, of ours, and of shells.
_BY_MESSAGE = (
    (
        r"step entry version mismatch|protocol version mismatch",
        "it and the bundle come from different versions of skdeploy. Build and push again.",
    ),
    (r"which this runner lacks", "the module needs more of IREE than it has. Try --runner iree."),
    (
        r"version mismatch|signature mismatch|bytecode version"
        r"|required import|no function `.*` exported by|[Uu]nknown flag|not recognized"
        r"|required module features",
        f"it is of another version than the compiler that built the bundle. {_DEFAULT_RUNNER}",
    ),
    (
        r"No space left",
        "its disk or /dev/shm is full. Free some space.",
    ),
    (
        r"RESOURCE_EXHAUSTED|OUT_OF_(DEVICE|HOST)_MEMORY|out of memory|[Cc]annot allocate memory"
        r"|bad_alloc|failed to map segment|does not fit a 32-bit",
        f"it ran out of memory. {_MEMORY}",
    ),
    (
        r"GPU was lost|GPU hangs|DEVICE_LOST",
        "the GPU stopped working; `dmesg` may say why. Check its driver, power and cooling.",
    ),
    (r"lacks shaderIntegerDotProduct", f"the Vulkan driver is too old. {NEWER_DRIVER}"),
    (
        r"maxStorageBufferRange",
        "the Vulkan driver cannot bind so large a buffer. Set gpu.max_binding_bytes in the "
        "profile to its limit, and build again.",
    ),
    (
        r"cannot run the module",
        "the Vulkan driver lacks something that the bundle needs. Update it, or build for the CPU.",
    ),
    (
        r"subgroup",
        f"the Vulkan driver's subgroup size is not the one the bundle was built for. {_DOCTOR}",
    ),
    (
        r"creating device 'vulkan|driver 'vulkan'|libvulkan|no usable Vulkan",
        "it found no usable Vulkan device. `skdeploy doctor` checks the driver and its "
        "permissions; a CPU profile needs neither.",
    ),
    (
        r"HAL device .* not found or unavailable|module was built for",
        f"the bundle was built for another architecture or kind of device. {_DOCTOR}",
    ),
    (
        r"Exec format error|Invalid ELF image|[Ss]yntax error|cannot execute binary",
        f"it is a program for another architecture. {_DEFAULT_RUNNER}",
    ),
    (
        r"error while loading shared libraries|GLIBC(XX)?_[\d.]+' not found",
        f"a library that it needs is missing or too old. {_DEFAULT_RUNNER}",
    ),
    (r"loading bytecode module|FlatBuffer|damaged|cut short", f"a file is damaged. {_DAMAGE}"),
    (r"Illegal instruction|this CPU lacks", _INSTRUCTION),
)
# A shell reports death by a signal as 128 plus its number; these are Linux's.
_BY_STATUS = {
    126: "it may not be executed. If its folder is mounted noexec, choose another --remote-dir.",
    127: f"it, or the C library that it was built for, is missing. {_DEFAULT_RUNNER}",
    128 + 4: _INSTRUCTION,
    128 + 7: f"a file was truncated or could not be read (SIGBUS). {_DAMAGE}",
    128 + 9: "it was killed (SIGKILL), most often because the kernel ran out of memory; "
    f"`dmesg` tells. {_MEMORY}",
    128 + 11: f"it crashed (SIGSEGV). {_DAMAGE}",
    128 + 15: "something else on the device stopped it (SIGTERM). Run the command again.",
}
_QUOTED_CHARACTERS = 600


class RunnerError(SkdeployError):
    """The runner ended without finishing its work."""


def explain_failure(device: str, status: int, messages: str) -> RunnerError:
    """Makes the error for a runner that exited with `status`, having printed `messages`."""
    unknown = f"it exited with status {status}. `skdeploy doctor` checks the device."
    return _explain(device, messages, _BY_STATUS.get(status, unknown))


def explain_refusal(device: str, status: int, message: str) -> SkdeployError:
    """Makes the error for a request that our runtime ended with this `skd_status`."""
    if status == _SKD_NOT_FINITE:
        return SkdeployError(NOT_FINITE)
    if status in (_SKD_INVALID, _SKD_TOO_LONG) or "vocabulary.trie; build" in message:
        return RunnerError(f"The request was refused: {message}.")
    return _explain(device, message, "it could not finish. `skdeploy doctor` checks the device.")


def _explain(device: str, messages: str, otherwise: str) -> RunnerError:
    matches = (cause for pattern, cause in _BY_MESSAGE if re.search(pattern, messages))
    said = f"\nIt said: {messages[-_QUOTED_CHARACTERS:]}" if messages else ""
    return RunnerError(f"The runner failed on {device}: {next(matches, otherwise)}{said}")
