"""One run of a module's function on a device."""

import re
import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...export.errors import SkdeployError
from ..transport.base import Closing, Transport, script
from .failures import explain_failure

_TRACE_HEADER = re.compile(r"=== (.*) ===")
_TENSOR = re.compile(r"(?:\d+x)*([a-z]+)\d+=(.*)")
_PEAK_MEMORY = re.compile(rb"VmHWM:\s*(\d+) kB")
_SAMPLE_SECONDS = 0.02
_KEPT_MESSAGES = 20


@dataclass(frozen=True)
class Trace:
    """A tensor that the module reported while it ran."""

    key: str
    values: NDArray[Any]
    """Flattened."""
    time: float
    """`time.perf_counter()` when it reached this computer."""


class Invocation(Closing):
    """A runner on the device. Closing this, or losing the link, ends that process."""

    def __init__(
        self,
        transport: Transport,
        command: Sequence[str],
        *,
        folder: str = ".",
        cache_dir: str = "",
        measure_memory: bool = False,
    ) -> None:
        self.peak_memory: int | None = None
        """The runner's peak resident bytes so far, if it was started with `measure_memory`."""
        self._device = transport.name
        self._key: str | None = None
        self._partial_line = b""
        self._messages: deque[str] = deque(maxlen=_KEPT_MESSAGES)
        self._closed = False
        note = f"{transport.session.scratch_dir}/runner.{secrets.token_hex(6)}"
        sample = _SAMPLE_SECONDS if measure_memory else ""
        watched = script("invoke", folder=folder, note=note, sample=sample, cache=cache_dir)
        self._process = transport.start(f"set -- {transport.program_line(command)}\n{watched}")

    def send(self, data: bytes) -> None:
        """Write to the runner's stdin. If it has already failed, `traces` says why."""
        self._process.send(data)

    def traces(self) -> Iterator[Trace]:
        """Each trace as it arrives, until the runner ends. Raises if the runner fails."""
        for printed, errors in self._process.output():
            now = time.perf_counter()
            if readings := _PEAK_MEMORY.findall(printed):
                self.peak_memory = max(self.peak_memory or 0, int(readings[-1]) * 1024)
            *lines, self._partial_line = (self._partial_line + errors).split(b"\n")
            for line in lines:
                if trace := self._parse(line.decode(errors="replace"), now):
                    yield trace
        if status := self._process.wait():
            messages = [*self._messages, self._partial_line.decode(errors="replace")]
            raise explain_failure(self._device, status, "\n".join(messages).strip())

    def wait(self) -> None:
        """Let the runner finish. Raises if it fails."""
        for _ in self.traces():
            pass

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with self._process, suppress(SkdeployError):
            self._process.close_input()
            # Its output ends once it is dead, so the next run finds its memory free.
            for _ in self._process.output():
                pass
            self._process.wait()

    def _parse(self, line: str, now: float) -> Trace | None:
        if header := _TRACE_HEADER.fullmatch(line):
            self._key = header[1]
        elif not line:
            self._key = None
        elif self._key is not None and (tensor := _TENSOR.fullmatch(line)):
            numbers = tensor[2].replace("[", " ").replace("]", " ").split()
            dtype = np.float32 if "f" in tensor[1] else np.int64
            return Trace(self._key, np.array(numbers, dtype), now)
        else:
            self._messages.append(line)
        return None
