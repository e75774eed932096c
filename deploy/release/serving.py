"""Runs `skd serve` on a device for as long as we are connected, and offers it on this computer."""

import secrets
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from shlex import quote

from ...export.arguments import checked
from ...export.errors import SkdeployError
from ...export.progress import Progress, silent
from ..bundles.bundle import Bundle
from ..device.check import Check
from ..device.deployment import Deployment
from ..transport import NO_PUSH, LocalTransport, Process, Transport, open_transport
from ..transport.base import Closing
from .connection import deploy_in_place, deploy_release, fetch_bundle, live_release
from .releases import Release, Store
from .server_settings import Address, ServerSettings
from .tunnel import Tunnel

Bundles = Bundle | str | Path | Sequence[Bundle | str | Path] | None

SERVED_KINDS = ("language", "speech")
_READY = "Serving at "


class Server(Closing):
    """Made by `serve`. Closing it ends the server on the device."""

    def __init__(self, device: str, addresses: Sequence[Address], progress: Progress) -> None:
        self.url = f"http://{addresses[0]}/v1"
        """The base URL for OpenAI's clients."""
        self.wyoming = str(addresses[1]) if addresses[1:] else None
        self._device, self._progress = device, progress
        self._resources = ExitStack()
        self._has_started, self._has_ended = threading.Event(), threading.Event()
        self._failure: str | None = None

    def wait(self) -> None:
        """Returns once it has been closed. Raises if it stops by itself, or the link is lost."""
        self._has_ended.wait()
        if self._failure:
            raise SkdeployError(f"The server on {self._device} stopped. {self._failure}")

    def close(self) -> None:
        self._has_ended.set()
        self._resources.close()

    def _end(self, failure: str) -> None:
        if not self._has_ended.is_set():
            self._failure = failure
        self._has_ended.set()
        self._has_started.set()

    def _follow(self, process: Process) -> None:
        """Passes on what the server logs once it has started."""
        pending, last = b"", ""
        try:
            with process:
                for _, errors in process.output():
                    *lines, pending = (pending + errors).split(b"\n")
                    for line in lines:
                        text = "".join(filter(str.isprintable, line.decode(errors="replace")))
                        if text.startswith(_READY):
                            self._has_started.set()
                        elif self._has_started.is_set():
                            self._progress(text, 0, 0)
                        else:
                            last += f"\n{text}"
                last = "" if self._has_started.is_set() else last
                self._end(f"Its exit status was {process.wait()}.{last}")
        except SkdeployError as error:
            self._end(str(error))


@checked
def serve(
    bundles: Bundles = None,
    device: str = "local",
    settings: ServerSettings | None = None,
    *,
    remote_dir: str | None = None,
    accept_host_key: bool = False,
    password: str | None = None,
    progress: Progress = silent,
) -> Server:
    """Serves OpenAI's API at `settings.listen` on this computer, from a server on `device`.

    A board serves its live releases, and follows pushes. Any `bundles` must be among them. Other
    devices need the bundles: one for language, one for speech, or both.
    """
    settings = settings or ServerSettings()
    addresses, key, options = settings.addresses(), settings.read_key(), settings.other_options()
    opened = open_bundles(bundles)
    if not opened and device in NO_PUSH:
        raise SkdeployError(f"`{device}` has no releases, so it needs a bundle.")
    with ExitStack() as resources:
        listeners = [resources.enter_context(_listen(address)) for address in addresses]
        bound = [
            x._replace(port=y.getsockname()[1]) for x, y in zip(addresses, listeners, strict=True)
        ]
        server = Server(device, bound, progress)
        profile = opened[0].manifest.profile if opened else None
        transport = resources.enter_context(
            open_transport(
                device, profile=profile, accept_host_key=accept_host_key, password=password
            )
        )
        leading, models = _prepare(transport, opened, remote_dir, progress)
        program = leading.runner
        scratch = transport.session.scratch_dir
        # Android's shell may not make a socket's file.
        place = f"@skdeploy.{secrets.token_hex(12)}" if leading.facts.libc == "android" else scratch
        sockets = [f"unix:{place}/{index}" for index in range(len(addresses))]
        options += [*models, *zip(("listen", "wyoming"), sockets, strict=False)]
        if key:
            transport.write(f"{scratch}/key", key)
            options.append(("api-key-file", f"{scratch}/key"))
        if not addresses[0].host.is_loopback:
            options.append(("allow-keyless", "true"))
        command = transport.program_line([program, "serve", *(f"--{x}={y}" for x, y in options)])
        # The shell stays, to tell by which signal the program died.
        process = transport.start(f"ulimit -c 0 2>/dev/null; {command} </dev/null\nexit")
        threading.Thread(target=server._follow, args=[process], daemon=True).start()
        server._has_started.wait()
        if server._failure:
            server.wait()
        transport.run(f"rm -f {quote(scratch)}/key")
        relay = transport.start(f"exec {transport.program_line([program, 'relay', *sockets])}")
        resources.enter_context(Tunnel(relay, listeners, server._end))
        server._resources = resources.pop_all()
    return server


def open_bundles(given: Bundles) -> list[Bundle]:
    listed = [given] if isinstance(given, Bundle | str | Path) else given or []
    opened = [each if isinstance(each, Bundle) else Bundle.open(each) for each in listed]
    kinds = [bundle.manifest.kind for bundle in opened]
    if len({*kinds} & {*SERVED_KINDS}) < len(kinds):
        raise SkdeployError(
            f"A server holds one language and one speech bundle, and not: {', '.join(kinds)}."
        )
    return opened


def served_releases(store: Store, bundles: Sequence[Bundle]) -> list[Release]:
    """Returns the board's live releases, or says why they cannot be served."""
    index = store.read_index()
    for bundle in bundles:
        live_release(store, index, bundle, bundle.manifest.kind, follow_rollback=True)
    releases = [index.releases[kind][0] for kind in SERVED_KINDS if index.releases.get(kind)]
    if not releases:
        raise SkdeployError(f"{store} has no release to serve. Run `skdeploy push` first.")
    for release in releases:
        has_tables = any(file.name.endswith(".table") for file in release.bundle_files)
        if not (release.standalone_runner and has_tables):
            raise SkdeployError(
                f"The {release.kind} release on {store} is from an earlier skdeploy, or has "
                "another runner than ours. Build it and push it again, without --runner."
            )
    return releases


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if address.host.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(address.host), address.port), family=family)
    except OSError as error:
        raise SkdeployError(f"Cannot listen at {address}: {error.strerror}.") from error
    listener.setblocking(False)
    return listener


def _prepare(
    transport: Transport, bundles: Sequence[Bundle], remote_dir: str | None, progress: Progress
) -> tuple[Deployment, list[tuple[str, str]]]:
    """Checks the models on the device. Returns the one whose runtime serves, and their options."""
    deployments: list[Deployment]
    if isinstance(transport, LocalTransport):
        deployments = [deploy_in_place(x, transport, "portable", progress) for x in bundles]
        options = [("bundle", str(bundle.folder.absolute())) for bundle in bundles]
    else:
        store = Store(transport, remote_dir)
        releases, facts = served_releases(store, bundles), store.ask_facts()()
        deployments = [deploy_release(store, x, fetch_bundle(store, x), facts) for x in releases]
        options = [("releases", store.root)]
    for deployment in deployments:
        try:
            Check(deployment).run(progress=progress)
        finally:
            deployment.end_runtime()
    leading = max(deployments, key=lambda each: each.bundle.manifest.profile.gpu is not None)
    return leading, options
