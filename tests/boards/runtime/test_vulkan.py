"""The Vulkan back end on a modelled Mali: what it asks of the driver, and what it refuses."""

import itertools
import json
import os
import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from skdeploy.boards.compile import compile_graphs
from skdeploy.boards.drivers import DUMP_DEVICES, device_in_use, parse_vulkan_devices
from skdeploy.boards.profile import load_profile
from skdeploy.boards.protocol import GENERATE, Request
from skdeploy.deploy.bundles.bundle import MODULE
from skdeploy.export import TensorType, ops, trace
from skdeploy.export.evaluation import evaluate
from skdeploy.export.quantize import WeightPlan
from skdeploy.export.tensor import weight
from tests.boards.runtime.programs import refused
from tests.boards.runtime.test_models import request_flags, tokens_of
from tests.support import checkpoints
from tests.support.bundles import tiny_bundle
from tests.support.mali import LAYER, NAME, VALIDATION, failing, logged, mali, validated_mali
from tests.support.runners import run_module, vulkan_runner
from tests.support.servers import wait_until

CASE = checkpoints.reference("llama")[0]
TOKENS = CASE.token_ids[:3]
SILENT = f"EXEC @{GENERATE}\n"


def floats():
    return tiny_bundle("llama", "valhall4")


def quantised():
    return tiny_bundle("qwen3", "valhall4", "q8")


def command(bundle=None, count=3, logits=""):
    request = Request(CASE.prompt_ids, count, ignore_stops=True, logit_rows=count if logits else 0)
    flags = [f"--module={(bundle or floats()).folder / MODULE}", f"--function={GENERATE}"]
    return [vulkan_runner(), *flags, *request_flags(request), "--output=", f"--output={logits}"]


def run(words, environment):
    return subprocess.run(
        words, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )


def generate(environment, **options):
    """The tokens of a run in which no layer had anything to say."""
    done = run(command(**options), environment)
    assert (done.returncode, done.stdout) == (0, SILENT), done.stdout + done.stderr
    return tokens_of(done.stderr)


def refusal(environment, bundle=None):
    """The message of a run that gave no token, and misused the driver in no way."""
    done = run(command(bundle), environment)
    assert refused(done) and not tokens_of(done.stderr), (done.returncode, done.stderr)
    assert done.stdout in ("", SILENT), done.stdout
    return done.stderr


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def test_it_uses_only_malis_coherent_memory(log):
    assert generate(validated_mali(LOG=log)) == TOKENS
    assert set(logged(log, "AllocateMemory")) == {"0"}
    assert len(logged(log, "FreeMemory")) == len(logged(log, "AllocateMemory"))


def test_the_validation_layer_would_notice_a_missing_barrier():
    done = run(command(count=1), mali(layers=(LAYER, VALIDATION), UNSAFE=1))
    assert re.search(r"SYNC-HAZARD.*vkCmdDispatch", done.stdout)


def test_a_shader_may_write_a_slice_that_starts_anywhere(tmp_path):
    """IREE binds it in place, at an offset that no driver allows. Speech models read some."""

    def shifted(x):
        return ops.concatenate([x[:3], x[1:] * 2, x[5:] + x[2:-3]])

    graphs = {"shifted": trace(shifted, TensorType([101]))}
    built = compile_graphs(graphs, WeightPlan("f32"), load_profile("valhall4"), tmp_path)
    x = np.arange(101, dtype=np.float32)
    [result] = run_module(built.module, "shifted", [x], "valhall4")
    assert result.tolist() == [*x[:3], *x[1:] * 2, *x[5:] + x[2:-3]]


def test_a_token_is_one_submission_and_one_wait_and_allocates_nothing(tmp_path):
    def calls(count):
        log = tmp_path / f"{count}.log"
        assert generate(mali(LOG=log), count=count) == CASE.token_ids[:count]
        # A wait that is soon over would have to be repeated.
        assert min(map(int, logged(log, "WaitForFences"))) >= 10**10
        names = ("QueueSubmit", "WaitForFences", "GetFenceStatus", "AllocateMemory")
        return [len(logged(log, name)) for name in names]

    assert [more - few for few, more in zip(calls(3), calls(9), strict=True)] == [6, 6, 0, 0]


def test_every_thread_sleeps_while_the_gpu_works(log):
    def states():
        threads = Path(f"/proc/{process.pid}/task").glob("*/stat")
        return {each.read_text().rpartition(")")[2].split()[0] for each in threads}

    environment = os.environ | mali(STALL=1, LOG=log)
    with subprocess.Popen(command(), env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: log.exists() and logged(log, "WaitForFences"), "it waits", 600)
            wait_until(lambda: all(states() == {"S"} for _ in range(100)), "no thread runs")
        finally:
            process.kill()


