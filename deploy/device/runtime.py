"""The client of `skd connect`: one process on a device that serves all of a connection's requests.

docs/runner.md defines the protocol.
"""

import itertools
import os
import struct
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from shlex import quote
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...boards.protocol import Request
from ...export.errors import SkdeployError
from ..transport.base import Closing, Transport
from .failures import RunnerError, explain_failure, explain_refusal

PROTOCOL_VERSION = 1
DEFAULT_DISK_MB = 256

Samples = NDArray[np.float32]

_HEADER = struct.Struct("<4I")
_START, _CANCEL, _CLOSE = 1, 2, 3
_READY, _TOKEN, _END, _FAILED = 1, 2, 3, 4
_IGNORE_STOPS, _PREFILL_ONLY, _NO_REUSE, _NO_SPECULATION = 1, 4, 8, 16
_WITH_LOGPROBS, _LOOSE_SCHEMA, _WITH_TIMESTAMPS = 32, 64, 128
_TOKEN_HEAD = struct.Struct("<i3IfI")
_FINISHES: dict[int, Literal["stop", "length"]] = {1: "stop", 2: "length"}
_LARGEST_WORD = 2**32 - 1
_KEPT_ERROR_BYTES = 4096
_SECONDS_TO_END = 2


@dataclass(frozen=True)
class Reuse:
    """Lets a request take the start of its prompt from the caches on the device."""

    shared: int = 0
    """How many leading ids later connections will use too. Their cache is kept on the disk."""
    disk_mb: int = DEFAULT_DISK_MB
    """The room for all such caches; 0 keeps none."""
    stable: int = 0
    """How many leading ids the next request will surely repeat."""


class Effort(NamedTuple):
    """How to compute a request. None of it changes a token."""

    threads: int = 0
    """For decoding; 0 leaves it to the runtime."""
    prefill_threads: int = 0
    speculation: bool = True


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How each token is chosen. The fields are `skd_request`'s, and by default it is greedy."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 0
    min_p: float = 0
    seed: int = 0
    repetition_penalty: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    suppressed_ids: tuple[int, ...] = ()
    first_suppressed_ids: tuple[int, ...] = ()
    logprobs: int | None = None
    """How many alternatives to give beside each token's log-probability."""
    schema: str | None = None
    reply_form: str | None = None
    begun: str | None = None
    timestamps: bool = False


GREEDY = Rules()


class Audio(NamedTuple):
    samples: Samples
    kept: int = 0
    """How many of them, from the first, the session's last request had too."""


class Step(NamedTuple):
    token: int
    cached: int
    """How many of the prompt's tokens did not have to be computed."""
    logits: NDArray[np.float32] | None
    finish: Literal["stop", "length"] | None = None
    """Set with the last token, by our runtime."""
    steps: int = 0
    """How many the device has taken to make the tokens so far."""
    logprob: float = 0
    alternatives: Sequence[tuple[int, float]] = ()


