// External weights: IREE parameter archives (.irpa), mapped and used in place.
#include <stdlib.h>

#include "os/pages.h"
#include "vm/vm.h"

// Byte offsets in the archive's header and in each of its entries. A range is two u64.
enum { HEADER_VERSION = 4, HEADER_NEXT = 16, HEADER_COUNT = 32 };
enum { HEADER_ENTRIES = 40, HEADER_NAMES = 56, HEADER_STORAGE = 72 };
enum { ENTRY_SIZE = 0, ENTRY_TYPE = 8, ENTRY_NAME = 20, ENTRY_DATA = 60, SMALLEST_ENTRY = 60 };
enum { ENTRY_ALIGNMENT = 16, TYPE_SKIPPED = 0, TYPE_DATA = 2 };

typedef struct {
  Bytes scope, name, data;
} Parameter;

static Bytes range_in(Trap *trap, Bytes section, Bytes record, uint64_t offset) {
  return slice(trap, section, read_uint(trap, record, offset, 8),
               read_uint(trap, record, offset + 8, 8));
}

static void index_archive(Vm *vm, Bytes scope, Bytes file, const char *path) {
  Trap *trap = vm->trap;
  if (!equals(slice(trap, file, 0, 4), "IRPA"))
    damaged(trap, "it does not begin like a parameter archive");
  if (read_uint(trap, file, HEADER_VERSION, 2) != 0 || read_uint(trap, file, HEADER_NEXT, 8) != 0)
    fail(trap, SKD_UNSUPPORTED, "%s is not a single parameter archive of version 0", path);
  Bytes entries = range_in(trap, file, file, HEADER_ENTRIES);
  Bytes names = range_in(trap, file, file, HEADER_NAMES);
  Bytes storage = range_in(trap, file, file, HEADER_STORAGE);
  uint64_t offset = 0;
  for (uint64_t left = read_uint(trap, file, HEADER_COUNT, 8); left > 0; left--) {
    Bytes entry = slice(trap, entries, offset, read_uint(trap, entries, offset + ENTRY_SIZE, 8));
    if (entry.size < SMALLEST_ENTRY) damaged(trap, "an entry is too short");
    offset += align_up(entry.size, ENTRY_ALIGNMENT);
    uint64_t type = read_uint(trap, entry, ENTRY_TYPE, 4);
    if (type == TYPE_SKIPPED) continue;
    Bytes name = range_in(trap, names, entry, ENTRY_NAME);
    if (type != TYPE_DATA)
      fail(trap, SKD_UNSUPPORTED, "%s does not hold the data of the parameter %.*s", path,
           TEXT(name));
    Parameter parameter = {scope, name, range_in(trap, storage, entry, ENTRY_DATA)};
    append(trap, &vm->parameters, &parameter, 1, sizeof parameter);
  }
}

void open_parameters(Vm *vm, Bytes scope, const char *path) {
  path = keep_text(vm->trap, &vm->arena, "%s", path);
  Bytes *files = reserve(vm->trap, &vm->archives, vm->archives.count + 1, sizeof(Bytes));
  Bytes file = map_file(vm->trap, path);
  files[vm->archives.count++] = file;
  index_archive(vm, scope, file, path);
}

void close_parameters(Vm *vm) {
  for (size_t i = 0; i < vm->archives.count; i++) unmap(((Bytes *)vm->archives.items)[i]);
  free(vm->archives.items);
  free(vm->parameters.items);
}

static Bytes find_parameter(Vm *vm, Bytes scope, Bytes name) {
  const Parameter *parameters = vm->parameters.items;
  for (size_t i = 0; i < vm->parameters.count; i++)
    if (same_bytes(parameters[i].scope, scope) && same_bytes(parameters[i].name, name))
      return parameters[i].data;
  fail(vm->trap, SKD_INVALID,
       "no parameter %.*s in scope '%.*s'; the module needs its own archive of weights", TEXT(name),
       TEXT(scope));
}

// A module asks with three buffers: for each parameter a u32 offset and size in the second, which
// holds the names; and for each a u64 offset in the parameter, offset in the target, and size.
enum { KEY_SIZE = 8, PART_SIZE = 24 };

typedef struct {
  Bytes data;
  uint64_t target_offset;
} Part;

static size_t part_count(Vm *vm, const Value *request) {
  return contents(vm, request[0].object).size / KEY_SIZE;
}

static Part find_part(Vm *vm, Object *scope, const Value *request, size_t index) {
  Trap *trap = vm->trap;
  Bytes key = slice_from(trap, contents(vm, request[0].object), (uint64_t)index * KEY_SIZE);
  Bytes name = slice(trap, contents(vm, request[1].object), read_uint(trap, key, 0, 4),
                     read_uint(trap, key, 4, 4));
  Bytes part = slice_from(trap, contents(vm, request[2].object), (uint64_t)index * PART_SIZE);
  Bytes data = find_parameter(vm, scope ? contents(vm, scope) : bytes_of(""), name);
  uint64_t offset = read_uint(trap, part, 0, 8), size = read_uint(trap, part, 16, 8);
  if (offset > data.size || size > data.size - offset)
    fail(trap, SKD_DAMAGED, "the parameter %.*s is smaller than the module expects", TEXT(name));
  return (Part){slice(trap, data, offset, size), read_uint(trap, part, 8, 8)};
}

static Object *copy_into(Vm *vm, Object *target, Part part) {
  memcpy(writable_span(vm, target, part.target_offset, part.data.size).data, part.data.data,
         part.data.size);
  drop_file_pages(part.data);
  return target;
}

// device, queue, two fences, scope, _, _, _, request -> a list of constant buffers
static void load(Vm *vm, const Value *in, Value *out) {
  List *buffers = new_list(vm, part_count(vm, in + 8));
  for (size_t i = 0; i < buffers->count; i++) {
    Part part = find_part(vm, in[4].object, in + 8, i);
    uint64_t end = part.target_offset + part.data.size;
    buffers->items[i] =
        retain(part.target_offset ? copy_into(vm, &new_lasting_buffer(vm, end)->object, part)
                                  : &on_device(vm, file_buffer(vm, part.data))->object);
  }
  out->object = &buffers->object;
}

// device, queue, two fences, scope, target, request
static void gather(Vm *vm, const Value *in, Value *out) {
  (void)out;
  for (size_t i = 0; i < part_count(vm, in + 6); i++)
    copy_into(vm, in[5].object, find_part(vm, in[4].object, in + 6, i));
}

const Native parameter_natives[] = {
    {"io_parameters.gather", "0rIrrrrrrr_v", gather},
    {"io_parameters.load", "0rIrrrIiirrr_r", load},
    {0},
};
