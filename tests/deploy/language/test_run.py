"""`skdeploy run` and the calls behind it, on a model that follows scripts."""

import io
import json
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from skdeploy.deploy.cli import main
from skdeploy.deploy.language.chat import Chat
from skdeploy.deploy.language.completion import generate, stream
from skdeploy.deploy.release.connection import connect
from skdeploy.deploy.text.prompt import Prompter
from skdeploy.deploy.text.tool_calls import ToolCall
from tests.support import checkpoints
from tests.support.bundles import copy_of
from tests.support.servers import wait_until
from tests.support.talking import SCRIPTED_LIMIT, runners_of, scripted_bundle
from tests.support.text_cases import TOOLS
from tests.support.tiny_tokenizers import END_OF_TURN, EOS

SKDEPLOY = [sys.executable, "-m", "skdeploy.deploy.cli"]
ENDLESS = ["--stream", "--max-tokens", str(SCRIPTED_LIMIT)]
ODD_PROMPT = 'it\'s "$(touch pwned)" `touch pwned` ; {{ 7*7 }} [bold] \\ é🙂\n\ttwo  lines'


@pytest.fixture
def deployment():
    with connect(scripted_bundle(), check=False) as deployment:
        yield deployment


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))


def command(*arguments):
    return [*SKDEPLOY, "run", "--bundle", str(scripted_bundle().folder), *arguments]


@pytest.fixture
def run(monkeypatch, capsys):
    """Call the command in this process, which saves a second of imports each time."""
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)

    def run(*arguments, stdin=b"", status=0):
        source = io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(source))
        with pytest.raises(SystemExit) as ending:
            main(command(*arguments)[len(SKDEPLOY) :])
        printed, said = capsys.readouterr()
        assert ending.value.code == status, said
        return printed, said

    return run


def test_a_character_split_across_tokens_arrives_whole(deployment):
    reply = stream(deployment, "1")
    assert [token.text for token in reply] == ["Hello", "", "", "", "🙂", ""]
    assert reply.result().text == "Hello🙂"


@pytest.mark.parametrize(("prompt", "stop"), [("1", END_OF_TURN), ("2", EOS)])
def test_every_declared_stop_token_stops(deployment, prompt, stop):
    result = generate(deployment, prompt)
    assert (result.token_ids[-1], result.finish_reason) == (stop, "stop")


def test_ignore_eos_and_max_tokens(deployment):
    result = generate(deployment, "2", ignore_eos=True, max_tokens=4)
    assert (result.text, result.finish_reason) == ("ByeHello\ufffd", "length")
    assert result.token_ids[1] == EOS and not result.context_full


@pytest.mark.parametrize(
    ("prompt", "text", "calls"),
    [
        ("3", "", [ToolCall("set_light", {"room": "hall", "level": 2})]),
        ("4", "Sure.", [ToolCall("get_time", {})]),
        ("5", "<tool_call>{oops}</tool_call>", []),
    ],
)
def test_tool_calls_are_parsed_and_not_streamed(deployment, prompt, text, calls):
    reply = stream(deployment, prompt, tools=TOOLS)
    assert "".join(token.text for token in reply) == text
    result = reply.result()
    assert (result.text, result.tool_calls) == (text, calls)
    assert len(result.malformed_tool_calls) == (0 if calls else 1)


def test_a_chat_takes_the_result_of_a_call(deployment):
    with Chat(deployment, tools=TOOLS) as chat:
        [call] = chat.send("3").tool_calls
        result = chat.send({"role": "tool", "name": call.name, "content": "2"})
        assert [message["role"] for message in chat.messages] == [
            "user",
            "assistant",
            "tool",
            "assistant",
        ]
    assert result.text == "Bye"
    assert '"room": "hall"' in Prompter(deployment.bundle.folder).tokenizer.decode(
        result.prompt_ids
    )


