"""`skd connect` under the address sanitizer, given good, bad and damaged input."""

import os
import random
import re
import struct
import subprocess
from contextlib import contextmanager

import pytest

from skdeploy.deploy.bundles.bundle import MODULE
from tests.boards.runtime import library as skd
from tests.boards.runtime.library import EFFORT, SANITIZER_OPTIONS, installed
from tests.boards.runtime.test_damage import span_of, with_bytes
from tests.support import checkpoints, speech_checkpoints
from tests.support.bundles import tiny_bundle

START, CANCEL, CLOSE = 1, 2, 3
READY, TOKEN, END, FAILED = 1, 2, 3, 4
HEADER = struct.Struct("<4I")
FIELDS = (
    "flags",
    "max_tokens",
    "logit_rows",
    "threads",
    "prefill_threads",
    "shared",
    "stable",
    "disk_mb",
    "kept",
)
SAMPLING_WORDS = 10
EDGES = [0, 1, 2, 3, 64, 371, 2047, 2048, 2**24, 2**30, 2**31 - 1, 2**31, 2**32 - 1]


def message(kind, session, request, body=b""):
    return HEADER.pack(kind, session, request, len(body)) + body


def start(session, request, ids, forced=(), samples=(), **fields):
    words = [*(dict.fromkeys(FIELDS, 0) | {"threads": 1} | fields).values()]
    words += [0] * SAMPLING_WORDS
    words += [len(ids), len(forced), 0, 0, len(samples), 0, 0, 0, *ids, *forced]
    body = struct.pack(f"<{len(words)}I{len(samples)}f", *words, *samples)
    return message(START, session, request, body)


