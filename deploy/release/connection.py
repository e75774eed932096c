"""From a bundle and a device's name to a `Deployment` that has been checked."""

import hashlib
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from shlex import join, quote

from platformdirs import user_cache_path

from ...boards.checks import check_cpu, check_memory, refuse
from ...boards.drivers import DUMP_DEVICES, VulkanDevice, parse_vulkan_devices
from ...boards.facts import Facts, gather_facts
from ...boards.gpu_checks import check_gpu
from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from ..bundles.bundle import MANIFEST, Bundle, FileEntry, read_manifest
from ..device.deployment import Deployment
from ..device.failures import explain_failure
from ..device.runners import find_program, pick_runner
from ..device.selftest import self_test
from ..transport import CommandError, LocalTransport, Transport, open_transport
from .releases import Release, Store, StoredFile

_REMEMBERED_CHECKS = 64
_ELSEWHERE = "If it is for a board, `skdeploy push --device` it there, or use --device emulator."


def connect(
    bundle: Bundle | str | Path,
    device: str = "local",
    *,
    remote_dir: str | None = None,
    runner: str | None = None,
    follow_rollback: bool = False,
    check: bool = True,
    accept_host_key: bool = False,
    password: str | None = None,
    progress: Progress = silent,
) -> Deployment:
    """Get ready to run `bundle` on `device`, where it must be the live release if that is a board.

    With `follow_rollback`, a bundle that was rolled back gives way to the live release, which is
    then the deployment's `bundle`. `check=False` skips the checks and the known-answer test.
    """
    bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
    transport = open_transport(
        device, profile=bundle.manifest.profile, accept_host_key=accept_host_key, password=password
    )
    with ExitStack() as on_failure:
        on_failure.enter_context(transport)
        if isinstance(transport, LocalTransport):
            deployment = _in_place(bundle, transport, runner, progress)
        else:
            store = Store(transport, remote_dir)
            release = _live_release(store, bundle, follow_rollback)
            if release.id != bundle.id:
                progress(f"{device} was rolled back; using its live release {release.id}", 0, 0)
                bundle = fetch_bundle(store, release)
            deployment = _live_deployment(store, release, bundle, runner)
        if check:
            check_deployment(deployment, progress=progress)
        on_failure.pop_all()
    return deployment


def check_deployment(
    deployment: Deployment, *, again: bool = False, progress: Progress = silent
) -> None:
    """Refuse a device that cannot run the bundle, or that gets its known answer wrong.

    The answer is tested once for each bundle, runner, CPU and driver, unless `again`.
    """
    transport, facts, manifest = deployment.transport, deployment.facts, deployment.bundle.manifest
    problems = list(check_memory(facts, manifest.memory_bytes()))
    devices: tuple[VulkanDevice, ...] = ()
    # The facts are this computer's, not those of the CPU that qemu emulates.
    if not transport.launcher:
        problems += check_cpu(facts, manifest.profile)
    if gpu := manifest.profile.gpu:
        devices = vulkan_devices(transport, deployment.runner)
        quantised = manifest.kernels and manifest.weights in ("q8", "q4")
        problems += check_gpu(facts, devices, gpu, quantised=quantised)
    refuse(problems, transport.name, advice=_ELSEWHERE if transport.name == "local" else "")
    deployment.warnings = problems
    setup = (manifest.id, transport.launcher, facts.cpu, facts.kernel, devices)
    _test_known_answer(deployment, setup, again, progress)


