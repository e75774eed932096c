"""Commands on an Android device, through the `adb` program."""

import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from queue import SimpleQueue

from ...export.errors import SkdeployError
from .base import LinkError, Outcome, Process, Transport
from .local import ChildProcess
from .remote_shell import AfterMarker, Batches, as_line, loader

ADB = "adb"
SILENCE_SECONDS = 30

# Android's home folder is not writable, and this is the one where its shell may run programs.
_ENTER_HOME = "cd /data/local/tmp 2>/dev/null && export HOME=$PWD TMPDIR=$PWD || cd"
# When it loses the device, adb exits with 0 or 255, by its version. No command may end with those.
_SUCCESS = 254
_REPORT = f"status=$?; exit $((status == 0 ? {_SUCCESS} : status < {_SUCCESS} ? status : 1))"
_BEATS_PER_SILENCE = 6
_SECONDS_TO_ANSWER = 60
_SECONDS_TO_CLOSE = 5
_REMEDIES = {
    "unauthorized": "Allow USB debugging in the prompt on its screen.",
    "more than one": "Name one as adb:SERIAL; `adb devices` lists them.",
    "permissions": "Give this user access to it with a udev rule.",
    "offline": "Restart it, or run `adb reconnect offline`.",
}
_CONNECT = (
    "Turn on its USB debugging, then plug it in or run `adb connect HOST:PORT`. "
    "`adb devices` lists the serials."
)


def is_adb(device: str) -> bool:
    return device.partition(":")[0] == ADB


class AdbProcess(ChildProcess):
    """One `adb shell`, which runs the first line that it is sent."""

    def __init__(self, transport: "AdbTransport") -> None:
        self._transport, token = transport, transport.token
        self._printed, self._errors = AfterMarker(token), AfterMarker(token)
        line = f"{_ENTER_HOME}; ({loader(token)}); {_REPORT}"
        super().__init__([*transport.adb, "shell", "-T", line])

    def output(self) -> Iterator[tuple[bytes, bytes]]:
        for printed, errors in super().output():
            yield self._printed.filter(printed), self._errors.filter(errors)

    def wait(self) -> int:
        status = super().wait()
        if not self._printed.seen:
            said = (self._printed.noise + self._errors.noise).decode(errors="replace").strip()
            raise self._transport.lost(said[-300:] or "it would not run `sh`")
        if status == _SUCCESS:
            return 0
        if status in (0, 255) or self._transport.ended.is_set():
            raise self._transport.lost("the connection closed")
        return status

    def close(self) -> None:
        self.kill()  # adb would wait for the command to end.
        super().close()


class _Guard(Process):
    """The guard, always read, so that no unread answer keeps its heartbeats from us."""

    def __init__(self, process: Process, transport: "AdbTransport") -> None:
        self.heard = False
        self._process, self._transport = process, transport
        self._sending = threading.Lock()
        self._printed: SimpleQueue[bytes] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, name="skdeploy-adb", daemon=True)
        self._reader.start()

    def send(self, data: bytes) -> bool:
        with self._sending:
            return self._process.send(data)

    def close_input(self) -> None:
        with self._sending:
            self._process.close_input()

    def output(self) -> Iterator[tuple[bytes, bytes]]:
        while printed := self._printed.get():
            yield printed, b""
        self._printed.put(b"")

    def wait(self) -> int:
        return self._process.wait()

    def close(self) -> None:
        self._transport.cut("it was closed on this side")
        self._reader.join()
        with self._sending:
            self._process.close()

    def _read(self) -> None:
        for printed, _ in self._process.output():
            self.heard = True
            if printed:
                self._printed.put(printed)
        self._transport.cut("the connection closed")
        self._printed.put(b"")