def test_logits_that_are_not_finite_stop_the_run(run):
    printed, said = run("7", "--stream", status=1)
    assert printed.strip() == "Fine" and "NaN or infinite" in said


def test_stdout_holds_only_the_reply(run):
    printed, said = run("1")
    assert printed == "Hello🙂\n" and "first token" in said


def test_json_stream_of_a_prompt_with_odd_characters(run, tmp_path):
    printed, _ = run(ODD_PROMPT, "--json", "--stream", "--system", ODD_PROMPT, "--threads", "1")
    *tokens, result = map(json.loads, printed.splitlines())
    tokenizer = Prompter(scripted_bundle().folder).tokenizer
    assert tokenizer.decode(result["prompt_ids"]) == ODD_PROMPT * 2
    assert [token["token_id"] for token in tokens] == result["token_ids"]
    assert "".join(token["text"] for token in tokens) == result["text"] == "Hello🙂"
    assert result["finish_reason"] == "stop" and "tool_calls" not in result
    assert all(result[f"{phase}_tokens_per_s"] > 0 for phase in ("prefill", "decode"))
    assert result["first_token_s"] > 0 and not (tmp_path / "pwned").exists()


@pytest.mark.parametrize(("flags", "expected"), [([], "a\né"), (["--raw"], "a\né\n")])
def test_a_piped_prompt_saved_on_windows(run, flags, expected):
    printed, _ = run("--json", *flags, stdin="a\r\né\r\n".encode("utf-8-sig"))
    prompter = Prompter(scripted_bundle().folder)
    assert json.loads(printed)["prompt_ids"] == prompter.ids(expected, raw=bool(flags))


@pytest.mark.parametrize("piped", [b"My notes", b""])
def test_piped_text_beside_a_prompt_is_left_unread_with_a_warning(run, piped):
    reading, writing = os.pipe()
    os.write(writing, piped)
    with os.fdopen(reading, "rb") as stdin:
        printed, said = run("2", stdin=stdin)
        os.close(writing)
        assert (printed, stdin.read()) == ("Bye\n", piped)
    assert ("stdin is not read" in said) == bool(piped)


def test_tool_calls_as_json_and_as_lines(run):
    call = {"name": "set_light", "arguments": {"room": "hall", "level": 2}}
    [whole] = json.loads(run("3", "--tools", "tools.json", "--json")[0])["tool_calls"]
    streamed = json.loads(run("3", "--tools", "tools.json", "--stream")[0])
    assert whole.pop("id") and streamed.pop("id") and whole == streamed == call
    printed, said = run("5", "--tools", "tools.json")
    assert printed == "<tool_call>{oops}</tool_call>\n" and "malformed" in said


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "message"),
    [
        ([], b"", 1, "prompt is empty"),
        ([], b"caf\xe9", 1, "not UTF-8"),
        (["--raw"], b"x" * 40_000, 1, f"40001 tokens, but the model's limit is {SCRIPTED_LIMIT}"),
        (["1", "--raw", "--system", "x"], b"", 2, "--raw cannot be combined with --system"),
        (["--audio", "a", "--audio", "b", "--format", "srt"], b"", 2, "srt takes one --audio"),
        (["--audio", "a.wav", "b.wav"], b"", 2, "'b.wav' names a file"),
    ],
    ids=["empty", "latin-1", "too long", "raw system", "two recordings", "audio prompt"],
)
def test_mistakes_get_a_message_and_no_output(run, arguments, stdin, status, message):
    printed, said = run(*arguments, stdin=stdin, status=status)
    assert printed == "" and message in said


@pytest.mark.parametrize("ending", ["head", "Ctrl-C"])
def test_a_run_that_is_cut_short_leaves_no_runner(ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command("6", *ENDLESS), **pipes) as process:
        assert process.stdout.readline() == b"tick\n"
        assert runners_of(scripted_bundle())
        if ending == "head":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        assert b"rror" not in process.stderr.read()
    assert process.returncode == (0 if ending == "head" else 130)
    assert runners_of(scripted_bundle()) == []


