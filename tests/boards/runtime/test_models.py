"""The runner on whole decode loops. tests/conformance and test_families.py run it on many more."""

import resource
import subprocess

import numpy as np
import pytest

from skdeploy.boards.protocol import GENERATE, NO_STATE, Request
from skdeploy.deploy.bundles.bundle import MODULE, PARAMETERS
from tests.boards.runtime.programs import command, refusal, run
from tests.support import checkpoints
from tests.support.bundles import tiny_bundle

PROMPT = list(range(5, 80))


def request_flags(request):
    words = ",".join(map(str, np.frombuffer(request.encode(), np.int32)))
    return [f"--input={NO_STATE}", f"--input={request.words}xi32={words}"]


def generate(runner, bundle, request, *flags, call=run, **options):
    if bundle.manifest.external_weights:
        flags += (f"--parameters=model={bundle.folder / PARAMETERS}",)
    flags += (*request_flags(request),)
    return call(runner, bundle.folder / MODULE, GENERATE, *flags, **options)


def tokens_of(traces):
    return [int(line.removeprefix("1xi32=")) for line in traces.split() if "xi32=" in line]


@pytest.mark.parametrize("external", [False, True], ids=["baked", "external"])
@pytest.mark.parametrize(
    ("runner", "threads"), [("host", 1), ("host", 7), ("address", 2), ("thread", 3)]
)
def test_it_prints_and_writes_what_iree_does(tmp_path, runner, threads, external):
    request = Request(PROMPT, 12, ignore_stops=True, logit_rows=12)
    # Without spinning, the threads also go through sleeping and waking.
    flags = ["--device=local-task", f"--task_topology_group_count={threads}"]
    flags += ["--task_worker_spin_us=0"] * external

    def outcome(name):
        outputs = ["--output=", f"--output=@{tmp_path / name}.npy"]
        done = generate(name, tiny_bundle(external=external), request, *flags, *outputs)
        assert done.returncode == 0, done.stderr
        return done.stdout, done.stderr, (tmp_path / f"{name}.npy").read_bytes()

    ours = outcome(runner)
    assert ours == outcome("iree")
    assert len(tokens_of(ours[1])) == 12


@pytest.mark.parametrize(
    ("runner", "board", "external"),
    [("armv7", "arm32", False), ("armv7", "arm32", True), ("aarch64", "arm64", False)],
)
def test_on_arm_it_gives_the_tokens_of_transformers(runner, board, external):
    case = checkpoints.reference("llama")[0]
    request = Request(case.prompt_ids, len(case.token_ids), ignore_stops=True)
    bundle = tiny_bundle(board=board, external=external)
    done = generate(runner, bundle, request, "--task_topology_group_count=3")
    assert tokens_of(done.stderr) == case.token_ids


@pytest.mark.parametrize(
    ("runner", "board", "message"),
    [
        ("armv7:cortex-a9", "arm32", "this CPU lacks vfp4, hwdiv-arm, which the module needs"),
        ("armv7:cortex-a7,neon=off", "arm32", "this CPU lacks neon, which the module needs"),
        ("armv7", "arm64", "built for arm_64, and this board runs arm_32 programs"),
        ("host", "arm32", "built for arm_32"),
        ("host", "valhall4", "no usable Vulkan device: cannot load libvulkan"),
    ],
)
def test_the_wrong_cpu_is_refused_before_it_can_crash(runner, board, message):
    assert message in generate(runner, tiny_bundle(board=board), Request([1], 1), call=refusal)


@pytest.mark.parametrize("positions", [2**23, 2**31 - 2])
def test_a_cache_beyond_32_bits_is_refused_and_does_not_wrap_round(positions):
    bundle = tiny_bundle(board="arm32")
    assert positions * bundle.manifest.cache_bytes_per_position >= 2**32
    assert "out of memory" in generate("armv7", bundle, Request([1], positions), call=refusal)


def test_a_memory_limit_is_reported():
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (64 << 20, 64 << 20))

    options = {"call": refusal, "preexec_fn": limit}
    said = generate("host", tiny_bundle(), Request([1], 2**20), "--device=local-sync", **options)
    assert "out of memory: cannot allocate a buffer of" in said


def start(bundle, request):
    inputs = [f"--input={NO_STATE}", f"--input={request.words}xi32=@/dev/stdin"]
    words = [*command("host"), f"--module={bundle}", f"--function={GENERATE}", *inputs]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*words, "--output=", "--output="], **pipes)


def test_tokens_leave_at_once_and_it_ends_when_nobody_reads_them():
    request = Request([1], 2**20, ignore_stops=True)
    with start(tiny_bundle().folder / MODULE, request) as process:
        process.stdin.write(request.encode())
        process.stdin.flush()
        assert process.stderr.readline() == b"=== token ===\n"
        process.stderr.close()
        assert process.wait(60) != 0


def test_a_module_cut_short_while_it_runs_is_reported(tmp_path):
    request, module = Request([1], 2**20, ignore_stops=True), tmp_path / MODULE
    module.write_bytes((tiny_bundle().folder / MODULE).read_bytes())
    with start(module, request) as process:
        process.stdin.write(request.encode())
        process.stdin.flush()
        process.stderr.readline()
        module.write_bytes(b"")
        assert b"it was cut short" in process.stderr.read()
        assert process.wait() == 1