@pytest.mark.parametrize(
    "settings",
    [{"MINOR": 1}, {"MINOR": 2}, {"LACKS": "subgroupSizeControl"}],
    ids=["vulkan-1.1", "vulkan-1.2", "no-size-control"],
)
def test_a_plainer_driver_gives_the_same_bytes(tmp_path, settings):
    paths = tmp_path / "full.npy", tmp_path / "plain.npy"
    assert generate(mali(), bundle=quantised(), logits=f"@{paths[0]}")
    assert generate(validated_mali(**settings), bundle=quantised(), logits=f"@{paths[1]}")
    assert paths[0].read_bytes() == paths[1].read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"MINOR": 0}, "offers Vulkan 1.0"),
        ({"MINOR": 1, "LACKS": "VK_KHR_spirv_1_4"}, "offers Vulkan 1.1.*VK_KHR_spirv_1_4"),
        ({"MINOR": 1, "LACKS": "VK_KHR_shader_float_controls"}, "offers Vulkan 1.1"),
        ({"MINOR": 1, "LACKS": "VK_KHR_shader_integer_dot_product"}, "lacks shaderIntegerDot"),
        ({"LACKS": "shaderIntegerDotProduct"}, "lacks shaderIntegerDotProduct"),
    ],
    ids=["1.0", "spirv", "float-controls", "dot-extension", "dot-feature"],
)
def test_what_a_driver_lacks_is_named(settings, message):
    assert re.search(f"{NAME} .*{message}", refusal(validated_mali(**settings), quantised()))


def test_float_weights_need_no_dot_product():
    assert generate(validated_mali(LACKS="shaderIntegerDotProduct")) == TOKENS


@pytest.mark.parametrize("lacks", ["", "subgroupSizeControl"])
def test_subgroups_of_8_are_refused(lacks, log):
    said = refusal(validated_mali(LACKS=lacks, LOG=log) | {"LP_NATIVE_VECTOR_WIDTH": "256"})
    assert f"requires subgroup size 16, and {NAME} has 8" in said
    assert not logged(log, "CreateShaderModule")


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("maxStorageBufferRange", 4096),
        ("minStorageBufferOffsetAlignment", 256),
        ("maxComputeSharedMemorySize", 64),
        ("maxComputeWorkGroupInvocations", 8),
        ("maxComputeWorkGroupSize", 8),
        ("maxComputeWorkGroupCount", 1),
        ("maxComputeWorkgroupSubgroups", 1),
        ("maxPerStageDescriptorStorageBuffers", 1),
        ("maxPushConstantsSize", 4),
    ],
)
def test_a_limit_that_is_too_low_is_named(limit, value):
    said = refusal(validated_mali(**{limit: value}))
    assert limit in said and NAME in said


def test_the_least_limits_that_it_accepts_satisfy_the_validation_layer():
    """Each refusal says what a shader needs, which is then granted."""
    limits = dict.fromkeys(("maxComputeSharedMemorySize", "maxComputeWorkGroupInvocations"), 1)
    while found := re.search(
        r"its (\w+) is \d+, and a shader needs (\d+)", run(command(), mali(**limits)).stderr
    ):
        assert int(found[2]) > limits[found[1]]
        limits[found[1]] = int(found[2])
    # Vulkan promises this much on every GPU.
    assert 1 < limits["maxComputeSharedMemorySize"] <= 16384
    assert generate(validated_mali(**limits)) == TOKENS


def test_too_few_allocations_are_a_lack_of_memory():
    assert "out of memory" in refusal(validated_mali(maxMemoryAllocationCount=2))


@pytest.mark.parametrize(
    ("call", "result", "message"),
    [
        ("QueueSubmit", "lost", "the GPU was lost while running a step"),
        ("WaitForFences", "lost", "the GPU was lost while running a step"),
        ("WaitForFences", "timeout", "the GPU hangs"),
    ],
)
def test_a_gpu_that_stops_working_is_reported(call, result, message, log):
    assert message in refusal(mali(FAIL=failing(call, result), LOG=log))
    # A real driver would wait for a hung GPU before it freed anything.
    assert bool(log.read_text().partition(call)[2].count("FreeMemory")) == (result == "lost")
    assert bool(logged(log, "DestroyDevice")) == (result == "lost")


def test_no_token_follows_the_loss_of_the_gpu(log):
    generate(mali(LOG=log))
    last = len(logged(log, "WaitForFences"))
    done = run(command(), mali(FAIL=failing("WaitForFences", "lost", last)))
    assert refused(done) and tokens_of(done.stderr) == TOKENS[:-1]


def test_every_allocation_may_fail_for_good_or_once():
    for first in itertools.count(1):
        done = run(command(), mali(FAIL=failing("AllocateMemory", "memory", first)))
        if done.returncode == 0:
            break
        assert refused(done) and "out of memory" in done.stderr, (first, done.stderr)
        assert (made := tokens_of(done.stderr)) == TOKENS[: len(made)]
        assert generate(mali(FAIL=failing("AllocateMemory", "memory", first, first))) == TOKENS
    assert first > 4


