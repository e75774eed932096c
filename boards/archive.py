"""Writing weights to an IREE parameter archive."""

import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ..export.primitives import Parameter
from ..export.progress import Progress


def write_archive(parameters: Collection[Parameter], path: Path, progress: Progress) -> None:
    """Holds one weight in memory at a time."""
    from iree.runtime import FileHandle, ParameterIndex  # Slow to import, and only builds need it.

    total = sum(parameter.type.nbytes for parameter in parameters)
    index = ParameterIndex()
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        handle = FileHandle.wrap_fd(spool.fileno())
        for parameter in parameters:
            progress("Packing weights", spool.tell(), total)
            index.add_from_file_handle(parameter.name, handle, parameter.type.nbytes, spool.tell())
            spool.write(np.ascontiguousarray(parameter.read()).reshape(-1).view(np.uint8).data)
        spool.flush()
        index.create_archive_file(str(path))
    progress("Packing weights", total, total)
