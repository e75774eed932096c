"""Damaged files and failed allocations end in a message, under the address sanitizer."""

import io
import itertools
import os
import random
import resource
import signal
import struct
import zipfile
import zlib

import pytest

from tests.boards.runtime.programs import refusal, refused, run

# A longer campaign: SKDEPLOY_FUZZ=50 pytest tests/boards/runner/test_damage.py
EFFORT = int(os.environ.get("SKDEPLOY_FUZZ", "1"))


def span_of(data, suffix):
    """Where a member of the vmfb lies, and its checksum."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        [member] = [each for each in archive.infolist() if each.filename.endswith(suffix)]
    header = member.header_offset
    start = header + 30 + sum(struct.unpack_from("<HH", data, header + 26))
    return range(start, start + member.file_size), member.CRC


def with_bytes(data, suffix, changes):
    """The vmfb with a member's bytes changed, and its checksum made to match."""
    span, checksum = span_of(data, suffix)
    changed = bytearray(data)
    for offset, value in changes.items():
        changed[span[offset]] = value
    fresh = zlib.crc32(changed[span.start : span.stop])
    return changed.replace(struct.pack("<I", checksum), struct.pack("<I", fresh))


def mutations(generator, offsets, original):
    def value(offset):
        return generator.choice([0, 0xFF, 0x80, original[offset] ^ 1 << generator.randrange(8)])

    return {offset: value(offset) for offset in generator.sample(offsets, generator.randint(1, 3))}


@pytest.fixture
def attempt(small, tmp_path):
    def limit_time():
        resource.setrlimit(resource.RLIMIT_CPU, (1, 2))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def attempt(module=None, parameters=None, *, tensor=small.layer[1]):
        paths = tmp_path / "module.vmfb", tmp_path / "weights.irpa"
        paths[0].write_bytes(small.module.read_bytes() if module is None else module)
        paths[1].write_bytes(small.parameters.read_bytes() if parameters is None else parameters)
        flags = [f"--parameters=model={paths[1]}", tensor, "--device=local-sync"]
        return run("address", paths[0], "layer", *flags, preexec_fn=limit_time)

    return attempt


def test_a_truncated_module_is_called_damaged(small, attempt):
    whole = small.module.read_bytes()
    for size in [0, 3, 11, 41, *range(64, len(whole), len(whole) // 12), len(whole) - 1]:
        done = attempt(whole[:size])
        assert refused(done) and "module.vmfb is truncated or damaged" in done.stderr, size


def test_a_file_of_another_kind_is_refused(small, attempt, tmp_path):
    assert "does not begin like a vmfb" in attempt(small.parameters.read_bytes()).stderr
    assert "does not begin like a parameter archive" in attempt(None, b"x" * 200).stderr
    assert "not a regular file" in refusal("address", tmp_path, "layer")
    assert "No such file" in refusal("address", tmp_path / "missing", "layer")


def test_another_bytecode_version_is_refused(small, attempt):
    whole = small.module.read_bytes()
    span, _ = span_of(whole, "module.fb")
    at = whole.index(struct.pack("<HH", 0, 17), span.start) - span.start
    done = attempt(with_bytes(whole, "module.fb", {at + 2: 18}))
    assert "bytecode version mismatch: the module has 18.0" in done.stderr


def test_a_flipped_bit_is_noticed_or_changes_nothing(small, attempt):
    whole, expected, generator = small.module.read_bytes(), attempt().stdout, random.Random(3)
    assert "3x5xf32=[21 61 101 141 181]" in expected
    for offset in generator.sample(range(len(whole)), 60 * EFFORT):
        data = bytearray(whole)
        data[offset] ^= 1 << generator.randrange(8)
        done = attempt(data)
        assert refused(done) or (done.returncode, done.stdout) == (0, expected), offset


def test_fuzzed_tables_and_bytecode_never_crash_it(small, attempt):
    whole, generator, messages = small.module.read_bytes(), random.Random(4), set()
    span, _ = span_of(whole, "module.fb")
    for _ in range(250 * EFFORT):
        changes = mutations(generator, range(len(span)), whole[span.start :])
        done = attempt(with_bytes(whole, "module.fb", changes))
        # Valid bytecode may loop for ever.
        assert done.returncode in (0, -signal.SIGXCPU) or refused(done), (changes, done.stderr)
        messages.add(done.stderr.partition("(")[2].partition(")")[0])
    assert len(messages) > 5 and "the checksum of its code is wrong" not in messages


def test_fuzzed_elf_tables_never_crash_it(small, attempt):
    """The input is refused, so no kernel runs: code that passes its checksum is trusted."""
    whole, generator = small.module.read_bytes(), random.Random(5)
    span, _ = span_of(whole, ".so")
    for _ in range(80 * EFFORT):
        changes = mutations(generator, range(1024), whole[span.start :])
        done = attempt(with_bytes(whole, ".so", changes), tensor="--input=f32")
        assert refused(done), (changes, done.stderr)


def test_fuzzed_parameter_archives_never_crash_it(small, attempt):
    whole, generator = small.parameters.read_bytes(), random.Random(6)
    for _ in range(60 * EFFORT):
        data = bytearray(whole[: generator.choice([None, None, generator.randrange(200, 400)])])
        for offset, value in mutations(generator, range(200), whole).items():
            data[offset] = value
        done = attempt(None, data)
        assert done.returncode == 0 or refused(done), (data[:200], done.stderr)


def test_every_allocation_may_fail(small):
    for allowed in itertools.count():
        environment = {"ALLOCATIONS": str(allowed)}
        done = run("address", small.module, "layer", *small.layer, environment=environment)
        if done.returncode == 0:
            break
        assert refused(done) and "memory" in done.stderr, (allowed, done.stderr)
    assert allowed > 30