class Runtime(Closing):
    """A running `skd connect`. Any number of threads may make requests."""

    def __init__(self, transport: Transport, command: Sequence[str], folder: str) -> None:
        self.pid: int | None = None
        """On the device, once the model is loaded."""
        self._device = transport.name
        self._numbers = itertools.count(1)
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._waiting: dict[int, SimpleQueue[tuple[int, bytes] | None]] = {}
        self._failure: SkdeployError | None = None
        self._is_closed = False
        self._owner = os.getpid()
        # The shell stays, to tell by which signal the program died.
        line = f"ulimit -c 0 2>/dev/null; cd {quote(folder)} && {transport.program_line(command)}"
        self._process = transport.start(f"{line}\nexit")
        # Always reading means that neither side can wait for ever on the other's full pipe.
        self._reader = threading.Thread(target=self._read, name="skdeploy-runtime", daemon=True)
        self._reader.start()
        # Ctrl-C, or a reply that the garbage collector closes, could cut into a caller's own write.
        threading.Thread(target=self._write, name="skdeploy-requests", daemon=True).start()

    @property
    def has_ended(self) -> bool:
        """A forked child has none of the threads that serve it, and so needs one of its own."""
        return self._failure is not None or self._owner != os.getpid()

    def run(
        self,
        session: int,
        request: Request,
        reuse: Reuse | None,
        audio: Audio | None,
        effort: Effort,
        rules: Rules = GREEDY,
    ) -> Generator[Step, None, None]:
        """Yields each token as the device makes it. Closing the generator cancels the request."""
        number = next(self._numbers)
        answers = self._waiting[number] = SimpleQueue()
        is_running = True
        try:
            if self._failure:
                raise self._failure
            self._send(_START, session, number, _encode_start(request, reuse, audio, effort, rules))
            while answer := answers.get():
                kind, body = answer
                if kind == _TOKEN:
                    yield _decode_token(body)
                    continue
                is_running = False
                if kind == _END:
                    return
                [status] = struct.unpack_from("<i", body)
                raise explain_refusal(self._device, status, body[4:].decode(errors="replace"))
            assert self._failure
            raise self._failure
        finally:
            del self._waiting[number]
            if is_running:
                self._send(_CANCEL, session, number)

    def close_session(self, session: int) -> None:
        self._send(_CLOSE, session, 0)

    def abandon(self) -> None:
        """Lets the process end without waiting for it, as is safe in the garbage collector."""
        self._is_closed = True
        self._outbox.put(b"")

    def close(self) -> None:
        """Ends the process, and waits a little so that whatever runs next finds its memory free."""
        if self._owner != os.getpid():
            return
        self._is_closed = True
        self._process.close_input()
        self._reader.join(_SECONDS_TO_END)
        self._process.close()

    def _send(self, kind: int, session: int, request: int, body: bytes = b"") -> None:
        if not self.has_ended:
            self._outbox.put(_HEADER.pack(kind, session, request, len(body)) + body)

    def _write(self) -> None:
        with suppress(OSError, ValueError):  # Closing takes its pipe away.
            while (message := self._outbox.get()) and self._process.send(message):
                pass
            if self._is_closed:
                self._process.close_input()

    def _read(self) -> None:
        failure: SkdeployError = RunnerError(f"The connection to {self._device} was closed.")
        try:
            said = self._deliver_until_end()
            status = self._process.wait()
            if not self._is_closed:
                failure = explain_failure(self._device, status, said)
        except SkdeployError as error:
            failure = error
        except (OSError, ValueError):
            if not self._is_closed:  # Closing takes its pipes away.
                raise
        finally:
            self._failure = failure
            self._outbox.put(b"")
            for answers in list(self._waiting.values()):
                answers.put(None)

    def _deliver_until_end(self) -> str:
        """Returns the last of what the process said on stderr."""
        unread, said = bytearray(), b""
        for printed, errors in self._process.output():
            unread += printed
            said = (said + errors)[-_KEPT_ERROR_BYTES:]
            while len(unread) >= _HEADER.size:
                kind, _, number, size = _HEADER.unpack_from(unread)
                if not _READY <= kind <= _FAILED:
                    found = bytes(unread[:60])
                    raise RunnerError(f"skd on {self._device} broke its protocol: {found!r}")
                if len(unread) < (end := _HEADER.size + size):
                    break
                body = bytes(unread[_HEADER.size : end])
                del unread[:end]
                if kind == _READY:
                    _, self.pid = struct.unpack_from("<2I", body)
                with suppress(KeyError):  # Its request was cancelled.
                    self._waiting[number].put((kind, body))
        return said.decode(errors="replace").strip()


def _decode_token(body: bytes) -> Step:
    token, cached, finish, steps, logprob, count = _TOKEN_HEAD.unpack_from(body)
    end = _TOKEN_HEAD.size + 8 * count
    alternatives = list(struct.iter_unpack("<if", body[_TOKEN_HEAD.size : end]))
    logits = np.frombuffer(body, "<f4", offset=end) if len(body) > end else None
    return Step(token, cached, logits, _FINISHES.get(finish), steps, logprob, alternatives)


def _encode_start(
    request: Request, reuse: Reuse | None, audio: Audio | None, effort: Effort, rules: Rules
) -> bytes:
    assert not (request.past or request.save_state), "only `generate` takes and gives a state"
    flags = _IGNORE_STOPS * request.ignore_stops | _PREFILL_ONLY * (request.max_tokens == 0)
    flags |= _NO_REUSE * (reuse is None) | _NO_SPECULATION * (not effort.speculation)
    flags |= _WITH_LOGPROBS * (rules.logprobs is not None) | _LOOSE_SCHEMA
    flags |= _WITH_TIMESTAMPS * rules.timestamps
    reuse = reuse or Reuse()
    words = [
        *(flags, request.max_tokens, request.logit_rows, effort.threads, effort.prefill_threads),
        *(reuse.shared if reuse.disk_mb else 0, reuse.stable or reuse.shared, reuse.disk_mb),
        *(audio.kept if audio else 0, rules.logprobs or 0, rules.top_k),
        *divmod(rules.seed % 2**64, 2**32)[::-1],
    ]
    numbers = [rules.temperature, rules.top_p, rules.min_p]
    numbers += [rules.repetition_penalty, rules.presence_penalty, rules.frequency_penalty]
    lists = request.prompt, request.forced, rules.suppressed_ids, rules.first_suppressed_ids
    samples = audio.samples[audio.kept :] if audio else np.zeros(0, np.float32)
    texts = [f"{x}\0".encode() if x else b"" for x in (rules.schema, rules.reply_form, rules.begun)]
    arrays = [
        np.array([min(word, _LARGEST_WORD) for word in words], "<u4"),
        np.array(numbers, "<f4"),
        np.array(
            [*map(len, lists), len(samples), *map(len, texts), *itertools.chain(*lists)], "<u4"
        ),
        samples.astype("<f4", copy=False),
    ]
    return b"".join([*(array.tobytes() for array in arrays), *texts])
