"""Run a compiled module's function on this computer or on an emulated board."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

from skdeploy.boards.features import host_arch
from skdeploy.boards.profile import load_profile
from skdeploy.boards.protocol import GENERATE
from skdeploy.boards.runner import iree_runner, portable_runner
from skdeploy.deploy.bundles.bundle import MODULE
from skdeploy.deploy.transport.emulator import EmulatorTransport
from tests.support.lavapipe import call_on_lavapipe
from tests.support.mali import validated_mali
from tests.support.needs import need

ELEMENT_TYPES = {
    np.dtype(np.float32): "f32",
    np.dtype(np.float16): "f16",
    np.dtype(ml_dtypes.bfloat16): "bf16",
    np.dtype(np.int32): "i32",
    np.dtype(np.int8): "i8",
    np.dtype(np.bool_): "i1",
}
_EMULATORS = {
    "armv7": ("qemu-arm",),
    "aarch64": ("qemu-aarch64", "aarch64-sysroot"),
    "x86_64": ("qemu-x86_64",),
}


def vulkan_runner():
    """Our runtime, linked so that it can load this computer's libvulkan."""
    return portable_runner(host_arch(), libc="glibc")


def runner_command(target):
    """The words that start the runner for `target`, and the environment that it needs.

    `target` is a board profile's name, or "host-iree" or "host-portable" for one host runner.
    """
    if target == "host-iree":
        return [iree_runner(host_arch()), "--device=local-sync"], {}
    if target == "host-portable":
        return [portable_runner(host_arch()), "--task_topology_group_count=2"], {}
    profile = load_profile(target)
    if profile.gpu:
        need("lavapipe")
    elif profile.arch != host_arch():
        need(*_EMULATORS[profile.arch])
    emulator = EmulatorTransport(profile)
    device = "vulkan" if profile.gpu else "local-sync"
    runner = portable_runner("armv7") if emulator.arch == "armv7" else iree_runner(emulator.arch)
    return [*emulator.launcher, runner, f"--device={device}"], emulator.environment


def run_module(vmfb, function, arrays, target="host", *, parameters=None, only=None):
    """The function's results. On "host" or a GPU both runners run it, and must agree to the bit.

    `only` lists the results that matter. A function may take bf16 but not return it, since `.npy`
    cannot hold it.
    """

    def wanted(results):
        return results if only is None else [results[index] for index in only]

    def run(command, environment):
        return _run(vmfb, function, arrays, parameters, command, environment)

    if target == "host":
        theirs, their_traces = run(*runner_command("host-iree"))
        ours, our_traces = run(*runner_command("host-portable"))
        assert our_traces == their_traces
    elif not target.startswith("host") and load_profile(target).gpu:
        # Outside a build, IREE binds whole pools, and commands that share one seem to collide.
        is_built = Path(vmfb).name == MODULE
        ours, our_traces = run([vulkan_runner()], validated_mali(board=target, hazards=is_built))
        if parameters is None:
            theirs = call_on_lavapipe(vmfb, function, arrays, target)
        else:
            theirs, their_traces = run(*runner_command(target))
            assert our_traces == their_traces
    else:
        return wanted(run(*runner_command(target))[0])
    # The state that nobody asked for is a word that the module never writes.
    if function == GENERATE and theirs[0].shape == ours[0].shape == (1,):
        ours[0] = theirs[0]
    for index, (a, b) in enumerate(zip(wanted(ours), wanted(theirs), strict=True)):
        same = (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
        assert same, f"the runners disagree on result {index} of {function}:\n{a}\n{b}"
    return wanted(theirs)


def input_flag(array, path):
    """Store `array` at `path` and return the flag that passes it."""
    array = np.asarray(array)
    path.write_bytes(array.tobytes())
    return f"--input={'x'.join([*map(str, array.shape), ELEMENT_TYPES[array.dtype]])}=@{path}"


def _result_count(vmfb, function):
    """From the declaration that the compiler stores in the module."""
    declaration = rb"func @" + re.escape(function.encode()) + rb"\([^\0]*"
    found = re.search(declaration, Path(vmfb).read_bytes())
    assert found, f"{vmfb} has no function {function}"
    return found[0].count(b"%output")


def _run(vmfb, function, arrays, parameters, command, environment):
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, f"{index}.npy") for index in range(_result_count(vmfb, function))]
        result = subprocess.run(
            [
                *command,
                f"--module={vmfb}",
                f"--function={function}",
                *([f"--parameters=model={parameters}"] if parameters else []),
                *(input_flag(array, Path(folder, f"{i}.bin")) for i, array in enumerate(arrays)),
                *(f"--output=@{path}" for path in outputs),
            ],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, f"{function} failed under {command}:\n{result.stderr}"
        # Vulkan's validation layer would complain here.
        assert result.stdout == f"EXEC @{function}\n", result.stdout
        return [np.load(path) for path in outputs], result.stderr
