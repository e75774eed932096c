import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import soundfile

from skdeploy.boards import load_profile
from skdeploy.boards.runtime.portable import portable_runner
from skdeploy.deploy import Bundle, SkdeployError, connect, generate, pack, transcribe
from skdeploy.deploy.bundles.bundle import FileEntry
from tests.support import checkpoints
from tests.support import speech_checkpoints as speech
from tests.support.bundles import copy_of, tiny_bundle
from tests.support.command import skdeploy
from tests.support.needs import need
from tests.support.roots import run_alone, unpack
from tests.support.servers import run
from tests.support.shipping import flip_byte, with_file

PROJECT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def both():
    return [tiny_bundle(), tiny_bundle("whisper")]


def files_under(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if not path.is_dir()}


@pytest.mark.parametrize("format", ["tar", "deb"])
def test_the_same_input_gives_the_same_bytes(both, tmp_path, format):
    first = pack(both, tmp_path / "first", format=format)
    # Other folders, times, modes and order, in another process.
    copies = [copy_of(bundle, tmp_path / f"copy of {bundle.id}") for bundle in reversed(both)]
    for path in tmp_path.glob("copy of */*"):
        os.utime(path, (1, 1))
        path.chmod(0o600)
    flags = [f"--bundle={copy.folder}" for copy in copies]
    second = skdeploy("pack", *flags, "--format", format, "-o", tmp_path / "second", "--json")
    assert json.loads(second.stdout)["sha256"] == first.sha256 == FileEntry.of(first.path).sha256
    assert second.stderr.count("warning: No licence is known") == 2
    data = first.path.read_bytes()
    assert bytes(both[0].folder.parent) not in data and bytes(PROJECT) not in data