class AdbTransport(Transport):
    """`device` is `adb`, for the only one or $ANDROID_SERIAL's, or `adb:SERIAL`."""

    def __init__(self, device: str) -> None:
        super().__init__(device, silence_seconds=SILENCE_SECONDS)
        self.adb = _choose_device(device)
        """The words that start a command for this very device, whichever others are attached."""
        self.ended = threading.Event()
        self._cause = ""
        self._processes: list[AdbProcess] = []
        self._starting = threading.Lock()
        # adb's server still lists a device that has frozen, and there are no heartbeats yet.
        deadline = threading.Timer(
            SILENCE_SECONDS, self.cut, [f"it has been silent for {SILENCE_SECONDS} s"]
        )
        deadline.start()
        try:
            self.session  # noqa: B018 (starts the guard, which answers our heartbeats)
        except BaseException:
            self.cut("it was closed on this side")
            for process in self._processes:
                process.close()
            raise
        finally:
            deadline.cancel()
        assert self._guard
        self._guard = guard = _Guard(self._guard, self)
        self._batches = Batches(guard, self.lost)
        threading.Thread(target=self._beat, args=[guard], daemon=True).start()
        threading.Thread(target=self._watch, args=[guard], daemon=True).start()

    def start(self, command: str) -> Process:
        with self._starting:
            if self.ended.is_set():
                raise self.lost()
            process = AdbProcess(self)
            self._processes = [*(x for x in self._processes if x.is_running), process]
        process.send(as_line(command))
        return process

    def lost(self, cause: str = "") -> LinkError:
        return LinkError(
            f"Lost the link to {self.name}: {self._cause or cause}. "
            "Check that `adb devices` lists it, then run the command again."
        )

    def cut(self, cause: str) -> None:
        """Wakes everything that waits on this link; it then raises `lost()`."""
        with self._starting:
            self._cause = self._cause or cause
            self.ended.set()
            for process in self._processes:
                process.kill()

    def close(self) -> None:
        # The device also cleans up once the link drops, so there is no need to wait for long.
        deadline = threading.Timer(_SECONDS_TO_CLOSE, self.cut, ["it did not close"])
        deadline.start()
        try:
            super().close()
        finally:
            deadline.cancel()

    def _run_all(self, commands: Sequence[str]) -> list[Outcome]:
        return self._batches.run(commands)

    def _beat(self, guard: _Guard) -> None:
        while not self.ended.wait(self._silence_seconds / _BEATS_PER_SILENCE):
            guard.send(b"\n")

    def _watch(self, guard: _Guard) -> None:
        # Beats are counted, not clock time, so that a suspended computer does not blame the device.
        missed = 0
        while not self.ended.wait(self._silence_seconds / _BEATS_PER_SILENCE):
            missed, guard.heard = 0 if guard.heard else missed + 1, False
            if missed > _BEATS_PER_SILENCE:
                self.cut(f"it has been silent for {self._silence_seconds} s")


def _choose_device(device: str) -> list[str]:
    _, colon, serial = device.partition(":")
    if colon and not (serial and serial.isprintable()):
        raise SkdeployError(f"The device {device!r} should be adb, or adb:SERIAL.")
    adb = [ADB, "-s", serial or _ask_adb(device, [ADB, "get-serialno"])]
    # Without it, stderr is mixed into stdout and exit statuses are lost.
    if "shell_v2" not in _ask_adb(device, [*adb, "features"]).split():
        raise SkdeployError(
            f"The adbd on {device} is older than Android 7's, and cannot tell whether a command "
            "failed. Update the device, or reach it over SSH."
        )
    return adb


def _ask_adb(device: str, command: Sequence[str]) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_TO_ANSWER,
        )
    except FileNotFoundError as error:
        raise SkdeployError(
            f"The device {device} needs the program adb, which is not on PATH. Install it with "
            "`sudo apt install adb` or `brew install android-platform-tools`."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise LinkError("adb does not answer. Run `adb kill-server`, and try again.") from error
    if done.returncode:
        # Lines with a star tell of starting adb's server.
        lines = (line for line in done.stderr.splitlines() if not line.startswith("*"))
        said = re.sub(r"^(\S+: )+", "", next(lines, f"status {done.returncode}"))
        remedy = next((text for word, text in _REMEDIES.items() if word in said), _CONNECT)
        raise LinkError(f"Could not reach {device}: {said.rstrip('.')}. {remedy}")
    return done.stdout.strip()
