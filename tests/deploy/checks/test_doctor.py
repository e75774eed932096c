import json
from dataclasses import replace

import pytest

from skdeploy.boards.facts import gather_facts
from skdeploy.boards.profile import load_profile
from skdeploy.deploy.checks.diagnosis import doctor
from skdeploy.deploy.transport import LinkError
from tests.support.command import skdeploy
from tests.support.needs import need
from tests.support.proxy import Proxy
from tests.support.servers import free_port


def fatal_codes(diagnosis):
    return [problem.code for problem in diagnosis.problems if problem.fatal]


def test_a_busybox_board_is_examined_untouched_and_gets_a_profile(new_board, tmp_path):
    board = new_board("dropbear")
    before = set(board.home.rglob("*"))
    options = ["--device", board.device, "--write-profile", "mine.toml"]
    report = skdeploy("doctor", *options).stdout
    assert "runs our modules" in report and "Problem" not in report
    assert set(board.home.rglob("*")) == before
    profile = load_profile(tmp_path / "mine.toml")
    assert (profile.device, profile.arch) == (board.device, load_profile("host").arch)
    assert "already exists" in skdeploy("doctor", *options, status=1).stderr


def test_a_cut_link_leaves_no_runner_where_the_scratch_folder_is_noexec(busybox, monkeypatch):
    def scratch_is_noexec(run, folder):
        facts = gather_facts(run, folder)
        return replace(facts, folder=replace(facts.folder, executable="/skdeploy." not in folder))

    def cut(step, done, total):
        if step == "Running a small module":
            assert list(busybox.home.glob(".skdeploy-runner-*"))
            proxy.fail_after(up=0)

    monkeypatch.setattr("skdeploy.deploy.device.runners.gather_facts", scratch_is_noexec)
    monkeypatch.setattr(
        "skdeploy.deploy.checks.diagnosis._probe", lambda link, *_: link.run("true")
    )
    with Proxy(busybox) as proxy, pytest.raises(LinkError):
        doctor(proxy.device, progress=cut)
    busybox.wait_until_idle()
    assert not list(busybox.home.glob(".skdeploy-runner-*"))


def test_no_progress_bar_is_up_while_logging_in_may_ask_questions(client):
    steps = []
    with pytest.raises(LinkError):
        doctor(f"127.0.0.1:{free_port()}", progress=lambda *step: steps.append(step))
    assert not steps


def test_a_32_bit_board(new_board):
    diagnosis = doctor(new_board("cortex-a7").device)
    facts = diagnosis.facts
    assert (facts.arch, facts.bits, diagnosis.recommended) == ("armv7", 32, "arm32")
    assert facts.cpu_features == ("neon", "vfp4", "fp16", "hwdiv-arm")
    assert diagnosis.runner_accepts_modules and diagnosis.ok


@pytest.mark.parametrize(
    ("cpu", "profile", "message", "recommended"),
    [
        ("cortex-a9", "arm32", "lacks VFPv4", None),
        ("cortex-a72", "arm64-dotprod", "uses dotprod", "arm64"),
        ("cortex-a76", "arm32", "runs a 64-bit aarch64 system", "arm64-dotprod"),
    ],
)
def test_the_wrong_cpu_is_named_and_nothing_is_run(new_board, cpu, profile, message, recommended):
    diagnosis = doctor(new_board(cpu).device, board=profile, runner="cat")
    assert [message in problem.message for problem in diagnosis.problems] == [True]
    assert (diagnosis.recommended, diagnosis.runner_accepts_modules) == (recommended, None)


@pytest.mark.parametrize(
    ("options", "code"), [("noexec", "noexec-folder"), ("ro", "read-only-folder")]
)
def test_an_unusable_folder(new_board, options, code):
    board = new_board("dropbear")
    with board.mounted(options) as (folder, _):
        assert fatal_codes(doctor(board.device, remote_dir=f"{folder}/models")) == [code]


@pytest.mark.parametrize(
    "said",
    [
        "required module 'hal' version mismatch",
        "required module features [Ch] are not available in this runtime configuration; "
        "loading bytecode module at 'model.vmfb'",
    ],
    ids=["3.11", "3.5"],
)
def test_a_runner_of_another_version(tmp_path, said):
    """The messages are those of earlier IREE releases, for a module from 3.14."""
    runner = tmp_path / "old-runner"
    runner.write_text(f'#!/bin/sh\necho "{said}" >&2; exit 1\n')
    runner.chmod(0o755)
    result = skdeploy("doctor", "--runner", runner, "--json", cwd=tmp_path, status=1)
    report = json.loads(result.stdout)
    assert (report["ok"], report["runner_accepts_modules"]) == (False, False)
    assert "another version" in report["problems"][-1]["message"]


def test_lavapipe_at_both_subgroup_sizes(monkeypatch):
    need("lavapipe")
    good = doctor("emulator", board="valhall4")
    assert good.runner_accepts_modules and good.vulkan[0].subgroup_size == 16
    assert "software-driver" in [problem.code for problem in good.problems] and good.ok
    monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", "256")
    assert fatal_codes(doctor("emulator", board="valhall4")) == ["wrong-subgroup-size"]


def test_qemu_finds_a_missing_instruction_by_running_it(monkeypatch):
    need("qemu-arm")
    monkeypatch.setenv("QEMU_CPU", "cortex-a7")
    diagnosis = doctor("emulator", board="arm32-dotprod")
    assert (diagnosis.facts.bits, diagnosis.facts.cpu) == (32, "qemu-arm -cpu cortex-a7")
    assert fatal_codes(diagnosis) == ["runner-fails"]
    assert "SIGILL" in diagnosis.problems[-1].message