def test_the_layout_of_a_tar(both, tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    archive = pack(both, tmp_path / "skd.tar", format="tar").path
    with tarfile.open(archive) as opened:
        members = opened.getmembers()
    assert {(x.uid, x.gid, x.mtime) for x in members} == {(0, 0, 1_700_000_000)}
    assert all(x.mode in (0o644, 0o755) or x.issym() for x in members)
    assert members == sorted(members, key=lambda member: member.name.split("/"))
    root = unpack(archive, tmp_path / "root")
    assert {name for name in files_under(root / "usr") if "skdeploy/" not in name} == {
        *("bin/skd", "include/skd.h", "lib/pkgconfig/skd.pc", "lib/systemd/system/skd.service"),
        *(f"lib/libskd.{ending}" for ending in ("a", "so", "so.1")),
        *(f"share/doc/skd/{name}" for name in ("copyright", "LICENSE.language", "LICENSE.speech")),
    }
    assert files_under(root / "etc") == {"skd.conf", "init.d/skd", "init.d/S90skd"}
    assert "musl as a whole is licensed" in (root / "usr/share/doc/skd/copyright").read_text()
    packed = Bundle.open(root / "usr/share/skdeploy/language")
    assert set(packed.manifest.files) == {*both[0].device_files, "answers.npz"}
    assert [line.partition(" (")[0] for line in run_alone(root, "check").splitlines()] == [
        "language: ok",
        "speech: ok",
    ]


def test_a_32_bit_root_passes_its_checks_and_takes_text_and_audio(tmp_path):
    def alone(*arguments, stdin=b""):
        return run_alone(root, *arguments, stdin=stdin, qemu="qemu-arm")

    bundles = [tiny_bundle("llama", "arm32"), tiny_bundle("whisper", "arm32")]
    root = unpack(pack(bundles, tmp_path / "skd.tar", format="tar").path, tmp_path / "root")
    assert alone("check").count(": ok") == 2
    sound = tmp_path / "sound.wav"
    soundfile.write(sound, speech.babble(8000), speech.RATE, "PCM_16")
    with connect(tiny_bundle("llama")) as language, connect(tiny_bundle("whisper")) as hearing:
        expected = (
            generate(language, "Héllo", max_tokens=4),
            transcribe(hearing, sound, max_tokens=4),
        )
    for given, host in zip(("Héllo", "--audio=-"), expected, strict=True):
        stdin = sound.read_bytes() if "audio" in given else b""
        reply = json.loads(alone("run", "--json", "--max-tokens=4", given, stdin=stdin))
        assert (reply["token_ids"], reply["text"]) == (host.token_ids, host.text) != ([], "")


@pytest.mark.parametrize("static", [False, True])
def test_a_program_builds_with_either_library_through_pkg_config(old, tmp_path, static):
    need("cc", "pkg-config")
    archive = pack(old, tmp_path / "skd.tar", format="tar", libc="glibc").path
    root, program = unpack(archive, tmp_path / "root"), tmp_path / "program"
    settings = [f"PKG_CONFIG_SYSROOT_DIR={root}", f"PKG_CONFIG_LIBDIR={root}/usr/lib/pkgconfig"]
    flags = run("env", *settings, "pkg-config", "--static", "--cflags", "--libs", "skd").split()
    if static:
        (root / "usr/lib/libskd.so").unlink()
    # The program has names that the library also has, inside.
    (tmp_path / "own.c").write_text("void fail(void) {} void append(void) {}")
    run("cc", PROJECT / "examples/stream_ids.c", tmp_path / "own.c", *flags, "-o", program)
    assert ("[libskd.so.1]" in run("readelf", "-d", program)) != static
    case = checkpoints.reference("llama")[0]
    model, ids = root / "usr/share/skdeploy/language", map(str, case.prompt_ids)
    printed = run("env", f"LD_LIBRARY_PATH={root}/usr/lib", program, model, "6", *ids)
    assert list(map(int, printed.partition("(")[0].split())) == list(case.token_ids[:6])


def test_dpkg_installs_upgrades_and_removes_cleanly(both, new, tmp_path, monkeypatch):
    def dpkg(*arguments):
        # The private root has no libc6, and is not ours to chown or chroot into.
        forced = "--force-not-root,script-chrootless,bad-path"
        options = [f"--root={root}", f"--log={tmp_path / 'log'}", "--ignore-depends=libc6", forced]
        done = subprocess.run(["dpkg", *options, *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def deb(bundles, only=None):
        return pack(bundles, tmp_path / f"{only}.deb", format="deb", only=only).path

    need("dpkg")
    root = tmp_path / "root"
    (root / "var/lib/dpkg").mkdir(parents=True)
    dpkg("--install", deb(both))
    assert dpkg("--verify", "skd") == ""
    assert run(root / "usr/bin/skd", "check").count(": ok") == 2
    dpkg("--remove", "skd")
    assert files_under(root / "etc") == {"skd.conf"} and not (root / "usr").exists()
    dpkg("--purge", "skd")
    assert [path.name for path in root.iterdir()] == ["var"]

    dpkg("--install", deb(both[0], "runtime"), deb(both[0], "models"))
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    dpkg("--install", deb(new, "models"))  # A downgrade would warn.
    assert Bundle.open(root / "usr/share/skdeploy/language").manifest.model == new.manifest.model
    assert run(root / "usr/bin/skd", "check").count(": ok") == 1
    dpkg("--purge", "skd-language", "skd-runtime")
    assert [path.name for path in root.iterdir()] == ["var"]


@pytest.mark.parametrize(
    ("licence", "packed", "warning"),
    [
        ("the model card ====\n\nlicense: apache-2.0\n", "END OF TERMS AND CONDITIONS", None),
        ("the model card ====\n\nlicense: gemma\n", "license: gemma", "only names its licence"),
        ("LICENSE ====\n\nDo as you like.\n", "Do as you like.", None),
    ],
)
def test_the_licence_goes_with_the_model(old, tmp_path, licence, packed, warning):
    bundle = with_file(old, tmp_path / "bundle", "LICENSE", f"==== From {licence}".encode())
    result = pack(bundle, tmp_path / "models.tar", format="tar", only="models")
    root = unpack(result.path, tmp_path / "root")
    assert packed in (root / "usr/share/doc/skd-language/LICENSE.language").read_text()
    assert [warning in text for text in result.warnings] == [True] * bool(warning)
    assert not (root / "usr/bin").exists()


def test_a_part_that_the_board_refuses_is_warned_of(old, tmp_path):
    details = old.manifest.details | {"refused_on_board": {"template": "it calls lipsum"}}
    bundle = copy_of(old, tmp_path / "bundle", details=details)
    result = pack(bundle, tmp_path / "models.tar", format="tar", only="models")
    assert any("template" in text and "it calls lipsum" in text for text in result.warnings)


def test_what_cannot_be_packed_is_refused_and_leaves_the_output_alone(both, new, tmp_path):
    language, speech = both
    arm = load_profile("arm32")
    earlier = {name: x for name, x in language.manifest.files.items() if ".table" not in name}
    damaged = copy_of(language, tmp_path / "damaged")
    flip_byte(damaged.folder / "model.vmfb")
    faults = {
        "nothing to pack": [],
        "both language bundles": [language, new],
        "is for armv7": [language, copy_of(speech, tmp_path / "arm", profile=arm)],
        "holds functions": copy_of(language, tmp_path / "functions", kind="function"),
        "earlier skdeploy": copy_of(language, tmp_path / "earlier", files=earlier),
        "is damaged": damaged,
    }
    (output := tmp_path / "out/skd.tar").parent.mkdir()
    output.write_text("kept")
    for message, bundles in faults.items():
        with pytest.raises(SkdeployError, match=message):
            pack(bundles, output, format="tar")
    with pytest.raises(SkdeployError, match="should be tar or deb"):
        pack(language, output, format="zip")
    with pytest.raises(SkdeployError, match="not a regular file"):
        pack(language, output.parent, format="tar")

    def replace_the_bundle(step, done, total):
        shutil.rmtree(changing.folder)
        copy_of(language, changing.folder, model="another")

    changing = copy_of(language, tmp_path / "changing")
    with pytest.raises(SkdeployError, match="built again meanwhile"):
        pack(changing, output, format="tar", only="models", progress=replace_the_bundle)
    assert [path.read_text() for path in output.parent.iterdir()] == ["kept"]


def test_the_static_program_for_armv7_is_under_600_kb():
    assert portable_runner("armv7").stat().st_size < 600_000
