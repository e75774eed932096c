"""Copy a bundle to boards, check it there, and make it live."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from ...boards.checks import Problem, check_board, check_folder, refuse
from ...boards.facts import Facts
from ...export.arguments import checked
from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from ..bundles.bundle import MANIFEST, Bundle, FileEntry
from ..device.check import Check
from ..device.runners import Runner, pick_runner
from ..transport import NO_PUSH, CommandError, LinkError, open_transport
from .connection import connect, deploy_release
from .releases import PROGRAM, RUNNER, Index, Release, Store, StoredFile

KEPT_RELEASES = 2
"""The live one, and one to roll back to."""


@dataclass(frozen=True)
class PushResult:
    device: str
    release: str
    """The bundle's id."""
    remote_dir: str | None = None
    """Absolute; None for a device that needs no push."""
    previous: str | None = None
    """The release that `rollback` returns to."""
    sent_bytes: int = 0
    warnings: tuple[Problem, ...] = ()
    error: SkdeployError | None = None
    """Why the release did not go live. Only `push_all` sets it; `push` raises."""


@checked
def push(
    bundle: Bundle | str | Path,
    device: str,
    *,
    remote_dir: str | None = None,
    runner: str | Path | None = None,
    accept_host_key: bool = False,
    password: str | None = None,
    progress: Progress = silent,
) -> PushResult:
    """Make `bundle` the live release on `device`.

    If this fails, the one before it still is, unless the error speaks of the switch.
    """
    [result] = push_all(
        bundle,
        [device],
        remote_dir=remote_dir,
        runner=runner,
        accept_host_key=accept_host_key,
        password=password,
        progress=progress,
    )
    if result.error:
        raise result.error
    return result


@checked
def push_all(
    bundle: Bundle | str | Path,
    devices: Sequence[str],
    *,
    remote_dir: str | Mapping[str, str | None] | None = None,
    runner: str | Path | None = None,
    accept_host_key: bool = False,
    password: str | None = None,
    progress: Progress = silent,
) -> list[PushResult]:
    """Push to all the devices at once. One's failure does not stop the others.

    `remote_dir` is one folder for all, or a folder by device.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
    names, choice = list(dict.fromkeys(devices)), str(runner) if runner else None
    folders = remote_dir if isinstance(remote_dir, Mapping) else dict.fromkeys(names, remote_dir)
    stores: dict[str, Store] = {}
    results: dict[str, PushResult] = {}

    def push_to(device: str) -> PushResult:
        try:
            if device in NO_PUSH:
                return _check_in_place(bundle, device, choice, progress)
            return _push(stores[device], bundle, choice, progress)
        except SkdeployError as error:
            return PushResult(device, bundle.id, error=error)

    # On Ctrl-C the links close first, which ends the workers that the pool then waits for.
    with ThreadPoolExecutor(max(len(names), 1)) as pool, ExitStack() as links:
        # One at a time, and before any progress is shown: logging in may ask questions.
        for device in (name for name in names if name not in NO_PUSH):
            try:
                opened = open_transport(device, accept_host_key=accept_host_key, password=password)
                stores[device] = Store(links.enter_context(opened), folders.get(device))
            except SkdeployError as error:
                results[device] = PushResult(device, bundle.id, error=error)
        reached = [name for name in names if name not in results]
        results.update(zip(reached, pool.map(push_to, reached), strict=True))
    return [results[name] for name in names]


def _check_in_place(
    bundle: Bundle, device: str, runner: str | None, progress: Progress
) -> PushResult:
    with connect(bundle, device, runner=runner, check=False, progress=progress) as deployment:
        Check(deployment, again=True).run(progress=progress)
        deployment.transport.flush()
        return PushResult(device, bundle.id, warnings=tuple(deployment.warnings))


def _push(store: Store, bundle: Bundle, choice: str | None, progress: Progress) -> PushResult:
    transport, manifest = store.transport, bundle.manifest
    progress(f"Checking {transport.name}", 0, 0)
    # The commands that `ask` share a round trip with the next one that is waited for.
    first_index, facts = store.ask_index(), store.ask_facts()()
    refuse(
        check_board(facts, manifest.profile, memory_bytes=manifest.memory_bytes()), transport.name
    )
    runner = pick_runner(transport, facts, manifest.profile, choice, progress=progress)
    release, sources = _describe(bundle, runner, choice)

    first_index()  # A folder that is not ours is refused before anything is written to it.
    deployment = deploy_release(store, release, bundle, facts)
    is_locked = store.ask_lock()
    asked = store.ask_index(), store.ask_states(list(sources), "full")
    check = Check(deployment, again=True)
    if not is_locked():
        store.lock()
        asked = store.ask_index(), store.ask_states(list(sources), "full")
        check = Check(deployment, again=True)
    index, states = asked[0](), asked[1]()
    offsets = {
        file: uploaded if uploaded <= file.size else 0
        for file, (state, uploaded) in zip(sources, states, strict=True)
        if state != "ok"
    }
    program = release.standalone_runner
    needed = sum(file.size - at for file, at in offsets.items())
    if program and program in offsets:
        needed += program.size  # for its copy
    _make_room(store, index, release, needed, facts)
    sent_bytes = _upload(store, sources, offsets, progress)

    if offsets:  # Its runner may not have been there to answer.
        check = Check(deployment, again=True)
    try:
        check.run(progress=progress)
    except SkdeployError as error:
        raise type(error)(f"{error}\nThe release did not go live.") from error
    earlier = [old for old in index.releases.get(release.kind, []) if old.id != release.id]
    index.releases[release.kind] = [release, *earlier][:KEPT_RELEASES]
    index.rolled_back.pop(release.kind, None)
    confirm, contents = store.ask_write_index(index, program), store.ask_contents()
    if not confirm():
        message = f"{store.root}/{PROGRAM} is not skdeploy's, and was left alone."
        remedy = "To run models on the board itself, move it away and push again."
        deployment.warnings.append(Problem("foreign-program", message, remedy, fatal=False))
    try:
        store.prune(index.files, contents())
    except (CommandError, LinkError) as error:
        message = f"The release is live, but older files were not removed. {error}"
        remedy = "The next push removes them."
        deployment.warnings.append(Problem("not-pruned", message, remedy, fatal=False))
    previous = earlier[0].id if earlier else None
    warnings = tuple(deployment.warnings)
    return PushResult(transport.name, release.id, store.root, previous, sent_bytes, warnings)


def _describe(
    bundle: Bundle, runner: Runner, choice: str | None
) -> tuple[Release, dict[StoredFile, Path]]:
    """The release's record, and where each of its files comes from."""
    manifest = bundle.manifest
    entries = {MANIFEST: FileEntry.of(bundle.folder / MANIFEST), **manifest.files}
    sources = {
        StoredFile(name=name, **entry.model_dump()): bundle.folder / name
        for name, entry in entries.items()
    }
    bundle_files = tuple(sources)
    stored_runner: StoredFile | str = str(runner.program)
    if isinstance(runner.program, Path):
        stored_runner = StoredFile(name=RUNNER, **FileEntry.of(runner.program).model_dump())
        sources[stored_runner] = runner.program
    release = Release(
        id=bundle.id,
        kind=manifest.kind,
        model=manifest.model,
        board=manifest.profile.name,
        weights=manifest.weights,
        pushed_at=datetime.now(UTC).isoformat(timespec="seconds"),
        bundle_files=bundle_files,
        runner=stored_runner,
        runner_choice=choice,
        runner_protocol=runner.protocol,
        runner_is_standalone=runner.protocol > 0,
    )
    return release, sources


