"""A push neither damages what is not its own, nor misreports what is live."""

import shutil

import pytest

from skdeploy.deploy import connect, generate, push, rollback, status
from skdeploy.deploy.transport import LinkError
from skdeploy.export.errors import SkdeployError
from tests.support.bundles import copy_of
from tests.support.command import skdeploy
from tests.support.shipping import assert_runs, stored


@pytest.fixture
def dash(new_board):
    """Its `sh` reads backslashes in `echo`, and finds every program through PATH."""
    return new_board("openssh")


def replace_program(board, name, script):
    path = board.home / "bin" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    board.profile.write_text("PATH=~/bin:$PATH\n")


def failing_on(pattern, cause="Input/output error"):
    return f'case $1 in {pattern}) echo "sync: {cause}" >&2; exit 1; esac'


def test_a_sync_that_fails_is_reported_with_what_is_live(dash, old, new):
    push(old, dash.device)
    failures = {"*.vmfb.part": "save model", "files": "unchanged", "./*.json.part": "unchanged"}
    for pattern, words in failures.items():
        replace_program(dash, "sync", failing_on(pattern))
        with pytest.raises(SkdeployError, match=words):
            push(new, dash.device)
        assert status(dash.device)[0].id == old.id
        assert not list(dash.home.rglob("*.part"))
    replace_program(dash, "sync", failing_on("."))
    with pytest.raises(SkdeployError, match=r"(?s)Input/output error.*took effect"):
        push(new, dash.device)
    assert status(dash.device)[0].id == new.id
    replace_program(dash, "sync", failing_on(".", "Invalid argument"))
    assert rollback(dash.device).id == old.id


def test_a_link_that_drops_at_the_switch_says_that_it_may_be_live(dash, old, new):
    push(old, dash.device)
    hang_up = 'kill -9 "$(cat ~/login)"; exec sleep 5'
    replace_program(dash, "sync", f'[ "$1" = . ] || exit 0\n{hang_up}')
    dash.profile.write_text(f"{dash.profile.read_text()}echo $PPID >~/login\n")
    with pytest.raises(LinkError, match=r"may have taken effect.*skdeploy status"):
        push(new, dash.device)
    assert_runs(new, dash.device)


def test_a_push_repairs_a_runner_without_running_it(busybox, old):
    push(old, busybox.device)
    [runner] = busybox.home.glob("skdeploy/files/*/runner")
    runner.write_text("#!/bin/sh\ntouch ~/ran\n")
    push(old, busybox.device)
    assert not (busybox.home / "ran").exists()
    assert_runs(old, busybox.device)


def test_a_backslash_in_the_folder_touches_nothing_else(dash, old):
    (dash.home / "notes").touch()
    push(old, dash.device, remote_dir=r"notes\new")
    assert_runs(old, dash.device, remote_dir=r"notes\new")
    dash.wait_until_idle()
    assert (dash.home / "notes").exists()
    assert not list(dash.home.glob("*/claims/*"))


def test_a_rebuilt_bundles_tokenizer_never_meets_the_live_model(busybox, old, new, tmp_path):
    def rebuild():
        shutil.rmtree(bundle.folder)
        shutil.copytree(new.folder, bundle.folder)

    bundle = copy_of(old, tmp_path / "bundle")
    push(bundle, busybox.device)
    with connect(bundle, busybox.device) as deployment:
        rebuild()
        with pytest.raises(SkdeployError, match="built again while in use"):
            generate(deployment, "Hi")
        shutil.rmtree(bundle.folder)
        copy_of(old, bundle.folder)
        reply = generate(deployment, "Hi", max_tokens=8).text
        rebuild()
        assert generate(deployment, "Hi", max_tokens=8).text == reply


def test_a_remote_folder_that_is_not_used_is_named(client, old):
    pushed = skdeploy("push", "--bundle", old.folder, "--device=local", "--remote-dir=models")
    assert "--remote-dir is not used" in pushed.stderr


def test_a_file_that_cannot_be_pruned_is_reported_and_tried_again(dash, old, new, tmp_path):
    for bundle in (old, new):
        push(bundle, dash.device)
    # It refuses the module, and goes on to its other arguments.
    replace_program(
        dash, "rm", 'case $2 in *.vmfb) shift 2; /bin/rm -f "$@"; exit 1; esac; /bin/rm "$@"'
    )
    third = copy_of(new, tmp_path / "third", model="third")
    assert "not-pruned" in [warning.code for warning in push(third, dash.device).warnings]
    dash.profile.write_text("")
    push(third, dash.device)
    assert not stored(dash.home / "skdeploy", old).exists()
