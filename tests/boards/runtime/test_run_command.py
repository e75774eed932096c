"""`skd run`, beside `skdeploy run`."""

import json
import os
import pty
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest

from skdeploy.deploy import Chat, connect, generate
from skdeploy.deploy.cli.replies import result_fields
from tests.boards.runtime.library import SANITIZER_OPTIONS
from tests.boards.runtime.programs import command
from tests.support.bundles import smollm2_bundle, tiny_bundle
from tests.support.command import SKDEPLOY
from tests.support.needs import need
from tests.support.talking import scripted_bundle

SYSTEM = "You answer briefly and never guess. " * 2
ROOM = {"type": "string", "enum": ["hall", "küche"]}
LEVEL = {"type": "integer", "minimum": 0, "maximum": 9}
LIGHT = {"type": "object", "properties": {"room": ROOM, "level": LEVEL}, "required": ["room"]}
TOOLS = [{"name": "set_light", "parameters": LIGHT}, {"name": "get_time"}]
TIMED = ("first_token_s", "prefill_tokens_per_s", "decode_tokens_per_s", "steps")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tools.json").write_text(json.dumps(TOOLS))
    Path("schema.json").write_text(json.dumps(LIGHT))


def environment(variables=()):
    return os.environ | SANITIZER_OPTIONS | dict(variables)


def skd(bundle, *arguments, runner="address", status=0, stdin=b"", **variables):
    done = subprocess.run(
        [*command(runner), "run", f"--bundle={bundle.folder}", *arguments],
        env=environment(variables),
        input=stdin,
        capture_output=True,
        timeout=300,
    )
    assert status in (None, done.returncode), done.stderr
    return done


