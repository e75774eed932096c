"""Every CPU kernel against its decomposition, on each instruction set."""

import pytest

from skdeploy.boards.features import host_arch
from skdeploy.boards.kernels.cpu import cpu_kernels
from skdeploy.boards.profile import load_profile
from skdeploy.deploy.transport import open_transport
from skdeploy.export.quantize import WeightPlan
from tests.boards.kernel_cases import CASES, caller, compile_cases
from tests.support.needs import need

# Each board's kernels share their work out for another number of threads.
THREADS = {"x86-64": 2, "arm64": 4, "arm64-dotprod": 8, "arm32": 3, "arm32-dotprod": 1}
QEMU = {"x86_64": "qemu-x86_64", "aarch64": "qemu-aarch64", "armv7": "qemu-arm"}


@pytest.fixture(
    scope="module",
    params=[pytest.param(board, marks=pytest.mark.xdist_group(board)) for board in THREADS],
)
def command(request, tmp_path_factory):
    profile = load_profile(request.param).model_copy(update={"threads": THREADS[request.param]})
    if profile.arch != host_arch():
        need(QEMU[profile.arch])
    need("zig")
    module = compile_cases(CASES, cpu_kernels, profile, tmp_path_factory.mktemp("kernels"))
    with open_transport("emulator", profile=profile) as transport:
        yield [*transport.launcher, transport.runner(), f"--module={module}", "--device=local-task"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_kernel_equals_its_decomposition(command, case, tmp_path):
    case.check(caller(command, case, tmp_path), exact=True)


def test_a_cpu_without_avx2_gets_the_decomposition():
    profile = load_profile("x86-64").model_copy(update={"cpu_features": ("sse4.2",)})
    assert cpu_kernels(profile, WeightPlan("q8")) is None
