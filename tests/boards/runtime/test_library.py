"""libskd as a C programmer gets it: installed, linked, and run under the sanitizers."""

import ctypes
import functools
import re
import sys
import tomllib
from ctypes import byref
from pathlib import Path

import pytest
import ziglang

from skdeploy.boards.features import host_arch
from skdeploy.boards.runtime.portable import C_FLAGS, zig_flags
from skdeploy.deploy.bundles.bundle import MODULE
from tests.boards.runtime import library as skd
from tests.boards.runtime.library import FLAGS, Refusal, Session, installed, open_model, output
from tests.support import checkpoints
from tests.support.bundles import tiny_bundle
from tests.support.needs import need

ROOT = Path(__file__).parents[3]
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
WRAPPED = ["calloc", "realloc", "mmap64", "mremap", "munmap", "pthread_create", "pthread_join"]


def pkg_config(prefix, *flags):
    need("pkg-config")
    environment = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    return output("pkg-config", *flags, "skd", environment=environment).split()


def compile_against(kind, source, *flags, static):
    prefix = installed(kind)
    program = prefix / f"{source.stem}-{static}"
    libraries = pkg_config(prefix, "--cflags", "--libs", *["--static"] * static)
    if static:
        libraries[libraries.index("-lskd")] = "-l:libskd.a"
    else:
        libraries += ["-pthread", f"-Wl,-rpath,{prefix}/lib"]
    output("cc", *FLAGS[kind], *flags, source, *libraries, "-o", program)
    return program


@pytest.mark.parametrize(
    ("kind", "static"), [("plain", False), ("plain", True), ("address", False), ("thread", True)]
)
def test_the_example_streams_the_tokens_of_transformers_and_cancels(kind, static):
    program = compile_against(
        kind, ROOT / "examples/stream_ids.c", "-std=c99", *STRICT, static=static
    )
    case = checkpoints.reference("llama")[2]
    printed = output(program, tiny_bundle().folder, len(case.token_ids), *case.prompt_ids)
    first, second = printed.splitlines()
    reply = "".join(f"{token} " for token in case.token_ids)
    assert first == f"{reply}(finished; 0 ids were cached)"
    begun, _, ending = second.partition("(")
    assert reply.startswith(begun[: len(reply)])
    assert ending == f"cancelled; {len(case.prompt_ids) - 1} ids were cached)"


def assert_keeps_to_itself(folder):
    def names(*flags):
        return set(output("nm", "--format=just-symbols", *flags).split())

    declared = set(re.findall(r"SKD_API .*?(skd_\w+)\(", header().read_text()))
    assert names("--defined-only", "--extern-only", folder / "libskd.a") == declared
    assert names("--defined-only", "--dynamic", folder / "libskd.so.1") == declared
    forbidden = r"_*(exit|Exit|abort|assert_fail|v?[fd]?printf(_chk)?|f?puts|putchar|fwrite|perror"
    forbidden += r"|stdout|stderr|signal|sysv_signal|sigaction|raise|getenv)"
    imported = names("--undefined-only", folder / "libskd.a")
    assert "calloc" in imported and not [name for name in imported if re.fullmatch(forbidden, name)]
    sections = output("size", "-A", folder / "libskd.a")
    assert not re.findall(r"^\.t?(?:data|bss)(?!\.rel\.ro)\S* +[1-9]", sections, re.MULTILINE)


def header():
    return installed() / "include/skd.h"


def test_it_exports_only_its_header_has_no_globals_and_cannot_print_or_exit():
    assert_keeps_to_itself(installed() / "lib")


def test_zig_builds_it_too_and_destdir_stays_out_of_the_files(tmp_path):
    zig = Path(ziglang.__file__).with_name("zig")
    # With the runner's target, zig reuses the C library that it built for the runner.
    flags = [x for x in zig_flags(host_arch(), "glibc") if x != "-dynamic"] + skd.ZIG_UNOPTIMISED
    settings = [f"CC={zig} cc", f"CFLAGS={' '.join(flags)}", "PREFIX=/opt/skd"]
    skd.make(tmp_path / "build", "install", f"DESTDIR={tmp_path}", *settings)
    assert_keeps_to_itself(tmp_path / "opt/skd/lib")
    assert pkg_config(tmp_path / "opt/skd", "--cflags") == ["-I/opt/skd/include"]


def test_the_header_is_c99_and_cpp(tmp_path):
    need("g++")
    output("cc", "-std=c99", *STRICT, "-fsyntax-only", "-xc", header())
    source = tmp_path / "main.cpp"
    source.write_text("#include <skd.h>\nint main() { return !skd_version(); }\n")
    flags = pkg_config(installed(), "--cflags", "--libs")
    output("g++", "-std=c++11", *STRICT, source, *flags, "-o", tmp_path / "main")


