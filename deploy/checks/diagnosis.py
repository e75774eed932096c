"""Examining a device: what it is, what is wrong with it, and which profile suits it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ...boards.checks import (
    Problem,
    check_cpu,
    check_folder,
    check_memory,
    check_programs,
)
from ...boards.drivers import VulkanDevice, device_in_use
from ...boards.facts import Facts, gather_facts
from ...boards.gpu_checks import check_gpu
from ...boards.profile import Profile, load_profile
from ...boards.recommend import profile_for, recommend_cpu_profile, recommend_gpu_profile
from ...boards.runtime.portable import portable_runner
from ...export import ops
from ...export.arguments import checked
from ...export.errors import SkdeployError
from ...export.graph import trace
from ...export.progress import Progress, silent
from ...export.shapes import TensorType
from ...export.tensor import weight
from ..bundles.building import build_functions
from ..bundles.bundle import MODULE, Bundle
from ..device.check import ask_vulkan_devices
from ..device.deployment import Deployment
from ..device.runners import PORTABLE, lend_program, linkable_libc, pick_runner
from ..device.selftest import SelfTestError, self_test
from ..release.releases import Store
from ..transport import EmulatorTransport, LinkError, LocalTransport, Transport, open_transport

_PROBE_WIDTH = 256


@dataclass
class Diagnosis:
    device: str
    facts: Facts
    profile: str | None
    """The profile that the device was checked against."""
    recommended: str | None = None
    recommended_gpu: str | None = None
    profile_text: str | None = None
    """A profile for this very board, as TOML."""
    runner: str | None = None
    runner_accepts_modules: bool | None = None
    """Whether it ran a small module and got the known answer; None if that could not be tried."""
    vulkan: tuple[VulkanDevice, ...] = ()
    problems: list[Problem] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not any(problem.fatal for problem in self.problems)


@checked
def doctor(
    device: str = "local",
    *,
    bundle: Bundle | None = None,
    board: str | Path | Profile | None = None,
    remote_dir: str | None = None,
    runner: str | Path | None = None,
    accept_host_key: bool = False,
    password: str | None = None,
    progress: Progress = silent,
) -> Diagnosis:
    """Check a device against `board`, else the bundle's profile, else the one that suits it.

    It needs no push, and leaves nothing on the device.
    """
    profile = load_profile(board) if board else bundle.manifest.profile if bundle else None
    with open_transport(
        device, profile=profile, accept_host_key=accept_host_key, password=password
    ) as transport:
        # Not before: logging in may ask questions, which a progress bar would draw over.
        progress(f"Examining {device}", 0, 0)
        diagnosis = _examine(transport, profile, bundle, remote_dir)
        if profile is None and diagnosis.profile_text:
            facts = diagnosis.facts
            own = {"name": device, "arch": facts.arch, "cpu_features": facts.cpu_features}
            profile = load_profile(diagnosis.recommended or Profile.model_validate(own))
            diagnosis.profile = profile.name
        if profile is not None and diagnosis.facts.arch is not None:
            with _noting_failure(diagnosis, "no-runner"):
                choice = str(runner) if runner else None
                _examine_runner(transport, diagnosis, profile, choice, progress)
    return diagnosis


def _examine(
    transport: Transport, profile: Profile | None, bundle: Bundle | None, remote_dir: str | None
) -> Diagnosis:
    is_board = not isinstance(transport, LocalTransport)
    facts = gather_facts(transport.run, Store(transport, remote_dir).root if is_board else ".")
    diagnosis = Diagnosis(transport.name, facts, profile.name if profile else None)
    if isinstance(transport, EmulatorTransport) and transport.launcher and profile:
        diagnosis.facts = _as_emulated(facts, transport, profile)
    else:
        diagnosis.problems += check_cpu(facts, profile)
        diagnosis.recommended = recommend_cpu_profile(facts)
        diagnosis.profile_text = profile_for(facts, transport.name)
    if bundle:
        diagnosis.problems += check_memory(facts, bundle.manifest.memory_bytes())
    if is_board:
        diagnosis.problems += [*check_programs(facts), *check_folder(facts, 0)]
    if is_board and bundle:
        # The board may hold these files already; `push` works out what is really to be copied.
        space = set(check_folder(facts, bundle.manifest.device_bytes)) - set(diagnosis.problems)
        diagnosis.problems += (replace(problem, fatal=False) for problem in space)
    return diagnosis


def _as_emulated(facts: Facts, transport: Transport, profile: Profile) -> Facts:
    """The shell runs natively, so the features and the libc that it sees are not the emulator's."""
    bits = 32 if profile.arch == "armv7" else 64
    cpu = " ".join(transport.launcher[:3])
    return replace(
        facts, arch=profile.arch, bits=bits, cpu=cpu, cpu_features=(), libc="emulated", glibc=None
    )


