"""Refusing a device that cannot run a bundle, or that gets its known answer wrong."""

import hashlib
from collections.abc import Callable
from shlex import join, quote

from ...boards.checks import check_cpu, check_memory, refuse
from ...boards.drivers import DUMP_DEVICES, VulkanDevice, parse_vulkan_devices
from ...boards.gpu_checks import check_gpu
from ...export.formats import FORMATS
from ...export.progress import Progress, silent
from ..transport import Transport
from .deployment import Deployment
from .failures import explain_failure
from .selftest import ask_about_text, self_test

_REMEMBERED_CHECKS = 64
_ELSEWHERE = "If it is for a board, `skdeploy push --device` it there, or use --device emulator."


class Check:
    """The check of one deployment.

    Making it queues its questions to the device, so that they share the caller's next round trip.
    With `again`, earlier passes count for nothing, even if this test is then cut short.
    """

    def __init__(self, deployment: Deployment, *, again: bool = False) -> None:
        self._deployment, transport = deployment, deployment.transport
        self._record = quote(f"{deployment.cache_dir}/checked")
        has_gpu = deployment.bundle.manifest.profile.gpu
        self._devices = ask_vulkan_devices(transport, deployment.runner) if has_gpu else tuple
        not_yet = _is_suspect(deployment.runner)
        self._text = ask_about_text(deployment, not_yet=not_yet) if again else None
        # A runner of the user's may be replaced under the same name; its size and date then change.
        self._history = transport.ask(
            f'printf "%s\\n" "$(ls -lnL {quote(deployment.runner)})"; '
            f"{'rm -f' if again else 'cat'} {self._record} 2>/dev/null; true"
        )

    def run(self, *, progress: Progress = silent) -> None:
        """Tests the known answer once for each bundle, runner, CPU and driver.

        The command that records a pass is left in the transport's queue.
        """
        deployment = self._deployment
        transport, facts = deployment.transport, deployment.facts
        devices = self._devices()
        self._refuse_unfit(devices)
        runner, _, listed = self._history().partition("\n")
        setup = (
            deployment.bundle.manifest.id,
            transport.launcher,
            facts.cpu,
            facts.kernel,
            devices,
        )
        key = hashlib.sha256(repr((setup, runner)).encode()).hexdigest()
        passed = list(filter(str.isalnum, listed.split()))
        if key in passed:
            return
        progress(f"Testing a known answer on {transport.name}", 0, 0)
        self_test(deployment, self._text)
        keys, folder = join([*passed[-_REMEMBERED_CHECKS:], key]), quote(deployment.cache_dir)
        transport.ask(f"mkdir -p {folder} && echo {keys} >{self._record}")

    def _refuse_unfit(self, devices: tuple[VulkanDevice, ...]) -> None:
        deployment = self._deployment
        transport, facts = deployment.transport, deployment.facts
        manifest = deployment.bundle.manifest
        problems = list(check_memory(facts, manifest.memory_bytes()))
        # The facts are this computer's, not those of the CPU that qemu emulates.
        if not transport.launcher:
            problems += check_cpu(facts, manifest.profile)
        if gpu := manifest.profile.gpu:
            quantised = manifest.kernels and FORMATS[manifest.weights].is_quantised
            problems += check_gpu(facts, devices, gpu, quantised=quantised)
        refuse(problems, transport.name, advice=_ELSEWHERE if transport.name == "local" else "")
        deployment.warnings = problems


def _is_suspect(runner: str) -> str:
    """A stored runner that has changed since it was hashed may hang. Its own check reports it."""
    marker = quote(f"{runner}.skdeploy")
    return f"[ -e {marker} ] && [ {quote(runner)} -nt {marker} ]"


def ask_vulkan_devices(transport: Transport, runner: str) -> Callable[[], tuple[VulkanDevice, ...]]:
    dump = transport.program_line([runner, DUMP_DEVICES])
    answer = transport.ask(f"{_is_suspect(runner)} || {dump} 2>&1; printf '\\n%s' $?")

    def devices() -> tuple[VulkanDevice, ...]:
        output, _, status = answer().rpartition("\n")
        # Status 1 is a runner that found no driver, which `check_gpu` explains.
        if int(status) in (2, 126, 127):
            raise explain_failure(transport.name, int(status), output.strip())
        return parse_vulkan_devices(output)

    return devices
