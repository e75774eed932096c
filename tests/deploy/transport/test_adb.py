"""The adb transport, against real adb and adbd."""

import random
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from skdeploy.deploy.transport import CommandError, LinkError, adb, open_transport
from skdeploy.export.errors import SkdeployError
from tests.support.android import SERIAL, android, running_android
from tests.support.servers import wait_until

__all__ = ["android", "running_android"]


def test_any_text_and_any_bytes_arrive_unchanged(android):
    seeded = random.Random(0)
    pieces = [*"'\"\\ \n\r\t$`%*é😀;&|", "$(false)", "\\n", "\\c", "\\0101", "%s", "\n~."]
    texts = ["".join(seeded.choices(pieces, k=seeded.choice([1, 9, 40]))) for _ in range(12)]
    data, name = seeded.randbytes(3_000_000), "it's a $(file)"
    with open_transport("adb") as transport:
        assert transport.session.start_dir == "/data/local/tmp"
        for text in [*texts, "longer than adb allows a command to be " * 2000]:
            assert transport.run(f"printf %s {shlex.quote(text)}") == text
        transport.write(name, data[:1000])
        transport.write(name, data, offset=1000)
        assert (android.home / name).read_bytes() == data == transport.read(name)
        with ThreadPoolExecutor(4) as pool:
            numbers = pool.map(lambda x: int(transport.run(f"echo {x}")), range(20))
            assert list(numbers) == list(range(20))


def test_streams_statuses_and_failures(android):
    with open_transport(android.device) as transport:
        with transport.start("echo ready >&2; cat; exit 3") as process:
            output = process.output()
            assert next(errors for _, errors in output if errors) == b"ready\n"
            process.send(b"ping")
            process.close_input()
            assert b"".join(printed for printed, _ in output) == b"ping"
            assert process.wait() == 3
        with pytest.raises(CommandError, match="no good"):
            transport.run("echo no good >&2; exit 3")
        with pytest.raises(CommandError, match=r"Could not write absent/file"):
            transport.write("absent/file", bytes(8_000_000))
        with pytest.raises(CommandError, match="disk is full"):
            transport.write("/dev/full", bytes(8_000_000))
        transport.run("sleep 600 >/dev/null 2>&1 &")
        wait_until(lambda: "600" in str(android.processes()), "it runs, for closing to end")


def test_a_device_that_is_unplugged_is_reported_and_cleans_up(android):
    def unplug(position):
        if android.adb("devices").count(SERIAL):
            android.adb("disconnect", SERIAL)

    try:
        with open_transport("adb") as transport:
            with pytest.raises(LinkError, match="Lost the link to adb"):
                transport.write("large", bytes(30_000_000), on_sent=unplug)
            with pytest.raises(LinkError, match="Lost the link to adb"):
                transport.run("true")
        with pytest.raises(LinkError, match=r"Could not reach adb: no devices.*`adb connect"):
            open_transport("adb")
    finally:
        android.connect()


def test_a_silent_device_is_given_up(android, monkeypatch):
    monkeypatch.setattr(adb, "SILENCE_SECONDS", 3)
    with (
        open_transport("adb") as transport,
        android.frozen(),
        pytest.raises(LinkError, match="silent for 3 s"),
    ):
        transport.write("large", bytes(30_000_000))


def test_a_device_that_is_silent_from_the_start_is_given_up(android, monkeypatch):
    monkeypatch.setattr(adb, "SILENCE_SECONDS", 3)
    with android.frozen(), pytest.raises(LinkError, match="silent for 3 s"):
        open_transport("adb")


def test_a_device_must_be_named_among_several_and_stays_the_one_chosen(android):
    with open_transport("adb") as transport:
        android.connect("localhost:7000")
        try:
            transport.write("file", b"written")
            with pytest.raises(LinkError, match=r"more than one device.*adb:SERIAL"):
                open_transport("adb")
        finally:
            android.adb("disconnect", "localhost:7000")
    assert (android.home / "file").read_bytes() == b"written"


def test_what_is_missing_is_named(android, monkeypatch, tmp_path):
    with pytest.raises(
        LinkError, match=r"reach adb:-other: device '-other' not found.*adb devices"
    ):
        open_transport("adb:-other")
    with pytest.raises(SkdeployError, match="should be adb, or adb:SERIAL"):
        open_transport("adb:")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SkdeployError, match="needs the program adb"):
        open_transport("adb")
    (tmp_path / "adb").write_text("#!/bin/sh\necho cmd\n")  # as an old adbd's features
    (tmp_path / "adb").chmod(0o755)
    with pytest.raises(SkdeployError, match="older than Android 7"):
        open_transport("adb")
