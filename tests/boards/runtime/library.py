"""libskd as `make install` leaves it, and skd.h through ctypes."""

import ctypes
import functools
import os
import subprocess
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char, c_char_p, c_float, c_int32, c_size_t, c_uint64, c_void_p

import numpy as np

from skdeploy.boards.runtime.portable import SOURCE_FOLDER
from tests.support.bundles import shared_file
from tests.support.needs import need

# A longer campaign: SKDEPLOY_FUZZ=50 pytest tests/boards/runtime
EFFORT = int(os.environ.get("SKDEPLOY_FUZZ", "1"))

FLAGS = {
    "plain": ["-O2"],
    "address": ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-O0", "-fsanitize=thread"],
}
# Zig's own -O0 would build its C library again, and add a sanitizer.
ZIG_UNOPTIMISED = ["-Xclang", "-O0"]
# A report must not look like a refusal, which exits with 1.
SANITIZER_OPTIONS = {f"{name}_OPTIONS": "exitcode=99" for name in ("ASAN", "UBSAN", "TSAN")}

INVALID, NO_MEMORY, UNREADABLE, DAMAGED, UNSUPPORTED, DEVICE_FAILED, TOO_LONG = range(-1, -8, -1)
IGNORE_STOPS, WITH_LOGITS, PREFILL_ONLY, NO_REUSE, NO_SPECULATION = 1, 2, 4, 8, 16
PROGRESS, TOKEN, END, TOOL_CALL = 1, 2, 3, 4
STOPPED, LENGTH, CANCELLED = 1, 2, 3


def output(*command, environment=None, **options):
    # Older sanitizers cannot place their shadow memory under a newer kernel's randomisation.
    done = subprocess.run(
        ["setarch", "--addr-no-randomize", *map(str, command)],
        env=os.environ | SANITIZER_OPTIONS | (environment or {}),
        capture_output=True,
        text=True,
        timeout=900,
        **options,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def make(build, *arguments):
    need("cc", "make", "setarch")
    output("make", "-s", "-j2", "-C", SOURCE_FOLDER, f"BUILD={build}", *arguments)


@functools.cache
def installed(kind="plain"):
    """The prefix that holds the library, built with one of `FLAGS`."""
    flags = f"CFLAGS={' '.join(FLAGS[kind])} -Werror"
    return shared_file(
        f"libskd-{kind}",
        lambda prefix: make(prefix / "build", "install", f"PREFIX={prefix}", flags),
    )


@functools.cache
def library():
    return ctypes.CDLL(installed() / "lib/libskd.so")


def _structure(*groups):
    """Each group is a type and the names of the next fields."""
    fields = [(name, type_) for type_, names in groups for name in names.split()]

    class Sized(ctypes.Structure):
        _fields_ = [("size", c_size_t), *fields]

        def __init__(self, **values):
            super().__init__(**{"size": ctypes.sizeof(self)} | values)

    return Sized


Error = _structure((c_char * 512, "message"))
Options = _structure(
    (c_char_p, "weights_path cache_dir cache_key"),
    (c_size_t, "cache_bytes threads"),
    (c_char_p, "vocabulary_path"),
)
Info = _structure((c_size_t, "vocab_size max_positions max_samples step_version cache_bytes"))
Request = _structure(
    (POINTER(c_int32), "ids"),
    (c_size_t, "id_count max_tokens flags"),
    (POINTER(c_int32), "forced_ids"),
    (c_size_t, "forced_count threads shared_count disk_megabytes stable_count"),
    (POINTER(c_float), "samples"),
    (c_size_t, "sample_count kept_samples prefill_threads"),
    (c_uint64, "seed"),
    (c_float, "temperature top_p min_p repetition_penalty presence_penalty frequency_penalty"),
    (c_size_t, "top_k"),
    (POINTER(c_int32), "suppressed_ids"),
    (c_size_t, "suppressed_count"),
    (POINTER(c_int32), "first_suppressed_ids"),
    (c_size_t, "first_suppressed_count alternative_count"),
    (c_char_p, "schema reply_form begun"),
)
Event = _structure(
    (c_int32, "kind finish token"),
    (POINTER(c_float), "logits"),
    (c_size_t, "position cached_count step_count"),
    (c_float, "logprob"),
    (c_void_p, "alternatives"),
    (c_size_t, "alternative_count"),
    (c_void_p, "text"),
    (c_size_t, "text_size"),
    (c_char_p, "result"),
    (c_size_t, "is_reasoning"),
    (c_char_p, "call_id call_name call_arguments"),
    (c_size_t, "prompt_count dropped_count"),
    (ctypes.c_double, "start_s end_s"),
)


class Refusal(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def call(name, *arguments):
    error = Error()
    if status := getattr(library(), f"skd_{name}")(*arguments, byref(error)):
        raise Refusal(status, error.message.decode())


def request(ids, forced=(), samples=(), **fields):
    def array(values, type_):
        return (type_ * len(values)).from_buffer_copy(np.array(values, type_))

    return Request(
        ids=array(ids, c_int32),
        id_count=len(ids),
        forced_ids=array(forced, c_int32),
        forced_count=len(forced),
        samples=array(samples, c_float),
        sample_count=len(samples),
        **fields,
    )


class Model:
    def __init__(self, handle):
        self.handle = handle

    @property
    def info(self):
        info = Info()
        call("model_get_info", self.handle, byref(info))
        return info


@contextmanager
def open_model(path, **options):
    texts = {key: os.fsencode(value) for key, value in options.items() if key != "cache_bytes"}
    handle = c_void_p()
    given = Options(threads=1, **options | texts)
    call("model_open", os.fsencode(path), byref(given), byref(handle))
    try:
        yield Model(handle)
    finally:
        library().skd_model_close(handle)


class Session:
    """`tokens`, `logits` and `event` are those of its last request, so far."""

    def __init__(self, model):
        self.handle, self.event, self._width = c_void_p(), Event(), model.info.vocab_size
        self.tokens, self.logits, self.is_running = [], [], False
        call("session_open", model.handle, byref(self.handle))

    def start(self, ids, flags=0, **fields):
        self.tokens, self.logits, self.is_running = [], [], False
        call("start", self.handle, byref(request(ids, flags=flags | WITH_LOGITS, **fields)))
        self.is_running = True

    def step(self):
        call("next", self.handle, byref(self.event))
        self.is_running = self.event.kind != END
        if self.event.kind == TOKEN:
            self.tokens.append(self.event.token)
            self.logits.append(np.ctypeslib.as_array(self.event.logits, [self._width]).copy())

    def finish(self):
        while self.is_running:
            self.step()
        return self

    def run(self, ids, max_tokens, flags=IGNORE_STOPS, **fields):
        self.start(ids, flags, max_tokens=max_tokens, **fields)
        return self.finish()

    def cancel(self):
        library().skd_cancel(self.handle)

    def reset(self):
        self.is_running = False
        library().skd_session_reset(self.handle)

    def close(self):
        library().skd_session_close(self.handle)
