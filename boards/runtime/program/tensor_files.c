// Tensors as raw bytes and as NumPy's .npy. Nothing seeks, so a pipe serves as well as a file.
#include <errno.h>

#include "program/tensor_io.h"

#define NPY_MAGIC "\x93NUMPY"
enum { NPY_MAGIC_SIZE = 6, NPY_PREFIX_SIZE = 10, NPY_ALIGNMENT = 64, LONGEST_HEADER = 1024 };

// An object, so that a failure closes it.
typedef struct {
  Object object;
  FILE *stream;
} OpenFile;

static void close_file(Vm *vm, Object *object) {
  (void)vm;
  if (((OpenFile *)object)->stream) fclose(((OpenFile *)object)->stream);
}

static FILE *open_file(Vm *vm, const char *path, const char *mode) {
  OpenFile *file = new_object(vm, KIND_PLAIN, sizeof *file, close_file);
  if (!(file->stream = fopen(path, mode)))
    fail(vm->trap, SKD_INVALID, "cannot open %s: %s", path, strerror(errno));
  return file->stream;
}

static void read_exactly(Vm *vm, FILE *file, const char *path, void *target, size_t size) {
  size_t count = fread(target, 1, size, file);
  if (ferror(file)) fail(vm->trap, SKD_INVALID, "cannot read %s: %s", path, strerror(errno));
  if (count < size)
    fail(vm->trap, SKD_INVALID, "end-of-file in %s after %zu of %zu bytes", path, count, size);
}

static Tensor *read_elements(Vm *vm, FILE *file, const char *path, TensorType type) {
  Tensor *tensor = empty_tensor(vm, type);
  Span span = tensor_span(vm, tensor);
  read_exactly(vm, file, path, span.data, span.size);
  return tensor;
}

Tensor *read_raw(Vm *vm, const char *path, TensorType type) {
  FILE *file = open_file(vm, path, "rb");
  setvbuf(file, NULL, _IONBF, 0);  // What follows in a pipe may be the next input.
  return read_elements(vm, file, path, type);
}

static const char *after(const char *text, const char *key) {
  const char *found = strstr(text, key);
  return found ? found + strlen(key) : NULL;
}

// The header reads: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
static bool parse_header(const char *header, TensorType *type) {
  const char *descr = after(header, "'descr': '"), *shape = after(header, "'shape': (");
  if (!descr || !shape || !after(header, "'fortran_order': False")) return false;
  Bytes name = {(const uint8_t *)descr, strcspn(descr, "'")};
  for (const ElementType *element = element_types; element->name; element++)
    if (element->numpy && equals(name, element->numpy)) type->element = element->code;
  while (parse_dimension(&shape, type)) shape += strspn(shape, ", ");
  return type->element && *shape == ')';
}

Tensor *read_npy(Vm *vm, const char *path) {
  FILE *file = open_file(vm, path, "rb");
  uint8_t prefix[NPY_PREFIX_SIZE];
  read_exactly(vm, file, path, prefix, sizeof prefix);
  size_t header_size = prefix[8] | (size_t)prefix[9] << 8;
  if (memcmp(prefix, NPY_MAGIC "\x01", NPY_MAGIC_SIZE + 1) != 0 || header_size >= LONGEST_HEADER)
    fail(vm->trap, SKD_INVALID, "%s is not a .npy file of version 1", path);
  char header[LONGEST_HEADER] = {0};
  read_exactly(vm, file, path, header, header_size);
  TensorType type = {0};
  if (!parse_header(header, &type))
    fail(vm->trap, SKD_INVALID,
         "%s does not hold a little-endian, row-major array of a type that this runner has", path);
  return read_elements(vm, file, path, type);
}

static void write_header(Vm *vm, FILE *file, TensorType type) {
  char header[LONGEST_HEADER];
  int size = sprintf(header, "{'descr': '%s', 'fortran_order': False, 'shape': (",
                     element_type(vm, type.element)->numpy);
  for (size_t i = 0; i < type.rank; i++)
    size += sprintf(header + size, "%s%" PRIu64, i ? ", " : "", type.shape[i]);
  size += sprintf(header + size, "%s), }", type.rank == 1 ? "," : "");
  int padded = (int)align_up(NPY_PREFIX_SIZE + (unsigned)size + 1, NPY_ALIGNMENT) - NPY_PREFIX_SIZE;
  fprintf(file, NPY_MAGIC "%c%c%c%c%-*s\n", 1, 0, padded & 0xff, padded >> 8, padded - 1, header);
}

void write_tensor(Vm *vm, const char *path, const char *mode, const Tensor *tensor) {
  const char *extension = strrchr(path, '.');
  bool is_npy = extension && strcmp(extension, ".npy") == 0;
  const ElementType *element = element_type(vm, tensor->type.element);
  if (is_npy && !element->numpy)
    fail(vm->trap, SKD_INVALID, "%s cannot hold %s; write it to a raw file", path, element->name);
  FILE *file = open_file(vm, path, mode);
  if (is_npy) write_header(vm, file, tensor->type);
  Span data = tensor_span(vm, tensor);
  if (fwrite(data.data, 1, data.size, file) < data.size || ferror(file) || fflush(file) != 0)
    fail(vm->trap, SKD_INVALID, "cannot write %s: %s", path, strerror(errno));
}
