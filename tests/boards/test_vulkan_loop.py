"""What a decode loop asks of a Vulkan driver, as IREE's runtime records it on lavapipe."""

import json
import os
import struct
import subprocess
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

from benchmarks.spirv import shaders
from skdeploy.boards.compile import compile_language_model
from skdeploy.boards.features import host_arch
from skdeploy.boards.kernels.vulkan import submissions
from skdeploy.boards.profile import load_profile
from skdeploy.boards.protocol import GENERATE, NO_STATE, Request
from skdeploy.boards.runner import iree_runner
from skdeploy.deploy.bundles.bundle import MODULE
from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.errors import SkdeployError
from skdeploy.export.language import reference_logits
from skdeploy.export.models import load_model
from skdeploy.export.quantize import WeightPlan
from tests.support import checkpoints
from tests.support.bundles import tiny_bundle
from tests.support.needs import need
from tests.support.runners import input_flag, runner_command

LAYERS, POSITIONS, VOCABULARY = 4, 512, 1001
# Each layer's cache just fits, but no two together, and neither the embedding nor the head.
LIMIT = 150_000
# Room for 16 tokens at once in a prompt of 100, and for 8 in one of 500.
WORK = 22_000_000


def with_limit(limit):
    profile = load_profile("valhall4")
    gpu = profile.gpu.model_copy(update={"max_binding_bytes": limit})
    return profile.model_copy(update={"gpu": gpu})


def write_model(folder, **changes):
    sizes = {"num_hidden_layers": LAYERS, "max_position_embeddings": POSITIONS}
    config = sizes | {"vocab_size": VOCABULARY} | changes
    return load_model(Checkpoint.open(checkpoints.write(folder, **config)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def module(model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(submissions, "MOST_WORK", WORK)
        folder = tmp_path_factory.mktemp("module")
        return compile_language_model(
            model, WeightPlan("f32"), [], with_limit(LIMIT), folder
        ).module


@dataclass(frozen=True)
class Recording:
    logits: np.ndarray
    operations: Counter
    bytes_read_back: int
    binding_sizes: list[int]


def record(module, request, folder):
    command, environment = runner_command("valhall4")
    replay, logits = folder / "run.ireereplay", folder / "logits.npy"
    command += [f"--module={module}", f"--function={GENERATE}", f"--device_replay_output={replay}"]
    words = input_flag(np.frombuffer(request.encode(), np.int32), folder / "request")
    command += [f"--input={NO_STATE}", words, "--output=", f"--output=@{logits}"]
    logits.unlink(missing_ok=True)
    # IREE's recorder crashes as it exits, so the written logits are the sign of success.
    done = subprocess.run(command, env=os.environ | environment, cwd=folder, capture_output=True)
    assert logits.exists(), done.stderr
    dump = [iree_runner(host_arch()).with_name("iree-dump-replay"), "--format=jsonl", replay]
    entries = [json.loads(line) for line in subprocess.check_output(dump).splitlines()]

    def payloads(name):
        return [entry["payload"] for entry in entries if entry.get("operation") == name]

    data = replay.read_bytes()
    spans = [each["bindings_range"] for each in payloads("command_buffer.dispatch")]
    tables = b"".join(data[span["offset"] :][: span["length"]] for span in spans)
    # A recorded command buffer gets its buffers when it is submitted.
    sizes = [length for buffer, _, length, _ in struct.iter_unpack("<4Q", tables) if buffer]
    sizes += [x["length"] for each in payloads("device.queue_execute") for x in each["bindings"]]
    return Recording(
        np.load(logits),
        Counter(entry.get("operation") for entry in entries),
        sum(each["byte_length"] for each in payloads("buffer.map_range")),
        sizes,
    )


def prompt_of(length):
    return np.random.default_rng(length).integers(VOCABULARY, size=length).tolist()


def test_a_token_is_one_submission_and_only_its_id_comes_back(module, tmp_path):
    few, more = (record(module, Request([1, 2], count), tmp_path) for count in (2, 12))
    added = more.operations - few.operations
    assert added["device.queue_execute"] == 10
    assert not added["device.queue_copy"] and not added["allocator.allocate_buffer"]
    # The host reads the id, and the runner sizes and prints its line.
    assert more.bytes_read_back - few.bytes_read_back == 10 * 3 * 4
    shards = 2
    assert added["command_buffer.dispatch"] <= 10 * (6 * LAYERS + 2 * shards + 5)


def test_a_later_position_gets_shorter_prefill_submissions(module, tmp_path):
    one, hundred, many = (
        record(module, Request(prompt_of(length), 1), tmp_path).operations["device.queue_execute"]
        for length in (1, 100, 500)
    )
    assert (hundred - one + 1, many - one + 1) == (-(-100 // 16), -(-500 // 8))


def test_sharded_tables_give_the_right_logits_and_no_binding_passes_the_limit(
    model, module, tmp_path
):
    prompt = prompt_of(POSITIONS - 2)
    recording = record(
        module, Request(prompt, 3, forced=[0, VOCABULARY - 1], logit_rows=3), tmp_path
    )
    expected = reference_logits(model, [*prompt, 0, VOCABULARY - 1], start=len(prompt) - 1)
    np.testing.assert_allclose(recording.logits, expected, atol=1e-3)
    assert 0.9 * LIMIT < max(recording.binding_sizes) <= LIMIT


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"max_position_embeddings": 1024}, {"context": 1024}, "a layer's cache"),
        ({"intermediate_size": 1024}, {}, "An intermediate result"),
        ({}, {"kernels": False, "context": POSITIONS}, "An intermediate result"),
        ({"vocab_size": 40_000}, {}, "(?=.*No context is short enough)A result"),
    ],
    ids=["cache", "activations", "attention-scores", "logits"],
)
def test_what_cannot_be_bound_is_refused_at_build_time(tmp_path, changes, options, message):
    model, profile = write_model(tmp_path / "model", **changes), with_limit(LIMIT)
    with pytest.raises(SkdeployError, match=f"{message}.*valhall4 can bind 150,000"):
        compile_language_model(model, WeightPlan("f32"), [], profile, tmp_path, **options)


@pytest.mark.parametrize(("family", "weights"), [("llama", "f32"), ("qwen3", "q8")])
def test_every_shader_is_valid_for_vulkan(family, weights):
    """lavapipe runs invalid ones that a vendor's driver may refuse."""
    need("spirv-val")
    found = shaders(tiny_bundle(family, "valhall4", weights).folder / MODULE)
    assert len(found) > 10
    for shader in found:
        command = ["spirv-val", "--target-env", "vulkan1.3", "-"]
        done = subprocess.run(command, input=np.uint32(shader.words).tobytes(), capture_output=True)
        assert done.returncode == 0, f"{shader.name}: {done.stderr.decode()}"


def test_a_driver_with_other_subgroups_refuses_the_module(module):
    command, environment = runner_command("desktop-gpu")
    command += [f"--module={module}", f"--function={GENERATE}"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode and "requires subgroup size 16" in done.stderr
