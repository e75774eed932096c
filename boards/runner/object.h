// The counted objects that the VM's reference registers hold. Only the main thread touches them.
#pragma once

#include "base.h"

typedef enum {
  KIND_BUFFER,  // vm.buffer, hal.buffer and hal.file alike
  KIND_TENSOR,  // hal.buffer_view
  KIND_LIST,
  KIND_COMMANDS,
  KIND_EXECUTABLE,
  KIND_PLACEHOLDER,  // the device, its allocator and every fence: nothing needs their state
} Kind;

typedef struct Object {
  Kind kind;
  size_t references;
  void (*destroy)(struct Object *);
} Object;

// An argument or result. A 32-bit number is zero-extended, and an f32 is its bits.
typedef union {
  uint64_t number;
  Object *object;
} Value;

typedef struct {
  uint8_t *data;
  size_t capacity;
} Block;

typedef struct {
  Object object;
  uint8_t *data;
  size_t size;
  bool writable;
  Block block;    // the memory that it owns, if any
  Object *owner;  // or the buffer that it is a part of, if any
} Buffer;

typedef struct {
  Object object;
  size_t count;
  Object *items[];
} List;

enum { BUFFER_ALIGNMENT = 64 };  // kernels assume it of every binding

// Functions that return an object give the caller one reference. NULL may be retained or released.
void *new_object(Kind kind, size_t size, void (*destroy)(Object *));
Object *retain(Object *object);
void release(Object *object);
void *expect(Object *object, Kind kind);

Buffer *new_buffer(uint64_t size);  // holds garbage, and takes no memory until written
Buffer *wrap_bytes(Bytes bytes);    // read-only, in place
Buffer *buffer_part(Buffer *whole, uint64_t offset, uint64_t size);
Bytes contents(Object *buffer);
uint8_t *writable_range(Object *buffer, uint64_t offset, uint64_t size);
void fill_with(uint8_t *target, size_t size, Bytes pattern);
List *new_list(size_t count);

// blocks.c
Block take_block(uint64_t size);
void give_back_block(Block block);
