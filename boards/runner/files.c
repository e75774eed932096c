// Tensors as raw bytes and as NumPy's .npy. Nothing seeks, so a pipe serves as well as a file.
#include <errno.h>

#include "tensor.h"

#define NPY_MAGIC "\x93NUMPY"
enum { NPY_MAGIC_SIZE = 6, NPY_PREFIX_SIZE = 10, NPY_ALIGNMENT = 64, LONGEST_HEADER = 1024 };

static FILE *open_file(const char *path, const char *mode) {
  FILE *file = fopen(path, mode);
  if (!file) fail("cannot open %s: %s", path, strerror(errno));
  return file;
}

static void read_exactly(FILE *file, const char *path, void *target, size_t size) {
  size_t count = fread(target, 1, size, file);
  if (ferror(file)) fail("cannot read %s: %s", path, strerror(errno));
  if (count < size) fail("end-of-file in %s after %zu of %zu bytes", path, count, size);
}

static Tensor *read_and_close(FILE *file, const char *path, TensorType type) {
  Tensor *tensor = empty_tensor(type);
  size_t size = tensor_bytes(tensor).size;
  read_exactly(file, path, writable_range(tensor->buffer, 0, size), size);
  fclose(file);
  return tensor;
}

Tensor *read_raw(const char *path, TensorType type) {
  FILE *file = open_file(path, "rb");
  setvbuf(file, NULL, _IONBF, 0);  // What follows in a pipe may be the next input.
  return read_and_close(file, path, type);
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

Tensor *read_npy(const char *path) {
  FILE *file = open_file(path, "rb");
  uint8_t prefix[NPY_PREFIX_SIZE];
  read_exactly(file, path, prefix, sizeof prefix);
  size_t header_size = prefix[8] | (size_t)prefix[9] << 8;
  if (memcmp(prefix, NPY_MAGIC "\x01", NPY_MAGIC_SIZE + 1) != 0 || header_size >= LONGEST_HEADER)
    fail("%s is not a .npy file of version 1", path);
  char header[LONGEST_HEADER] = {0};
  read_exactly(file, path, header, header_size);
  TensorType type = {0};
  if (!parse_header(header, &type))
    fail("%s does not hold a little-endian, row-major array of a type that this runner has", path);
  return read_and_close(file, path, type);
}

static void write_header(FILE *file, TensorType type) {
  char header[LONGEST_HEADER];
  int size = sprintf(header, "{'descr': '%s', 'fortran_order': False, 'shape': (",
                     element_type(type.element)->numpy);
  for (size_t i = 0; i < type.rank; i++)
    size += sprintf(header + size, "%s%" PRIu64, i ? ", " : "", type.shape[i]);
  size += sprintf(header + size, "%s), }", type.rank == 1 ? "," : "");
  int padded = (int)align_up(NPY_PREFIX_SIZE + (unsigned)size + 1, NPY_ALIGNMENT) - NPY_PREFIX_SIZE;
  fprintf(file, NPY_MAGIC "%c%c%c%c%-*s\n", 1, 0, padded & 0xff, padded >> 8, padded - 1, header);
}

void write_tensor(const char *path, const Tensor *tensor) {
  const char *extension = strrchr(path, '.');
  bool is_npy = extension && strcmp(extension, ".npy") == 0;
  const ElementType *element = element_type(tensor->type.element);
  if (is_npy && !element->numpy)
    fail("%s cannot hold %s; write it to a raw file", path, element->name);
  FILE *file = open_file(path, "wb");
  if (is_npy) write_header(file, tensor->type);
  Bytes data = tensor_bytes(tensor);
  if (fwrite(data.data, 1, data.size, file) < data.size || ferror(file) || fclose(file) != 0)
    fail("cannot write %s: %s", path, strerror(errno));
}
