"""KV caches of shared prompt prefixes, kept on the device between runs.

An entry is KEY.npy and its checksum, KEY.sum. It is written once, and using it writes nothing.
"""

import hashlib
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from shlex import quote

import numpy as np

from ..device.deployment import Deployment
from ..transport.base import CommandError

DEFAULT_BUDGET_MB = 256

_FORMAT = "prefix-1"
_LISTED_FILE = re.compile(
    r"^-\S+ +\d+ +\d+ +\d+ +(\d+) .* ([0-9a-f]{32})\.(?:npy|\w+\.part)$", re.M
)
# The sum guards against damage, not tampering. cksum is the fastest, but BusyBox may lack it.
_CHECKSUM = 'checksum() { { cksum || md5sum; } <"$1" 2>/dev/null; }'


class PrefixCache:
    def __init__(self, deployment: Deployment, *, budget_mb: int = DEFAULT_BUDGET_MB) -> None:
        self._deployment = deployment
        self._folder = f"{deployment.cache_dir}/prefixes"
        self._budget = budget_mb << 20

    def path(self, ids: Sequence[int]) -> str:
        """Where on the device the state for exactly these ids belongs."""
        return f"{self._stem(ids)}.npy"

    def holds(self, ids: Sequence[int]) -> bool:
        """Whether that file exists and is undamaged."""
        stem = quote(self._stem(ids))
        with suppress(CommandError):
            self._run(f'read -r sum <{stem}.sum && [ "${{sum:-none}}" = "$(checksum {stem}.npy)" ]')
            return True
        return False

    def store(self, ids: Sequence[int], source: str) -> bool:
        """Copy in a state file that is on the device. False if the budget or the disk forbids."""
        stem = quote(self._stem(ids))
        part = f"{stem}.{secrets.token_hex(4)}.part"
        with suppress(CommandError):
            size = int(self._run(f"ls -ln {quote(source)}").split()[4])
            if size > self._budget:
                return False
            self.discard(ids)
            self._make_room(size)
            self._run(
                f"sum=$(checksum {quote(source)}) && cat {quote(source)} >{part} && "
                f'[ "$sum" = "$(checksum {part})" ] && echo "$sum" >{stem}.sum && '
                f"mv {part} {stem}.npy || {{ rm -f {part} {stem}.sum; exit 1; }}"
            )
            return True
        return False

    def discard(self, ids: Sequence[int]) -> None:
        with suppress(CommandError):
            self._remove(self._stem(ids))

    def _make_room(self, size: int) -> None:
        """Remove the oldest entries, of any bundle, until `size` more bytes fit the budget."""
        folder = quote(self._folder)
        newest_first = self._run(f"mkdir -p {folder} && LC_ALL=C ls -lnt {folder}/")
        for file_size, key in _LISTED_FILE.findall(newest_first):
            size += int(file_size)
            if size > self._budget:
                self._remove(f"{self._folder}/{key}")

    def _remove(self, stem: str) -> None:
        self._run(f"rm -f {quote(stem)}.sum {quote(stem)}.npy {quote(stem)}.*.part")

    def _stem(self, ids: Sequence[int]) -> str:
        key = hashlib.sha256(f"{_FORMAT} {self._deployment.bundle.id} ".encode())
        key.update(np.asarray(ids, "<i4").tobytes())
        return f"{self._folder}/{key.hexdigest()[:32]}"

    def _run(self, command: str) -> str:
        return self._deployment.transport.run(f"{_CHECKSUM}\n{command}")
