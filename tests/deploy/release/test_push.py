import json
import shutil
from pathlib import Path

import pytest

from skdeploy.boards.features import host_arch
from skdeploy.boards.protocol import Request
from skdeploy.boards.runner import iree_runner
from skdeploy.deploy.cli.settings import remember
from skdeploy.deploy.release.connection import connect
from skdeploy.deploy.release.history import rollback, status
from skdeploy.deploy.release.pushing import push, push_all
from skdeploy.export.errors import SkdeployError
from tests.support import checkpoints
from tests.support.bundles import copy_of, tiny_bundle
from tests.support.command import skdeploy
from tests.support.proxy import Proxy, counting_round_trips
from tests.support.servers import free_port
from tests.support.shipping import assert_answers, assert_runs, flip_byte, stored


def test_the_bare_commands_work_in_a_row_whatever_the_names(board, old, new, tmp_path):
    odd = 'it\'s "a" $(touch hit) `touch hit` *'
    board.profile.write_text("echo Welcome; echo 'You have mail' >&2\n")
    first = copy_of(old, tmp_path / f"bundle {odd}", model=odd)
    prompt = ["run", f"Say {odd}", "--json", "--max-tokens", "5"]
    expected = json.loads(skdeploy(*prompt, "--bundle", first.folder).stdout)["token_ids"]

    pushed = skdeploy(
        "push", "--bundle", first.folder, "--device", board.device, "--remote-dir", odd
    )
    assert f"{first.id} is live in {board.home / odd}" in pushed.stdout
    *tokens, result = map(json.loads, skdeploy(*prompt, "--stream").stdout.splitlines())
    assert (len(tokens), result["token_ids"]) == (5, expected)

    # The first bundle's folder is built over, so after the rollback only the board has it.
    shutil.rmtree(first.folder)
    copy_of(new, first.folder)
    assert "Run `skdeploy push`" in skdeploy(*prompt, status=1).stderr
    skdeploy("push")
    listed = json.loads(skdeploy("status", "--json").stdout)["releases"]
    assert [(row["id"], row["live"]) for row in listed] == [(new.id, True), (first.id, False)]
    assert odd in skdeploy("rollback").stdout
    assert json.loads(skdeploy(*prompt).stdout)["token_ids"] == expected
    assert not [*board.home.rglob("hit"), *tmp_path.rglob("hit")]


def test_with_no_bundle_here_run_uses_the_live_release_and_says_where(busybox, old, tmp_path):
    prompt = ["run", "Hello", "--json", "--max-tokens", "5"]
    assert (
        "has no language release" in skdeploy(*prompt, "--device", busybox.device, status=1).stderr
    )
    push(old, busybox.device)
    there = skdeploy(*prompt, "--device", busybox.device)
    here = skdeploy(*prompt, "--bundle", old.folder)
    assert json.loads(there.stdout)["token_ids"] == json.loads(here.stdout)["token_ids"]
    assert f"on {busybox.device} (host, f32)" in there.stderr and "this computer" in here.stderr
    assert not (tmp_path / ".skdeploy").exists()


def test_few_round_trips(board, old):
    push(old, board.device)
    with Proxy(board) as proxy:
        with counting_round_trips(proxy) as trips:
            push(old, proxy.device)
        assert trips.count <= 8
        with counting_round_trips(proxy) as trips, connect(old, proxy.device) as deployment:
            assert_answers(deployment)
            first, processes = trips.count, board.runners()
            deployment.transport.run("true")  # Lets the closing of that session pass.
            trips.restart()
            assert_answers(deployment)
            assert (first <= 8, trips.count, board.runners()) == (True, 1, processes)


def test_only_changed_files_are_sent(board, old, tmp_path):
    assert push(old, board.device).sent_bytes > old.manifest.device_bytes
    again = push(old, board.device)
    assert (again.sent_bytes, again.previous) == (0, None)
    renamed = copy_of(old, tmp_path / "renamed", model="renamed")
    result = push(renamed, board.device)
    assert result.sent_bytes == (renamed.folder / "manifest.json").stat().st_size
    assert result.previous == old.id


def test_external_weights_in_a_folder_with_an_awkward_name(busybox):
    bundle = tiny_bundle(external=True)
    push(bundle, busybox.device, remote_dir="~/a=b, @c")
    with connect(bundle, busybox.device, remote_dir=str(busybox.home / "a=b, @c")) as deployment:
        assert_answers(deployment)


def test_old_releases_are_pruned_but_nothing_foreign(board, old, new, tmp_path):
    push(old, board.device, remote_dir="~")
    folders = [board.home, *(path for path in board.home.rglob("*") if path.is_dir())]
    lookalike = board.home / "files" / ("0" * 64)
    lookalike.mkdir()
    foreign = [folder / "mine.vmfb" for folder in [*folders, lookalike]]
    for path in foreign:
        path.write_text("mine")
    third = copy_of(new, tmp_path / "third", model="third")
    for bundle in (new, third):
        push(bundle, board.device, remote_dir="~")
    assert [release.id for release in status(board.device, remote_dir="~")] == [third.id, new.id]
    assert not stored(board.home, old).exists()
    assert all(path.read_text() == "mine" for path in foreign)


