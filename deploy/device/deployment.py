"""A bundle on a device, ready to run."""

import io
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from shlex import join
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...boards.checks import Problem
from ...boards.facts import Facts
from ...export.errors import SkdeployError
from ..bundles.bundle import MODULE, PARAMETERS, Bundle, read_manifest
from ..transport import LocalTransport, Transport
from ..transport.base import Closing
from .invocation import Invocation
from .runners import device_flags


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
        # Page faults are a third of a saved cache's loading time. Other runs leave their buffers
        # mostly untouched, and huge pages would make those resident.
        loads_cache = self.bundle.manifest.kind == "language" and inputs[0].startswith("@")
        return Invocation(
            self.transport,
            command,
            folder=self.folder,
            cache_dir=self.cache_dir,
            measure_memory=measure_memory,
            huge_pages=loads_cache,
        )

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
            with suppress(SkdeployError):
                self.transport.run(join(["rm", "-f", *inputs, *outputs]))

    def close(self) -> None:
        self.transport.close()

    def _refuse_if_rebuilt(self) -> None:
        """A board keeps the files of a release that is in use; a bundle's own folder does not."""
        if isinstance(self.transport, LocalTransport) and (
            read_manifest(self.bundle.folder).id != self.bundle.manifest.id
        ):
            raise SkdeployError(f"{self.bundle.folder} was built again while in use. Start anew.")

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
