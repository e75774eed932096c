#include "parameters.h"

#include "module.h"

// Byte offsets in the archive's header and in each of its entries. A range is two u64.
enum { HEADER_VERSION = 4, HEADER_NEXT = 16, HEADER_COUNT = 32 };
enum { HEADER_ENTRIES = 40, HEADER_NAMES = 56, HEADER_STORAGE = 72 };
enum { ENTRY_SIZE = 0, ENTRY_TYPE = 8, ENTRY_NAME = 20, ENTRY_DATA = 60, SMALLEST_ENTRY = 60 };
enum { ENTRY_ALIGNMENT = 16, TYPE_SKIPPED = 0, TYPE_DATA = 2 };

typedef struct {
  Bytes scope, name, data;
} Parameter;

static Parameter *parameters;
static size_t parameter_count;

static Bytes range_in(Bytes section, Bytes record, uint64_t offset) {
  return slice(section, read_uint(record, offset, 8), read_uint(record, offset + 8, 8));
}

static void index_archive(Bytes scope, const char *path) {
  Bytes file = map_file(path);
  if (!equals(slice(file, 0, 4), "IRPA")) damaged("it does not begin like a parameter archive");
  if (read_uint(file, HEADER_VERSION, 2) != 0 || read_uint(file, HEADER_NEXT, 8) != 0)
    fail("%s is not a single parameter archive of version 0", path);
  Bytes entries = range_in(file, file, HEADER_ENTRIES);
  Bytes names = range_in(file, file, HEADER_NAMES);
  Bytes storage = range_in(file, file, HEADER_STORAGE);
  uint64_t offset = 0;
  for (uint64_t left = read_uint(file, HEADER_COUNT, 8); left > 0; left--) {
    Bytes entry = slice(entries, offset, read_uint(entries, offset + ENTRY_SIZE, 8));
    if (entry.size < SMALLEST_ENTRY) damaged("an entry is too short");
    offset += align_up(entry.size, ENTRY_ALIGNMENT);
    uint64_t type = read_uint(entry, ENTRY_TYPE, 4);
    if (type == TYPE_SKIPPED) continue;
    Bytes name = range_in(names, entry, ENTRY_NAME);
    if (type != TYPE_DATA) fail("%s does not hold the data of the parameter %.*s", path, TEXT(name));
    parameters = reallocate(parameters, parameter_count + 1, sizeof(Parameter));
    parameters[parameter_count++] = (Parameter){scope, name, range_in(storage, entry, ENTRY_DATA)};
  }
}

void open_parameters(const char *argument) {
  const char *separator = strchr(argument, '=');
  Bytes scope = slice(bytes_of(argument), 0, separator ? (size_t)(separator - argument) : 0);
  index_archive(scope, separator ? separator + 1 : argument);
}

static bool same(Bytes a, Bytes b) { return a.size == b.size && !memcmp(a.data, b.data, a.size); }

static Bytes find_parameter(Bytes scope, Bytes name) {
  for (size_t i = 0; i < parameter_count; i++)
    if (same(parameters[i].scope, scope) && same(parameters[i].name, name))
      return parameters[i].data;
  fail("no parameter %.*s in scope '%.*s'; pass the module's own archive as "
       "--parameters=%.*s=FILE", TEXT(name), TEXT(scope), TEXT(scope));
}

// A module asks with three buffers: for each parameter a u32 offset and size in the second, which
// holds the names; and for each a u64 offset in the parameter, offset in the target, and size.
enum { KEY_SIZE = 8, SPAN_SIZE = 24 };

typedef struct {
  Bytes data;
  uint64_t target_offset;
} Span;

static size_t span_count(const Value *request) { return contents(request[0].object).size / KEY_SIZE; }

static Span find_span(Object *scope, const Value *request, size_t index) {
  Bytes key = slice_from(contents(request[0].object), (uint64_t)index * KEY_SIZE);
  Bytes name = slice(contents(request[1].object), read_uint(key, 0, 4), read_uint(key, 4, 4));
  Bytes span = slice_from(contents(request[2].object), (uint64_t)index * SPAN_SIZE);
  Bytes data = find_parameter(scope ? contents(scope) : bytes_of(""), name);
  uint64_t offset = read_uint(span, 0, 8), size = read_uint(span, 16, 8);
  if (offset > data.size || size > data.size - offset)
    fail("the parameter %.*s is smaller than the module expects", TEXT(name));
  return (Span){slice(data, offset, size), read_uint(span, 8, 8)};
}

static Object *copy_into(Object *target, Span span) {
  memcpy(writable_range(target, span.target_offset, span.data.size), span.data.data, span.data.size);
  return target;
}

// device, queue, two fences, scope, _, _, _, request -> a list of constant buffers
static void load(const Value *in, Value *out) {
  List *buffers = new_list(span_count(in + 8));
  for (size_t i = 0; i < buffers->count; i++) {
    Span span = find_span(in[4].object, in + 8, i);
    if (span.target_offset == 0 && (uintptr_t)span.data.data % BUFFER_ALIGNMENT == 0)
      buffers->items[i] = &wrap_bytes(span.data)->object;
    else
      buffers->items[i] = copy_into(&new_buffer(span.target_offset + span.data.size)->object, span);
  }
  out->object = &buffers->object;
}

// device, queue, two fences, scope, target, request
static void gather(const Value *in, Value *out) {
  (void)out;
  for (size_t i = 0; i < span_count(in + 6); i++)
    copy_into(in[5].object, find_span(in[4].object, in + 6, i));
}

const Native parameter_natives[] = {
    {"io_parameters.gather", "0rIrrrrrrr_v", gather},
    {"io_parameters.load", "0rIrrrIiirrr_r", load},
    {0},
};
