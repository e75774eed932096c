"""From a bundle and a device's name to a `Deployment` that has been checked."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from platformdirs import user_cache_path

from ...boards.facts import Facts, gather_facts
from ...export.arguments import checked
from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from ..bundles.bundle import MANIFEST, Bundle, FileEntry, read_manifest
from ..device.check import Check
from ..device.deployment import Deployment
from ..device.runners import PORTABLE, find_program, iree_runner_on, pick_runner
from ..device.tuning import ask_tuned_threads
from ..transport import NO_PUSH, LocalTransport, Transport, open_transport
from .releases import Index, Release, Store, StoredFile


@checked
def connect(
    bundle: Bundle | str | Path | None,
    device: str = "local",
    *,
    kind: str = "language",
    remote_dir: str | None = None,
    runner: str | Path | None = None,
    follow_rollback: bool = False,
    check: bool = True,
    accept_host_key: bool = False,
    password: str | None = None,
    progress: Progress = silent,
) -> Deployment:
    """Get ready to run `bundle` on `device`, where it must be the live release if that is a board.

    With no `bundle`, the board's live release of this `kind` is used. With `follow_rollback`, a
    bundle that was rolled back gives way to the live release. That is then the deployment's
    `bundle`. `check=False` skips the checks and the known-answer test.
    """
    if bundle is None and device in NO_PUSH:
        raise SkdeployError(f"`{device}` has no releases, so it needs a bundle.")
    runner = str(runner) if runner else None
    opened = bundle if bundle is None or isinstance(bundle, Bundle) else Bundle.open(bundle)
    profile = opened.manifest.profile if opened else None
    transport = open_transport(
        device, profile=profile, accept_host_key=accept_host_key, password=password
    )
    with ExitStack() as on_failure:
        on_failure.enter_context(transport)
        check_files = None
        if opened and isinstance(transport, LocalTransport):
            deployment = deploy_in_place(opened, transport, runner, progress)
        else:
            store = Store(transport, remote_dir)
            index, facts = store.ask_index(), store.ask_facts()
            release = live_release(store, index(), opened, kind, follow_rollback)
            if opened and release.id != opened.id:
                progress(f"{device} was rolled back; using its live release {release.id}", 0, 0)
            if not opened or release.id != opened.id:
                opened = fetch_bundle(store, release)
            deployment = deploy_release(store, release, opened, facts())
            _use_runner(deployment, store, release, runner, progress)
            check_files = _ask_files(store, release, opened)
        on_failure.callback(deployment.close)
        # These share one round trip.
        checking, tuned = Check(deployment) if check else None, ask_tuned_threads(deployment)
        if check_files:
            check_files()
        deployment.tuned_threads = tuned()
        if checking:
            checking.run(progress=progress)
            transport.flush()
        on_failure.pop_all()
    return deployment


def deploy_release(store: Store, release: Release, bundle: Bundle, facts: Facts) -> Deployment:
    """The deployment of a release whose files are on the board, live or not."""
    paths = {file.name: file.path for file in _device_files(release, bundle)}
    runner = release.runner if isinstance(release.runner, str) else store.path(release.runner)
    cache_dir = f"{store.root}/cache"
    return Deployment(
        bundle,
        store.transport,
        facts,
        runner,
        store.root,
        paths,
        cache_dir,
        runner_protocol=release.runner_protocol,
    )


def fetch_bundle(store: Store, release: Release) -> Bundle:
    """A release's manifest and text files, copied from the board. The weights stay there."""
    folder = user_cache_path("skdeploy") / "releases" / release.id
    files = {file.name: file for file in release.bundle_files}
    _fetch(store, files[MANIFEST], folder)
    manifest = read_manifest(folder)
    for name in files.keys() - {MANIFEST, *manifest.device_files}:
        _fetch(store, files[name], folder)
    return Bundle(folder, manifest)


def _fetch(store: Store, file: StoredFile, folder: Path) -> None:
    path = folder / file.name
    if path.is_file() and FileEntry.of(path).sha256 == file.sha256:
        return
    data = store.transport.read(store.path(file))
    if hashlib.sha256(data).hexdigest() != file.sha256:
        raise SkdeployError(f"{file.name} is damaged on {store}. Push its bundle again.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
        partial.write(data)
    Path(partial.name).replace(path)


def deploy_in_place(
    bundle: Bundle, transport: Transport, runner: str | None, progress: Progress
) -> Deployment:
    facts = gather_facts(transport.run, str(bundle.folder))
    program, protocol = pick_runner(
        transport, facts, bundle.manifest.profile, runner, progress=progress
    )
    paths = {name: name for name in bundle.device_files}
    cache_dir = user_cache_path("skdeploy") / "devices" / transport.name
    return Deployment(
        bundle,
        transport,
        facts,
        str(program),
        str(bundle.folder),
        paths,
        str(cache_dir),
        runner_protocol=protocol,
    )


def live_release(
    store: Store, index: Index, bundle: Bundle | None, kind: str, follow_rollback: bool
) -> Release:
    kind = bundle.manifest.kind if bundle else kind
    if not index.releases.get(kind):
        raise SkdeployError(f"{store} has no {kind} release. Run `skdeploy push` first.")
    live = index.releases[kind][0]
    if bundle is None:
        return live
    was_rolled_back = bundle.id in index.rolled_back.get(kind, [])
    if live.id != bundle.id and not (follow_rollback and was_rolled_back):
        raise SkdeployError(
            f"The live release on {store} is {live.id} ({live.model}, {live.weights}), not the "
            f"bundle {bundle.id} in {bundle.folder}. Run `skdeploy push`, name that release's "
            "bundle with --bundle, or choose another --device, such as local."
        )
    return live


def _use_runner(
    deployment: Deployment, store: Store, release: Release, runner: str | None, progress: Progress
) -> None:
    if not runner or runner == release.runner_choice:
        return
    if runner == PORTABLE and release.runner_protocol:
        return
    program: str | None
    if runner == "iree":
        stored = {file.sha256: store.path(file) for file in release.files}
        program = iree_runner_on(deployment.transport, deployment.facts, stored, progress)
    elif not (program := find_program(deployment.transport, runner)):
        raise SkdeployError(
            f"The runner {runner} is not a program on {deployment.transport.name}. "
            f"Bring it with `skdeploy push --runner {runner}`."
        )
    deployment.runner, deployment.runner_protocol = program, 0


def _ask_files(store: Store, release: Release, bundle: Bundle) -> Callable[[], None]:
    """Holds the files that a run needs, and returns a function that refuses damaged ones."""
    needed = _device_files(release, bundle)
    if isinstance(release.runner, StoredFile):
        needed.append(release.runner)
    store.hold(needed)
    answer = store.ask_faults(needed, "quick")

    def check_files() -> None:
        if faults := answer():
            raise SkdeployError(
                f"The live release on {store} is damaged: {', '.join(faults)}. "
                "Run `skdeploy push` to repair it, or `skdeploy rollback`."
            )

    return check_files


def _device_files(release: Release, bundle: Bundle) -> list[StoredFile]:
    return [file for file in release.bundle_files if file.name in bundle.device_files]
