"""The Vulkan back end under the address sanitizer: whole runs, failing calls and fuzzed shaders."""

import random
import re
import zipfile

import numpy as np
import pytest

from skdeploy.boards.compile import compile_graphs
from skdeploy.boards.profile import load_profile
from skdeploy.boards.protocol import Request
from skdeploy.export import TensorType, ops, trace, weight
from skdeploy.export.quantize import WeightPlan
from tests.boards.runtime.programs import command, refused, run
from tests.boards.runtime.test_damage import EFFORT, mutations, span_of, with_bytes
from tests.boards.runtime.test_models import generate, tokens_of
from tests.support import checkpoints
from tests.support.bundles import tiny_bundle
from tests.support.mali import failing, logged, mali, validated_mali

CASE = checkpoints.reference("llama")[0]
SPIRV_MAGIC = (0x07230203).to_bytes(4, "little")


@pytest.fixture
def run_model(tmp_path):
    """The validation layer reports Vulkan objects that leak, and the sanitizer our own memory."""
    # The driver and the layers leak too, so the report is read and the exit code left alone.
    settings = {"LSAN_OPTIONS": "exitcode=0", "SKD_CACHE_DIR": str(tmp_path / "cache")}

    def run_model(environment):
        bundle, request = tiny_bundle(board="valhall4"), Request(CASE.prompt_ids, 3)
        outputs = ["--output=", "--output="]
        done = generate("address", bundle, request, *outputs, environment=environment | settings)
        assert done.stdout in ("", "EXEC @generate\n"), done.stdout
        assert not re.search("ERROR: AddressSanitizer|runtime error", done.stderr), done.stderr
        allocators = re.findall(r"^ *#1 .*", done.stderr, re.MULTILINE)
        assert not [x for x in allocators if str(command("address")[-1]) in x], done.stderr
        return done

    return run_model


def test_a_model_runs_cleanly_without_a_cache_and_with_one(run_model):
    for _ in range(2):
        done = run_model(validated_mali())
        assert (done.returncode, tokens_of(done.stderr)) == (0, CASE.token_ids[:3]), done.stderr


@pytest.mark.parametrize(
    ("call", "first"),
    [
        ("CreateDevice", 1),
        ("CreateCommandPool", 1),
        ("CreateFence", 1),
        ("CreatePipelineCache", 1),
        ("CreateDescriptorSetLayout", 3),
        ("CreatePipelineLayout", 3),
        ("CreateShaderModule", 3),
        ("CreateComputePipelines", 3),
        ("CreateBuffer", 3),
        ("AllocateMemory", 3),
        ("MapMemory", 3),
        ("CreateDescriptorPool", 1),
        ("QueueSubmit", 1),
    ],
)
def test_a_call_that_lacks_memory_is_reported_and_nothing_leaks(run_model, call, first):
    # The validation layer takes a submission that failed to be still running.
    device = mali if call == "QueueSubmit" else validated_mali
    done = run_model(device(FAIL=failing(call, "memory", first)))
    assert refused(done) and "out of memory" in done.stderr, done.stderr
    assert not tokens_of(done.stderr)


@pytest.fixture(scope="module")
def one_shader(tmp_path_factory):
    """A module whose only shader has shared memory and dot products."""
    matrix = weight("matrix", np.ones((8, 64), np.float32))
    graphs = {"layer": trace(lambda x: ops.linear(x, matrix), TensorType([1, 64]))}
    folder = tmp_path_factory.mktemp("shader")
    return compile_graphs(graphs, WeightPlan("q8"), load_profile("valhall4"), folder).module


def test_fuzzed_executables_never_crash_it(one_shader, tmp_path):
    """The layer refuses every shader, because a driver may crash on a damaged one."""
    with zipfile.ZipFile(one_shader) as archive:
        [name] = [each for each in archive.namelist() if each.endswith("_spirv_fb.fb")]
    whole, generator, messages = one_shader.read_bytes(), random.Random(7), set()
    span, _ = span_of(whole, name)
    executable = whole[span.start : span.stop]
    code = executable.index(SPIRV_MAGIC)
    end = code + 4 * int.from_bytes(executable[code - 4 : code], "little")
    # The FlatBuffer's tables, and the declarations that open the SPIR-V.
    regions = [[*range(64, code), *range(end, len(executable))], range(code, code + 1200)]
    module, log = tmp_path / "module.vmfb", tmp_path / "log"
    environment = mali(FAIL=failing("CreateShaderModule", "memory"), LOG=log)
    environment["LSAN_OPTIONS"] = "detect_leaks=0"
    for offsets in regions * 50 * EFFORT:
        changes = mutations(generator, offsets, executable)
        module.write_bytes(with_bytes(whole, name, changes))
        done = run("address", module, "layer", "--input=1x64xf32=1", environment=environment)
        assert refused(done), (changes, done.stderr)
        messages.add(re.sub(r"\d+", "N", done.stderr))
    assert len(messages) > 5 and not any("checksum" in message for message in messages)
    assert logged(log, "CreateShaderModule") and not logged(log, "CreateComputePipelines")
