"""`skd serve`'s guards, limits and readers, under the sanitizers."""

import json
import random
import re
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest

from tests.boards.runtime.library import EFFORT
from tests.boards.runtime.programs import command
from tests.support.bundles import copy_of, tiny_bundle
from tests.support.needs import need
from tests.support.recordings import encode
from tests.support.serving import CHAT, chat_body, event, form, post, skd_serve
from tests.support.speech_checkpoints import babble

HELLO = chat_body("Hi", max_tokens=2)
FORMAT = {"rate": 16000, "width": 2, "channels": 1}
WAV = encode(babble(4000), "WAV", "PCM_16")
SPOKEN = b"".join(
    [
        event("describe"),
        event("transcribe", {"language": "en"}),
        event("audio-start", FORMAT),
        event("audio-chunk", FORMAT, WAV[44:]),
        event("audio-stop"),
    ]
)


def both():
    return [tiny_bundle(), tiny_bundle("whisper")]


@pytest.fixture(scope="module")
def server():
    with skd_serve(both(), "--wyoming=127.0.0.1:0", "--cors=https://app.example") as running:
        yield running


def statuses(answer):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+) ", answer)]


def refusal(*flags, status=2):
    words = [*command("address"), "serve", f"--bundle={tiny_bundle().folder}", *flags]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stderr


def test_an_open_address_needs_a_key_or_the_flag(server, tmp_path):
    # Were a guard to fail, this address could not be bound either.
    assert "--api-key-file" in refusal("--listen=192.0.2.1:0")
    (tmp_path / "key").write_text("k")
    assert "no keys" in refusal("--wyoming=192.0.2.1:0", f"--api-key-file={tmp_path}/key")
    assert "not an address" in refusal("--listen=8080")
    assert "in use" in refusal(f"--listen=127.0.0.1:{server.port}", status=1)
    assert "needs a speech" in refusal("--listen=localhost:0", "--wyoming=localhost:0", status=1)
    for content, cause in [
        (b"\n", "one key"),
        (b"a b", "one key"),
        ("k".encode("utf-16"), "UTF-16"),
    ]:
        (tmp_path / "key").write_bytes(content)
        assert cause in refusal(f"--api-key-file={tmp_path}/key")


def test_a_key_from_a_settings_file_guards_all_but_health(tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsk-secret\r\n")
    (tmp_path / "skd.conf").write_text(f"# Mine\r\n\r\napi-key-file = {tmp_path}/key\r\n")
    named, log = copy_of(tiny_bundle(), tmp_path / "bundle", model='Org/"Náme"'), []
    with skd_serve([named], "--settings", tmp_path / "skd.conf", log=log) as keyed:
        for key in ("sk-secre", "sk-secretsk-secret", "SK-SECRET"):
            with pytest.raises(openai.AuthenticationError):
                keyed.sdk(key).models.list()
        assert keyed.sdk("sk-secret").models.retrieve('Org/"Náme"').id == 'Org/"Náme"'
        with pytest.raises(openai.NotFoundError):
            keyed.sdk("sk-secret").models.retrieve("other")
        assert keyed.request("GET", "/metrics")[0] == 401
        assert keyed.request("POST", CHAT, bytes(1 << 22))[0] == 401
        assert keyed.request("GET", "/health", Host="board.lan")[0] == 200
        run = [*command("address"), "health", f"--listen=127.0.0.1:{keyed.port}"]
        assert subprocess.run(run, capture_output=True).returncode == 0
    assert "secret" not in "".join(log)


def test_a_web_page_cannot_use_a_keyless_server_unless_it_is_named(server):
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:8080", "[::1]:8080"):
        assert server.request("GET", "/v1/models", Host=host)[0] == 200
    for host in ("evil.example", "127.0.0.1.evil.example", "localhost.evil.example:80", "[", ""):
        assert server.request("GET", "/v1/models", Host=host)[0] == 403
    for origin in ("https://evil.example", "null", "https://app.example.org"):
        assert server.request("POST", CHAT, HELLO, Origin=origin)[0] == 403
    asking = {"Origin": "https://app.example", "Access-Control-Request-Headers": "authorization"}
    for method in ("OPTIONS", "POST"):
        status, headers, _ = server.request(method, CHAT, HELLO, **asking)
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, "https://app.example")
    assert b"info" not in server.exchange(post("/", event("describe")), wyoming=True)