def host(bundle, *arguments, status=0):
    done = subprocess.run(
        [*SKDEPLOY, "run", f"--bundle={bundle.folder}", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    assert done.returncode == status, done.stderr
    return done


def comparable(fields):
    """Speculation follows the clock, call ids are random, and each side has its own words."""
    same = {key: value is None if key in TIMED else value for key, value in fields.items()}
    for key, own in [("tool_calls", "id"), ("malformed_tool_calls", "reason")]:
        if key in same:
            same[key] = [call | {own: bool(call[own])} for call in same[key]]
    same |= {key: bool(same[key]) for key in ("schema_error", "error") if key in same}
    return json.dumps(same)


def lines_of(done):
    return [comparable(json.loads(line)) for line in done.stdout.splitlines()]


def as_flags(options):
    for key, value in options.items():
        flag = key.replace("_", "-")
        if key in ("tools", "schema"):
            yield from (f"--{key}", f"{key}.json")
        elif key == "template_args":
            yield from (f"--template-arg={name}={x}" for name, x in value.items())
        elif isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            for each in value if isinstance(value, list) else [value]:
                yield from (f"--{flag}", str(each))


def assert_same_results(bundle, cases, runner="address"):
    with connect(bundle, check=False) as deployment:
        for prompt, options in cases:
            options = {"max_tokens": 24, "prefix_cache_mb": 0} | options
            deployment.end_runtime()
            expected = generate(deployment, prompt, **options)
            status = int(bool(expected.schema_error))
            done = skd(bundle, prompt, "--json", *as_flags(options), runner=runner, status=status)
            fields = result_fields(expected, with_tools="tools" in options)
            assert lines_of(done) == [comparable(fields)], options


OPTION_SETS = [
    {},
    {"raw": True, "begin": "é"},
    {"system": SYSTEM, "ignore_eos": True, "speculation": False, "threads": 1},
    {"system": "", "max_tokens": 1},
    {"temperature": 0.7, "seed": 3},
    {"top_k": 5, "seed": -(2**70) - 1},
    {"top_p": 0.9, "min_p": 0.01, "seed": 2**64 - 1, "logprobs": 3},
    {"temperature": 0, "top_k": 5, "logprobs": 0},
    {"repetition_penalty": 1.3, "presence_penalty": -0.5, "frequency_penalty": 0.25},
    {"temperature": 2, "seed": 1, "stop": ["e", "\ufffda"], "begin": "So"},
    {"think": False, "template_args": {"mood": "calm", "bos_token": 7}},
    {"schema": LIGHT, "max_tokens": 80},
    {"schema": LIGHT, "max_tokens": 3, "begin": '{"room"'},
    {"tools": TOOLS},
    {"tools": TOOLS, "tool_choice": "none"},
    {"tools": TOOLS, "tool_choice": "auto", "system": SYSTEM},
    {"tools": TOOLS, "tool_choice": "set_light", "max_tokens": 120},
    {"tools": TOOLS, "tool_choice": "required", "max_tokens": 120, "top_k": 9, "seed": 5},
    {"tools": TOOLS, "schema": LIGHT, "max_tokens": 120},
]


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_every_option_gives_the_host_s_result(family):
    assert_same_results(tiny_bundle(family), [("Héllo {{ 7 }} 🙂", x) for x in OPTION_SETS])


def test_smollm2_gives_the_host_s_results():
    cases = [
        ("What is the capital of France? Réponds en 日本語.", {"logprobs": 2}),
        ("Light the hall", {"tools": TOOLS, "tool_choice": "required", "max_tokens": 60}),
        ("Name a room", {"schema": LIGHT, "system": SYSTEM, "temperature": 0.8, "seed": 1}),
    ]
    assert_same_results(smollm2_bundle(), cases, "host")


def test_calls_and_a_full_context_give_the_host_s_results():
    assert_same_results(scripted_bundle(), [(x, {"tools": TOOLS}) for x in "123456"])
    assert_same_results(tiny_bundle(), [("x" * n, {"raw": True}) for n in (2044, 2047)])


def test_text_and_streams_are_printed_as_the_host_prints_them():
    def without_ids_or_times(printed):
        return re.sub(rb'"id": "\w{9}"|[\d.]+ (tokens/)?s\b', b"", printed)

    for arguments in [["4", "--tools", "tools.json"], ["6", "--stream", "--max-tokens=3"]]:
        ours, theirs = (run(scripted_bundle(), *arguments) for run in (skd, host))
        assert without_ids_or_times(ours.stdout) == without_ids_or_times(theirs.stdout)
        assert without_ids_or_times(theirs.stderr).endswith(without_ids_or_times(ours.stderr))
    arguments = ["1", "--stream", "--json", "--logprobs=1"]
    assert lines_of(skd(scripted_bundle(), *arguments)) == lines_of(
        host(scripted_bundle(), *arguments)
    )


def test_a_batch_equals_the_host_s():
    user, system = {"role": "user", "content": "2"}, {"role": "system", "content": "Own"}
    lines = ['"2"', " ", "{oops", "7", {"prompt": "6", "stop": "tock", "note": "é", "seed": None}]
    lines += [{"messages": [system, user, {"role": "assistant", "content": "Bye"}], "id": 7}]
    lines += [{"prompt": "2", "Temprature": 1}, {"prompt": "7"}, {"prompt": "3", "tools": TOOLS}]
    lines += [{"prompt": "1", "raw": True}, {"id": 1}, {"prompt": "2", "max_tokens": "3"}]
    lines += [{"prompt": user, "think": True}, {"messages": []}, {"prompt": "2", "top_p": 0}]
    text = "\r\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines)
    Path("batch.jsonl").write_bytes(text.encode("utf-8-sig") + b'\r"caf\xe9"\n"1"')
    arguments = ["--batch", "batch.jsonl", "--system", "Shared", "--max-tokens", "9"]
    ours, theirs = (run(scripted_bundle(), *arguments, status=1) for run in (skd, host))
    assert lines_of(ours) == lines_of(theirs) and len(lines_of(ours)) == 16
    assert b"Did you mean 'temperature'?" in ours.stderr
    assert ours.stderr.splitlines()[-1] == theirs.stderr.splitlines()[-1]


def prompt_ids(*arguments, **options):
    done = skd(tiny_bundle(), "--json", "--max-tokens=1", *arguments, **options)
    return json.loads(done.stdout)["prompt_ids"]


def test_stdin_and_files_from_windows_read_as_clean_ones_do():
    assert prompt_ids(stdin="a\r\nü\r\n".encode("utf-8-sig")) == prompt_ids("a\nü")
    assert prompt_ids("--raw", stdin=b"-a\n") == prompt_ids("--raw", "--", "-a\n")
    written = json.dumps({"tools": TOOLS}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    Path("windows.json").write_bytes(written.encode("utf-8-sig"))
    assert prompt_ids("a", "--tools=windows.json") == prompt_ids("a", "--tools=tools.json")


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "message"),
    [
        (["--verbose"], b"", 2, "No such option: --verbose"),
        (["a", "b"], b"", 2, "in quotes"),
        (["a", "--seed"], b"", 2, "--seed needs a value"),
        (["a", "--max-tokens=0"], b"", 2, "from 1 up"),
        (["a", "--temperature=0,7"], b"", 2, "takes a number"),
        (["a", "--template-arg=1"], b"", 2, "NAME=VALUE"),
        (["a", "--logprobs=1"], b"", 2, "--logprobs needs --json"),
        (["a", "--raw", "--system=b"], b"", 2, "--raw cannot be combined with --system"),
        (["--audio=-", "--seed=1"], b"", 2, "--audio cannot be combined with --seed"),
        (["--audio=-"], b"", 1, "is a language bundle, which takes no audio"),
        (["a", "--top-p=2"], b"", 1, "top_p must be from 0 to 1"),
        (["a", "--tool-choice=required"], b"", 1, "needs tools"),
        (["a", "--schema=schema.json", "--ignore-eos"], b"", 1, "cannot ignore_eos"),
        (["a", "--tools=missing.json"], b"", 1, "Cannot read the tool file missing.json"),
        (["a", "--tools=."], b"", 1, "Is a directory"),
        (["a", "--tools=/dev/stdin"], b"", 1, "must hold a list of tools"),
        (["a", "--tools=/dev/stdin"], b'[{"name": "a"},]', 1, "/dev/stdin is not valid JSON"),
        (["a", "--tools=/dev/stdin"], "[]".encode("utf-16"), 1, "Save it as UTF-8"),
        (["a", "--schema=/dev/zero"], b"", 1, "larger than the limit of 1 MiB"),
        (["a", "--schema=tools.json"], b"", 1, "must hold a JSON object"),
        (["--batch=/dev/stdin"], '"a"'.encode("utf-16"), 1, "Line 1 of /dev/stdin is not UTF-8"),
        ([], b"\n", 1, "The prompt is empty"),
        ([], b"caf\xe9", 1, "not UTF-8"),
        ([b"caf\xe9"], b"", 1, "not UTF-8"),
        (["x" * 3000], b"", 1, "prompt is too long: it has 30"),
        (["a", "--bundle=missing"], b"", 1, "missing/manifest.json"),
    ],
)
def test_a_mistake_is_named(arguments, stdin, status, message):
    done = skd(tiny_bundle(), *arguments, stdin=stdin, status=status)
    assert message in done.stderr.decode() and not done.stdout


def test_its_help_has_every_option_of_the_host_s_but_the_device():
    ours, theirs = (
        set(re.findall(rb"--[a-z-]+", run(tiny_bundle(), "--help").stdout)) for run in (skd, host)
    )
    assert theirs - ours <= {b"--device", b"--remote-dir", b"--runner", b"--help"}


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_system_prompt_is_kept_on_the_disk_only_where_asked(family, tmp_path):
    def cached(*flags, **variables):
        done = skd(tiny_bundle(family), "a", "--json", "--max-tokens=1", *flags, **variables)
        return json.loads(done.stdout)["cached_tokens"]

    system, home, cache = f"--system={SYSTEM}", tmp_path / "home", str(tmp_path / "cache")
    home.mkdir()
    assert cached(system, HOME=str(home)) == cached(system, SKD_CACHE_DIR="/proc/none") == 0
    assert cached(system, "--prefix-cache-mb=0", SKD_CACHE_DIR=cache) == 0
    assert not [*home.iterdir(), *Path(cache).glob("prefixes/*")]
    assert cached(system, SKD_CACHE_DIR=cache) == 0 and cached(system, SKD_CACHE_DIR=cache) > 40


def test_ctrl_c_or_a_reader_that_leaves_ends_a_reply():
    endless = ["run", f"--bundle={scripted_bundle().folder}", "6", "--stream", "--max-tokens=30000"]
    for leaves, status in [(True, 0), (False, 130)]:
        with subprocess.Popen(
            [*command("address"), *endless], stdout=subprocess.PIPE, env=environment()
        ) as process:
            assert process.stdout.readline() == b"tick\n"
            if leaves:
                process.stdout.close()
            else:
                process.send_signal(signal.SIGINT)
                process.stdout.read()
            assert process.wait(60) == status


def test_memory_may_run_out_anywhere():
    arguments = ["4", "--tools=tools.json", "--template-arg=a=[1]", "--threads=1"]
    for count in range(0, 100_000, 37):
        done = skd(scripted_bundle(), *arguments, status=None, ALLOCATIONS=str(count))
        if done.returncode == 0:
            break
        assert done.returncode == 1 and b"out of memory" in done.stderr, (count, done.stderr)
    assert count > 500 and b"get_time" in done.stdout


class Terminal:
    def __init__(self, bundle, *arguments):
        need("setsid")
        self.fd, child = pty.openpty()
        words = [*command("address"), "run", f"--bundle={bundle.folder}", *arguments]
        # `setsid -c` makes this the controlling terminal, so Ctrl-C is a real keystroke.
        self.process = subprocess.Popen(
            ["setsid", "-c", *words], stdin=child, stdout=child, stderr=child, env=environment()
        )
        os.close(child)
        self.screen = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def until(self, text):
        """Returns what was shown before `text`."""
        while text.encode() not in self.screen:
            assert select.select([self.fd], [], [], 60)[0], self.screen[-500:]
            self.screen += os.read(self.fd, 1 << 16)
        before, _, self.screen = self.screen.partition(text.encode())
        return before.decode()

    def say(self, line):
        self.type(f"{line}\n")
        return self.until("\n> ")


def assert_same_chat(bundle, turns, **options):
    with (
        connect(bundle, check=False) as deployment,
        Chat(deployment, prefix_cache_mb=0, **options) as chat,
        Terminal(bundle, "--json", "--prefix-cache-mb=0", *as_flags(options)) as terminal,
    ):
        terminal.until("\n> ")
        for turn in turns:
            chat.warm()
            if turn == "/reset":
                chat.reset()
                terminal.say(turn)
                continue
            typed = turn if isinstance(turn, str) else f"/tool {turn['name']}  {turn['content']}"
            ours = json.loads(terminal.say(typed).splitlines()[1])
            expected = chat.send(turn)
            assert comparable(ours) == comparable(
                result_fields(expected, with_tools="tools" in options)
            )
            if ours.get("tool_calls"):  # Its id is random, and the next prompt holds it.
                chat.messages[-1]["tool_calls"][0]["id"] = ours["tool_calls"][0]["id"]
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_chat_equals_the_host_s_and_drops_the_same_turns(family):
    turns = ["Héllo", "/reset", *(f"{number} " + "x" * 400 for number in range(7))]
    assert_same_chat(tiny_bundle(family), turns, system=SYSTEM, max_tokens=4, drop_oldest=True)


def test_a_chat_with_tools_equals_the_host_s():
    result = {"role": "tool", "name": "set_light", "content": "done 4"}
    assert_same_chat(scripted_bundle(), ["3", result, "2"], tools=TOOLS)


def test_a_chat_survives_ctrl_c_and_errors():
    with Terminal(scripted_bundle(), "--max-tokens=30000") as terminal:
        terminal.until("\n> ")
        assert "Hello🙂" in terminal.say("1")
        assert "NaN or infinite" in terminal.say("7")
        assert "/reset starts over" in terminal.say("/help")
        assert "/tool NAME RESULT" in terminal.say("/tool get_time")
        assert "cuts a line" in terminal.say("x" * 5000)
        terminal.type("6\n")
        terminal.until("tock")
        terminal.type("\x03")
        terminal.until("Stopped.\r\n> ")
        terminal.say("/reset")
        assert "[prompt 3 tokens" in terminal.say("2")
        terminal.type("half a line\x03")
        terminal.until("Ctrl-C again")
        terminal.until("> ")
        terminal.type("\x03")
        assert terminal.process.wait(60) == 130


def test_a_reply_cannot_command_a_terminal():
    begin = "a\x1b[2Jb\x9bc\rd\te"
    with Terminal(scripted_bundle(), "2", "--raw", f"--begin={begin}2") as terminal:
        assert terminal.until("Bye") == "a[2Jbcd\te2"
    assert skd(scripted_bundle(), "2", f"--begin={begin}2").stdout == f"{begin}2Bye\n".encode()