def _examine_runner(
    transport: Transport,
    diagnosis: Diagnosis,
    profile: Profile,
    choice: str | None,
    progress: Progress,
) -> None:
    facts = diagnosis.facts
    program = pick_runner(transport, facts, profile, choice, progress=progress).program
    diagnosis.runner = (
        f"{program.name}, from this computer" if isinstance(program, Path) else program
    )
    runner = lend_program(transport, facts, program)
    # A runner that cannot start at all fails the probe below.
    with suppress(SkdeployError):
        asked = runner
        is_static = not profile.gpu and (choice or profile.runner) in (None, PORTABLE)
        libc = linkable_libc(facts)
        if is_static and facts.has_vulkan and facts.arch and libc not in (None, "android"):
            linked = portable_runner(facts.arch, libc=libc, progress=progress)
            asked = lend_program(transport, facts, linked)
        diagnosis.vulkan = ask_vulkan_devices(transport, asked)()
    diagnosis.recommended_gpu = recommend_gpu_profile(device_in_use(diagnosis.vulkan))
    if profile.gpu:
        diagnosis.problems += check_gpu(facts, diagnosis.vulkan, profile.gpu)
    elif diagnosis.vulkan or not all(facts.gpu_nodes.values()):
        found = check_gpu(facts, diagnosis.vulkan, None)
        diagnosis.problems += (replace(problem, fatal=False) for problem in found)
    if diagnosis.ok:
        progress("Running a small module", 0, 0)
        with _noting_failure(diagnosis, "probe-not-built"):
            _probe(transport, diagnosis, profile, runner)


def _probe(transport: Transport, diagnosis: Diagnosis, profile: Profile, runner: str) -> None:
    """Run a q8 product and an exp, which use the instructions that a model's kernels use."""
    shape = (_PROBE_WIDTH, _PROBE_WIDTH)
    values = np.random.RandomState(0).normal(0, _PROBE_WIDTH**-0.5, shape).astype(np.float32)
    matrix = weight("matrix", values)
    graph = trace(lambda x: ops.silu(ops.linear(x, matrix)), TensorType([1, _PROBE_WIDTH]))
    with tempfile.TemporaryDirectory() as folder:
        probe = build_functions({"probe": graph}, profile, output=folder, weights="q8")
        scratch = transport.session.scratch_dir
        transport.write(f"{scratch}/{MODULE}", probe.folder / MODULE)
        deployment = Deployment(
            probe, transport, diagnosis.facts, runner, scratch, {MODULE: MODULE}, scratch
        )
        deployment.warnings = list(diagnosis.problems)
        diagnosis.runner_accepts_modules = False
        with _noting_failure(diagnosis, "runner-fails"):
            self_test(deployment)
            diagnosis.runner_accepts_modules = True


@contextmanager
def _noting_failure(diagnosis: Diagnosis, code: str) -> Iterator[None]:
    """Turn an error into a problem, so that the rest of the report is not lost."""
    try:
        yield
    except LinkError:
        raise
    except SkdeployError as error:
        message, _, remedy = str(error).partition("\n")
        found = "wrong-answer" if isinstance(error, SelfTestError) else code
        diagnosis.problems.append(Problem(found, message, remedy))
