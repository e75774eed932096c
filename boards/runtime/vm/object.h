// The counted objects that the VM's reference registers hold.
//
// A new object belongs to the VM's list of fresh ones until the current instruction ends, or fails.
// So every function here borrows its arguments and its result, and only what stores an object
// retains it. NULL may be retained or released.
#pragma once

#include "hal/hal.h"

typedef struct Vm Vm;

typedef enum {
  KIND_BUFFER,  // vm.buffer, hal.buffer and hal.file alike
  KIND_TENSOR,  // hal.buffer_view
  KIND_LIST,
  KIND_COMMANDS,
  KIND_EXECUTABLE,
  KIND_PLAIN,  // memory that bytecode never looks into: a call's frame, the device, a fence
} Kind;

typedef struct Object {
  Kind kind;
  size_t references;
  void (*destroy)(Vm *, struct Object *);  // or NULL
  struct Object *next_fresh;
} Object;

// An argument or result. A 32-bit number is zero-extended, and an f32 is its bits.
typedef union {
  uint64_t number;
  Object *object;
} Value;

typedef struct Buffer {
  Object object;
  uint8_t *data;
  size_t size;
  bool is_writable, is_in_file;
  Block block;           // the device's memory that it owns, if any
  struct Buffer *whole;  // or the buffer that it is a part of, if any
} Buffer;

typedef struct {
  Object object;
  size_t count;
  Object *items[];
} List;

void *new_object(Vm *vm, Kind kind, size_t size, void (*destroy)(Vm *, Object *));
void *scratch(Vm *vm, size_t count, size_t size);  // zeros that last as long as a fresh object
void *retain(void *object);
void release(Vm *vm, void *object);
void replace(Vm *vm, Object **slot, Object *object);
void release_fresh(Vm *vm, const Object *mark);  // those made since `vm->fresh` was `mark`
void *expect(Vm *vm, Object *object, Kind kind);
List *new_list(Vm *vm, size_t count);

// buffer.c. New memory on the device holds garbage.
Buffer *new_buffer(Vm *vm, uint64_t size);
Buffer *new_lasting_buffer(Vm *vm, uint64_t size);
Buffer *new_host_buffer(Vm *vm, uint64_t size);  // zeros that no kernel sees
Buffer *file_buffer(Vm *vm, Bytes part_of_mapped_file);
Buffer *buffer_part(Vm *vm, Buffer *whole, uint64_t offset, uint64_t size);
// The buffer if kernels can read it where it is, and otherwise a copy that they can.
Buffer *on_device(Vm *vm, Buffer *buffer);
Bytes contents(Vm *vm, Object *buffer);
Span span_of(Vm *vm, Object *buffer, uint64_t offset, uint64_t size);
Span writable_span(Vm *vm, Object *buffer, uint64_t offset, uint64_t size);
void copy_span(Vm *vm, Span source, Span target);
