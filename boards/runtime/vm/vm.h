// One module on its device, and the interpreter that runs its functions.
#pragma once

#include "vm/module.h"

// Zero it and set `trap`. Then open any parameters, load the module, and start it. Only one thread
// may use it at a time.
struct Vm {
  Trap *trap;
  Arena arena;
  Object *fresh;
  Module module;
  Device *device;
  Array archives, parameters;
  Object *placeholder;
  Value *import_arguments;
  // Gets the tensors that the module traces. They are dropped if it is NULL.
  void (*trace)(Vm *vm, Bytes key, const Value *tensors, size_t count);
};

// Opens the module's device and runs its initializer. The target is taken from the module.
void start_vm(Vm *vm, DeviceOptions options);
void close_vm(Vm *vm);  // at any stage, and after any failure

// The results last until the fresh objects are next released.
void run_function(Vm *vm, const Function *function, const Value *arguments, Value *results);

// parameters.c: external weights, in IREE's parameter archives (.irpa).
void open_parameters(Vm *vm, Bytes scope, const char *path);
void close_parameters(Vm *vm);
