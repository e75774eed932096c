import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from skdeploy.boards.facts import gather_facts
from skdeploy.boards.features import host_arch
from skdeploy.boards.profile import load_profile
from skdeploy.boards.protocol import Request
from skdeploy.boards.runner import iree_runner
from skdeploy.deploy import build
from skdeploy.deploy.device.failures import RunnerError
from skdeploy.deploy.device.invocation import Invocation
from skdeploy.deploy.device.runners import device_flags
from skdeploy.deploy.release.connection import connect
from skdeploy.deploy.release.pushing import push
from skdeploy.deploy.transport import open_transport
from skdeploy.export.errors import SkdeployError
from tests.support import checkpoints
from tests.support.bundles import copy_of, tiny_bundle
from tests.support.needs import need
from tests.support.servers import wait_until
from tests.support.shipping import assert_answers, assert_runs

WAITING = ("generate", ["1xf32=0", "16xi32=@/dev/stdin"], ["", ""])


def threads_of(deployment):
    """The cores that each thread of the deployment's one runner may use."""
    mark = deployment.transport.token.encode()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            words, environment = ((process / name).read_bytes() for name in ("cmdline", "environ"))
            if mark in environment and words.startswith(deployment.runner.encode()):
                return [os.sched_getaffinity(int(task.name)) for task in process.glob("task/*")]
        except OSError:
            continue
    return []


def test_a_started_runner_waits_until_it_is_used_or_closed(old):
    with connect(old, check=False) as deployment:  # A first check leaves the runtime running.
        with deployment.start(*WAITING):
            wait_until(lambda: threads_of(deployment), "the runner has started")
        assert not threads_of(deployment)
        with deployment.start(*WAITING) as invocation:
            invocation.send(Request([1, 5], 3, ignore_stops=True).encode().ljust(64, b"\0"))
            assert [trace.key for trace in invocation.traces()] == ["token"] * 3
        assert not list(Path(deployment.scratch_dir).glob("runner.*"))


def test_traces_are_parsed_among_other_messages_and_memory_is_the_programs():
    printed = "warning\n=== two ===\n2x2xf32=[1.5 -2E+03][-INF 0]\ni32=7\n\nlast words"
    program = f"import sys, time; held = b'x' * 80_000_000; time.sleep(1); sys.exit({printed!r})"
    with (
        open_transport("local") as transport,
        Invocation(transport, [sys.executable, "-c", program], measure_memory=True) as invocation,
    ):
        traces = invocation.traces()
        assert next(traces).values.tolist() == [1.5, -2000, -float("inf"), 0]
        assert next(traces).values.tolist() == [7]
        with pytest.raises(RunnerError, match=r"status 1.*\nIt said: warning\nlast words$"):
            next(traces)
    assert 80e6 < invocation.peak_memory < 120e6


@pytest.mark.parametrize(
    ("threads", "topology"),
    [(None, "cpu_ids=4,5,6,7"), (1, "cpu_ids=4"), (5, "cpu_ids=4,5,6,7,0"), (9, "group_count=9")],
)
def test_big_cores_come_first(threads, topology):
    with open_transport("local") as transport:
        here = gather_facts(transport.run, "/")
    facts = replace(here, arch="aarch64", cores=tuple(range(8)), big_cores=(4, 5, 6, 7))
    assert f"--task_topology_{topology}" in device_flags(load_profile("arm64"), facts, threads)


def test_the_runner_stays_on_the_big_cores(old):
    with connect(old) as deployment:
        big = deployment.facts.cores[-1]
        deployment.facts = replace(deployment.facts, cores=(big + 1, big), big_cores=(big,))
        with deployment.start(*WAITING):
            wait_until(lambda: {big} in threads_of(deployment), "a worker is on the big core")
        assert_answers(deployment)


def test_the_known_answer_is_tested_once_for_a_bundle(old, tmp_path):
    bundle, steps = copy_of(old, tmp_path / "copy", model=str(tmp_path)), []
    for _ in range(2):
        assert_runs(bundle, "local", progress=lambda step, done, total: steps.append(step))
    assert steps == ["Testing a known answer on local"]


def test_a_pass_is_forgotten_when_a_push_fails_or_the_runner_is_replaced(old, tmp_path):
    runner, broken = tmp_path / "runner", tmp_path / "broken"
    upstream = shlex.quote(str(iree_runner(host_arch())))
    runner.write_text(f'#!/bin/sh\n[ ! -e {shlex.quote(str(broken))} ] && exec {upstream} "$@"\n')
    runner.chmod(0o755)
    connect(old, runner=str(runner)).close()
    broken.touch()
    connect(old, runner=str(runner)).close()
    for command in (push, connect):
        with pytest.raises(RunnerError):
            command(old, "local", runner=str(runner))
    broken.unlink()
    connect(old, runner=str(runner)).close()
    runner.write_text("#!/bin/sh\nexit 1\n")
    with pytest.raises(RunnerError):
        connect(old, runner=str(runner))


