"""Runs Vulkan modules on lavapipe through IREE's runtime, in one process that outlives each call.

`iree-run-module` spends half a second on opening the device, and the tests make hundreds of calls.
Memory is reused from call to call here, so a kernel that counts on zeros shows too.
"""

import ctypes
import functools
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from skdeploy.boards.profile import load_profile
from skdeploy.deploy.transport.emulator import EmulatorTransport
from tests.support.needs import need

_PR_SET_PDEATHSIG = 1


def call_on_lavapipe(vmfb, function, arrays, board="valhall4"):
    need("lavapipe")
    process, arrays = _process(board), [np.array(array, order="C") for array in arrays]
    try:
        process.send_signal(signal.SIGCONT)
        pickle.dump((Path(vmfb).read_bytes(), function, arrays), process.stdin)
        process.stdin.flush()
        results = pickle.load(process.stdout)
    except BaseException:
        process.kill()
        _process.cache_clear()
        raise
    # An open device keeps two threads spinning in lavapipe, even when it has no work.
    process.send_signal(signal.SIGSTOP)
    assert not isinstance(results, str), f"{function} failed on {board}:\n{results}"
    return results


@functools.cache
def _process(board):
    return subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[2],
        env=os.environ | EmulatorTransport(load_profile(board)).environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


@functools.cache
def _config():
    from iree import runtime

    config = runtime.Config("vulkan")
    _demote_spinning_threads()
    return config


def _demote_spinning_threads():
    """They would take two thirds of this process's time while a shader compiles."""
    time.sleep(0.2)  # The other new threads fall asleep.
    for task in Path("/proc/self/task").iterdir():
        state = (task / "stat").read_text().rpartition(")")[2].split()[0]
        if state == "R" and int(task.name) != os.getpid():
            os.setpriority(os.PRIO_PROCESS, int(task.name), 12)


@functools.cache
def _load(vmfb):
    from iree import runtime

    module = runtime.VmModule.copy_buffer(_config().vm_instance, vmfb)
    return runtime.load_vm_module(module, _config())


def _to_host(array):
    """`array.to_host()` imports unaligned memory, which lavapipe refuses."""
    from iree.runtime import BufferUsage, HalFence, MemoryType

    device, source = _config().device, array._buffer_view.get_buffer()
    copy = device.allocator.allocate_buffer(
        MemoryType.HOST_LOCAL | MemoryType.DEVICE_VISIBLE,
        BufferUsage.TRANSFER_TARGET | BufferUsage.MAPPING_SCOPED,
        source.byte_length(),
    )
    semaphore = device.create_semaphore(0)
    before, after = (HalFence.create_at(semaphore, step) for step in range(2))
    device.queue_copy(source, copy, wait_semaphores=before, signal_semaphores=after)
    after.wait()
    return np.array(copy.map().asarray(array.shape, array.dtype))


def _call(vmfb, function, arrays):
    results = _load(vmfb)[function](*arrays)
    return [_to_host(each) for each in (results if isinstance(results, tuple) else [results])]


def _serve():
    # A stopped process would not notice that the tests have ended.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    while True:
        request = pickle.load(sys.stdin.buffer)
        try:
            reply = _call(*request)
        except Exception as error:
            reply = repr(error)
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
