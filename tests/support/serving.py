"""`skd serve` on loopback, and plain ways to talk to it."""

import http.client
import json
import os
import signal
import socket
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass

import openai

from tests.boards.runtime.library import SANITIZER_OPTIONS
from tests.boards.runtime.programs import command

CHAT = "/v1/chat/completions"


def user(text):
    return {"role": "user", "content": text}


def chat_body(text, **options):
    return json.dumps({"messages": [user(text)], **options}).encode()


def post(path, body, *headers):
    """A request's bytes."""
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def form(boundary="edge", **fields):
    """A request to transcribe."""
    parts = (
        f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'.encode() + value
        for name, value in fields.items()
    )
    body = b"\r\n".join([*parts, f"--{boundary}--\r\n".encode()])
    type_ = f"Content-Type: multipart/form-data; boundary={boundary}"
    return post("/v1/audio/transcriptions", body, type_)


def event(type_, data=None, payload=b""):
    """A Wyoming event's bytes."""
    text = json.dumps(data).encode() if data else b""
    head = {"type": type_, "data_length": len(text), "payload_length": len(payload)}
    return json.dumps(head).encode() + b"\n" + text + payload


@dataclass
class Endpoint:
    port: int
    wyoming_port: int | None = None
    process: subprocess.Popen | None = None

    @classmethod
    def of(cls, server):
        """For what `serve` returns."""
        wyoming = server.wyoming and int(server.wyoming.rpartition(":")[2])
        return cls(int(server.url.removesuffix("/v1").rpartition(":")[2]), wyoming)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def sdk(self, key="none"):
        """A client that checks every response against the SDK's own types."""
        return openai.OpenAI(
            base_url=self.url, api_key=key, max_retries=0, _strict_response_validation=True
        )

    def connect(self, *, wyoming=False):
        return socket.create_connection(
            ("127.0.0.1", self.wyoming_port if wyoming else self.port), 120
        )

    def exchange(self, data, **options):
        """Sends the bytes, says that there are no more, and returns all that comes back."""
        with self.connect(**options) as link:
            link.sendall(data)
            link.shutdown(socket.SHUT_WR)
            with link.makefile("rb") as stream:
                return stream.read()

    def request(self, method, path, body=None, **headers):
        """Returns the status, the headers and the body."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as link:
            link.request(method, path, body, headers)
            response = link.getresponse()
            return response.status, response.headers, response.read()

    def metric(self, name):
        lines = self.request("GET", "/metrics")[2].decode().splitlines()
        return float(dict(line.rsplit(" ", 1) for line in lines)[f"skd_{name}"])

    @property
    def active(self):
        return self.metric('active_requests{kind="language"}')


@contextmanager
def started(words, log, **variables):
    """Runs a server, which must then end cleanly on SIGTERM. `log` gets its later lines."""
    environment = os.environ | SANITIZER_OPTIONS | variables
    with subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = {}
            while "Serving" not in ports:
                line = process.stderr.readline()
                assert line, log
                log.append(line)
                ports[line.split()[0]] = line.rpartition(":")[2]
            yield Endpoint(int(ports["Serving"]), int(ports.get("Wyoming", 0)), process)
        finally:
            process.send_signal(signal.SIGTERM)
            log += process.stderr
    assert process.returncode == 0, "".join(log)


def skd_serve(bundles, *flags, runner="address", log=None, **variables):
    chosen = [f"--bundle={bundle.folder}" for bundle in bundles]
    words = [*command(runner), "serve", "--listen=127.0.0.1:0", "--threads=1", *chosen, *flags]
    return started(words, [] if log is None else log, **variables)