def test_with_nothing_built_run_builds_first(tmp_path):
    model = json.dumps(str(checkpoints.write(tmp_path / "model", num_hidden_layers=1)))
    (tmp_path / "skdeploy.toml").write_text(f"model = {model}\nweights = 'f32'\nmax_tokens = 3\n")
    done = subprocess.run([*SKDEPLOY, "run", "Hi", "--json"], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["token_ids"]) == 3
    assert (tmp_path / ".skdeploy/bundle/manifest.json").exists()


class Terminal:
    def __init__(self, arguments):
        self.fd, child = pty.openpty()
        # `setsid -c` makes this the controlling terminal, so Ctrl-C is a real keystroke.
        self.process = subprocess.Popen(
            ["setsid", "-c", *arguments],
            stdin=child,
            stdout=child,
            stderr=child,
            env=os.environ | {"TERM": "xterm"},
        )
        os.close(child)
        self.screen = b""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, text):
        while text.encode() not in self.screen:
            assert select.select([self.fd], [], [], 60)[0], self.screen[-500:]
            self.screen += os.read(self.fd, 1 << 16)
        self.screen = self.screen.partition(text.encode())[2]

    def say(self, line, answer):
        self.expect("> ")
        self.type(line + "\n")
        self.expect(answer)


def test_a_chat_on_a_terminal_survives_ctrl_c():
    terminal = Terminal(command(*ENDLESS))
    try:
        terminal.say("1", "Hello🙂")
        terminal.say("6", "tock")
        terminal.type("\x03")
        terminal.expect("Stopped.")
        terminal.expect("> ")
        terminal.type("half a line")
        terminal.expect("half a line")
        terminal.type("\x03")
        terminal.expect("Ctrl-C again")
        terminal.say("2", "Bye")
        terminal.expect("cached")
        terminal.say("/help", "/reset starts over")
        terminal.say("7", "NaN or infinite")
        terminal.say("/reset", "\n")
        terminal.say("2", "[prompt 3 tokens")
        terminal.say("/reset", "\n")
        terminal.say("\x1b[200~1\n2\x1b[201~", "[prompt 5 tokens")  # A paste is one turn.
        terminal.expect("> ")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
    finally:
        terminal.process.kill()
        os.close(terminal.fd)
    assert runners_of(scripted_bundle()) == []


def test_ctrl_c_while_a_chat_warms_up_stops_only_that_turn(tmp_path):
    bundle = copy_of(scripted_bundle(), tmp_path / "bundle")
    terminal = Terminal([*SKDEPLOY, "run", "--bundle", bundle.folder, *ENDLESS])
    state = Path(f"/proc/{terminal.process.pid}/stat")
    try:
        terminal.say("6", "tock")
        [runner] = runners_of(bundle)
        os.kill(runner, signal.SIGSTOP)  # The warm-up after this reply will not end.
        terminal.type("\x03")
        terminal.expect("Stopped.")
        for _ in range(2):
            terminal.say("1", "\n")
            wait_until(lambda: ") S " in state.read_text(), "the turn waits")
            terminal.type("\x03")
            terminal.expect("Stopped.")
        os.kill(runner, signal.SIGCONT)
        terminal.say("2", "Bye")
        terminal.expect("cached")
    finally:
        terminal.process.kill()
        os.close(terminal.fd)


def test_control_characters_reach_a_pipe_but_not_a_terminal():
    escapes = "a\x1b]0;title\x07b\x9b2J\rc\td2"
    words = command("Hi", "--begin", escapes)
    assert subprocess.check_output(words).decode() == f"{escapes}Bye\n"
    terminal = Terminal([*words, "--stream"])
    terminal.expect("a]0;titleb2Jc\td2Bye")
    assert terminal.process.wait(60) == 0
    os.close(terminal.fd)