def test_its_version_is_the_package_s():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    skd.library().skd_version.restype = ctypes.c_char_p
    assert skd.library().skd_version().decode() == version
    assert pkg_config(installed(), "--modversion") == [version]


@functools.cache
def checks_program(kind):
    source = Path(__file__).with_name("library_checks.c")
    wraps = [f"-Wl,--wrap={name}" for name in WRAPPED]
    return compile_against(kind, source, *C_FLAGS, "-Werror", *wraps, static=True)


@pytest.fixture
def check(tmp_path):
    def check(name, kind, family="gemma3_text", kernels=True, *, case=0, external=False):
        bundle = tiny_bundle(family, kernels=kernels, external=external)
        case = checkpoints.reference(family)[case]
        ids = [len(case.prompt_ids), *case.prompt_ids, *case.token_ids]
        return output(checks_program(kind), name, bundle.folder, tmp_path, *ids).split()

    return check


@pytest.mark.parametrize(("family", "external"), [("gemma3_text", False), ("llama", True)])
def test_each_allocation_may_fail_and_the_next_try_is_right(check, family, external):
    heap, pages, lasting = map(int, check("allocations", "address", family, external=external))
    assert heap > 200 and pages == lasting > 15


@pytest.mark.parametrize(
    ("kind", "family", "kernels"),
    [
        ("address", "llama", True),
        ("address", "gemma3_text", False),
        ("plain", "gemma3_text", True),
        ("thread", "gemma3_text", True),
    ],
)
def test_a_thread_or_a_signal_cancels_a_prefill_and_later_tokens_are_right(
    check, kind, family, kernels
):
    check("cancel", kind, family, kernels, case=2)


def test_threads_share_models(check):
    check("threads", "thread")


def test_the_caller_s_settings_stay_and_do_not_change_the_logits(check):
    check("caller", "plain", case=2)


def grown(structure, tail):
    """The structure as a later header would have it, with one more field."""
    structure.size += 8
    return ctypes.create_string_buffer(bytes(structure) + tail.to_bytes(8, sys.byteorder))


def test_a_later_header_s_structures_work_unless_they_ask_for_more():
    case = checkpoints.reference("llama")[0]
    with open_model(tiny_bundle().folder) as model:
        session, asked = Session(model), skd.request(case.prompt_ids)
        skd.call("start", session.handle, grown(asked, 0))
        event = grown(skd.Event(), 7)
        skd.call("next", session.handle, event)
        known = ctypes.sizeof(skd.Event)
        assert skd.Event.from_buffer(event).token == case.token_ids[0]
        assert skd.Event.from_buffer(event).size == known + 8 and not any(event.raw[known:])
        asked.size -= 8
        with pytest.raises(Refusal, match="sets a field that libskd") as refusal:
            skd.call("start", session.handle, grown(asked, 1))
        assert refusal.value.status == skd.UNSUPPORTED


@pytest.mark.parametrize("size", [0, 16, 2**30])
def test_a_structure_without_its_size_is_refused(size):
    folder = tiny_bundle().folder
    with open_model(folder) as model:
        session = Session(model)
        for arguments in [
            ("model_open", bytes(folder), byref(skd.Options(size=size)), byref(ctypes.c_void_p())),
            ("model_get_info", model.handle, byref(skd.Info(size=size))),
            ("start", session.handle, byref(skd.request([1], size=size))),
            ("next", session.handle, byref(skd.Event(size=size))),
        ]:
            with pytest.raises(Refusal, match="size is not set"):
                skd.call(*arguments)


@pytest.mark.parametrize(("room", "message"), [(-8, b""), (0, b""), (7, b"an arg")])
def test_a_message_stays_inside_a_smaller_structure(room, message):
    error = skd.Error(size=skd.Error.message.offset + room)
    assert skd.library().skd_start(None, None, byref(error)) == skd.INVALID
    assert bytes(error)[skd.Error.message.offset :].rstrip(b"\0") == message
    assert skd.library().skd_start(None, None, None) == skd.INVALID


def test_a_module_without_step_entries_is_refused_by_name(small):
    opening = open_model(small.module, weights_path=small.parameters)
    with pytest.raises(Refusal, match=f"{small.module} has no step entries") as refusal, opening:
        pass
    assert refusal.value.status == skd.UNSUPPORTED


def test_a_bare_module_opens_and_describes_itself():
    with open_model(tiny_bundle().folder / MODULE) as model:
        info = model.info
    assert (info.vocab_size, info.max_positions, info.max_samples) == (371, 2048, 0)