def test_rollback_goes_back_once_and_only_to_a_sound_release(busybox, old, new):
    device, module = busybox.device, stored(busybox.home / "skdeploy", old)
    with pytest.raises(SkdeployError, match="no earlier release"):
        rollback(device)
    assert not (busybox.home / "skdeploy").exists()
    push(old, device)
    push(new, device)
    flip_byte(module)
    with pytest.raises(SkdeployError, match=rf"model\.vmfb is damaged. {new.id} stays live"):
        rollback(device)
    flip_byte(module)
    assert rollback(device).id == old.id
    assert_runs(old, device)
    with pytest.raises(SkdeployError, match=f"live release .* is {old.id}"):
        connect(new, device)
    with pytest.raises(SkdeployError, match="no earlier release"):
        rollback(device)
    assert push(new, device).sent_bytes == 0


def test_pushes_during_a_run_leave_it_its_files(board, old, new, tmp_path):
    push(old, board.device)
    module = stored(board.home / "skdeploy", old)
    with connect(old, board.device) as deployment:
        with deployment.start("generate", ["1xf32=0", "99xi32=@/dev/stdin"], ["", ""]) as waiting:
            push(new, board.device)
            push(copy_of(new, tmp_path / "third", model="third"), board.device)
            case = checkpoints.reference("llama")[0]
            waiting.send(Request(case.prompt_ids, 4).encode().ljust(4 * 99, b"\0"))
            assert [trace.values[0] for trace in waiting.traces()] == list(case.token_ids[:4])
        assert_answers(deployment)
    push(new, board.device)
    assert not module.exists()


def test_several_boards_each_get_a_result(new_board, old):
    first, second, closed = new_board("openssh"), new_board("dropbear"), f"127.0.0.1:{free_port()}"
    remember(device=first.device, remote_dir="elsewhere")
    flags = [f"--device={device}" for device in (first.device, closed, second.device)]
    done = skdeploy("push", "--bundle", old.folder, *flags, "--json", status=1)
    errors = [result["error"] for result in json.loads(done.stdout)["results"]]
    assert [bool(error) for error in errors] == [False, True, False]
    assert f"error: {closed}: Could not connect" in done.stderr
    assert_runs(old, first.device, remote_dir="elsewhere")
    assert_runs(old, second.device)


def test_a_working_folder_that_is_moved_after_a_push_or_cannot_be_written(old, tmp_path):
    copy_of(old, tmp_path / "before/bundle")
    skdeploy("push", "--bundle", "bundle", cwd=tmp_path / "before")
    moved = (tmp_path / "before").rename(tmp_path / "after")
    assert old.id in skdeploy("push", cwd=moved).stdout
    (tmp_path / ".skdeploy").touch()
    pushed = skdeploy("push", "--bundle", "after/bundle", cwd=tmp_path)
    assert old.id in pushed.stdout and "warning: Could not write .skdeploy" in pushed.stderr


def test_local_needs_no_push_and_a_board_bundle_needs_a_device(client, old, tmp_path):
    [result] = push_all(old, ["local", "local"])
    assert (result.error, result.remote_dir) == (None, None)
    profile = old.manifest.profile.model_copy(update={"name": "mine"})
    bundle = copy_of(old, tmp_path / "bundle", profile=profile)
    assert "--device user@host" in skdeploy("push", "--bundle", bundle.folder, status=1).stderr


def test_a_runner_of_the_board_of_this_computer_or_ours(busybox, old, tmp_path):
    device, upstream = busybox.device, iree_runner(host_arch())
    own = busybox.folder / "bin/own-runner"
    own.symlink_to(upstream)
    push(old, device, runner="own-runner")
    with connect(old, device) as deployment:
        assert deployment.runner == str(own)
    shutil.copy(upstream, tmp_path / "brought")
    for choice, same in {"brought": True, "portable": False}.items():
        push(old, device, runner=choice)
        with connect(old, device, runner=choice) as deployment:
            assert (Path(deployment.runner).read_bytes() == upstream.read_bytes()) == same
            assert_answers(deployment)
    with pytest.raises(SkdeployError, match=r"neither a program on .* nor a file"):
        push(old, device, runner="absent")


@pytest.mark.parametrize("pushed_with", [None, "iree"])
def test_irees_runner_can_be_asked_for_after_any_push(busybox, old, pushed_with):
    push(old, busybox.device, runner=pushed_with)
    with connect(old, busybox.device, runner="iree") as deployment:
        assert Path(deployment.runner).read_bytes() == iree_runner(host_arch()).read_bytes()
        assert_answers(deployment)
    assert Path(deployment.runner).exists() == bool(pushed_with)


def test_a_32_bit_board_gets_the_portable_runner_and_refuses_arm64(new_board):
    board, bundle = new_board("cortex-a7"), tiny_bundle(board="arm32")
    push(bundle, board.device)
    with pytest.raises(SkdeployError, match=r"is for aarch64.*32-bit armv7 system.*--board"):
        push(tiny_bundle(board="arm64"), board.device)
    assert_runs(bundle, board.device)


def test_a_cpu_without_vfpv4_is_refused_before_it_can_crash(new_board):
    board = new_board("cortex-a9")
    with pytest.raises(SkdeployError, match="lacks VFPv4"):
        push(tiny_bundle(board="arm32"), board.device)
    assert not (board.home / "skdeploy").exists()


def test_a_cortex_a72_without_glibc_runs_arm64_and_refuses_dot_products(new_board):
    board, bundle = new_board("cortex-a72"), tiny_bundle(board="arm64")
    push(bundle, board.device)
    with pytest.raises(SkdeployError, match=r"uses dotprod.*lacks.*--board"):
        push(tiny_bundle(board="arm64-dotprod", weights="q8"), board.device)
    assert_runs(bundle, board.device)
