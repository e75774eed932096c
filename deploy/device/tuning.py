"""The thread counts that `bench --tune` found, which are kept on the device."""

import re
from collections.abc import Callable
from shlex import quote

from .deployment import Deployment


def _path(deployment: Deployment) -> str:
    """A new fine-tune of the same model gets the same counts."""
    manifest = deployment.bundle.manifest
    return f"{deployment.cache_dir}/threads/{manifest.weights}-{manifest.bytes_per_token}"


def ask_tuned_threads(deployment: Deployment) -> Callable[[], tuple[int, int] | None]:
    answer = deployment.transport.ask(f"cat {quote(_path(deployment))} 2>/dev/null; true")

    def counts() -> tuple[int, int] | None:
        found = re.fullmatch(r"([1-9]\d?) ([1-9]\d?)\n", answer())
        return (int(found[1]), int(found[2])) if found else None

    return counts


def store_tuned_threads(deployment: Deployment, decode: int, prefill: int) -> None:
    path = _path(deployment)
    folder = quote(path.rpartition("/")[0])
    deployment.transport.run(f"mkdir -p {folder} && echo {decode} {prefill} >{quote(path)}")
    deployment.tuned_threads = decode, prefill
