// A vmfb, mapped and checked: its functions, constants, globals and resolved imports.
#pragma once

#include "flatbuffer.h"
#include "vm/object.h"

// Signatures are IREE's calling conventions, one letter a value: i is i32, I is i64, f is f32 and
// r a reference. C...D repeats what it encloses, and arrives as a count followed by the values.
typedef struct {
  Bytes parameters, results;
} Signature;

// Results start as zero. `call` is NULL if that is enough.
typedef struct {
  const char *name;
  const char *convention;
  void (*call)(Vm *vm, const Value *arguments, Value *results);
} Native;

typedef struct {
  const Native *native;  // NULL for an optional import that we lack
  Signature signature;
} Import;

typedef struct {
  Bytes code;
  Signature signature;
  TableVector attributes;
  uint16_t word_count, reference_count;  // its registers; an i64 takes two words
} Function;

typedef struct {
  const char *path;
  Bytes file, bytecode;
  uint64_t code_hash;
  Table root;
  Function *functions;
  Import *imports;
  size_t function_count, import_count;
  List *constants, *global_references;
  Object *global_bytes;
} Module;

void load_module(Vm *vm, const char *path);
void unload_module(Vm *vm);
const Function *find_export(const Module *module, const char *name);  // or NULL
Bytes find_attribute(const Function *function, const char *key);      // without data if absent

// container.c
typedef struct {
  Bytes flatbuffer;
  Bytes constants;  // the large ones
  uint64_t code_hash;
} Container;
Container open_container(Trap *trap, Bytes file);

// imports.c and parameters.c; each table ends with an empty entry.
extern const Native hal_natives[], parameter_natives[];
