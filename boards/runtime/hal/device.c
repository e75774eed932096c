// Opens the kind of device that a module was built for.
#include <stdlib.h>

#include "hal/hal.h"

void open_device(Trap *trap, Device **device, const DeviceOptions *options) {
  Bytes kind = text_between(options->target, "#hal.device.target<\"", '"');
  if (!kind.data || equals(kind, "local"))
    open_cpu(trap, device, options);
  else if (equals(kind, "vulkan"))
    open_vulkan(trap, device, options);
  else
    fail(trap, SKD_UNSUPPORTED,
         "the module was built for %.*s, and this runner has only the CPU and Vulkan", TEXT(kind));
}

void *new_device(Trap *trap, Device **device, size_t size, const Backend *backend) {
  *device = allocate(trap, 1, size);
  (*device)->backend = backend;
  (*device)->trap = trap;
  (*device)->concurrency = 1;
  return *device;
}

void close_device(Device *device) {
  if (!device) return;
  free_idle_blocks(device);
  device->backend->close(device);
  free_arena(&device->arena);
  free(device);
}

void stop_if_cancelled(Device *device) {
  if (device->cancelled && atomic_load_explicit(device->cancelled, memory_order_relaxed))
    fail(device->trap, INTERRUPTED, "cancelled");
}
