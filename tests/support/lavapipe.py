"""Runs Vulkan modules on lavapipe through IREE's runtime, in one process that outlives each call.

`iree-run-module` spends half a second on opening the device, and the tests make hundreds of calls.
Memory is reused from call to call here, so a kernel that counts on zeros shows too.
"""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np

from skdeploy.boards.profile import load_profile
from skdeploy.deploy.transport.emulator import EmulatorTransport
from tests.support.needs import need


def call_on_lavapipe(vmfb, function, arrays, board="valhall4"):
    need("lavapipe")
    arrays = [np.array(array, order="C") for array in arrays]
    try:
        return _process(board).submit(_call, Path(vmfb).read_bytes(), function, arrays).result(300)
    except BrokenProcessPool:
        _process.cache_clear()
        raise


@functools.cache
def _process(board):
    environment = EmulatorTransport(load_profile(board)).environment
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _set_environment, (environment,))


def _set_environment(environment):
    os.environ.update(environment)


@functools.cache
def _config():
    from iree import runtime

    return runtime.Config("vulkan")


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
