// Tensors as iree-run-module prints and reads them: "2x2xf32=[1 2][3 4.5]".
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "program/tensor_io.h"

static float float_from_half(uint64_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                    : exponent == 0 ? ldexpf((float)fraction, -24)
                                    : ldexpf((float)(1024 + fraction), exponent - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

static uint64_t half_from_float(float value) {
  uint64_t sign = signbit(value) ? 0x8000 : 0;
  float magnitude = fabsf(value);
  if (isnan(value)) return sign | 0x7e00;
  if (magnitude >= 65520) return sign | 0x7c00;
  // Counted in units of the last place, the leading one carries into the exponent's field.
  int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
  return sign |
         (((uint64_t)(exponent + 14) << 10) + (uint64_t)rintf(ldexpf(magnitude, 10 - exponent)));
}

static uint64_t brain_from_float(float value) {
  uint32_t bits = bits_of_float(value);
  return isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static void print_element(FILE *file, uint32_t element, uint64_t bits) {
  unsigned unused = 64 - (element & 0xff);
  switch (element >> 24) {
    case BOOLEAN: fprintf(file, "%02X", (unsigned)bits); break;
    case UNSIGNED: fprintf(file, "%" PRIu64, bits); break;
    case BRAIN_FLOAT: fprintf(file, "%G", float_from_bits(bits << 16)); break;
    case IEEE_FLOAT:
      fprintf(file, "%G",
              element_size(element) == 2 ? float_from_half(bits) : float_from_bits(bits));
      break;
    default: fprintf(file, "%" PRId64, (int64_t)(bits << unused) >> unused);
  }
}

typedef struct {
  FILE *file;
  TensorType type;
  const uint8_t *data;
  uint64_t printed, most;
} Printer;

static void print_from_axis(Printer *printer, size_t axis) {
  uint64_t length = printer->type.rank ? printer->type.shape[axis] : 1;
  size_t size = element_size(printer->type.element);
  for (uint64_t i = 0; i < length; i++) {
    if (axis + 1 < printer->type.rank) {
      fputc('[', printer->file);
      print_from_axis(printer, axis + 1);
      fputc(']', printer->file);
    } else if (printer->printed == printer->most) {
      fputs("...", printer->file);
      return;
    } else {
      if (i > 0) fputc(' ', printer->file);
      uint64_t bits = 0;
      memcpy(&bits, printer->data + printer->printed++ * size, size);
      print_element(printer->file, printer->type.element, bits);
    }
  }
}

void print_tensor(Vm *vm, FILE *file, const Tensor *tensor, uint64_t most_elements) {
  char type[TYPE_TEXT_SIZE];
  fprintf(file, "%s=", describe(vm, tensor->type, type));
  print_from_axis(&(Printer){file, tensor->type, tensor_span(vm, tensor).data, 0, most_elements},
                  0);
  fputc('\n', file);
}

bool parse_dimension(const char **text, TensorType *type) {
  if (!isdigit((unsigned char)**text) || type->rank == MOST_DIMENSIONS) return false;
  char *end;
  type->shape[type->rank++] = strtoull(*text, &end, 10);
  *text = end;
  return true;
}

bool parse_type(const char **text, TensorType *type) {
  *type = (TensorType){0};
  while (parse_dimension(text, type))
    if (*(*text)++ != 'x') return false;
  Bytes name = {(const uint8_t *)*text, strcspn(*text, "=")};
  *text += name.size;
  for (const ElementType *element = element_types; element->name; element++)
    if (equals(name, element->name)) type->element = element->code;
  return type->element != 0;
}

static bool parse_float(const char *text, char **end, uint32_t element, uint64_t *bits) {
  float value = strtof(text, end);
  *bits = element >> 24 == BRAIN_FLOAT ? brain_from_float(value)
          : element_size(element) == 2 ? half_from_float(value)
                                       : bits_of_float(value);
  return true;
}

static bool parse_integer(const char *text, char **end, uint32_t element, uint64_t *bits) {
  errno = 0;
  int64_t value = strtoll(text, end, 10);
  *bits = (uint64_t)value;
  unsigned width = element >> 24 == BOOLEAN ? 1 : element & 0xff;
  return errno == 0 && (width == 64 || value >> width == 0 || value >> (width - 1) == -1);
}

bool parse_element(const char **text, uint32_t element, uint64_t *bits) {
  char *end;
  bool is_float = element >> 24 >= IEEE_FLOAT;
  if (!(is_float ? parse_float : parse_integer)(*text, &end, element, bits) || end == *text)
    return false;
  *text = end;
  return true;
}

// No values mean zeros, and a single one is repeated.
Tensor *parse_elements(Vm *vm, const char *text, TensorType type) {
  static const char separators[] = " ,[]\t\r\n";
  Tensor *tensor = empty_tensor(vm, type);
  size_t size = element_size(type.element), total = tensor_span(vm, tensor).size, filled = 0;
  uint8_t *data = tensor_span(vm, tensor).data;
  uint64_t bits = 0;
  while (*(text += strspn(text, separators))) {
    if (filled == total || !parse_element(&text, type.element, &bits)) return NULL;
    if (*text && !strchr(separators, *text)) return NULL;
    memcpy(data + filled, &bits, size);
    filled += size;
  }
  if (filled <= size) fill_with(data, total, (Bytes){(const uint8_t *)&bits, size});
  return filled <= size || filled == total ? tensor : NULL;
}
