"""Each fault ends in a clear message, with the previous release still running.

The board fixtures fail a test that leaves a process behind.
"""

import gc
import json
import os
import random
import shutil
import signal
import subprocess
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from skdeploy.boards.protocol import Request
from skdeploy.deploy.device.session import run_request
from skdeploy.deploy.release.connection import connect
from skdeploy.deploy.release.history import status
from skdeploy.deploy.release.pushing import push
from skdeploy.deploy.transport import LinkError
from skdeploy.deploy.transport.emulator import find_lavapipe
from skdeploy.export.errors import SkdeployError
from tests.support.bundles import copy_of, tiny_bundle
from tests.support.command import SKDEPLOY, interruptible, skdeploy
from tests.support.mishaps import TRIALS, Trial
from tests.support.needs import need
from tests.support.proxy import Proxy
from tests.support.servers import wait_until
from tests.support.shipping import (
    assert_answers,
    assert_runs,
    flip_byte,
    stored,
    truncate,
    with_file,
)

LONG = Request([1, 5, 6], 2000, ignore_stops=True)


@pytest.mark.parametrize(("kind", "server"), TRIALS)
def test_pushes_that_meet_a_fault_at_a_random_point(new_board, old, new, tmp_path, kind, server):
    """benchmarks/pushes.py makes 1,000 of them."""
    board = new_board(server)
    with Trial(board, kind, [old, new], tmp_path, seed=server) as trial:
        verdicts = list(trial.verdicts(6))
    assert not [x for x in verdicts if x.is_lost or x.is_misreported or not x.is_explained]
    assert any(verdict.report == "old" for verdict in verdicts)
    if kind == "cut":
        push(new, board.device)
        assert not [*board.home.rglob("*.part"), *board.home.glob("skdeploy/claims/*")]


@pytest.mark.parametrize("damage", [None, flip_byte])
def test_an_interrupted_push_resumes(busybox, old, tmp_path, damage):
    push(old, busybox.device)
    big = with_file(old, tmp_path / "big", "extra.bin", random.Random(0).randbytes(6_000_000))
    with Proxy(busybox) as proxy, pytest.raises(LinkError):
        proxy.fail_after(up=4_000_000)
        push(big, proxy.device)
    busybox.wait_until_idle()
    [part] = busybox.home.rglob("*.part")
    rest = 6_000_000 - part.stat().st_size
    assert rest < 3_000_000
    if damage:
        damage(part)
    assert push(big, busybox.device).sent_bytes == rest + (6_000_000 if damage else 0)
    assert not status(busybox.device)[0].faults


def test_the_link_cut_in_the_middle_of_a_reply(board, old):
    push(old, board.device)
    tokens = []
    with Proxy(board) as proxy, connect(old, proxy.device) as deployment:
        scratch = Path(deployment.scratch_dir)
        proxy.fail_after(down=40_000)  # Half of the reply, and more than one SSH packet can hold.
        with pytest.raises(LinkError, match="Lost the link"):
            tokens.extend(run_request(deployment, LONG))
        board.wait_until_idle()
    assert 0 < len(tokens) < LONG.max_tokens
    assert not scratch.exists()
    assert_runs(old, board.device)


def test_a_link_that_goes_silent_under_a_waiting_runner(busybox, client, old):
    push(old, busybox.device)
    client.trust(busybox, "ServerAliveInterval 1\nServerAliveCountMax 3")
    with Proxy(busybox) as proxy:
        with connect(old, proxy.device) as deployment:
            assert_answers(deployment)
            proxy.fail_after(up=0, silent=True)
            with pytest.raises(LinkError, match="silent for 3 s"):
                assert_answers(deployment)
        busybox.wait_until_idle()
    assert_runs(old, busybox.device)


@pytest.mark.parametrize(
    ("kind", "ending"),
    [("openssh", signal.SIGKILL), ("dropbear", signal.SIGKILL), ("dropbear", signal.SIGINT)],
)
def test_ending_the_command_ends_a_runner_that_prints_nothing(new_board, old, kind, ending):
    board = new_board(kind)
    push(old, board.device)
    stalled = board.home / "stalled"
    stalled.write_text("#!/bin/sh\nwhile :; do sleep 1; done\n")
    stalled.chmod(0o755)
    flags = ["--bundle", old.folder, "--device", board.device, "--runner", stalled]
    with interruptible("run", "Hi", *flags) as command:
        wait_until(board.runners, "the runner has started")
        command.send_signal(ending)
        assert "Traceback" not in command.communicate()[1]
    assert command.returncode in (130, -signal.SIGKILL)
    board.wait_until_idle()


