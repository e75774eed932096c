// A vmfb, mapped and checked: its functions, constants, globals and resolved imports.
#pragma once

#include "flatbuffer.h"
#include "object.h"

// Signatures are IREE's calling conventions, one letter a value: i is i32, I is i64, f is f32 and
// r a reference. C...D repeats what it encloses, and arrives as a count followed by the values.
typedef struct {
  Bytes parameters, results;
} Signature;

// Arguments are borrowed. Results are owned, and start as zero. `call` is NULL if that is enough.
typedef struct {
  const char *name;
  const char *convention;
  void (*call)(const Value *arguments, Value *results);
} Native;

typedef struct {
  const Native *native;  // NULL for an optional import that we lack
  Signature signature;
} Import;

typedef struct {
  Bytes code;
  Signature signature;
  uint16_t word_count, reference_count;  // its registers; an i64 takes two words
} Function;

typedef struct {
  Table root;
  Bytes bytecode;
  Function *functions;
  Import *imports;
  Object **constants;
  Object **global_references;
  Object *global_bytes;
  size_t function_count, import_count, constant_count, global_reference_count;
} Module;

void load_module(Module *module, const char *path);
const Function *find_export(const Module *module, const char *name);  // or NULL

// container.c: returns the FlatBuffer, and the part of the file that holds large constants.
Bytes open_container(Bytes file, Bytes *constants);

// hal.c and parameters.c; each table ends with an empty entry.
extern const Native hal_natives[], parameter_natives[];
