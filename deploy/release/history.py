"""What is on a board, and going back to what was there before."""

from dataclasses import dataclass

from ...boards.facts import gather_facts
from ...export.arguments import checked
from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from ..device.check import Check
from ..transport import NO_PUSH, open_transport
from .connection import deploy_release, fetch_bundle
from .releases import Release, Store


@dataclass(frozen=True)
class ReleaseStatus:
    id: str
    kind: str
    live: bool
    model: str
    board: str
    weights: str
    pushed_at: str
    bytes: int
    faults: tuple[str, ...] = ()
    """Its missing or damaged files."""


@checked
def status(
    device: str,
    *,
    remote_dir: str | None = None,
    accept_host_key: bool = False,
    password: str | None = None,
    progress: Progress = silent,
) -> list[ReleaseStatus]:
    """The releases on `device`, each kind's live one first. Every file is hashed on the board."""
    if device in NO_PUSH:
        return []
    with open_transport(device, accept_host_key=accept_host_key, password=password) as transport:
        return list_releases(Store(transport, remote_dir), progress)


def list_releases(store: Store, progress: Progress) -> list[ReleaseStatus]:
    histories = store.read_index().releases.values()
    progress(f"Checking the files on {store.transport.name}", 0, 0)
    return [
        _status(store, release, live=release is history[0])
        for history in histories
        for release in history
    ]


@checked
def rollback(
    device: str,
    *,
    kind: str | None = None,
    remote_dir: str | None = None,
    accept_host_key: bool = False,
    password: str | None = None,
    progress: Progress = silent,
) -> ReleaseStatus:
    """Check the previous release, and make it live. `kind` says whose, if there are several."""
    if device in NO_PUSH:
        raise SkdeployError(
            f"`{device}` runs a bundle where it lies, and has no releases to roll back. "
            "Name a board with --device."
        )
    with open_transport(device, accept_host_key=accept_host_key, password=password) as transport:
        store = Store(transport, remote_dir)
        _kind_to_roll_back(store, store.read_index().releases, kind)
        store.lock()
        index = store.read_index()
        kind = _kind_to_roll_back(store, index.releases, kind)
        live, previous = index.releases[kind][:2]
        progress(f"Checking release {previous.id} on {device}", 0, 0)
        result = _status(store, previous, live=True)
        if result.faults:
            raise SkdeployError(
                f"The previous release on {store} is damaged: {', '.join(result.faults)}. "
                f"{live.id} stays live. Push the earlier bundle again instead."
            )
        facts = gather_facts(transport.run, store.root)
        deployment = deploy_release(store, previous, fetch_bundle(store, previous), facts)
        Check(deployment, again=True).run(progress=progress)
        # Its files stay until the next push, so pushing the same bundle again copies nothing.
        index.releases[kind].remove(live)
        index.rolled_back.setdefault(kind, []).append(live.id)
        store.write_index(index)
        return result


def _kind_to_roll_back(store: Store, releases: dict[str, list[Release]], kind: str | None) -> str:
    kinds = [name for name, history in releases.items() if history[1:] and kind in (None, name)]
    if not kinds:
        wanted = f"{kind} release" if kind else "release"
        raise SkdeployError(
            f"{store} has no earlier {wanted} to roll back to. `skdeploy status` shows what it has."
        )
    if len(kinds) > 1:
        raise SkdeployError(
            f"{store} can roll back its {' or its '.join(kinds)} release. "
            "Say which by naming a bundle of that kind with --bundle."
        )
    return kinds[0]


def _status(store: Store, release: Release, *, live: bool) -> ReleaseStatus:
    return ReleaseStatus(
        id=release.id,
        kind=release.kind,
        live=live,
        model=release.model,
        board=release.board,
        weights=release.weights,
        pushed_at=release.pushed_at,
        bytes=sum(file.size for file in release.files),
        faults=tuple(store.ask_faults(release.files, "full")()),
    )