def test_a_gpu_is_preferred_to_software_even_if_it_cannot_serve(tmp_path, log):
    def beside_software(**settings):
        """The loader lists a device for each manifest, and the layer disguises only the last."""
        environment = mali(**settings)
        first = Path(environment["VK_DRIVER_FILES"])
        manifest = json.loads(first.read_text())
        library = manifest["ICD"]["library_path"]
        manifest["ICD"]["library_path"] = str(first.parent / library) if "/" in library else library
        (second := tmp_path / "second.json").write_text(json.dumps(manifest))
        return environment | {"VK_DRIVER_FILES": f"{first}:{second}"}

    devices = parse_vulkan_devices(run([vulkan_runner(), DUMP_DEVICES], beside_software()).stdout)
    assert [device.is_software for device in devices] == [True, False]
    assert device_in_use(devices, 16).name == NAME
    assert generate(beside_software(LOG=log)) == TOKENS
    assert logged(log, "CreateDevice") == [NAME]
    assert f"{NAME} offers Vulkan 1.0" in refusal(beside_software(MINOR=0))


def test_software_is_never_said_to_hang(log):
    environment = mali(LOG=log)
    del environment["MALI_NAME"]
    assert generate(environment) == TOKENS
    assert set(logged(log, "WaitForFences")) == {str(2**64 - 1)}


class Cache:
    """A folder for compiled shaders."""

    def __init__(self, folder):
        self.folder, self.log = folder / "cache", folder / "log"

    def start(self, version=1, **settings):
        """Runs the model, and returns the data of each pipeline cache that it created."""
        self.log.unlink(missing_ok=True)
        environment = mali(LOG=self.log, driverVersion=version, **settings)
        assert generate(environment | {"SKD_CACHE_DIR": str(self.folder)}) == TOKENS
        assert set(logged(self.log, "CreateComputePipelines")) == {"cached"}
        return logged(self.log, "CreatePipelineCache")

    def files(self):
        return list(self.folder.glob("pipelines/*"))


@pytest.fixture
def cache(tmp_path):
    cache = Cache(tmp_path)
    assert cache.start() == ["nothing"]
    return cache


def test_a_good_cache_goes_to_the_driver_and_is_not_written_again(cache):
    [file] = cache.files()
    os.utime(file, ns=(0, 0))
    assert cache.start() == ["shaders of driver 1"]
    assert cache.files() == [file] and file.stat().st_mtime_ns == 0


def test_each_driver_has_its_own_cache(cache):
    assert cache.start(version=2) == ["nothing"]
    assert [cache.start(version) for version in (1, 2)] == [
        ["shaders of driver 1"],
        ["shaders of driver 2"],
    ]


def with_checksum(data):
    sums = list(itertools.accumulate(struct.unpack(f"<{len(data) // 4}I", data), initial=1))
    return data + struct.pack("<2Q", sums[-1], sum(sums[1:]))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


CHECKSUM, VENDOR, UUID, PAYLOAD = 16, 8, 20, 40
DAMAGE = {
    "flipped": lambda data: flipped(data, PAYLOAD),
    "truncated": lambda data: data[:PAYLOAD],
    "empty": lambda data: b"",
    "zeros": lambda data: bytes(len(data)),
    "no-header": lambda data: with_checksum(data[:8]),
    "another-vendor": lambda data: with_checksum(flipped(data[:-CHECKSUM], VENDOR)),
    "another-uuid": lambda data: with_checksum(flipped(data[:-CHECKSUM], UUID)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_cache_never_reaches_the_driver_and_is_replaced(cache, damage):
    [file] = cache.files()
    good = file.read_bytes()
    assert with_checksum(good[:-CHECKSUM]) == good
    file.write_bytes(DAMAGE[damage](good))
    assert cache.start() == ["nothing"]
    assert cache.files() == [file] and file.read_bytes() == good


def test_a_cache_that_the_driver_refuses_is_replaced(cache):
    [file] = cache.files()
    os.utime(file, ns=(0, 0))
    fault = failing("CreatePipelineCache", "memory", 1, 1)
    assert cache.start(FAIL=fault) == ["shaders of driver 1", "nothing"]
    assert file.stat().st_mtime_ns > 0


def test_it_runs_when_no_cache_can_be_stored(tmp_path):
    cache = Cache(tmp_path)
    assert cache.start(FAIL=failing("GetPipelineCacheData", "memory")) == ["nothing"]
    assert not cache.files()
    cache.folder.write_text("not a folder")
    assert cache.start() == ["nothing"]


def test_a_convolution_of_whispers_size_keeps_to_the_workgroup_limit(tmp_path):
    random = np.random.default_rng(0)
    x, filters = (random.standard_normal(shape, np.float32) for shape in [(3000, 770), (2, 770, 3)])
    filters = weight("filters", filters)
    graph = trace(lambda x: ops.conv1d(x, filters, stride=2, padding=1), TensorType(x.shape))
    module = compile_graphs({"f": graph}, WeightPlan("f32"), load_profile("valhall4"), tmp_path)
    np.save(tmp_path / "x.npy", x)
    flags = [f"--module={module.module}", "--function=f", f"--input=@{tmp_path}/x.npy"]
    done = run([vulkan_runner(), *flags, f"--output=@{tmp_path}/y.npy"], mali())
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), evaluate(graph, x)[0], atol=1e-3)