def _make_room(store: Store, index: Index, release: Release, needed: int, facts: Facts) -> None:
    """If the disk is short, delete abandoned uploads, then the release that this push retires."""

    def shortage(freed: int = 0) -> list[Problem]:
        return list(check_folder(facts, needed - freed))

    def prune() -> Facts:
        store.prune(keep=[*index.files, *release.files])
        return store.ask_facts()()

    if shortage():
        facts = prune()
    history = index.releases.get(release.kind, [])
    if shortage() and history and release.id not in (old.id for old in history):
        slim = index.model_copy(update={"releases": index.releases | {release.kind: history[:1]}})
        retired = set(index.files) - {*slim.files, *release.files}
        if not shortage(sum(file.size for file in retired)):
            index.releases = slim.releases
            store.write_index(index, is_switch=False)
            facts = prune()
    refuse(shortage(), store.transport.name)


def _upload(
    store: Store,
    sources: dict[StoredFile, Path],
    offsets: dict[StoredFile, int],
    progress: Progress,
) -> int:
    """Send the rest of each file in `offsets`, and return how many bytes that took."""
    total = sum(file.size for file in offsets)
    done = sent = 0

    def report(before: int, position: int) -> None:
        progress(f"Copying to {store.transport.name}", before + position, total)

    for file, resume_at in offsets.items():
        # What an earlier push left may be damaged, so a resumed upload gets a second try.
        for offset in dict.fromkeys([resume_at, 0]):
            sent += file.size - offset
            if store.upload(file, sources[file], offset, partial(report, done)):
                break
        else:
            raise SkdeployError(
                f"{file.name} arrived damaged on {store.transport.name}. Push again; if it "
                f"recurs, {sources[file]} is being changed or the board's storage is failing."
            )
        done += file.size
        report(done, 0)
    return sent
