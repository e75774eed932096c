"""`skdeploy serve` through SSH servers that forward no port, and across pushes."""

import http.client
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Event

import openai
import pytest

from skdeploy.deploy import ServerSettings, SkdeployError, connect, generate, push, rollback, serve
from skdeploy.deploy.bundles.bundle import FileEntry
from tests.support.bundles import tiny_bundle
from tests.support.command import SKDEPLOY, skdeploy
from tests.support.servers import wait_until
from tests.support.serving import CHAT, Endpoint, chat_body, post, started, user
from tests.support.shipping import stored, truncate
from tests.support.talking import scripted_bundle

ANY_PORT = ServerSettings(listen="127.0.0.1:0")
HELLO = chat_body("Hello", max_tokens=6)


def text_of(bundle):
    with connect(bundle) as deployment:
        return generate(deployment, "Hello", max_tokens=6).text


def ask(server, key="none"):
    reply = server.sdk(key).chat.completions.create(
        model="", messages=[user("Hello")], max_tokens=6
    )
    return reply.system_fingerprint, reply.choices[0].message.content


def test_the_command_serves_an_arm_board_with_a_key_that_no_process_shows(new_board, old):
    board, bundle = new_board("cortex-a7"), tiny_bundle("llama", "arm32")
    push(bundle, board.device)
    Path("key").write_text("sk-secret\n")
    flags = ["--device", board.device, "--listen=localhost:0", "--api-key-file=key"]
    with subprocess.Popen(
        [*SKDEPLOY, "serve", *flags], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().split()[-1]
            server = Endpoint(int(url.removesuffix("/v1").rpartition(":")[2]))
            assert ask(server, "sk-secret") == (bundle.id, text_of(old))
            with pytest.raises(openai.AuthenticationError):
                ask(server)
            assert "sk-secret" not in str(board.processes())
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130


def test_the_tunnel_carries_many_connections_and_their_hang_ups(board):
    push(scripted_bundle(), board.device)
    with serve(None, board.device, ANY_PORT) as running:
        server = Endpoint.of(running)
        for stream in (False, True):
            with server.connect() as link:
                link.sendall(post(CHAT, chat_body("6", stream=stream)))
                wait_until(lambda: server.active, "the reply has begun")
            wait_until(lambda: not server.active, "the reply is cancelled")
        assert server.metric("hang_ups_total") == 2
        large = post(CHAT, chat_body("2", padding="x" * 500_000))
        with ThreadPoolExecutor(20) as pool:
            assert all(b'"Bye"' in answer for answer in pool.map(server.exchange, [large] * 20))
        assert server.request("GET", "/health", Host="evil.example")[0] == 403

        [pid] = [x for x, words in board.processes().items() if words[1:2] == ["serve"]]
        subprocess.run(["kill", "-KILL", str(pid)], check=True)
        with pytest.raises(SkdeployError, match="exit status was 137"):
            running.wait()


def swap_runtime(root):
    """Does what a push from a later skdeploy would, and returns the new program."""
    index = json.loads((root / "skdeploy.json").read_text())
    (root / "later").write_bytes((root / "skd").read_bytes() + b"later")
    entry = FileEntry.of(root / "later")
    (root / "files" / entry.sha256).mkdir()
    program = (root / "later").rename(root / "files" / entry.sha256 / "runner")
    program.chmod(0o755)
    index["releases"]["language"][0]["runner"] |= entry.model_dump()
    (root / "index").write_text(json.dumps(index))
    (root / "index").replace(root / "skdeploy.json")
    return program


def test_it_follows_pushes_rollbacks_and_runtimes_and_drops_no_request(busybox, old, new):
    def keep_asking():
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as link:
            while not enough.wait(0.01):
                link.request("POST", CHAT, HELLO, {"Authorization": "Bearer k"})
                reply = json.load(link.getresponse())
                assert (
                    reply["choices"][0]["message"]["content"] == texts[reply["system_fingerprint"]]
                )

    root, enough, log = busybox.home / "skdeploy", Event(), []
    texts = {bundle.id: text_of(bundle) for bundle in (old, new)}
    push(old, busybox.device)
    Path("key").write_text("k")
    words = [root / "skd", "serve", "--listen=127.0.0.1:0", "--api-key-file=key"]
    with started(words, log) as server, ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(keep_asking) for _ in range(3)]
        try:
            push(new, busybox.device)
            assert ask(server, "k")[0] == new.id
            rollback(busybox.device)
            assert ask(server, "k")[0] == old.id
            program, running = swap_runtime(root), Path(f"/proc/{server.process.pid}/exe")
            wait_until(
                lambda: running.resolve() == program, "the server has become the new runtime"
            )
            assert ask(server, "k")[0] == old.id and server.request("GET", "/metrics")[0] == 401
            push(tiny_bundle("whisper"), busybox.device)
            assert len(server.sdk("k").models.list().data) == 2
        finally:
            enough.set()
        for each in clients:
            each.result()
    assert "error" not in "".join(log)


def test_a_release_that_does_not_open_leaves_the_last_one_serving(busybox, old, new):
    root, log = busybox.home / "skdeploy", []
    push(old, busybox.device)
    with started([root / "skd", "serve", "--listen=127.0.0.1:0"], log) as server:
        push(new, busybox.device)
        truncate(stored(root, new))
        swap_runtime(root)
        assert ask(server) == ask(server) == (old.id, text_of(old))
    assert "".join(log).count("the earlier language model goes on") == 1
    assert "cannot serve the releases" in "".join(log)


def test_mistakes_are_named_before_anything_starts(busybox, old, new, tmp_path):
    (tmp_path / "key").write_text("two words")
    faults = {
        "--api-key-file, or --allow-keyless": {"listen": "192.0.2.1:8080"},
        "Wyoming has no keys": {"wyoming": "192.0.2.1:10300"},
        "not an address": {"listen": "board.lan:80"},
        "must hold one key": {"api_key_file": tmp_path / "key"},
        "not an origin": {"cors": ["https://a.example\nlisten=0.0.0.0:80"]},
        "queue must be": {"queue": 101},
        "needs a speech model": {"listen": "localhost:0", "wyoming": "localhost:0"},
    }
    for cause, settings in faults.items():
        with pytest.raises(SkdeployError, match=cause):
            serve(old, "local", ServerSettings(**settings))
    with pytest.raises(SkdeployError, match="one language and one speech"):
        serve([old, new], "local", ANY_PORT)
    with pytest.raises(SkdeployError, match="no release to serve"):
        serve(None, busybox.device, ANY_PORT)
    assert "for a board" in skdeploy("serve", "--install", "--device=local", status=1).stderr