def test_a_bundle_that_is_rebuilt_in_use_is_not_mixed_with_the_old(old, tmp_path):
    bundle = copy_of(old, tmp_path / "copy")
    with connect(bundle) as deployment:
        old.manifest.model_copy(update={"model": "another"}).write(bundle.folder)
        with pytest.raises(SkdeployError, match="built again while in use"):
            deployment.start(*WAITING)
        with pytest.raises(SkdeployError, match="built again while in use"):
            assert_answers(deployment)


def test_another_version_of_the_step_entries_is_refused_by_name(old, tmp_path):
    with pytest.raises(RunnerError, match=r"(?s)different versions.*manifest says version 2.* 1"):
        connect(copy_of(old, tmp_path / "manifest", step_version=2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("skdeploy.boards.steps.STEP_VERSION", 2)
        model = checkpoints.write(tmp_path / "model", num_hidden_layers=1)
        later = build(model, weights="f32", output=tmp_path / "module")
    with pytest.raises(
        RunnerError, match=r"model.vmfb has version 2, and libskd \S+ has version 1"
    ):
        connect(later)


@pytest.mark.parametrize(
    ("board", "needs"),
    [("arm32", ["qemu-arm"]), ("arm64", ["qemu-aarch64"]), ("valhall4", ["lavapipe"])],
)
def test_the_emulator_is_set_up_from_the_profile(board, needs):
    need(*needs)
    assert_runs(tiny_bundle(board=board), "emulator")


def test_a_bundle_for_a_board_says_where_it_can_run():
    with pytest.raises(SkdeployError, match=r"(?s)cannot run on local.*armv7.*--device emulator"):
        connect(tiny_bundle(board="arm32"))


def test_a_missing_emulator_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SKDEPLOY_LAVAPIPE", str(tmp_path))
    with pytest.raises(SkdeployError, match="apt install qemu-user"):
        open_transport("emulator", profile=load_profile("arm32"))
    with pytest.raises(SkdeployError, match="conda-forge mesa-lavapipe"):
        open_transport("emulator", profile=load_profile("valhall4"))


def test_the_wrong_emulated_hardware_is_refused(monkeypatch):
    need("qemu-aarch64", "lavapipe")
    monkeypatch.setenv("QEMU_CPU", "cortex-a72")
    monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", "256")
    with pytest.raises(RunnerError, match=r"lacks an instruction.*SIGILL"):
        connect(tiny_bundle(board="arm64-dotprod", weights="q8"), "emulator")
    with pytest.raises(SkdeployError, match="has subgroup size 8"):
        connect(tiny_bundle(board="valhall4"), "emulator")


@pytest.mark.parametrize("runner", ["iree", "portable"])
def test_either_runners_failures_are_given_their_causes(old, tmp_path, runner):
    def assert_fails(cause, bundle, inputs=("1xf32=0", "9xi32=1")):
        with (
            connect(bundle, runner=runner, check=False) as deployment,
            deployment.start("generate", inputs, ["", ""]) as invocation,
            pytest.raises(RunnerError, match=cause),
        ):
            invocation.wait()

    assert_fails("built for another architecture", tiny_bundle(board="arm32"))
    assert_fails("ran out of memory", old, ["100000x1000000000xf32=1", "9xi32=1"])
    module = copy_of(old, tmp_path / "copy").folder / "model.vmfb"
    bundle = replace(old, folder=module.parent)
    module.write_bytes(module.read_bytes().replace(b"fence.await", b"fence.later"))
    # The portable runner finds that the module's checksum is wrong before it reads the imports.
    assert_fails("of another version" if runner == "iree" else "a file is damaged", bundle)
    module.write_bytes(module.read_bytes()[:3000])
    assert_fails("a file is damaged", bundle)


def test_a_runner_that_cannot_start_is_given_its_cause(old, tmp_path, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", "/absent")
    foreign, plain = tmp_path / "foreign", tmp_path / "plain"
    foreign.write_bytes(b"\x7fELF\x01\x01\x01" + bytes(99))
    foreign.chmod(0o755)
    plain.touch()
    with connect(old) as deployment:
        module = f"--module={tiny_bundle(board='valhall4').folder}/model.vmfb"
        for cause, command in {
            "no usable Vulkan device": [
                deployment.runner,
                "--function=prefill_limit",
                "--input=1",
                module,
            ],
            "a program for another architecture": [str(foreign)],
            "may not be executed": [str(plain)],
            "is missing": [str(tmp_path / "absent")],
        }.items():
            with (
                Invocation(deployment.transport, command) as invocation,
                pytest.raises(RunnerError, match=cause),
            ):
                invocation.wait()
