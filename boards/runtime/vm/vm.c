// Starting and closing a VM.
#include "vm/vm.h"

void start_vm(Vm *vm, DeviceOptions options) {
  // A vmfb states its target in one place: the message that it fails with when no device suits it.
  options.target = vm->module.bytecode;
  options.code_hash = vm->module.code_hash;
  open_device(vm->trap, &vm->device, &options);
  vm->placeholder = retain(new_object(vm, KIND_PLAIN, sizeof(Object), NULL));
  const Function *initializer = find_export(&vm->module, "__init");
  if (initializer) {
    if (initializer->signature.parameters.size || initializer->signature.results.size)
      damaged(vm->trap, "its initializer has a signature");
    run_function(vm, initializer, NULL, NULL);
  }
  release_fresh(vm, NULL);
  if (vm->device->backend->loaded_all) vm->device->backend->loaded_all(vm->device);
}

void close_vm(Vm *vm) {
  release_fresh(vm, NULL);
  release(vm, vm->placeholder);
  unload_module(vm);
  Device *device = vm->device;
  vm->device = NULL;  // A program's handler of faults may look at it.
  close_device(device);
  close_parameters(vm);
  free_arena(&vm->arena);
}