def test_ctrl_c_ends_a_push_that_is_stuck_in_an_upload(busybox, old, tmp_path):
    push(old, busybox.device)
    big = with_file(old, tmp_path / "big", "extra.bin", bytes(12_000_000))
    with Proxy(busybox) as proxy:
        proxy.fail_after(up=1_000_000, silent=True)
        command = interruptible("push", "--bundle", big.folder, "--device", proxy.device)
        with command:
            wait_until(lambda: proxy.carried["up"] == 1_000_000, "the upload is stuck")
            command.send_signal(signal.SIGINT)
            assert "rror" not in command.communicate()[1]
    assert command.returncode == 130
    busybox.wait_until_idle()
    assert_runs(old, busybox.device)


def test_a_reader_that_leaves_ends_the_run(busybox, old):
    push(old, busybox.device)
    flags = ["--bundle", old.folder, "--device", busybox.device, "--max-tokens=1900"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    words = [*SKDEPLOY, "run", "Hi", "--stream", "--json", "--ignore-eos", *flags]
    with subprocess.Popen(words, **pipes) as command:
        assert json.loads(command.stdout.readline())
        command.stdout.close()
        assert b"rror" not in command.stderr.read()
    assert command.returncode == 0


def test_a_runner_that_is_killed_or_runs_out_of_memory(board, old):
    push(old, board.device)
    with connect(old, board.device) as deployment:
        assert_answers(deployment)
        [runner] = board.runners()
        os.kill(runner, signal.SIGSTOP)
        threading.Timer(1, os.kill, [runner, signal.SIGKILL]).start()
        with pytest.raises(SkdeployError, match=r"killed \(SIGKILL\).*out of memory"):
            assert_answers(deployment)
        board.profile.write_text("ulimit -v 1000000\n")
        with (
            deployment.start("generate", ["400000000xf32=1", "9xi32=1"], ["", ""]) as invocation,
            pytest.raises(SkdeployError, match=r"it ran out of memory\. Use a shorter prompt"),
        ):
            invocation.wait()
        board.profile.write_text("")
        assert_answers(deployment)


def test_a_full_disk(busybox, old, tmp_path):
    def large(name, size):
        return with_file(old, tmp_path / name, "extra.bin", random.Random(name).randbytes(size))

    def fill_the_disk(step, done, total):
        if step.startswith("Copying") and not filler.exists():
            filler.write_bytes(bytes(shutil.disk_usage(seen).free - 500_000))

    device = busybox.device
    with busybox.mounted("size=24m") as (folder, seen):
        filler = seen / "filler"
        push(old, device, remote_dir=folder)
        with pytest.raises(SkdeployError, match=r"disk is too full: 30 MB must be copied"):
            push(large("huge", 30_000_000), device, remote_dir=folder)
        with pytest.raises(SkdeployError, match="the disk is full"):
            push(large("a", 8_000_000), device, remote_dir=folder, progress=fill_the_disk)
        assert not list(seen.rglob("*.part"))
        assert_runs(old, device, remote_dir=folder)
        filler.unlink()
        # There is room for two of these, so the third takes the place of the one that it retires.
        ids = [push(large(name, 8_000_000), device, remote_dir=folder).release for name in "bcd"]
        assert [release.id for release in status(device, remote_dir=folder)] == [ids[2], ids[1]]


@pytest.mark.parametrize(("option", "cause"), [("noexec", "noexec"), ("ro", "read-only")])
def test_a_folder_that_cannot_hold_a_runner(busybox, old, option, cause):
    refused = pytest.raises(SkdeployError, match=f"{cause}.*--remote-dir")
    with busybox.mounted(option) as (folder, _), refused:
        push(old, busybox.device, remote_dir=folder)


def test_two_pushes_at_once(board, old, new):
    copying, go_on = threading.Event(), threading.Event()

    def pause(step, done, total):
        if step.startswith("Copying"):
            copying.set()
            go_on.wait(60)

    push(old, board.device)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(push, new, board.device, progress=pause)
        assert copying.wait(60)
        with pytest.raises(SkdeployError, match=r"Another push or rollback .* is in progress"):
            push(old, board.device)
        assert_runs(old, board.device)
        go_on.set()
        first.result()
    assert_runs(new, board.device)


def test_the_lock_of_a_push_that_lost_power_is_ignored(busybox, old):
    stale = busybox.home / f"skdeploy/claims/{os.getpid()}.{'5' * 24}.lock.skdeploy"
    stale.parent.mkdir(parents=True)
    stale.touch()
    push(old, busybox.device)
    assert not stale.exists()


@pytest.mark.parametrize(
    ("damage", "state"), [(flip_byte, "damaged"), (truncate, "truncated"), (Path.unlink, "missing")]
)
def test_a_file_damaged_on_the_board_is_found_and_repaired(busybox, old, damage, state):
    push(old, busybox.device)
    damage(stored(busybox.home / "skdeploy", old))
    with pytest.raises(SkdeployError, match=rf"model\.vmfb is {state}.*push` to repair"):
        connect(old, busybox.device)
    assert push(old, busybox.device).sent_bytes == old.manifest.files["model.vmfb"].size
    assert_runs(old, busybox.device)


def test_status_finds_damage_that_no_write_caused(busybox, old):
    push(old, busybox.device)
    module = stored(busybox.home / "skdeploy", old)
    written = module.stat()
    flip_byte(module)
    os.utime(module, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert (
        "model.vmfb is damaged" in skdeploy("status", "--device", busybox.device, status=1).stdout
    )
    with pytest.raises(SkdeployError, match="damaged"):
        connect(old, busybox.device)


def test_a_bad_bundle_never_goes_live(busybox, old, new, tmp_path):
    def edit_manifest(**changes):
        def edit(module):
            path = module.with_name("manifest.json")
            path.write_text(json.dumps(json.loads(path.read_text()) | changes))

        return edit

    escaping = {"../../x": new.manifest.files["model.vmfb"].model_dump()}
    faults = {
        "is damaged": flip_byte,
        "is truncated": truncate,
        "Upgrade skdeploy": edit_manifest(version=99),
        "not a plain name": edit_manifest(files=escaping),
    }
    push(old, busybox.device)
    for message, damage in faults.items():
        bundle = copy_of(new, tmp_path / message.replace(" ", "-"))
        damage(bundle.folder / "model.vmfb")
        with pytest.raises(SkdeployError, match=message):
            push(bundle.folder, busybox.device)

    opened = copy_of(new, tmp_path / "changed after it was opened")
    flip_byte(opened.folder / "model.vmfb")
    with pytest.raises(SkdeployError, match=r"model\.vmfb arrived damaged"):
        push(opened, busybox.device)

    with np.load(new.folder / "answers.npz") as answers:
        np.savez(tmp_path / "other.npz", **dict(answers) | {"logits": -answers["logits"]})
    wrong = with_file(new, tmp_path / "wrong", "answers.npz", (tmp_path / "other.npz").read_bytes())
    with pytest.raises(SkdeployError, match=r"(?s)failed the self test.*did not go live"):
        push(wrong, busybox.device)
    assert_runs(old, busybox.device)


@pytest.mark.parametrize(
    ("text", "message"), [('{"layout": 99}', "later skdeploy"), ('{"mine": 1}', "not skdeploy's")]
)
def test_an_index_that_we_cannot_read_is_left_alone(busybox, old, text, message):
    index = busybox.home / "skdeploy/skdeploy.json"
    index.parent.mkdir()
    index.write_text(text)
    with pytest.raises(SkdeployError, match=message):
        push(old, busybox.device)
    assert [path.read_text() for path in index.parent.iterdir()] == [text]


def test_a_valhall_bundle_on_the_wrong_driver_or_none(new_board, old):
    need("lavapipe")
    board, bundle = new_board("openssh"), tiny_bundle(board="valhall4")
    driver = "export VK_ICD_FILENAMES={} LP_NATIVE_VECTOR_WIDTH={}\n".format
    push(old, board.device)
    board.profile.write_text(driver("/absent", 512))
    with pytest.raises(SkdeployError, match="finds no Vulkan device"):
        push(bundle, board.device)
    board.profile.write_text(driver(find_lavapipe(), 256))
    with pytest.raises(SkdeployError, match=r"subgroup size 16.*has subgroup size 8"):
        push(bundle, board.device)
    assert_runs(old, board.device)

    board.profile.write_text(driver(find_lavapipe(), 512))
    assert "software-driver" in [warning.code for warning in push(bundle, board.device).warnings]
    board.profile.write_text(driver(find_lavapipe(), 256))
    with pytest.raises(SkdeployError, match="has subgroup size 8"):
        connect(bundle, board.device)


def test_200_requests_in_a_row_leave_nothing(board, old):
    def requests(count):
        for number in range(count):
            # Every other one is abandoned after its first token.
            tokens = run_request(deployment, Request([1, 5], 3, ignore_stops=True), threads=1)
            assert list(tokens) if number % 2 else next(tokens) >= 0
            tokens.close()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    def holdings():
        scratch = {path.name for path in Path(deployment.scratch_dir).iterdir()} - {"heartbeat"}
        descriptors = len(list(Path("/proc/self/fd").iterdir()))
        return set(board.home.rglob("*")), scratch, descriptors, threading.active_count()

    push(old, board.device)
    with connect(old, board.device) as deployment:
        requests(10)
        before = holdings()
        requests(90)
        tracemalloc.start()
        try:
            growth = -requests(20) + requests(80)
        finally:
            tracemalloc.stop()
        wait_until(
            lambda: len(board.processes()) == 5, "the guard, the runtime and their shells are left"
        )
        *files, descriptors, threads = holdings()
        assert tuple(files) == before[:2]
        # What earlier tests left in this process may end meanwhile.
        assert descriptors <= before[2] and threads <= before[3]
        assert growth < 40_000
