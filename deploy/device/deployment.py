"""A bundle on a device, ready to run."""

import io
import itertools
import secrets
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from shlex import join
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...boards.checks import Problem
from ...boards.facts import Facts
from ...boards.gpu_checks import INCOHERENT_MEMORY
from ...export.arguments import checked
from ...export.errors import SkdeployError
from ..bundles.bundle import MANIFEST, MODULE, PARAMETERS, VOCABULARY, Bundle, refuse_if_rebuilt
from ..transport import LocalTransport, Transport
from ..transport.base import Closing
from .failures import RunnerError
from .invocation import Invocation
from .runners import device_flags
from .runtime import PROTOCOL_VERSION, Runtime


@dataclass
class Deployment(Closing):
    """Made by `connect`. Closing it ends its runners and removes `scratch_dir`."""

    bundle: Bundle
    transport: Transport
    facts: Facts
    runner: str
    folder: str
    """Where the runner starts. IREE takes an `@` in a module's path for a separator."""
    paths: dict[str, str]
    """Each of the bundle's device files, relative to `folder`."""
    cache_dir: str
    """Persists on the device, shared by its bundles. It may be missing or read-only."""
    warnings: list[Problem] = field(default_factory=list)
    runner_protocol: int = 0
    """The version of `skd connect` that the runner speaks; 0 if it is not our runtime."""
    tuned_threads: tuple[int, int] | None = None
    """For decode and for prefill, if `bench --tune` has measured them on this device."""

    def __post_init__(self) -> None:
        self._runtime: Runtime | None = None
        self._runtime_lock = threading.Lock()
        self._is_closed = False
        self._session_numbers = itertools.count(1)
        self._manifest_stamp: tuple[int, int] | None = None

    @property
    def is_resident(self) -> bool:
        """Whether one process of our runtime serves every request, or else each starts a runner."""
        return self.runner_protocol == PROTOCOL_VERSION and self.bundle.manifest.step_version > 0

    @property
    def known_cause(self) -> str | None:
        """Explains wrong or missing tokens, if checking the device found what leads to them."""
        causes = (problem for problem in self.warnings if problem.code == INCOHERENT_MEMORY)
        return next((f"This is the cause: {problem}" for problem in causes), None)

    def runtime(self) -> Runtime:
        """The resident process. It starts on first use, and again if it has died or was ended."""
        self._refuse_if_rebuilt()
        with self._runtime_lock:
            if self._is_closed:
                raise RunnerError(f"The connection to {self.transport.name} was closed.")
            if self._runtime and self._runtime.has_ended:
                self._runtime.close()
                self._runtime = None
            if self._runtime is None:
                self._runtime = Runtime(self.transport, self._runtime_command(), self.folder)
                weakref.finalize(self, self._runtime.abandon)
            return self._runtime

    def end_runtime(self) -> None:
        """Frees the resident process's memory, with every session's cache."""
        with self._runtime_lock:
            runtime, self._runtime = self._runtime, None
        if runtime:
            runtime.close()

    def new_session_number(self) -> int:
        return next(self._session_numbers)

    @property
    def scratch_dir(self) -> str:
        """On the device, in RAM where possible; removed on close or when the link drops."""
        return self.transport.session.scratch_dir

    def read(self, path: str) -> bytes:
        return self.transport.read(path)

    def start(
        self,
        function: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        *,
        threads: int | None = None,
        measure_memory: bool = False,
    ) -> Invocation:
        """Start the runner with these `--input` and `--output` values.

        At most one input may read `@/dev/stdin`. Measuring memory costs some speed.
        """
        self._refuse_if_rebuilt()
        parameters = self.paths.get(PARAMETERS)
        command = [
            self.runner,
            f"--module={self.paths[MODULE]}",
            "--module_mode=mmap",
            *device_flags(self.bundle.manifest.profile, self.facts, threads),
            *([f"--parameters=model={parameters}"] if parameters else []),
            f"--function={function}",
            *(f"--input={value}" for value in inputs),
            *(f"--output={value}" for value in outputs),
        ]
        return Invocation(
            self.transport,
            command,
            folder=self.folder,
            cache_dir=self.cache_dir,
            measure_memory=measure_memory,
        )

    @checked
    def call(
        self, function: str, arrays: Sequence[NDArray[Any]], *, threads: int | None = None
    ) -> list[NDArray[Any]]:
        """Run one of the bundle's functions on `arrays`, and fetch all its results."""
        self._check_inputs(function, arrays)
        stem = f"{self.scratch_dir}/{secrets.token_hex(6)}"
        inputs = [f"{stem}.in{index}.npy" for index in range(len(arrays))]
        outputs = [f"{stem}.out{index}.npy" for index in range(self._result_count(function))]
        try:
            for path, array in zip(inputs, arrays, strict=True):
                encoded = io.BytesIO()
                np.save(encoded, np.asarray(array, order="C"), allow_pickle=False)
                self.transport.write(path, encoded.getvalue())
            sources, sinks = ([f"@{path}" for path in paths] for paths in (inputs, outputs))
            with self.start(function, sources, sinks, threads=threads) as invocation:
                invocation.wait()
            return [np.load(io.BytesIO(self.read(path))) for path in outputs]
        finally:
            self.discard([*inputs, *outputs])

    def discard(self, paths: Sequence[str]) -> None:
        """Removes files from `scratch_dir`. After Ctrl-C that waits for the next command."""
        removal = self.transport.ask(join(["rm", "-f", *paths]))
        if not isinstance(sys.exception(), KeyboardInterrupt):
            with suppress(SkdeployError):  # The folder goes with the connection anyway.
                removal()

    def close(self) -> None:
        self._is_closed = True
        # The transport first: on a board it ends every process at once, even in a long step.
        self.transport.close()
        self.end_runtime()

    def _runtime_command(self) -> list[str]:
        manifest, parameters = self.bundle.manifest, self.paths.get(PARAMETERS)
        return [
            *(self.runner, "connect", f"--protocol={PROTOCOL_VERSION}"),
            *(f"--steps={manifest.step_version}", f"--model={self.paths[MODULE]}"),
            *([f"--weights={parameters}"] if parameters else []),
            *([f"--vocabulary={self.paths[VOCABULARY]}"] if VOCABULARY in self.paths else []),
            *(f"--cache-dir={self.cache_dir}", f"--cache-key={manifest.id}"),
        ]

    def _refuse_if_rebuilt(self) -> None:
        """A board keeps the files of a release that is in use; a bundle's own folder does not."""
        if not isinstance(self.transport, LocalTransport):
            return
        stamp = None
        with suppress(OSError):
            status = (self.bundle.folder / MANIFEST).stat()
            stamp = (status.st_ino, status.st_ctime_ns)
        if stamp and stamp == self._manifest_stamp:
            return
        refuse_if_rebuilt(self.bundle.folder, self.bundle.id)
        self._manifest_stamp = stamp

    def _check_inputs(self, function: str, arrays: Sequence[NDArray[Any]]) -> None:
        """The module would read out of bounds where two inputs disagree on an extent."""
        if described := self.bundle.manifest.details.get("inputs", {}).get(function):
            from ...export.evaluation import bind_dims  # Text runs need not load the tracer.
            from ...export.shapes import TensorType

            bind_dims([*map(TensorType.described, described)], [*map(np.asarray, arrays)])

    def _result_count(self, function: str) -> int:
        entries = self.bundle.manifest.entries
        if function not in entries:
            raise SkdeployError(
                f"The bundle has no function {function!r}. It has: {', '.join(entries)}."
            )
        return entries[function].partition("->")[2].count("tensor<")
