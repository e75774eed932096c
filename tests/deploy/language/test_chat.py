"""Chat and prefix reuse give the tokens of a run that reuses nothing, whatever the disk does."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from skdeploy.boards.protocol import Request
from skdeploy.deploy.device.session import run_request
from skdeploy.deploy.language.chat import Chat, ChatFullError
from skdeploy.deploy.language.completion import generate, stream
from skdeploy.deploy.release.connection import connect
from skdeploy.deploy.release.pushing import push
from skdeploy.export.errors import SkdeployError
from tests.support.needs import need
from tests.support.servers import wait_until
from tests.support.talking import assert_as_uncached, lossless_bundle, runners_of
from tests.support.text_cases import TOOLS
from tests.support.tiny_tokenizers import CHAT_TEMPLATE

SYSTEM = "You answer briefly and never guess. " * 4
# llama can rewind. gemma3_text has sliding layers and qwen3_5_text recurrent ones, which cannot.
FAMILIES = ["llama", "gemma3_text", "qwen3_5_text"]
TURN_MARKUP = len("u_user\n_\n_assistant\n") + 2
REWRITING = CHAT_TEMPLATE.replace(
    "{{ message.content }}", "{{ '>' if message.role == 'assistant' }}{{ message.content }}"
)


@pytest.fixture
def open_device(tmp_path):
    deployments = []

    def open_device(family="llama", template=CHAT_TEMPLATE, device="local", **changes):
        bundle = lossless_bundle(
            family, tmp_path / f"bundle{len(deployments)}", template, **changes
        )
        deployments.append(connect(bundle, device, check=False))
        deployments[-1].cache_dir = str(tmp_path / "it's a $(cache)")
        return deployments[-1]

    yield open_device
    for deployment in deployments:
        deployment.close()


def ask(deployment, prompt="Hello", system=SYSTEM, **options):
    """Asks as a new connection would, which only the disk can help."""
    deployment.end_runtime()
    result = generate(deployment, prompt, system=system, max_tokens=12, **options)
    assert_as_uncached(deployment, result)
    return result


def say(chat, deployment, text):
    result = chat.send(text)
    assert_as_uncached(deployment, result)
    return result


def computed(result):
    return len(result.prompt_ids) - result.cached_tokens


def cached_files(deployment):
    return sorted(Path(deployment.cache_dir).glob("prefixes/*"))


@pytest.mark.parametrize("weights", ["f32", "q8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_list_is_computed_and_written_once(open_device, family, weights):
    deployment = open_device(family, weights=weights)
    assert ask(deployment, tools=TOOLS).cached_tokens == 0
    written = {path: path.stat().st_ctime_ns for path in cached_files(deployment)}
    later = ask(deployment, "Lights on", tools=TOOLS)
    assert later.cached_tokens > 500 and computed(later) <= len("Lights on") + TURN_MARKUP
    assert {path: path.stat().st_ctime_ns for path in cached_files(deployment)} == written


def test_entries_are_keyed_by_bundle_and_ids(open_device):
    first, second = open_device("llama"), open_device("llama", weights="q8")
    ask(first)
    assert ask(first, system=SYSTEM.replace("briefly", "Briefly")).cached_tokens == 0
    assert ask(second).cached_tokens == 0
    assert ask(first).cached_tokens > 0


def flip_bytes(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 0x40
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_bytes,
        lambda path: os.truncate(path, 4096),
        lambda path: os.truncate(path, 0),
        Path.unlink,
    ],
)
def test_a_damaged_entry_is_replaced(open_device, damage):
    deployment = open_device()
    ask(deployment)
    damage(*cached_files(deployment))
    assert ask(deployment).cached_tokens == 0
    assert ask(deployment).cached_tokens > 0


def test_the_budget_evicts_the_oldest_and_only_our_files(open_device):
    deployment = open_device()
    systems = [f"{number} {SYSTEM * 5}" for number in range(3)]  # Each takes about 0.4 MB.
    ask(deployment, system=systems[0], prefix_cache_mb=1)
    foreign = cached_files(deployment)[0].with_name("notes.npy")
    foreign.write_text("mine")
    from_an_earlier_release = foreign.with_name(f"{'0' * 32}.npy")
    from_an_earlier_release.write_bytes(bytes(300_000))
    for system in systems[1:]:
        ask(deployment, system=system, prefix_cache_mb=1)
        assert sum(path.stat().st_size for path in cached_files(deployment)) <= 1 << 20
    assert ask(deployment, system=systems[2], prefix_cache_mb=1).cached_tokens > 0
    assert ask(deployment, system=systems[0], prefix_cache_mb=1).cached_tokens == 0
    assert foreign.read_text() == "mine"


def test_a_budget_of_zero_writes_nothing(open_device):
    deployment = open_device()
    ask(deployment, prefix_cache_mb=0)
    assert not Path(deployment.cache_dir).exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_folder_that_cannot_be_made_costs_only_reuse(open_device, family):
    deployment = open_device(family)
    Path(deployment.cache_dir).write_text("not a folder")
    ask(deployment)
    with Chat(deployment, system=SYSTEM, max_tokens=8) as chat:
        say(chat, deployment, "One")
        assert computed(say(chat, deployment, "Two")) <= len("Two") + TURN_MARKUP


@pytest.mark.parametrize("family", FAMILIES)
def test_a_turn_costs_only_its_new_tokens(open_device, family):
    deployment, seeded = open_device(family), random.Random(0)
    with Chat(deployment, system=SYSTEM, max_tokens=30) as chat:
        chat.warm()
        written = cached_files(deployment)
        for _ in range(6):
            text = "".join(seeded.choices("abc \n", k=seeded.randint(1, 100)))
            assert computed(say(chat, deployment, text)) <= len(text) + TURN_MARKUP
        chat.reset()
        assert computed(say(chat, deployment, "Again")) <= len("Again") + TURN_MARKUP
        assert cached_files(deployment) == written


@pytest.mark.parametrize("family", FAMILIES)
def test_a_template_that_rewrites_replies_costs_one_turn_at_most(open_device, family):
    deployment = open_device(family, REWRITING)
    with Chat(deployment, max_tokens=30) as chat:
        for _ in range(5):
            assert computed(say(chat, deployment, "Go on")) <= 30 + 2 * (6 + TURN_MARKUP)
        chat.warm()
        assert computed(say(chat, deployment, "Go on")) <= 5 + TURN_MARKUP


@pytest.mark.parametrize("family", FAMILIES)
def test_interrupting_and_editing_keep_the_chat_right(open_device, family):
    deployment = open_device(family)
    with Chat(deployment, max_tokens=30) as chat:
        say(chat, deployment, "One")
        with chat.stream("Two") as reply:
            token = next(iter(reply))
        assert reply.result().finish_reason == "interrupted"
        assert chat.messages[-1] == {"role": "assistant", "content": token.text}
        assert say(chat, deployment, "Three").cached_tokens > 30
        del chat.messages[:2]
        say(chat, deployment, "Four")


def test_one_process_serves_every_turn_and_may_die_between_them(open_device):
    deployment = open_device()
    with Chat(deployment, max_tokens=8) as chat:
        chat.send("One")
        [runner] = runners_of(deployment.bundle)
        chat.send("Two")
        assert runners_of(deployment.bundle) == [runner]
        runtime = deployment.runtime()
        os.kill(runner, signal.SIGKILL)
        wait_until(lambda: runtime.has_ended, "its death is noticed")
        assert say(chat, deployment, "Three").cached_tokens == 0
    deployment.close()
    assert runners_of(deployment.bundle) == []


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_takes_the_longest_prefix_of_any_other(open_device, family):
    deployment = open_device(family)
    with Chat(deployment, max_tokens=8) as first, Chat(deployment, max_tokens=8) as second:
        for text in ("One " * 30, "Two"):
            say(first, deployment, text)
        second.messages = list(first.messages)
        for chat, text in ((second, "Left"), (first, "Right"), (second, "Up")):
            assert computed(say(chat, deployment, text)) <= len(text) + TURN_MARKUP


def test_replies_on_one_connection_take_turns_from_any_thread(open_device):
    deployment = open_device()
    replies = [stream(deployment, text, max_tokens=20, ignore_eos=True) for text in "abc"]
    assert len(list(zip(*replies, strict=True))) == 20

    def answer(number):
        with Chat(deployment, max_tokens=5, threads=1 + number % 3) as chat:
            return [chat.send(f"{number} {turn}") for turn in range(3)][-1]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(answer, range(12)))
    assert len(runners_of(deployment.bundle)) == 1
    for result in [*results, *(reply.result() for reply in replies)]:
        assert_as_uncached(deployment, result, ignore_stops=len(result.token_ids) == 20)


def test_a_chat_at_the_limit_says_so_and_can_start_over(open_device):
    deployment = open_device()
    with Chat(deployment, max_tokens=100) as chat:
        result = say(chat, deployment, "a" * 2000)
        assert result.context_full and len(result.prompt_ids + result.token_ids) == 2048
        with pytest.raises(ChatFullError, match=r"has 20\d\d tokens.* limit is 2048"):
            chat.send("More")
        assert len(chat.messages) == 2
        chat.reset()
        assert not say(chat, deployment, "Hello").context_full


def test_a_prompt_past_the_limit_is_refused_with_both_numbers(open_device):
    deployment = open_device()
    with pytest.raises(SkdeployError, match=r"2049 tokens.* limit is 2048"):
        generate(deployment, "a" * 2049, raw=True)
    assert len(generate(deployment, "a" * 2048, raw=True).token_ids) == 1


@pytest.mark.parametrize(("prompt", "message"), [([], "empty"), ([371], "only 371 embeddings")])
def test_ids_that_the_module_cannot_take_are_refused(open_device, prompt, message):
    with pytest.raises(SkdeployError, match=message):
        list(run_request(open_device(), Request(prompt, 1)))


@pytest.mark.parametrize(
    ("profile", "tools"),
    [("arm32", ["qemu-arm"]), ("valhall4", ["lavapipe"])],
    ids=["arm32", "valhall4"],
)
def test_states_carry_over_on_32_bit_arm_and_on_a_gpu(open_device, profile, tools):
    need(*tools)
    deployment = open_device(device="emulator", board=profile)
    with Chat(deployment, max_tokens=2) as chat:
        chat.send("One")
        assert computed(say(chat, deployment, "Two")) <= len("Two") + TURN_MARKUP


def test_reuse_on_a_board_over_ssh(board, tmp_path):
    bundle = lossless_bundle("gemma3_text", tmp_path / "bundle")
    push(bundle, board.device, remote_dir="it's here")
    with connect(bundle, board.device, remote_dir="it's here") as deployment:
        ask(deployment)
    with (
        connect(bundle, board.device, remote_dir="it's here") as deployment,
        Chat(deployment, system=SYSTEM, max_tokens=8) as chat,
    ):
        for text in ("One", "Two"):
            assert computed(say(chat, deployment, text)) <= len(text) + TURN_MARKUP
        assert len(cached_files(deployment)) == 1


@pytest.mark.parametrize("options", ["size=32k", "ro"])
def test_a_board_whose_cache_disk_is_full_or_read_only(new_board, tmp_path, options):
    board, bundle = new_board("dropbear"), lossless_bundle("llama", tmp_path / "bundle")
    remote_dir = str(board.home / "models")
    push(bundle, board.device, remote_dir=remote_dir)
    with (
        board.mounted(options) as (there, here),
        connect(bundle, board.device, remote_dir=remote_dir) as deployment,
    ):
        deployment.cache_dir = there
        ask(deployment)
        assert [path for path in here.rglob("*") if path.is_file()] == []
