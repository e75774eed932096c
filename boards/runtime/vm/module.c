#include "os/pages.h"
#include "vm/bytecode.h"
#include "vm/vm.h"

enum { BYTECODE_MAJOR = 17, BYTECODE_MINOR = 0, HAL_VERSION = 7 };

// Field numbers in the FlatBuffer's tables.
enum {
  MODULE_DEPENDENCIES = 5,
  MODULE_IMPORTS = 6,
  MODULE_EXPORTS = 7,
  MODULE_SIGNATURES = 8,
  MODULE_CONSTANTS = 9,
  MODULE_STATE = 11,
  MODULE_FUNCTIONS = 12,
  MODULE_BYTECODE_VERSION = 13,
  MODULE_BYTECODE = 14,
};
enum { DEPENDENCY_NAME, DEPENDENCY_VERSION };
enum { IMPORT_NAME, IMPORT_SIGNATURE, IMPORT_FLAGS };
enum { EXPORT_NAME, EXPORT_FUNCTION };
enum { SIGNATURE_CONVENTION, SIGNATURE_ATTRIBUTES };
enum { ATTRIBUTE_KEY, ATTRIBUTE_VALUE };
enum { CONSTANT_EMBEDDED = 2, CONSTANT_OFFSET, CONSTANT_SIZE };
enum { STATE_BYTES, STATE_REFERENCES };

enum { IMPORT_IS_OPTIONAL = 2, FUNCTION_RECORD_SIZE = 20, MOST_GLOBALS = 1 << 20 };

static void check_versions(Trap *trap, Table root) {
  unsigned version = (unsigned)table_uint(root, MODULE_BYTECODE_VERSION, 4);
  if (version >> 16 != BYTECODE_MAJOR || (version & 0xffff) > BYTECODE_MINOR)
    fail(trap, SKD_UNSUPPORTED,
         "bytecode version mismatch: the module has %u.%u and this runner reads %d.%d; build it "
         "again with this skdeploy",
         version >> 16, version & 0xffff, BYTECODE_MAJOR, BYTECODE_MINOR);
  TableVector dependencies = table_vector(root, MODULE_DEPENDENCIES);
  for (size_t i = 0; i < dependencies.count; i++) {
    Table dependency = vector_item(dependencies, i);
    unsigned wanted = (unsigned)table_uint(dependency, DEPENDENCY_VERSION, 4);
    if (equals(table_array(dependency, DEPENDENCY_NAME, 1), "hal") && wanted != HAL_VERSION)
      fail(trap, SKD_UNSUPPORTED,
           "'hal' version mismatch: the module needs %u and this runner has %d; build it again "
           "with this skdeploy",
           wanted, HAL_VERSION);
  }
}

static Bytes without_void(Bytes types) {
  return equals(types, "v") ? (Bytes){types.data, 0} : types;
}

// "0rI_v" is version 0, the parameters, and the results.
static Signature parse_signature(Trap *trap, Bytes convention) {
  Bytes types = slice_from(trap, convention, 1);
  if (!memchr(types.data, '_', types.size)) damaged(trap, "a signature is unreadable");
  Bytes parameters = take_until(&types, '_');
  return (Signature){without_void(parameters), without_void(types)};
}

static const Native *find_native(const Native *table, Bytes name) {
  for (; table->name; table++)
    if (equals(name, table->name)) return table;
  return NULL;
}

static Import resolve_import(Trap *trap, Table import) {
  Bytes name = table_array(import, IMPORT_NAME, 1);
  Bytes convention = table_array(table_child(import, IMPORT_SIGNATURE), SIGNATURE_CONVENTION, 1);
  const Native *native = find_native(hal_natives, name);
  if (!native) native = find_native(parameter_natives, name);
  if (!native && !(table_uint(import, IMPORT_FLAGS, 4) & IMPORT_IS_OPTIONAL))
    fail(trap, SKD_UNSUPPORTED, "the module imports %.*s, which this runner lacks", TEXT(name));
  if (native && !equals(convention, native->convention))
    fail(trap, SKD_UNSUPPORTED,
         "signature mismatch: the module imports %s as %.*s and this runner has %s", native->name,
         TEXT(convention), native->convention);
  return (Import){native, parse_signature(trap, convention)};
}

static void load_imports(Vm *vm) {
  Module *module = &vm->module;
  TableVector imports = table_vector(module->root, MODULE_IMPORTS);
  module->import_count = imports.count;
  module->imports = keep(vm->trap, &vm->arena, imports.count, sizeof(Import));
  for (size_t i = 0; i < imports.count; i++)
    module->imports[i] = resolve_import(vm->trap, vector_item(imports, i));
}

