#include "module.h"

#include "bytecode.h"
#include "machine.h"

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
enum { SIGNATURE_CONVENTION };
enum { CONSTANT_EMBEDDED = 2, CONSTANT_OFFSET, CONSTANT_SIZE };
enum { STATE_BYTES, STATE_REFERENCES };

enum { IMPORT_IS_OPTIONAL = 2, FUNCTION_RECORD_SIZE = 20, MOST_GLOBALS = 1 << 20 };

static void check_versions(Table root) {
  unsigned version = (unsigned)table_uint(root, MODULE_BYTECODE_VERSION, 4);
  if (version >> 16 != BYTECODE_MAJOR || (version & 0xffff) > BYTECODE_MINOR)
    fail("bytecode version mismatch: the module has %u.%u and this runner reads %d.%d; build it "
         "again with this skdeploy", version >> 16, version & 0xffff, BYTECODE_MAJOR, BYTECODE_MINOR);
  TableVector dependencies = table_vector(root, MODULE_DEPENDENCIES);
  for (size_t i = 0; i < dependencies.count; i++) {
    Table dependency = vector_item(dependencies, i);
    unsigned wanted = (unsigned)table_uint(dependency, DEPENDENCY_VERSION, 4);
    if (equals(table_array(dependency, DEPENDENCY_NAME, 1), "hal") && wanted != HAL_VERSION)
      fail("'hal' version mismatch: the module needs %u and this runner has %d; build it again "
           "with this skdeploy", wanted, HAL_VERSION);
  }
}

static Bytes without_void(Bytes types) { return equals(types, "v") ? slice(types, 0, 0) : types; }

// "0rI_v" is version 0, the parameters, and the results.
static Signature parse_signature(Bytes convention) {
  Bytes types = slice_from(convention, 1);
  const uint8_t *separator = memchr(types.data, '_', types.size);
  if (!separator) damaged("a signature is unreadable");
  size_t split = (size_t)(separator - types.data);
  return (Signature){without_void(slice(types, 0, split)),
                     without_void(slice_from(types, split + 1))};
}

static const Native *find_native(const Native *table, Bytes name) {
  for (; table->name; table++)
    if (equals(name, table->name)) return table;
  return NULL;
}

static Import resolve_import(Table import) {
  Bytes name = table_array(import, IMPORT_NAME, 1);
  Bytes convention = table_array(table_child(import, IMPORT_SIGNATURE), SIGNATURE_CONVENTION, 1);
  const Native *native = find_native(hal_natives, name);
  if (!native) native = find_native(parameter_natives, name);
  if (!native && !(table_uint(import, IMPORT_FLAGS, 4) & IMPORT_IS_OPTIONAL))
    fail("the module imports %.*s, which this runner lacks", TEXT(name));
  if (native && !equals(convention, native->convention))
    fail("signature mismatch: the module imports %s as %.*s and this runner has %s", native->name,
         TEXT(convention), native->convention);
  return (Import){native, parse_signature(convention)};
}

static void load_imports(Module *module) {
  TableVector imports = table_vector(module->root, MODULE_IMPORTS);
  module->import_count = imports.count;
  module->imports = allocate(imports.count, sizeof(Import));
  for (size_t i = 0; i < imports.count; i++)
    module->imports[i] = resolve_import(vector_item(imports, i));
}

static void load_functions(Module *module) {
  Bytes records = table_array(module->root, MODULE_FUNCTIONS, FUNCTION_RECORD_SIZE);
  TableVector signatures = table_vector(module->root, MODULE_SIGNATURES);
  module->function_count = records.size / FUNCTION_RECORD_SIZE;
  module->functions = allocate(module->function_count, sizeof(Function));
  for (size_t i = 0; i < module->function_count; i++) {
    Bytes record = slice_from(records, i * FUNCTION_RECORD_SIZE);
    Bytes convention = table_array(vector_item(signatures, i), SIGNATURE_CONVENTION, 1);
    module->functions[i] = (Function){
        .code = slice(module->bytecode, read_uint(record, 0, 4), read_uint(record, 4, 4)),
        .signature = parse_signature(convention),
        .word_count = (uint16_t)read_uint(record, 16, 2),
        .reference_count = (uint16_t)read_uint(record, 18, 2),
    };
    check_instructions(module->functions[i].code);
  }
}

static void load_constants(Module *module, Bytes external) {
  TableVector constants = table_vector(module->root, MODULE_CONSTANTS);
  module->constant_count = constants.count;
  module->constants = allocate(constants.count, sizeof(Object *));
  for (size_t i = 0; i < constants.count; i++) {
    Table constant = vector_item(constants, i);
    uint64_t size = table_uint(constant, CONSTANT_SIZE, 8);
    Bytes data = size ? slice(external, table_uint(constant, CONSTANT_OFFSET, 8), size)
                      : table_array(constant, CONSTANT_EMBEDDED, 1);
    module->constants[i] = &wrap_bytes(data)->object;
  }
}

static void allocate_globals(Module *module) {
  Table state = table_child(module->root, MODULE_STATE);
  size_t size = (size_t)table_uint(state, STATE_BYTES, 4);
  size_t count = (size_t)table_uint(state, STATE_REFERENCES, 4);
  if (size > 8 * MOST_GLOBALS || count > MOST_GLOBALS) damaged("it has too many globals");
  Buffer *bytes = new_buffer(size);
  memset(bytes->data, 0, size);
  module->global_bytes = &bytes->object;
  module->global_references = allocate(count, sizeof(Object *));
  module->global_reference_count = count;
}

void load_module(Module *module, const char *path) {
  Bytes external_constants;
  module->root = root_table(open_container(map_file(path), &external_constants));
  check_versions(module->root);
  module->bytecode = table_array(module->root, MODULE_BYTECODE, 1);
  check_target(module->bytecode);
  load_imports(module);
  load_functions(module);
  load_constants(module, external_constants);
  allocate_globals(module);
}

const Function *find_export(const Module *module, const char *name) {
  TableVector exports = table_vector(module->root, MODULE_EXPORTS);
  for (size_t i = 0; i < exports.count; i++) {
    Table export = vector_item(exports, i);
    if (!equals(table_array(export, EXPORT_NAME, 1), name)) continue;
    uint64_t ordinal = table_uint(export, EXPORT_FUNCTION, 4);
    if (ordinal >= module->function_count) damaged("an export has no function");
    return &module->functions[ordinal];
  }
  return NULL;
}