class Link:
    def __init__(self, process):
        self.process = process

    def send(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def until_end(self, wanted):
        """A request's tokens and its last message. Nothing, if the process ends first."""
        tokens = []
        while header := self.process.stdout.read(HEADER.size):
            kind, _, request, size = HEADER.unpack(header)
            body = self.process.stdout.read(size)
            if request == wanted and kind != TOKEN:
                return tokens, kind, body
            if request == wanted:
                tokens += struct.unpack_from("<i", body)
        return None

    def end(self, data=b""):
        """What it said on stderr. It must have ended well, or with a message of its own."""
        said = self.process.communicate(data)[1].decode(errors="replace")
        status = self.process.returncode
        assert (status, said) == (0, "") or (status, said[:5]) == (1, "skd: "), (status, said)
        return said


@contextmanager
def connect(model, *flags, protocol=1):
    command = ["timeout", str(120 * EFFORT), "setarch", "--addr-no-randomize"]
    command += [installed("address") / "bin/skd", "connect", f"--protocol={protocol}"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | SANITIZER_OPTIONS
    with subprocess.Popen([*command, f"--model={model}", *flags], env=environment, **pipes) as run:
        yield Link(run)


def test_other_versions_are_refused_by_name():
    with connect(tiny_bundle().folder, protocol=2) as link:
        assert "protocol version mismatch: the caller speaks version 2" in link.end()
    with connect(tiny_bundle().folder, "--steps=2") as link:
        assert "step entry version mismatch: the manifest says version 2" in link.end()


def test_every_request_gets_a_last_message():
    case = checkpoints.reference("llama")[0]
    endless = {"flags": skd.IGNORE_STOPS}
    with connect(tiny_bundle().folder) as link:
        link.send(start(1, 1, [5], **endless) + message(CANCEL, 1, 1))
        assert link.until_end(1)[1:] == (END, struct.pack("<2i", skd.CANCELLED, 0))
        link.send(start(1, 2, [5], **endless) + message(CLOSE, 1, 0) + start(2, 3, [5], **endless))
        link.send(start(2, 4, case.prompt_ids, max_tokens=9) + message(CANCEL, 2, 3))
        assert [link.until_end(request)[1] for request in (2, 3)] == [FAILED, FAILED]
        assert link.until_end(4)[:2] == (case.token_ids[:9], END)
        assert link.end() == ""


def odd_request(generator, number, hears):
    """Well framed, with any values at all. It has few tokens, so that its answers fit a pipe."""

    def ids(most):
        return [pick(EDGES) if generator.random() < 0.02 else 7 for _ in range(pick(most))]

    pick = generator.choice
    fields = {name: pick(EDGES) for name in generator.sample(FIELDS, generator.randint(0, 2))}
    fields |= {"max_tokens": pick([1, 2, 3]), "threads": pick([1] * 20 + [2**32 - 1])}
    sample = pick([0.1] * 5 + [float("nan"), float("inf"), -1e38])
    samples = [sample] * pick([0, 1, 320, 640, 999] if hears else [0] * 9 + [1])
    return start(pick(EDGES[-4:]), number, ids([0, 1, 3, 3, 70]), ids([0, 2]), samples, **fields)


@pytest.mark.parametrize("family", ["gemma3_text", "moonshine_streaming"])
def test_odd_requests_are_answered_and_leave_it_right(family, tmp_path):
    generator, hears, endings = random.Random(1), family in speech_checkpoints.FAMILIES, set()
    with connect(tiny_bundle(family).folder, f"--cache-dir={tmp_path}", "--cache-mb=1") as link:
        for number in range(2, 200 * EFFORT):
            other = message(generator.choice([CANCEL, CLOSE]), generator.choice(EDGES), number)
            link.send(odd_request(generator, number, hears) + other)
            answer = link.until_end(number)
            assert answer, link.end()
            endings.add(re.sub(rb"\d+", b"", answer[2][4:20]) if answer[1] == FAILED else END)
        if hears:
            case = speech_checkpoints.reference(family)[0]
            samples = speech_checkpoints.babble(case["samples"])
        else:
            case, samples = vars(checkpoints.reference(family)[2]), ()
        link.send(start(EDGES[-2], 1, case["prompt_ids"], samples=samples, max_tokens=8))
        assert link.until_end(1)[0] == case["token_ids"][:8]
        assert link.end() == ""
    assert END in endings and len(endings) > 5


def test_broken_frames_end_the_connection_with_a_message():
    generator, said = random.Random(2), set()
    parts = [start(1, 1, [5, 6], [7], max_tokens=2), message(CANCEL, 1, 1), message(CLOSE, 1, 0)]
    whole = b"".join(parts)
    for _ in range(60 * EFFORT):
        data = bytearray(whole)
        for _ in range(generator.randint(1, 3)):
            at = generator.choice([0, 3, 12, 13, 14, generator.randrange(len(whole) // 4)])
            struct.pack_into("<I", data, 4 * at, generator.choice(EDGES))
        data = data[: generator.choice([None, None, generator.randrange(len(whole))])]
        with connect(tiny_bundle().folder) as link:
            said.add(link.end(data)[:30])
    assert said == {"", "skd: protocol error: a request", "skd: protocol error: a message"}


def description_spans(code):
    """The name of each `skd.*` attribute, and where that and the value after it lie."""
    for key in re.finditer(rb"skd\.[a-z_]+(?=\0)", code):
        start = key.end() // 4 * 4 + 8
        [size] = struct.unpack_from("<I", code, start - 4)
        yield key[0], range(*key.span()), range(start, start + size)


@pytest.mark.parametrize("family", ["gemma3_text", "moonshine_streaming"])
def test_a_fuzzed_description_never_crashes_the_engine(family, tmp_path):
    whole, generator = (tiny_bundle(family).folder / MODULE).read_bytes(), random.Random(3)
    span, _ = span_of(whole, "module.fb")
    spans, said = list(description_spans(whole[span.start : span.stop])), set()
    samples = [0.1] * 3200 * (family in speech_checkpoints.FAMILIES)
    for _ in range(40 * EFFORT):
        _, key, value = generator.choice(spans)
        places = value if value and generator.random() < 0.9 else key
        changes = {
            generator.choice(places): generator.choice(b"00112399 ,x")
            for _ in range(generator.randint(1, 3))
        }
        (tmp_path / MODULE).write_bytes(with_bytes(whole, "module.fb", changes))
        with connect(tmp_path / MODULE) as link:
            # It reads nothing once it has refused the module.
            if link.until_end(0):
                for number, kept in [(1, 0), (2, len(samples))]:
                    link.send(start(1, number, [5, 6], (), samples, max_tokens=2, kept=kept))
                    if not link.until_end(number):
                        break
            said.add(link.end())
    assert "" in said and any("its description is unreadable" in each for each in said)


def test_a_module_of_another_step_version_is_refused_by_name(tmp_path):
    whole = (tiny_bundle().folder / MODULE).read_bytes()
    span, _ = span_of(whole, "module.fb")
    spans = description_spans(whole[span.start : span.stop])
    [[at]] = [value for name, _, value in spans if name == b"skd.version"]
    (tmp_path / MODULE).write_bytes(with_bytes(whole, "module.fb", {at: ord("7")}))
    with connect(tmp_path / MODULE) as link:
        assert re.search(r"step entry version mismatch: .* has version 7, and libskd", link.end())