def test_keep_alive_chunks_and_old_clients(server):
    chunks = b"".join(b"%x;x=y\r\n%s\r\n" % (len(x), x) for x in (HELLO[:9], HELLO[9:]))
    chunked = f"POST {CHAT} HTTP/1.1\r\ntransfer-encoding: Chunked\r\n\r\n".encode() + chunks
    requests = [
        post(CHAT, HELLO, "Expect: 100-continue"),
        chunked + b"0\r\nTrailer: x\r\n\r\n",
        b"\r\nHEAD /health HTTP/1.1\n\n",
        b"GET /v1/responses HTTP/1.1\r\n\r\n",
        f"GET {CHAT} HTTP/1.1\r\n\r\n".encode(),
        post(CHAT, chat_body("Hi", max_tokens=2, stream=True)).replace(b"1.1", b"1.0"),
    ]
    answer = server.exchange(b"".join(requests))
    assert statuses(answer) == [100, 200, 200, 200, 404, 405, 200]
    assert answer.startswith(b"HTTP/1.1") and b"HHTTP" not in answer and b'"status"' not in answer
    assert answer.endswith(b"\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"\x16\x03\x01\n", 400),
        (b"GET /" + b"a" * 20_000, 431),
        (b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 9999, 431),
        (b"GET / HTTP/1.1\r\nHost : x\r\n\r\n", 400),
        (post(CHAT, HELLO, "Content-Length: 1"), 400),
        (post(CHAT, HELLO, "Transfer-Encoding: chunked"), 400),
        (post(CHAT, HELLO, "Content-Encoding: gzip"), 415),
        (post(CHAT, bytes(2**20 + 1)), 413),
        (post(CHAT, b"").replace(b": 0", b": %d" % 2**64), 413),
        (post("/nowhere", post(CHAT, HELLO)), 404),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_malformed_or_too_large_is_refused_and_ends_the_connection(
    server, request_, status
):
    assert statuses(server.exchange(request_ + post(CHAT, HELLO))) == [status]


def test_idle_and_slow_clients_keep_nobody_out(server):
    slow = server.connect()
    slow.sendall(b"GET /health HT")
    idle = [server.connect() for _ in range(300)]
    assert server.request("POST", CHAT, HELLO)[0] == 200
    assert idle[0].recv(1) == b""
    assert statuses(slow.recv(4096)) == [408]
    for link in (slow, *idle):
        link.close()


def mutated(data, seeded):
    changed = bytearray(data)
    for _ in range(seeded.randint(1, 4)):
        at = seeded.randrange(min(len(changed), 600) if seeded.random() < 0.9 else len(changed))
        piece = seeded.choice(
            [b"", b"\r\n", b"--", b"%", b"\0", b"\xff", b'"', b";", b"=", b"9" * 12]
        )
        changed[at : at + seeded.choice((0, 1, 1, 5))] = piece
    return bytes(changed)


def test_fuzzed_requests_never_crash_it(server):
    seeded, seen = random.Random(0), set()
    upload = form(language=b"en", response_format=b"verbose_json", file=WAV[:400])
    head, body = upload.split(b"\r\n\r\n", 1)
    chunked = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1f\r\n"
    chunked += b'{"prompt":["a"],"max_tokens":1}\r\n0\r\n\r\n'
    listing = (
        b"GET /v1/models/a%2Fb?x HTTP/1.1\r\nHost: [::1]:1\r\nOrigin: https://app.example\r\n\r\n"
    )
    for _ in range(300 * EFFORT):
        multipart = post(
            "/v1/audio/transcriptions", mutated(body, seeded), head.decode().split("\r\n")[-1]
        )
        for data in (multipart, *(mutated(x, seeded) for x in (upload, chunked, listing))):
            seen.update(statuses(server.exchange(data)))
        answer = server.exchange(
            mutated(SPOKEN.replace(WAV[44:], bytes(8000)), seeded), wyoming=True
        )
        seen.update(re.findall(rb'"type": "(\w+)"', answer))
    assert seen >= {200, 400, 404, b"info", b"transcript", b"error"} and 500 not in seen


def test_many_clients_race_on_nothing():
    def client(seed):
        seeded, replies = random.Random(seed), set()
        for _ in range(12 * EFFORT):
            with server.connect() as link:
                link.sendall(post(CHAT, chat_body("Bye", stream=seeded.random() < 0.5)))
            assert server.request("GET", seeded.choice(["/metrics", "/v1/models"]))[0] == 200
            with suppress(KeyError):  # The queue may be full.
                reply = json.loads(server.request("POST", CHAT, HELLO)[2])
                replies.add(reply["choices"][0]["message"]["content"])
        assert statuses(server.exchange(form(file=WAV))) == [200]
        assert b"transcript" in server.exchange(SPOKEN, wyoming=True)
        return replies

    flags = "--wyoming=127.0.0.1:0", "--queue=8"
    with skd_serve(both(), *flags, runner="thread") as server, ThreadPoolExecutor(6) as pool:
        assert len(set().union(*pool.map(client, range(6)))) == 1


def test_a_socket_without_a_file_admits_only_its_own_user():
    need("root", "curl")
    name = f"skd.{secrets.token_hex(8)}"
    words = [*command("address"), "serve", f"--bundle={tiny_bundle().folder}", "--threads=1"]
    ask = [
        "curl",
        "-sf",
        "--noproxy",
        "*",
        "--abstract-unix-socket",
        name,
        "http://localhost/health",
    ]
    with subprocess.Popen([*words, f"--listen=unix:@{name}"], stderr=subprocess.PIPE) as process:
        try:
            assert any(line.startswith(b"Serving") for line in process.stderr)
            answers = [subprocess.run(ask, user=x, capture_output=True) for x in (0, 65534, 0)]
        finally:
            process.terminate()
    assert [bool(answer.stdout) for answer in answers] == [True, False, True]
