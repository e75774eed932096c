"""A board with a modelled Mali, over SSH."""

import json
import shlex
from pathlib import Path

import pytest

from skdeploy.deploy import SkdeployError, connect, doctor, generate, push
from tests.support.bundles import smollm2_bundle, tiny_bundle
from tests.support.command import skdeploy
from tests.support.mali import NAME, failing, logged, mali


class MaliBoard:
    def __init__(self, board):
        self.board, self.device, self.log = board, board.device, board.folder / "mali.log"
        self.configure()

    def configure(self, **settings):
        """Sets up the layer for later logins, with an empty log."""
        self.log.write_text("")
        environment = mali(LOG=self.log, **settings) | {"XDG_RUNTIME_DIR": "/dev/shm"}
        lines = (f"export {name}={shlex.quote(value)}\n" for name, value in environment.items())
        self.board.profile.write_text("".join(lines))


@pytest.fixture
def board(new_board):
    return MaliBoard(new_board("openssh"))


@pytest.fixture
def bundle():
    return tiny_bundle(board="valhall4")


def test_smollm2_streams_the_hosts_tokens_after_the_three_bare_commands(board, tmp_path):
    # The answer has no near tie, which the two targets' roundings could settle differently.
    prompt, count = "What is the capital of France?", 6
    with connect(smollm2_bundle()) as host:
        expected = generate(host, prompt, max_tokens=count)
    assert expected.text == "The capital of France is Paris"

    Path("skdeploy.toml").write_text(f'device = "{board.device}"\nmax_tokens = {count}\n')
    skdeploy("build", "--board", "valhall4")
    skdeploy("push")
    board.configure()
    lines = skdeploy("run", prompt, "--stream", "--json").stdout.splitlines()
    *tokens, result = map(json.loads, lines)
    assert (len(tokens), result["token_ids"]) == (count, list(expected.token_ids))
    assert set(logged(board.log, "CreateDevice")) == {NAME}
    # The self test of the push has compiled the shaders.
    [given] = set(logged(board.log, "CreatePipelineCache"))
    assert given.startswith("shaders of")


def test_a_drivers_banner_does_not_disturb_the_protocol(board, bundle):
    board.configure(BANNER="arm_release_ver: g24p0")
    assert not push(bundle, board.device).warnings


def test_irees_runner_fails_and_the_memory_is_blamed(board, bundle):
    with pytest.raises(SkdeployError, match=f"This is the cause: {NAME} .*cached but not coherent"):
        push(bundle, board.device, runner="iree")
    assert "1" in logged(board.log, "AllocateMemory")
    assert not push(bundle, board.device).warnings


def test_doctor_passes_our_runner_and_blames_the_memory_for_irees(board):
    ours = doctor(board.device, board="valhall4")
    assert ours.runner_accepts_modules and not ours.problems
    assert [(x.name, x.memory_types) for x in ours.vulkan] == [(NAME, (0x7, 0xB, 0x11))]
    assert ours.recommended_gpu == "valhall4"
    theirs = doctor(board.device, board="valhall4", runner="iree")
    [fatal] = [problem for problem in theirs.problems if problem.fatal]
    assert f"This is the cause: {NAME} has memory that is cached but not coherent" in str(fatal)


def test_a_push_to_a_driver_that_cannot_serve_says_what_to_do(board, bundle):
    quantised = tiny_bundle("qwen3", "valhall4", "q8")
    for refused, settings, message in [
        (quantised, {"LACKS": "shaderIntegerDotProduct"}, "lacks shaderIntegerDot.*--weights f16"),
        (bundle, {"MINOR": 1, "LACKS": "VK_KHR_spirv_1_4"}, "offers Vulkan 1.1.*Update the driver"),
        (bundle, {"minStorageBufferOffsetAlignment": 256}, "multiples of 256.*for the CPU"),
        (bundle, {"maxStorageBufferRange": 4096}, "gpu.max_binding_bytes.*is 4096"),
        (bundle, {"maxComputeSharedMemorySize": 64}, "for the CPU.*maxComputeSharedMemorySize"),
    ]:
        board.configure(**settings)
        with pytest.raises(SkdeployError, match=f"(?s){message}"):
            push(refused, board.device)
    board.configure(MINOR=1, LACKS="shaderIntegerDotProduct")
    assert push(bundle, board.device).previous is None


def test_a_gpu_that_fails_later_is_explained(board, bundle):
    push(bundle, board.device)
    for fault, message in [
        (failing("QueueSubmit", "lost"), "the GPU stopped working.*was lost"),
        (failing("WaitForFences", "timeout"), "the GPU stopped working.*hangs"),
        (failing("AllocateMemory", "memory"), "it ran out of memory"),
    ]:
        board.configure(FAIL=fault)
        with (
            pytest.raises(SkdeployError, match=f"(?s){message}"),
            connect(bundle, board.device) as deployment,
        ):
            generate(deployment, "Hello", max_tokens=2)