def _test_known_answer(
    deployment: Deployment, setup: object, again: bool, progress: Progress
) -> None:
    transport = deployment.transport
    folder, record = quote(deployment.cache_dir), quote(f"{deployment.cache_dir}/checked")
    # A runner of the user's may be replaced under the same name; its size and date then change.
    runner, _, listed = transport.run(
        f'echo "$(ls -lnL {quote(deployment.runner)})"; cat {record} 2>/dev/null; true'
    ).partition("\n")
    key = hashlib.sha256(repr((setup, runner)).encode()).hexdigest()
    passed = list(filter(str.isalnum, listed.split()))
    if key in passed and not again:
        return
    others = [other for other in passed[-_REMEMBERED_CHECKS:] if other != key]

    def store(keys: list[str]) -> None:
        with suppress(CommandError):
            transport.run(f"mkdir -p {folder} && echo {join(keys)} >{record}")

    if key in passed:
        store(others)  # If it fails now, the next run must not go by the earlier pass.
    progress(f"Testing a known answer on {transport.name}", 0, 0)
    self_test(deployment)
    store([*others, key])


def vulkan_devices(transport: Transport, runner: str) -> tuple[VulkanDevice, ...]:
    dump = transport.program_line([runner, DUMP_DEVICES])
    output, _, status = transport.run(f"{dump} 2>&1; printf '\\n%s' $?").rpartition("\n")
    # Status 1 is a runner that found no driver, which `check_gpu` explains.
    if int(status) in (2, 126, 127):
        raise explain_failure(transport.name, int(status), output.strip())
    return parse_vulkan_devices(output)


def deploy_release(store: Store, release: Release, bundle: Bundle, facts: Facts) -> Deployment:
    """The deployment of a release whose files are on the board, live or not."""
    paths = {file.name: file.path for file in _device_files(release, bundle)}
    runner = release.runner if isinstance(release.runner, str) else store.path(release.runner)
    cache_dir = f"{store.root}/cache"
    return Deployment(bundle, store.transport, facts, runner, store.root, paths, cache_dir)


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


def _in_place(
    bundle: Bundle, transport: Transport, runner: str | None, progress: Progress
) -> Deployment:
    facts = gather_facts(transport.run, str(bundle.folder))
    program = pick_runner(transport, facts, bundle.manifest.profile, runner, progress=progress)
    paths = {name: name for name in bundle.device_files}
    cache_dir = user_cache_path("skdeploy") / "devices" / transport.name
    return Deployment(
        bundle, transport, facts, str(program), str(bundle.folder), paths, str(cache_dir)
    )


def _live_release(store: Store, bundle: Bundle, follow_rollback: bool) -> Release:
    index, kind = store.read_index(), bundle.manifest.kind
    if not index.releases.get(kind):
        raise SkdeployError(f"{store} has no {kind} release. Run `skdeploy push` first.")
    live = index.releases[kind][0]
    was_rolled_back = bundle.id in index.rolled_back.get(kind, [])
    if live.id != bundle.id and not (follow_rollback and was_rolled_back):
        raise SkdeployError(
            f"The live release on {store} is {live.id} ({live.model}, {live.weights}), not the "
            f"bundle {bundle.id} in {bundle.folder}. Run `skdeploy push`, name that release's "
            "bundle with --bundle, or choose another --device, such as local."
        )
    return live


def _live_deployment(
    store: Store, release: Release, bundle: Bundle, runner: str | None
) -> Deployment:
    needed = _device_files(release, bundle)
    if isinstance(release.runner, StoredFile):
        needed.append(release.runner)
    store.hold(needed)
    if faults := store.faults(needed, "quick"):
        raise SkdeployError(
            f"The live release on {store} is damaged: {', '.join(faults)}. "
            "Run `skdeploy push` to repair it, or `skdeploy rollback`."
        )
    facts = gather_facts(store.transport.run, store.root)
    deployment = deploy_release(store, release, bundle, facts)
    if runner and runner != release.runner_choice:
        if not (program := find_program(store.transport, runner)):
            raise SkdeployError(
                f"The runner {runner} is not a program on {store.transport.name}. "
                f"Bring it with `skdeploy push --runner {runner}`."
            )
        deployment.runner = program
    return deployment


def _device_files(release: Release, bundle: Bundle) -> list[StoredFile]:
    return [file for file in release.bundle_files if file.name in bundle.device_files]
