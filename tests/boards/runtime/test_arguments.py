"""Flags, and tensors as text and as files."""

import random

import numpy as np
import pytest

from tests.boards.runtime.programs import refusal, refused, run

ECHO = [
    "2x2xf32=[1.5 -2e-7][inf 123456789]",
    "3x2xf16=0.1,65504,6e-8,-2049,1e5,0",
    "1x2xbf16=3.14159 -1e30",
    "2x2xi32=-2147483648 2147483647 0 7",
    "4x2xi8=-128",
    "1x2xi8=1,0",
]


def inputs(values):
    return [f"--input={value}" for value in values]


@pytest.mark.parametrize("flags", [[], ["--output_max_element_count=3"], ["--output=-"] * 6])
def test_text_is_read_and_printed_as_iree_does(small, flags):
    ours, theirs = (
        run(runner, small.module, "echo", small.layer[0], *inputs(ECHO), *flags)
        for runner in ("address", "iree")
    )
    assert (ours.returncode, ours.stdout) == (0, theirs.stdout), ours.stderr + theirs.stderr


@pytest.mark.parametrize("rows", [1, 1000])
def test_files_hold_what_numpy_wrote_and_reads(small, tmp_path, rows):
    x = np.random.default_rng(rows).integers(-9, 9, (rows, 4)).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    x.tofile(tmp_path / "x.bin")
    for source, sink in (("@x.npy", "y.bin"), (f"{rows}x4xf32=@x.bin", "y.npy")):
        flags = [small.layer[0], f"--input={source}", f"--output=@{sink}"]
        assert run("address", small.module, "layer", *flags, cwd=tmp_path).returncode == 0
    expected = x @ np.arange(20, dtype=np.float32).reshape(5, 4).T + 1
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)
    assert (tmp_path / "y.bin").read_bytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "layer takes 1 inputs, not 0"),
        (["--input=1x5xf32"], "shape mismatch; expected 1x4xf32 but have 1x5xf32"),
        (["--input=1x4xi32"], "element type mismatch"),
        (["--input=f32"], "too few dimensions"),
        (["--input=1x4xf32=1,2"], "cannot read --input=1x4xf32=1,2 as a tensor"),
        (["--input=1x4xf32=@/dev/stdin"], "end-of-file in /dev/stdin after 0 of 16 bytes"),
        (["--input=@missing.npy"], "cannot open missing.npy"),
        ([f"--input={2**62}x4xf32"], "is too large"),
        (["--input=1x4xf32", "--output=@/dev/full"], "cannot write /dev/full: No space left"),
        (["--input=1x4xf32", "--output=", "--output="], "layer gives 1 outputs, not 2"),
        (["--device=cuda"], "only the devices local-sync, local-task and vulkan"),
        (["--task_topology_group_count=65"], "cannot use --task_topology_group_count=65"),
        (["--input=1x4xf32", "--task_topology_cpu_ids=1023"], "cannot run on the CPUs"),
        (["--function=other"], "has no function named other"),
        (["--verbose"], "cannot use --verbose"),
    ],
)
def test_a_mistake_is_named(small, flags, message):
    assert message in refusal("address", small.module, "layer", small.layer[0], *flags)


def test_missing_weights_are_named(small):
    assert "no parameter matrix" in refusal("address", small.module, "layer", small.layer[1])


def test_fuzzed_arguments_never_crash_it(small, tmp_path):
    flags = [*inputs(ECHO), small.layer[0], "--task_topology_cpu_ids=0", "--task_worker_spin_us=1"]
    pieces = ["", "x", "=", "@", ",", "-", "[", "0", "9" * 20, "1x" * 20, "é", "%s%n", "e999", "i1"]
    generator, statuses = random.Random(1), set()
    for _ in range(120):
        changed, index = list(flags), generator.randrange(len(flags))
        at = generator.randint(len("--input"), len(flags[index]))
        rest = flags[index][at + generator.randrange(3) :]
        changed[index] = flags[index][:at] + generator.choice(pieces) + rest
        done = run("address", small.module, "echo", *changed, cwd=tmp_path)
        assert done.returncode == 0 or refused(done), (changed[index], done.stderr)
        statuses.add(done.returncode)
    assert statuses == {0, 1}


def test_fuzzed_npy_headers_never_crash_it(small, tmp_path):
    path, generator, statuses = tmp_path / "x.npy", random.Random(2), set()
    np.save(path, np.ones((3, 4), np.float32))
    whole = path.read_bytes()
    for _ in range(60):
        data = bytearray(whole)
        data[generator.randrange(80)] = generator.choice(b"\0\xff '(),029")
        path.write_bytes(data[: generator.choice([None, None, generator.randrange(len(data))])])
        done = run("address", small.module, "layer", small.layer[0], f"--input=@{path}")
        assert done.returncode == 0 or refused(done), (data, done.stderr)
        statuses.add(done.returncode)
    assert statuses == {0, 1}