static Function read_function(Trap *trap, Bytes bytecode, Bytes record, Table signature) {
  Function function = {
      .code = slice(trap, bytecode, read_uint(trap, record, 0, 4), read_uint(trap, record, 4, 4)),
      .signature = parse_signature(trap, table_array(signature, SIGNATURE_CONVENTION, 1)),
      .attributes = table_vector(signature, SIGNATURE_ATTRIBUTES),
      .word_count = (uint16_t)read_uint(trap, record, 16, 2),
      .reference_count = (uint16_t)read_uint(trap, record, 18, 2),
  };
  check_instructions(trap, function.code);
  return function;
}

static void load_functions(Vm *vm) {
  Module *module = &vm->module;
  Bytes records = table_array(module->root, MODULE_FUNCTIONS, FUNCTION_RECORD_SIZE);
  TableVector signatures = table_vector(module->root, MODULE_SIGNATURES);
  module->function_count = records.size / FUNCTION_RECORD_SIZE;
  module->functions = keep(vm->trap, &vm->arena, module->function_count, sizeof(Function));
  for (size_t i = 0; i < module->function_count; i++) {
    Bytes record = slice_from(vm->trap, records, i * FUNCTION_RECORD_SIZE);
    module->functions[i] =
        read_function(vm->trap, module->bytecode, record, vector_item(signatures, i));
  }
}

static void load_constants(Vm *vm, Bytes external) {
  TableVector constants = table_vector(vm->module.root, MODULE_CONSTANTS);
  List *buffers = vm->module.constants = retain(new_list(vm, constants.count));
  for (size_t i = 0; i < constants.count; i++) {
    Table constant = vector_item(constants, i);
    uint64_t size = table_uint(constant, CONSTANT_SIZE, 8);
    Bytes data = size ? slice(vm->trap, external, table_uint(constant, CONSTANT_OFFSET, 8), size)
                      : table_array(constant, CONSTANT_EMBEDDED, 1);
    buffers->items[i] = retain(file_buffer(vm, data));
  }
}

static void allocate_globals(Vm *vm) {
  Table state = table_child(vm->module.root, MODULE_STATE);
  size_t size = (size_t)table_uint(state, STATE_BYTES, 4);
  size_t count = (size_t)table_uint(state, STATE_REFERENCES, 4);
  if (size > 8 * MOST_GLOBALS || count > MOST_GLOBALS) damaged(vm->trap, "it has too many globals");
  vm->module.global_bytes = retain(new_host_buffer(vm, size));
  vm->module.global_references = retain(new_list(vm, count));
}

void load_module(Vm *vm, const char *path) {
  Module *module = &vm->module;
  module->path = keep_text(vm->trap, &vm->arena, "%s", path);
  module->file = map_file(vm->trap, module->path);
  Container container = open_container(vm->trap, module->file);
  module->code_hash = container.code_hash;
  module->root = root_table(vm->trap, container.flatbuffer);
  check_versions(vm->trap, module->root);
  module->bytecode = table_array(module->root, MODULE_BYTECODE, 1);
  load_imports(vm);
  load_functions(vm);
  load_constants(vm, container.constants);
  allocate_globals(vm);
}

void unload_module(Vm *vm) {
  release(vm, vm->module.global_references);
  release(vm, vm->module.global_bytes);
  release(vm, vm->module.constants);
  unmap(vm->module.file);
}

const Function *find_export(const Module *module, const char *name) {
  TableVector exports = table_vector(module->root, MODULE_EXPORTS);
  for (size_t i = 0; i < exports.count; i++) {
    Table export = vector_item(exports, i);
    if (!equals(table_array(export, EXPORT_NAME, 1), name)) continue;
    uint64_t ordinal = table_uint(export, EXPORT_FUNCTION, 4);
    if (ordinal >= module->function_count)
      damaged(exports.offsets.trap, "an export has no function");
    return &module->functions[ordinal];
  }
  return NULL;
}

Bytes find_attribute(const Function *function, const char *key) {
  for (size_t i = 0; i < function->attributes.count; i++) {
    Table attribute = vector_item(function->attributes, i);
    if (equals(table_array(attribute, ATTRIBUTE_KEY, 1), key))
      return table_array(attribute, ATTRIBUTE_VALUE, 1);
  }
  return (Bytes){0};
}
